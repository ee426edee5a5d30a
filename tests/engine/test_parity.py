"""The engine against the reference, on each instruction set and in both precisions."""

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import LAYERS, OUTPUTS, assert_all_close, assert_close, bits, problem
from checks import assert_matches_reference
from fusemlp import reference
from fusemlp._engine.specs import ThreadPolicy

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, dtype):
    assert_matches_reference(*problem(LAYERS[name], dtype=dtype, threads=2))


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs(name, batch_size, dtype):
    net, X, y = problem([fm.Dense(40, "tanh")], OUTPUTS[name], dtype=dtype, threads=2)
    weights = np.arange(len(X)) % 3
    settings = {"batch_size": batch_size, "sample_weight": weights, "optimizer": fm.SGD(0.001)}
    assert_matches_reference(net, X, y, **settings)


@pytest.mark.parametrize("class_weight", [None, [1, 2, 3, 4, 0.5]])
def test_soft_targets(class_weight, dtype):
    net, X, _ = problem(output=fm.Categorical(5, 0.2, class_weight), dtype=dtype, threads=1)
    assert_matches_reference(net, X, np.random.default_rng(0).dirichlet(np.ones(5), len(X)))


TRAINING = {
    "momentum": {"optimizer": fm.SGD(0.05, 0.9)},
    "nesterov": {"optimizer": fm.SGD(0.05, 0.8, nesterov=True), "l2": 0.01},
    "adam": {"optimizer": fm.Adam(0.01, 0.8, 0.99, 1e-4)},
    "l1": {"l1": 0.01, "shuffle": False},
    "l2": {"l2": 0.1},
    "adamw": {"optimizer": fm.Adam(epsilon=1e-4), "weight_decay": 2.0, "l1": 1e-3, "l2": 1e-3},
    "clip": {"optimizer": fm.SGD(0.1, 0.5), "clip_norm": 0.5, "l2": 0.01},
    "max_norm": {"max_norm": 0.9},
    "bounds": {
        "bounds": {"hidden": (-0.1, 0.2), "hidden.1": (None, 1), "output.weight": ([0, -1, 0], 0)},
        "freeze": ["hidden.2.bias"],
        "average": 0.5,
    },
    "frozen_below": {
        "freeze": ["hidden.0", "hidden.1.gain"],
        "clip_norm": 0.1,
        "max_norm": 0.9,
        "average": 0.5,
    },
    "frozen_between": {
        "freeze": ["hidden.0.weight", "hidden.0.bias", "hidden.2"],
        "weight_decay": 2.0,
        "l2": 0.1,
    },
    "frozen_output": {"freeze": ["output"], "batch_size": 37, "optimizer": fm.SGD(0.1, 0.5)},
    "average": {"average": 0.8, "optimizer": fm.SGD(0.1), "epochs": 3},
    "schedules": {
        "optimizer": fm.SGD(lambda step: 0.1 / (1 + step), lambda step: 0.1 * step),
        "weight_decay": lambda step: step % 2,
    },
}


@pytest.mark.parametrize("name", TRAINING)
def test_training_options(name, dtype):
    hidden = [fm.Dense(150, "prelu"), fm.LayerNorm(), fm.Dense(21, "tanh")]
    net, X, y = problem(hidden, fm.Categorical(3), dtype=dtype, threads=3)
    assert_matches_reference(net, X, y, **TRAINING[name])


# Just off a vector, a tile, a mask word, a panel, a block of rows and a slice of depth.
EDGES = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 49, 63, 64, 65, 95, 113, 127, 129, 257]


@pytest.mark.parametrize("density", [1.0, 0.1])
@pytest.mark.parametrize("size", [*EDGES, 513, 1025])
def test_ragged_sizes(size, density, dtype):
    rng = np.random.default_rng(size)
    for place in range(4):
        rows, inputs, units, outputs = np.insert(rng.choice(EDGES, 3), place, size)
        hidden = [fm.Dense(units, "tanh"), fm.Dropout(1 - density), fm.Dense(rows, "tanh")]
        net, X, y = problem(
            hidden, fm.Categorical(outputs), rows, inputs, density, dtype=dtype, threads=place + 1
        )
        assert_matches_reference(net, X, y, slack=2, batch_size=rows, epochs=1)


@pytest.mark.parametrize("batch_size", [1, 5, 70, 600])
@pytest.mark.parametrize(
    "settings",
    [{"optimizer": fm.SGD(0.01)}, {"clip_norm": 1, "max_norm": 1.5, "average": 0.9}],
    ids=["sgd", "adam"],
)
def test_any_thread_count_gives_the_same_bits(batch_size, settings, dtype):
    hidden = [300, fm.Dropout(0.5), fm.Dense(270, "tanh"), *LAYERS["residual"], fm.Maxout(45)]
    results = []
    for threads in (1, 2, 3, 16):
        net, X, y = problem(hidden, None, batch_size + 3, 333, 0.2, dtype=dtype, threads=threads)
        history = net.fit(X, y, epochs=2, batch_size=batch_size, **settings)
        gradient = net.gradients(X, y).weights[0].tobytes()
        results.append((bits(net), history.loss, net.predict_proba(X).tobytes(), gradient))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("optimizer", [fm.SGD(0.1), fm.Adam()], ids=["sgd", "adam"])
@pytest.mark.parametrize(
    "hidden",
    [
        [],
        [150],
        [fm.Dropout(0.3), fm.Dense(600, "tanh")],
        [fm.LayerNorm(), 5],
        [fm.Scale()],
        [fm.Scale(), fm.Dropout(0.2), fm.Activation("prelu"), fm.Dropout(0.1), 40],
        [fm.Scale(), fm.PeriodicEmbedding(30), fm.Scale(), 300],
        [fm.Scale(), fm.CategoryEmbedding([2] * 40), fm.PiecewiseEmbedding(90), 20],
        [fm.Scale(), fm.GridEmbedding(90, 3), 20],
    ],
)
def test_sparse_input_gives_the_bits_of_dense_input(hidden, optimizer, dtype):
    results = []
    for form, threads in ((np.asarray, 1), (sparse.csr_array, 1), (sparse.coo_matrix, 3)):
        net, X, y = problem(hidden, None, 50, 700, 0.02, dtype=dtype, threads=threads)
        net.fit(form(X), y, epochs=2, batch_size=16, optimizer=optimizer)
        results.append([net.predict_proba(form(X)), *net.gradients(form(X), y).parameters.values()])
        results[-1] += net.activations(form(X))
    for result in results[1:]:
        for found, wanted in zip(result, results[0], strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_skipping_zeros_changes_no_bit(dtype):
    """Among dense rows a sparse row takes the dense kernel, and among its like the skipping one."""
    net, X, _ = problem([200, 200], None, 96, 300, 0.05, dtype=dtype, threads=1)
    mixed = np.ones_like(X)
    mixed[1] = X[1]
    np.testing.assert_array_equal(net.linear_outputs(mixed)[1], net.linear_outputs(X)[1])


@pytest.mark.parametrize("name", LAYERS)
def test_a_row_does_not_depend_on_its_batch(name, dtype):
    net, X, _ = problem(LAYERS[name], fm.Categorical(26), rows=210, dtype=dtype, threads=2)
    X[::7] *= 1000
    together = net.predict_proba(X)
    for rows in (slice(0, 1), slice(8, 9), slice(3, 36), slice(205, None)):
        np.testing.assert_array_equal(net.predict_proba(X[rows]), together[rows])


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activations_hold_over_the_whole_range_and_pass_nan_on(name, dtype):
    net = fm.MLP(1, [fm.Dense(1, name, init=1.0)], fm.Gaussian(init=1.0), dtype=dtype, threads=1)
    sizes = np.geomspace(1e-6, 1e4 if name == "sin" else 1e30, 300)
    z = np.concatenate([np.linspace(-30, 30, 401), sizes, -sizes]).astype(dtype)
    setting = fm.activations.name_and_setting(name)[1]
    value, slope = reference.ACTIVATIONS[name](z.astype(np.float64), setting)
    tolerance = {"rtol": 30 * np.finfo(dtype).eps, "atol": 100 * np.finfo(dtype).eps}
    np.testing.assert_allclose(net.predict(z[:, None]), value, **tolerance)
    np.testing.assert_allclose(net.input_gradients(z[:, None])[:, 0], slope, **tolerance)
    net.biases[0][:] = np.nan
    assert np.isnan(net.predict([[1.0]])).all()


@pytest.mark.parametrize("classes", [2, 50])
def test_the_cost_is_right_at_huge_logits(classes, dtype):
    net = fm.MLP(1, [], fm.Categorical(classes, init="zeros"), dtype=dtype, threads=1)
    net.biases[0][:2] = 1e30, -1e30
    assert net.loss([[0.0]], [0]) == 0
    assert net.loss([[0.0]], [1]) == pytest.approx(2e30)
    np.testing.assert_array_equal(net.predict_proba([[0.0]])[0, :2], [1, 0])
    np.testing.assert_array_equal(net.gradients([[0.0]], [1]).biases[0][:2], [1, -1])


def test_a_confidently_wrong_sigmoid_keeps_its_gradient(dtype):
    net = fm.MLP(1, [], fm.Bernoulli(init="zeros", bias=-1e30), dtype=dtype, threads=1)
    assert net.loss([[0.0]], [1]) == pytest.approx(1e30)
    assert net.loss([[0.0]], [0]) == 0
    assert net.gradients([[0.0]], [1]).biases[0] == -1


@pytest.mark.parametrize("count", [0, 0.5, 3, 7.9, 8, 50, 1e4])
def test_the_poisson_cost_holds_at_any_count(count, dtype):
    net = fm.MLP(1, [], fm.Poisson(bias=np.log(count + 1)), dtype=dtype, threads=1)
    wanted = reference.Network(net).loss([[0.0]], [count])
    assert_close(net.loss([[0.0]], [count]), wanted, dtype, slack=1 + count / 100)


@pytest.mark.parametrize("count", [1e6, 1e9, 1e12])
@pytest.mark.parametrize("deviations", [0, 2])
def test_the_poisson_cost_holds_at_huge_counts(count, deviations, dtype):
    net = fm.MLP(1, [], fm.Poisson(bias=np.log(count + deviations * count**0.5)), dtype=dtype)
    y = float(net.dtype.type(count))
    gap = float(net.biases[0][0]) - np.log(y)
    wanted = np.log(2 * np.pi * y) / 2 + y * (np.expm1(gap) - gap)
    assert net.loss([[0.0]], [y]) == pytest.approx(wanted, rel=0.02 if count > 1e9 else 1e-3)


def test_an_input_gradient_does_not_depend_on_the_team_or_the_batch(dtype):
    results = []
    for threads in (1, 2, 3):
        net, X, y = problem([fm.Dense(512, "tanh")], None, 60, 512, dtype=dtype, threads=threads)
        results.append(net.input_gradients(X, y).tobytes())
        assert (
            net.input_gradients(X[:1], y[:1]).tobytes()
            == results[0][: X[0].size * net.dtype.itemsize]
        )
    assert len(set(results)) == 1


def test_a_layer_that_was_frozen_starts_adam_from_its_own_first_step(dtype):
    net, X, y = problem([9, 7], dtype=dtype)
    model = reference.Network(net)
    for freeze in (["hidden.0"], [], ["output"], []):
        settings = {
            "epochs": 2,
            "batch_size": 16,
            "optimizer": fm.Adam(0.01, epsilon=1e-4),
            "freeze": freeze,
        }
        net.fit(X, y, **settings), model.fit(X, y, **settings)
    assert_all_close(dict(net.parameters), model.parameters, dtype)


@pytest.mark.parametrize("batch_size", [24, 600])
@pytest.mark.parametrize("threads", [2, 4])
def test_every_change_of_strategy_within_a_fit_keeps_the_bits(engine, threads, batch_size, dtype):
    """The tuner goes from each strategy to each other, with one step between changes."""
    hidden, inputs = ([100, 260, fm.Dense(70, "tanh")], 520) if batch_size < 100 else ([20], 9)
    results = []
    for count in (1, threads):
        engine.set_thread_policy(ThreadPolicy.ROTATING)
        net, X, y = problem(hidden, None, 90 * batch_size, inputs, 0.5, dtype=dtype, threads=count)
        results.append((net.fit(X, y, epochs=2, batch_size=batch_size).loss, bits(net)))
    assert results[0] == results[1]
    (trainer,) = net._model.runtime._trainers.values()
    strategies, changes = trainer.tuning()
    assert 2 * len(strategies) ** 2 <= net.steps_trained
    assert changes >= len(strategies) * (len(strategies) - 1)
    assert {team for team, *_ in strategies} == {1, 2, threads}
    partitions = {partition[:3] for _, plan, *_ in strategies for partition in plan}
    if batch_size < 100:
        assert {(halves, parts > 1) for halves, parts, _ in partitions} >= {
            (1, False),
            (1, True),
            (2, threads > 2),
        }
        assert threads > 2 or any(gathers_halves for *_, gathers_halves in partitions)
