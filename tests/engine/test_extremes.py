"""Values at the ends of a type's range, and weights that are not finite."""

import copy

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import assert_close, bits, problem

METRICS = ["mse", "rmse", "mae", "r2", "log_loss"]


@pytest.mark.parametrize("scale", [2.0**1021, 2.0**-1060])
def test_only_the_ratios_of_weights_count_at_any_size(scale):
    found = []
    for weights in (np.arange(37) % 4 * x for x in (1.0, scale)):
        net, X, y = problem(output=fm.Categorical(5, class_weight=[1e300, 2e300, 1e300, 0, 3e300]))
        history = net.fit(
            X, y, sample_weight=weights, validation=0.3, metrics=["accuracy", "log_loss"]
        )
        found.append(
            (
                bits(net),
                history.validation_metrics,
                net.score(X, y, weights),
                net.loss(X, y, weights),
            )
        )
    assert found[0] == found[1]


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_r_squared_holds_where_squares_overflow_or_vanish(scale):
    net, X, y = problem(output=fm.Gaussian(2), dtype="float64")
    wanted = net.score(X, y)
    net.weights[-1] *= scale
    net.biases[-1] *= scale
    assert net.score(X, y * scale) == pytest.approx(wanted)


def test_metrics_are_the_same_in_blocks():
    found = []
    for rows in (5, 1000):
        net, X, y = problem(output=fm.Gaussian(2))
        net._model.runtime.call_rows = rows
        weights = (np.arange(37) > 11) * np.arange(37)
        found.append(net.fit(X, y + 50, sample_weight=weights, epochs=1, metrics=METRICS).metrics)
    assert found[0] == {name: pytest.approx(values, rel=1e-12) for name, values in found[1].items()}


@pytest.mark.parametrize("setting", ["max_norm", "clip_norm"])
def test_a_bound_beyond_the_type_is_no_bound(setting, dtype):
    (net, X, y), (twin, _, _) = problem([20], dtype=dtype), problem([20], dtype=dtype)
    net.fit(X, y, **{setting: 1e308}), twin.fit(X, y)
    assert bits(net) == bits(twin)


@pytest.mark.parametrize("inputs", [11, 100], ids=["by_columns", "by_rows"])
def test_max_norm_bounds_weights_whose_squares_overflow(inputs, dtype):
    net, X, y = problem([fm.Dense(3, "tanh")], inputs=inputs, dtype=dtype)
    direction = net.weights[0] / np.linalg.norm(net.weights[0], axis=0)
    net.weights[0] *= np.finfo(dtype).max ** 0.75
    net.fit(X, y, epochs=1, optimizer=fm.SGD(1e-9), max_norm=2)
    assert_close(net.weights[0], 2 * direction, dtype)


def test_clip_norm_scales_a_gradient_whose_squares_overflow(dtype):
    net = fm.MLP(2, [], fm.Laplace(init="zeros", bias=False), dtype=dtype, standardize=False)
    X = np.array([[3.0, 4.0]]) * float(np.finfo(dtype).max) ** 0.75
    net.fit(X, [1.0], epochs=1, optimizer=fm.SGD(1.0), clip_norm=5)
    assert_close(net.weights[0], [[3], [4]], dtype)


def test_layer_norm_takes_a_row_whose_squares_overflow(dtype):
    net, X, y = problem([fm.LayerNorm(1e-30)], dtype=dtype)
    scale = 2.0 ** (np.finfo(dtype).maxexp * 3 // 4)
    huge = X.astype(dtype) * scale
    assert_close(net.linear_outputs(huge), net.linear_outputs(X), dtype)
    assert_close(net.input_gradients(huge, y) * scale, net.input_gradients(X, y), dtype)


@pytest.mark.parametrize("keeps_view", [False, True])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [1, 200])
def test_skipping_zeros_does_not_hide_a_nan_weight(rows, form, keeps_view):
    net, X, y = problem([200], fm.Gaussian(), rows, 300, density=0.02)
    X[:, 7] = 0
    view = net.weights[0] if keeps_view else None
    before = net.predict(form(X))
    weight = net.weights[0][7, 3]
    (net.weights[0] if view is None else view)[7, 3] = np.nan
    assert np.isnan(net.predict(form(X))).all()
    assert np.isnan(net.loss(form(X), y))
    for call in (net.gradients, net.fit, fm.Trainer(net).step):
        with pytest.raises(FloatingPointError):
            call(form(X), y)
    (net.weights[0] if view is None else view)[7, 3] = weight
    np.testing.assert_array_equal(net.predict(form(X)), before)


def test_a_cost_that_couples_rows_sees_them_all():
    def centred(z, y):
        errors = z - z.mean() - y
        return errors[:, 0] ** 2 / 2, errors - errors.mean()

    net, X, y = problem([], fm.CustomCost(centred), rows=1500, dtype="float64")
    net._model.runtime.call_rows = 100
    costs, slopes = centred(net.linear_outputs(X), y)
    assert net.loss(X, y) == pytest.approx(costs.mean())
    assert_close(net.gradients(X, y).weights[0], X.T @ slopes / len(X), "float64")
    assert_close(net.input_gradients(X, y), slopes @ net.weights[0].T, "float64")


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("tanh", np.tanh),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
    ],
)
def test_activations_are_good_to_their_last_places_and_saturate_exactly(name, exact, engine, dtype):
    tiny = np.geomspace(1e-30, 1, 200)
    x = np.concatenate([np.linspace(-60, 60, 20_001), tiny, -tiny]).astype(dtype)
    net = fm.MLP(1, [fm.Activation(name)], fm.Gaussian(), dtype=dtype)
    found = net.activations(x[:, None], layer=0)[:, 0]
    np.testing.assert_allclose(found, exact(x.astype(np.float64)), 5 * np.finfo(dtype).eps)
    far = np.array([[-1e30], [-800], [800], [1e30]], dtype)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(net.activations(far, layer=0), exact(far))


@pytest.mark.parametrize("name", fm.activations.NAMES)
def test_no_activation_makes_a_nan_of_a_huge_number(name, engine, dtype):
    X = np.outer(np.logspace(1, np.log10(np.finfo(dtype).max) - 1, 60), [1, -1])
    net = fm.MLP(2, [fm.Activation(name)], fm.Gaussian(), dtype=dtype)
    assert np.isfinite(net.activations(X, 0)).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_running_trainer_notices_a_nan_that_is_written_through_a_view(form):
    net, X, y = problem([200], fm.Gaussian(), 20, 300, density=0.02)
    X[:, 7] = 0
    view, trainer, inputs = net.weights[0], fm.Trainer(net, fm.SGD(1e-3)), form(X)
    trainer.step(inputs, y)
    view[7, 3] = np.nan
    with pytest.raises(fm.DivergenceError):
        for _ in range(3000):
            trainer.step(inputs, y)


@pytest.mark.parametrize("place", [0, -1])
def test_a_step_refuses_an_optimizer_state_that_is_not_finite(place):
    net, X, y = problem(output=fm.Gaussian())
    fm.Trainer(net).step(X, y)
    net = copy.deepcopy(net)
    net._model.state.slots[place] = np.inf
    before = bits(net)
    with pytest.raises(fm.DivergenceError):
        fm.Trainer(net).step(X, y)
    assert bits(net) == before
