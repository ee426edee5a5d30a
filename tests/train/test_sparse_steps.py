"""Steps that update only the rows that a batch touches."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import assert_all_close, bits, problem, quartic
from fusemlp._engine.specs import ThreadPolicy
from fusemlp.reference import Network

LAZY = fm.Adam(0.01, epsilon=1e-3, lazy=True)
FIRST_LAYERS = {
    "plain": [fm.Dense(21, "tanh")],
    "narrow": [fm.Dense(3, "tanh"), fm.Dense(300, "tanh"), fm.Dense(200, "tanh")],
    "after_others": [fm.Dropout(0.3), fm.Scale(), fm.Dense(21, "tanh")],
}
MADE_DENSE = {
    "activation": [fm.Activation("tanh"), fm.Dense(21, "tanh")],
    "in_a_residual": [fm.Residual([fm.Dense(5, "tanh"), fm.Dense(1500, "identity")])],
    "normalized": [fm.LayerNorm(), fm.Dense(21, "tanh")],
}
SETTINGS = {
    "plain": {},
    "penalties": {"l2": 0.05, "weight_decay": lambda step: 0.5 * (step % 3)},
    "l1": {"l1": 0.001, "weight_decay": 0.5},
    "clipped": {"clip_norm": 0.3, "weight_decay": 0.5},
    "averaged": {"average": 0.7, "weight_decay": 0.5},
    "bounded": {"max_norm": 1.0, "weight_decay": 0.5},
    "frozen": {"freeze": ["hidden.0"], "weight_decay": 0.5},
}


def wide(hidden=FIRST_LAYERS["plain"], output=None, **settings):
    """Large enough that plain SGD goes by rows too."""
    net, X, y = problem(
        hidden, output, 60, 1500, density=0.01, standardize=False, **{"dtype": "float64"} | settings
    )
    return net, sparse.csr_array(X), y


def parameters(net):
    return dict(net.parameters)


@pytest.mark.parametrize("optimizer", [fm.SGD(0.1), LAZY], ids=["sgd", "lazy"])
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("hidden", FIRST_LAYERS)
def test_sparse_steps_match_the_reference(hidden, settings, optimizer, engine, dtype):
    net, X, y = wide(FIRST_LAYERS[hidden], dtype=dtype, threads=3)
    assert net._model.layout.is_large
    reference = Network(net)
    for model in (net, reference):
        model.fit(X, y, epochs=2, batch_size=16, optimizer=optimizer, **SETTINGS[settings])
    assert_all_close(parameters(net), reference.parameters, dtype, slack=3)


@pytest.mark.parametrize("settings", ["penalties", "clipped"])
@pytest.mark.parametrize("hidden", MADE_DENSE)
def test_lazy_steps_hold_when_a_layer_makes_the_rows_dense(hidden, settings, engine):
    net, X, y = wide(MADE_DENSE[hidden], threads=3)
    reference = Network(net)
    for model in (net, reference):
        model.fit(X, y, epochs=2, batch_size=16, optimizer=LAZY, **SETTINGS[settings])
    assert_all_close(parameters(net), reference.parameters, "float64", slack=3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("settings", ["penalties", "clipped"])
@pytest.mark.parametrize("between", [[], [fm.LayerNorm()], [fm.Activation("tanh")]], ids=str)
def test_lazy_embeddings_match_the_reference(between, form, settings, engine, dtype):
    table = fm.CategoryEmbedding([3, 2000], size=19, rate_factor=2)
    hidden = [table, *between, fm.Dense(9, "tanh")]
    net, X, y = problem(hidden, rows=200, dtype=dtype, threads=3, standardize=False)
    X[:, -2:] = np.random.default_rng(0).integers(-1, [3, 2000], (200, 2))
    reference = Network(net)
    for model in (net, reference):
        model.fit(form(X), y, epochs=2, batch_size=64, optimizer=LAZY, **SETTINGS[settings])
    assert_all_close(parameters(net), reference.parameters, dtype, slack=3)


def test_a_lazy_step_leaves_other_rows_alone_and_a_stored_zero_touches_nothing():
    net, X, y = wide()
    trainer = fm.Trainer(net, LAZY, l2=0.1, weight_decay=0.1)
    trainer.step(X, y)
    before, batch = net.weights[0].copy(), X[:1].copy()
    batch.data[0] = 0
    trainer.step(batch, y[:1])
    changed = np.flatnonzero((net.weights[0] != before).any(axis=1))
    np.testing.assert_array_equal(changed, batch.indices[1:])


@pytest.mark.parametrize("settings", ["plain", "clipped"])
@pytest.mark.parametrize("between", [fm.LayerNorm(), fm.Activation("tanh")], ids=str)
def test_lazy_steps_hold_when_a_wide_batch_is_made_dense_in_pieces(between, settings):
    rng = np.random.default_rng(0)
    X = sparse.random_array((40, 50_000), density=2e-4, random_state=rng)
    X, y = sparse.hstack([X, rng.integers(50, size=(40, 1))]).tocsr(), rng.normal(size=40)
    hidden = [fm.CategoryEmbedding([50]), between, fm.Dense(3, "tanh")]
    net = fm.MLP(50_001, hidden, fm.Gaussian(), seed=0, dtype="float64", standardize=False)
    reference = Network(net)
    for model in (net, reference):
        model.fit(X, y, epochs=2, batch_size=20, optimizer=LAZY, **SETTINGS[settings])
    assert_all_close(parameters(net), reference.parameters, "float64", slack=3)


@pytest.mark.parametrize("settings", ["plain", "penalties"])
def test_plain_sgd_gives_a_sparse_matrix_the_bits_of_its_dense_copy(settings, engine):
    (net, X, y), (twin, _, _) = wide(), wide()
    net.fit(X, y, epochs=2, batch_size=16, optimizer=fm.SGD(0.1), **SETTINGS[settings])
    twin.fit(X.toarray(), y, epochs=2, batch_size=16, optimizer=fm.SGD(0.1), **SETTINGS[settings])
    assert bits(net) == bits(twin)


@pytest.mark.parametrize("settings", ["penalties", "clipped"])
@pytest.mark.parametrize("hidden", ["plain", "narrow", "activation"])
def test_threads_and_calls_change_no_bit(hidden, settings, engine):
    found = []
    for threads, calls in ((1, [4]), (3, [1, 3]), (4, [2, 2])):
        engine.set_thread_policy(ThreadPolicy.ROTATING if threads == 4 else ThreadPolicy.ALL)
        net, X, y = wide((FIRST_LAYERS | MADE_DENSE)[hidden], threads=threads, dtype="float32")
        for epochs in calls:
            net.fit(X, y, epochs=epochs, batch_size=16, optimizer=LAZY, **SETTINGS[settings])
        found.append(bits(net))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("optimizer", [fm.SGD(0.1), LAZY], ids=["sgd", "lazy"])
def test_steps_with_decay_resume_to_the_bit_however_often_one_looks(optimizer):
    (net, X, y), (twin, _, _) = wide(), wide()
    trainer = fm.Trainer(twin, optimizer, weight_decay=1)
    for rows in (slice(first, first + 10) for first in range(0, 60, 10)):
        trainer.step(X[rows], y[rows])
        fm.Trainer(net, optimizer, weight_decay=1).step(X[rows], y[rows])
        net = pickle.loads(pickle.dumps(net))
    assert bits(net) == bits(twin)


@pytest.mark.parametrize("decay", [9.999, 10, 15])
def test_decay_may_take_nearly_all_of_a_weight_or_more(decay):
    net, X, y = wide()
    reference = Network(net)
    for model in (net, reference):
        model.fit(X, y, epochs=1, batch_size=2, optimizer=fm.SGD(0.1), weight_decay=decay)
    assert_all_close(parameters(net), reference.parameters, "float64")


def test_a_custom_cost_may_predict_within_a_step():
    def cost(z, y):
        net.predict(X[:1].toarray())
        return quartic(z, y)

    (net, X, y), (twin, _, _) = (wide(output=fm.CustomCost(f, 2)) for f in (cost, quartic))
    reference = Network(twin)
    for model in (net, reference):
        model.fit(X, y, epochs=1, batch_size=16, optimizer=LAZY, weight_decay=1)
    assert_all_close(parameters(net), reference.parameters, "float64")


@pytest.mark.parametrize("optimizer", [fm.SGD(0.1), LAZY], ids=["sgd", "lazy"])
@pytest.mark.parametrize("hidden", ["plain", "narrow"])
def test_a_step_in_parts_equals_a_whole_one(hidden, optimizer, engine):
    (net, X, y), (twin, _, _) = (wide(FIRST_LAYERS[hidden], fm.Gaussian(2)) for _ in range(2))
    parts, whole = (fm.Trainer(x, optimizer, weight_decay=1, clip_norm=0.5) for x in (net, twin))
    parts.backward(parts.forward(X.toarray()))
    parts.clear()
    for first in (0, 30):
        for rows in (slice(first, first + 5), slice(first + 5, first + 30)):
            parts.backward((parts.forward(X[rows]) - y[rows]) / 30)
        parts.update()
        whole.step(X[first : first + 30], y[first : first + 30])
    assert_all_close(parameters(net), parameters(twin), "float64")


def huge():
    rng = np.random.default_rng(0)
    X = sparse.csr_array(
        (np.ones(400), rng.permutation(200_000)[:400], np.arange(101) * 4), (100, 200_000)
    )
    net = fm.MLP(200_000, [16], fm.Gaussian(), seed=0, standardize=False)
    return net, X, rng.normal(size=100)


def test_a_fit_copies_only_the_rows_that_it_can_change():
    net, X, y = huge()
    net.fit(X, y, epochs=1, optimizer=LAZY)
    tracemalloc.start()
    net.fit(X, y, epochs=3, optimizer=LAZY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < net.weights[0].nbytes / 8


def test_such_a_fit_still_goes_back_whole():
    net, X, y = huge()
    net.fit(X, y, epochs=1, optimizer=LAZY)
    before = pickle.dumps(net)
    optimizer = fm.Adam(lambda step: 0.01 if step < 3 else 1e30, lazy=True)
    with pytest.raises(fm.DivergenceError) as caught:
        net.fit(X, y, epochs=9, optimizer=optimizer, validation=(X, y))
    assert pickle.dumps(net) == before
    net.fit(X, y, epochs=2, optimizer=fm.Adam(0.01, lazy=True))
    assert bits(caught.value.model) == bits(net)


def test_a_weight_that_overflows_in_the_last_step_is_noticed():
    net, X, y = huge()
    before = bits(net)
    with pytest.raises(fm.DivergenceError):
        net.fit(X, y * 1e15, epochs=1, optimizer=fm.SGD(1e30), freeze=["output", "hidden.0.bias"])
    assert bits(net) == before
