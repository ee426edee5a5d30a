"""Training with precision="int16". tests/engine/test_integers.py checks its kernels."""

import pickle
import platform

import numpy as np
import pytest

import fusemlp as fm
from cases import bits, problem
from fusemlp._engine.specs import DotPolicy, ThreadPolicy

pytestmark = pytest.mark.skipif(
    platform.machine().lower() in ("arm64", "aarch64"),
    reason="On Arm, 16-bit products are no faster than floats, and so are never chosen.",
)
HIDDEN = [fm.Dense(270, "tanh"), fm.Dropout(0.1), 130, fm.LayerNorm(), fm.Residual([130])]


def change_by(net, X, y, **settings):
    """Returns how a fit changes all the parameters."""
    before = np.concatenate([x.ravel() for x in net.parameters.values()])
    net.fit(X, y, **{"epochs": 1, "batch_size": 128} | settings)
    return np.concatenate([x.ravel() for x in net.parameters.values()]) - before


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": fm.SGD(0.01), "l1": 1e-4},
        {"optimizer": fm.SGD(0.01, momentum=0.9), "clip_norm": 0.1, "average": 0.5},
        {"optimizer": fm.Adam(epsilon=1e-3), "weight_decay": 0.1, "freeze": ["hidden.0"]},
        {"optimizer": fm.SOAP(1e-3, epsilon=1e-2)},
        {"optimizer": fm.LBFGS(), "epochs": 2},
    ],
    ids=lambda x: type(x["optimizer"]).__name__,
)
def test_every_optimizer_follows_float32_closely(engine, settings):
    hidden = [fm.Dense(270, "tanh"), fm.Dense(130, "silu")]
    exact, rounded = (
        change_by(*problem(hidden, rows=300, inputs=200), precision=x, **settings)
        for x in ("float32", "int16")
    )
    assert 0 < distance(rounded, exact) < 0.02


@pytest.mark.parametrize("density", [1.0, 0.3, 0.2])
@pytest.mark.parametrize(
    ("hidden", "inputs", "batch_size"), [(HIDDEN, 300, 100), ([100, 90], 100, 1100)]
)
def test_the_bits_do_not_depend_on_the_threads(engine, hidden, inputs, batch_size, density):
    """At the lower densities, a layer's choice of kernel changes from batch to batch."""
    results = []
    for threads in (1, 2, 3, 4, 6):
        engine.set_thread_policy(ThreadPolicy.ROTATING)
        rows = 7 * batch_size + 3 if batch_size < 1000 else batch_size + 3
        net, X, y = problem(hidden, None, rows, inputs, density, threads=threads)
        net.fit(X, y, epochs=1, batch_size=batch_size, precision="int16")
        results.append(bits(net))
    assert all(x == results[0] for x in results)


def test_a_trainer_takes_the_steps_of_fit_and_a_copy_resumes_them():
    (net, X, y), twin = problem(HIDDEN, rows=256, inputs=200), problem(HIDDEN, inputs=200)[0]
    net.fit(X, y, epochs=1, shuffle=False, precision="int16")
    fm.Trainer(twin, precision=np.int16).step(X[:128], y[:128])
    twin = pickle.loads(pickle.dumps(twin))
    fm.Trainer(twin, precision="int16").step(X[128:], y[128:])
    assert bits(twin) == bits(net)


def test_a_small_network_trains_in_floats():
    exact, rounded = (change_by(*problem([20], rows=200), precision=x) for x in (None, "int16"))
    np.testing.assert_array_equal(rounded, exact)


@pytest.mark.parametrize(("scale", "offset"), [(1e5, 0), (1e-5, 0), (1, 300)])
def test_a_layer_whose_weights_make_up_for_raw_units_is_not_rounded(engine, scale, offset):
    def outputs(precision):
        net, X, _ = problem([fm.Dense(256, "tanh")], rows=256, inputs=200, standardize=False)
        X[:, 150] *= scale
        net.weights[0][150] /= scale
        net.biases[0] -= offset * net.weights[0].sum(axis=0)
        return fm.Trainer(net, precision=precision).forward(X + offset)

    np.testing.assert_array_equal(outputs("int16"), outputs(None))


@pytest.mark.parametrize("column", [slice(None), 290])
def test_a_huge_row_of_weight_zero_does_not_round_the_others_away(engine, column):
    def change(precision):
        net, X, y = problem([256], rows=256, inputs=300, standardize=False)
        X[100, column], before = 1e7, net.weights[0].copy()
        fm.Trainer(net, fm.SGD(1.0), precision=precision).step(X, y, np.arange(256) != 100)
        return net.weights[0] - before

    assert distance(change("int16")[290], change(None)[290]) < 0.1


def test_a_quasi_newton_fit_ends_in_float32_and_so_reaches_its_error(engine):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 60)).astype(np.float32)
    y = X @ rng.normal(size=(60, 64)) / 8
    net = fm.MLP(60, [], fm.Gaussian(64), seed=0, standardize=False)
    engine.set_integer_policy(DotPolicy.FASTEST, True)
    try:
        net.fit(X, y, optimizer=fm.LBFGS(), epochs=60, precision="int16")
    finally:
        engine.set_integer_policy(DotPolicy.FASTEST, False)
    assert abs(net.predict(X) - y).max() < 2e-5


def test_divergence_and_bad_rows_leave_the_model_as_it_was():
    net, X, y = problem([200, 200], fm.Gaussian(), rows=256, inputs=200, standardize=False)
    before, bad = bits(net), X.copy()
    bad[200, 3] = np.nan
    with pytest.raises(fm.DivergenceError):
        net.fit(X, y, epochs=9, optimizer=fm.SGD(1e6), precision="int16")
    with pytest.raises(ValueError, match="row 200, column 3"):
        fm.Trainer(net, precision="int16").step(bad, y)
    assert bits(net) == before


@pytest.mark.parametrize(
    ("dtype", "precision", "message"),
    [
        ("float32", "int8", "use net.quantize"),
        ("float32", 16, "must be 'int16'"),
        ("float32", "float64", "is for a float64 network"),
        ("float64", "int16", "is for a float32 network"),
    ],
)
def test_a_precision_that_does_not_suit_the_network_is_refused(dtype, precision, message):
    net, X, y = problem(dtype=dtype)
    with pytest.raises(ValueError, match=message):
        net.fit(X, y, precision=precision)
    with pytest.raises(ValueError, match=message):
        fm.Trainer(net, precision=precision)
