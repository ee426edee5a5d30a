"""Steps that update only the rows that a batch touches, and the decay that they put off."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import assert_all_close, assert_close, bits, problem, quartic
from fusemlp._engine.specs import ThreadPolicy
from fusemlp.reference import Network

LAZY = fm.Adam(0.01, epsilon=1e-3, lazy=True)
FIRST_LAYERS = {
    "plain": [fm.Dense(21, "tanh")],
    "narrow": [fm.Dense(3, "tanh"), fm.Dense(300, "tanh"), fm.Dense(200, "tanh")],
    "after_others": [fm.Dropout(0.3), fm.Scale(), fm.Dense(21, "tanh")],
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


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("settings", ["penalties", "clipped"])
def test_lazy_embeddings_match_the_reference(form, settings, engine, dtype):
    hidden = [fm.CategoryEmbedding([3, 2000], size=19, rate_factor=2), fm.Dense(9, "tanh")]
    net, X, y = problem(hidden, rows=200, dtype=dtype, threads=3, standardize=False)
    X[:, -2:] = np.random.default_rng(0).integers(-1, [3, 2000], (200, 2))
    reference = Network(net)
    for model in (net, reference):
        model.fit(form(X), y, epochs=2, batch_size=64, optimizer=LAZY, **SETTINGS[settings])
    assert_all_close(parameters(net), reference.parameters, dtype, slack=3)


def test_a_lazy_step_leaves_other_rows_alone_and_a_stored_zero_touches_nothing():
    net, X, y = wide()
    trainer = fm.Trainer(net, LAZY, l2=0.1)
    trainer.step(X, y)
    before, batch = net.weights[0].copy(), X[:1].copy()
    batch.data[0] = 0
    trainer.step(batch, y[:1])
    changed = np.flatnonzero((net.weights[0] != before).any(axis=1))
    np.testing.assert_array_equal(changed, batch.indices[1:])


def test_plain_sgd_gives_a_sparse_matrix_the_bits_of_its_dense_copy(engine):
    (net, X, y), (twin, _, _) = wide(), wide()
    net.fit(X, y, epochs=2, batch_size=16, optimizer=fm.SGD(0.1))
    twin.fit(X.toarray(), y, epochs=2, batch_size=16, optimizer=fm.SGD(0.1))
    assert bits(net) == bits(twin)


@pytest.mark.parametrize("settings", ["penalties", "clipped"])
@pytest.mark.parametrize("hidden", ["plain", "narrow"])
def test_threads_and_calls_change_no_bit(hidden, settings, engine):
    found = []
    for threads, calls in ((1, [4]), (3, [1, 3]), (4, [2, 2])):
        engine.set_thread_policy(ThreadPolicy.ROTATING if threads == 4 else ThreadPolicy.ALL)
        net, X, y = wide(FIRST_LAYERS[hidden], threads=threads, dtype="float32")
        for epochs in calls:
            net.fit(X, y, epochs=epochs, batch_size=16, optimizer=LAZY, **SETTINGS[settings])
        found.append(bits(net))
    assert found[0] == found[1] == found[2]


def with_debt(hidden="plain"):
    """A network after sparse steps with decay, and one that took them on dense rows."""
    (net, X, y), (twin, _, _) = wide(FIRST_LAYERS[hidden]), wide(FIRST_LAYERS[hidden])
    for model, rows in ((net, X), (twin, X.toarray())):
        trainer = fm.Trainer(model, fm.SGD(0.1), weight_decay=1)
        for first in range(0, 60, 20):
            trainer.step(rows[first : first + 20], y[first : first + 20])
    return net, twin, X, y


def saved(net, X, y, folder):
    net.save(folder / "net")
    return fm.load(folder / "net").weights[0]


def trained_on(form, optimizer):
    def train(net, X, y, _):
        fm.Trainer(net, optimizer).step(form(X), y)
        return net.weights[0]

    return train


def overwritten(net, X, y, _):
    net.load_state_dict(wide(seed=1)[0].state_dict())
    return net.linear_outputs(X)


def after_a_failure(net, X, y, _):
    with pytest.raises(fm.DivergenceError):
        net.fit(X, y, epochs=3, batch_size=5, optimizer=fm.SGD(0.1), l2=1e300)
    return net.weights[0]


@pytest.mark.parametrize(
    "look",
    [
        lambda net, X, y, _: net.linear_outputs(X),
        lambda net, X, y, _: net.linear_outputs(X.toarray()[:1]),
        lambda net, X, y, _: net.input_gradients(X, y),
        lambda net, X, y, _: net.gradients(X, y).weights[1],
        lambda net, X, y, _: net.state_dict()["hidden.0.weight"],
        lambda net, X, y, _: copy.copy(net).weights[0],
        lambda net, X, y, _: pickle.loads(pickle.dumps(net)).weights[0],
        saved,
        trained_on(lambda X: X.toarray(), fm.SGD(0.1)),
        trained_on(lambda X: X, fm.SGD(0.1)),
        trained_on(lambda X: X, fm.SGD(0.1, 0.5)),
        overwritten,
        after_a_failure,
    ],
)
def test_decay_that_is_owed_shows_however_one_looks(look, tmp_path):
    net, twin, X, y = with_debt()
    assert_close(look(net, X, y, tmp_path), look(twin, X, y, tmp_path), "float64")


@pytest.mark.parametrize("hidden", ["plain", "narrow"])
def test_sparse_rows_are_predicted_without_settling_and_to_the_same_bits(hidden):
    net, _, X, _ = with_debt(hidden)
    stored = net._model._stored.copy()
    before = net.linear_outputs(X)
    np.testing.assert_array_equal(net._model._stored, stored)
    assert (net._model.parameters != stored).any()
    np.testing.assert_array_equal(net.linear_outputs(X), before)


def test_many_threads_may_predict_while_decay_is_owed():
    net, twin, X, _ = with_debt()
    X = sparse.vstack([X] * 20).tocsr()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(net.linear_outputs, [X, X, X, X.toarray()] * 4):
            assert_close(found, twin.linear_outputs(X), "float64")


def test_a_view_that_the_user_holds_is_always_true():
    net, X, y = wide()
    view = net.weights[0]
    unused = np.flatnonzero(abs(X[:5]).sum(axis=0) == 0)
    before = view[unused]
    fm.Trainer(net, LAZY, weight_decay=2).step(X[:5], y[:5])
    assert_close(view[unused], 0.98 * before, "float64")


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
