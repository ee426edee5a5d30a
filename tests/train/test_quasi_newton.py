"""BFGS and L-BFGS."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import fusemlp as fm
from cases import OUTPUTS, bits, problem
from fusemlp import reference
from fusemlp._io import container
from fusemlp._train import Stepper

both = pytest.mark.parametrize("optimizer", [fm.BFGS(), fm.LBFGS(5)], ids=repr)


def wave(rows=300, dtype="float64", **settings):
    X = np.random.default_rng(0).uniform(-1, 1, (rows, 2))
    net = fm.MLP(2, [fm.Dense(9, "tanh")] * 2, fm.Gaussian(), seed=0, dtype=dtype, **settings)
    return net, X, np.sin(3 * X[:, 0] * X[:, 1])


def as_function(net, X, y):
    """The reference's loss and gradient of one vector, and that vector now."""
    model = reference.Network(net)

    def function(point):
        ends = np.cumsum([x.size for x in model.parameters.values()])
        for values, part in zip(model.parameters.values(), np.split(point, ends[:-1]), strict=True):
            values[...] = part.reshape(values.shape)
        gradients = model.gradients(X, y)
        return model.loss(X, y), np.concatenate([gradients[x].ravel() for x in model.parameters])

    return function, packed(net)


def packed(net):
    return np.concatenate([x.ravel() for x in net.state_dict().values()][: len(net.parameters)])


def test_lbfgs_takes_the_steps_of_scipy(engine):
    net, X, y = wave()
    function, start = as_function(net, X, y)
    wanted = scipy.optimize.minimize(
        function, start, jac=True, method="L-BFGS-B", options={"maxiter": 25}
    )
    net.fit(X, y, epochs=25, optimizer=fm.LBFGS(10))
    np.testing.assert_allclose(packed(net), wanted.x, atol=1e-7)


def test_bfgs_follows_the_self_scaled_formula(engine):
    net, X, y = wave()
    function, point = as_function(net, X, y)
    lengths = net.fit(X, y, epochs=20, optimizer=fm.BFGS()).learning_rate
    inverse = identity = np.eye(len(point))
    for length in lengths:
        step = -length * inverse @ (gradient := function(point)[1])
        rise = function(point := point + step)[1] - gradient
        inverse = inverse / min(1, step @ rise / (step @ np.linalg.solve(inverse, step)))
        turn = identity - np.outer(step, rise) / (step @ rise)
        inverse = turn @ inverse @ turn.T + np.outer(step, step) / (step @ rise)
    np.testing.assert_allclose(packed(net), point, atol=1e-7)


def test_bfgs_reaches_an_error_that_adam_does_not():
    errors = []
    for optimizer in (fm.BFGS(), fm.Adam(fm.Cosine(0.01))):
        net, X, y = wave()
        net.fit(X, y, epochs=1000, optimizer=optimizer)
        errors.append(np.std(net.predict(X) - y))
    assert errors[0] < min(2e-4, errors[1] / 30)


@both
@pytest.mark.parametrize("output", OUTPUTS)
def test_every_step_lowers_every_cost(output, optimizer, dtype):
    net, X, y = problem([fm.Dense(7, "tanh")], OUTPUTS[output], dtype=dtype)
    weights = np.arange(37) % 3
    losses = [
        net.loss(X, y, weights),
        *net.fit(X, y, epochs=8, optimizer=optimizer, sample_weight=weights).loss,
    ]
    assert len(losses) == (1 if output == "one_class" else 9)
    assert (np.diff(losses) < 0).all()
    assert losses[-1] == pytest.approx(net.loss(X, y, weights), rel=1e-4)


@both
def test_it_finds_ridge_regression_and_says_that_it_has_converged(optimizer):
    net, X, y = problem([], fm.Gaussian(bias=False), dtype="float64")
    history = net.fit(X, y, epochs=10**6, optimizer=optimizer, l2=0.05)
    X = X.astype(float)
    np.testing.assert_allclose(
        net.weights[0], np.linalg.solve(X.T @ X + 3.7 * np.eye(11), X.T @ y), atol=1e-7
    )
    assert (history.stopped_by, net.epochs_trained) == ("converged", history.epochs)
    before = bits(net)
    assert net.fit(X, y, epochs=5, optimizer=optimizer, l2=0.05).epochs == 0
    assert bits(net) == before


@both
def test_many_short_calls_equal_one_long_one(optimizer, dtype, tmp_path):
    net, X, y = wave(dtype=dtype, threads=1)
    whole = wave(dtype=dtype, threads=3)[0]
    whole.fit(X, y, epochs=24, optimizer=optimizer)

    def through_file(net):
        net.save(tmp_path / "net.safetensors")
        return fm.load(tmp_path / "net.safetensors")

    for carry in [
        lambda x: x,
        copy.copy,
        through_file,
        lambda x: pickle.loads(pickle.dumps(x)),
    ] * 3:
        net.fit(X, y, epochs=2, optimizer=optimizer)
        net = carry(net)
    assert bits(net) == bits(whole)
    assert net.epochs_trained == net.steps_trained == 24


@both
def test_raw_units_are_scaled_and_reported_as_given(optimizer):
    net, X, y = wave()
    net, X, Y = net.with_output(fm.Gaussian(2)), 1e4 + 300 * X, np.c_[1e6 * y, 1e-3 * X[:, 0]]
    history = net.fit(X, Y, epochs=300, optimizer=optimizer)
    assert history.loss[-1] == pytest.approx(net.loss(X, Y))
    assert (np.std(net.predict(X) - Y, axis=0) < 0.05 * Y.std(axis=0)).all()


@both
@pytest.mark.parametrize("output", ["gaussian", "custom"])
def test_validation_early_stopping_and_callbacks_work(optimizer, output):
    net, X, y = problem([30], OUTPUTS[output], rows=60)
    is_held, seen = np.arange(60) < 20, []
    history = net.fit(
        scipy.sparse.csr_array(X), y, epochs=500, optimizer=optimizer, validation=is_held,
        early_stopping=True, metrics=["mae"],
        callbacks=lambda net, _: seen.append(net.loss(X[20:], y[20:])),
    )  # fmt: skip
    assert history.stopped_by == "early_stopping"
    assert seen == pytest.approx(history.loss, rel=1e-4, abs=1e-7)
    assert net.loss(X[:20], y[:20]) == pytest.approx(min(history.validation_loss), rel=1e-5)


@both
def test_it_needs_no_epochs(optimizer):
    net, X, y = wave()
    assert net.fit(X, y, optimizer=optimizer).settings["validation_rows"] == 60
    assert net.score(X, y) > 0.999


@both
def test_a_callback_may_change_the_weights(optimizer):
    net, X, y = wave()

    def shrink(net, history):
        net.weights[0][...] *= 0.1 if history.epochs == 30 else 1

    losses = net.fit(X, y, epochs=32, optimizer=optimizer, callbacks=shrink).loss
    assert losses[29] < losses[31] < losses[30]


@both
@pytest.mark.parametrize("calls", [1, 7, 20])
def test_ctrl_c_leaves_the_last_accepted_weights(optimizer, calls, monkeypatch):
    net, X, y = wave()
    twin, run, count = copy.copy(net), Stepper.run, itertools.count()

    def interrupted(*arguments, **settings):
        if next(count) == calls:
            raise KeyboardInterrupt
        return run(*arguments, **settings)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "run", interrupted)
        net.fit(X, y, epochs=99, optimizer=optimizer)
    net.fit(X, y, epochs=30 - net.epochs_trained, optimizer=optimizer)
    twin.fit(X, y, epochs=30, optimizer=optimizer)
    assert bits(net) == bits(twin)


@both
def test_it_steps_back_from_an_overflow(optimizer):
    X = np.array([[1000.0], [2000.0], [3000.0]])
    net = fm.MLP(1, [], fm.Poisson(init="zeros"), standardize=False, dtype="float64")
    net.fit(X, [2, 4, 8], epochs=200, optimizer=optimizer)
    np.testing.assert_allclose(net.predict(X), [2, 4, 8], rtol=1e-3)


def test_bfgs_refuses_a_large_network_unless_most_of_it_is_frozen():
    net, X, y = problem([100, 100])
    with pytest.raises(ValueError, match="at most 8,192 parameters.*11,805.*LBFGS"):
        net.fit(X, y, epochs=1, optimizer=fm.BFGS())
    before = bits(net)
    net.fit(X, y, epochs=3, optimizer=fm.BFGS(), freeze="hidden")
    net.fit(X, y, epochs=3, optimizer=fm.BFGS(), freeze=["hidden", "output.bias"])
    assert [name for name, x in bits(net).items() if x != before[name]] == [
        "output.weight",
        "output.bias",
    ]


@both
def test_what_it_cannot_do_is_refused(optimizer):
    net, X, y = problem([5, fm.Dropout(0.5)])
    before = bits(net)
    for name in ("l1", "weight_decay", "clip_norm", "max_norm", "average"):
        with pytest.raises(ValueError, match=f"cannot take {name}"):
            net.fit(X, y, optimizer=optimizer, **{name: 0.5})
    with pytest.raises(ValueError, match="dropout_factor=0"):
        net.fit(X, y, optimizer=optimizer)
    with pytest.raises(ValueError, match="all the rows at once"):
        net.fit([(X, y)], optimizer=optimizer)
    with pytest.raises(ValueError, match="NaN at row 0"):
        net.fit(X * np.nan, y, epochs=1, optimizer=optimizer, dropout_factor=0)
    with pytest.raises(TypeError, match="Use fit"):
        fm.Trainer(net, optimizer)
    assert bits(net) == before


@both
def test_a_file_whose_estimate_does_not_fit_is_refused(optimizer, tmp_path):
    net, X, y = wave()
    net.fit(X, y, epochs=3, optimizer=optimizer)
    net.save(path := tmp_path / "net.safetensors")
    document, arrays = container.ModelFile.read(path)
    document["network"]["optimizer"]["curvature"]["frozen"] = ["output.bias"]
    container.ModelFile(document, arrays).write(path)
    with pytest.raises(fm.ModelFileError, match="curvature"):
        fm.load(path)
