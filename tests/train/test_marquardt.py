"""Levenberg-Marquardt: its linear algebra against NumPy's, and its fits against other methods'."""

import copy
import dataclasses
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fusemlp as fm
from cases import EMBEDDINGS, HEADS, MORE_OUTPUTS, OUTPUTS, assert_close, bits, problem, targets_for
from fusemlp import reference
from fusemlp._engine import Curvature, MarquardtState
from fusemlp._train import MarquardtSolver, terms_of
from fusemlp._train.marquardt import has_curvature, jacobian, solver
from fusemlp._train.marquardt.cholesky import padded_zeros

LM, BAYESIAN = fm.LevenbergMarquardt(), fm.LevenbergMarquardt(bayesian=True)
SMOOTH = [fm.Dense(7, "tanh")]
CURVED = {x: y for x, y in (OUTPUTS | MORE_OUTPUTS).items() if has_curvature(y)}
SMALL = {x: y for x, y in CURVED.items() if 0 < y.width < 10 and x != "one_class"}


def wave(rows, noise=0.0, inputs=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1.7, 1.7, (rows, inputs))
    return X, np.sin(X[:, 0]) * (2 + X[:, 1]) + noise * rng.normal(size=rows)


def smooth_net(inputs=2, units=12, output=fm.Gaussian(), **settings):
    settings = {"seed": 0, "dtype": "float64"} | settings
    return fm.MLP(inputs, [fm.Dense(units, "tanh")], output, **settings)


def packed(arrays):
    return np.concatenate([x.ravel() for x in arrays.values()])


@pytest.fixture(params=["stored", "in_blocks"])
def storage(request, monkeypatch):
    if request.param == "in_blocks":
        monkeypatch.setattr(jacobian, "_room_for", lambda *_: 0)
        monkeypatch.setattr(jacobian, "_BLOCK_BYTES", 0)
        monkeypatch.setattr(jacobian, "_PANEL_ROWS", 16)


@pytest.mark.parametrize("shape", [(1, 1), (5, 23), (129, 25), (300, 97), (49, 260)])
@pytest.mark.parametrize("of_rows", [False, True])
def test_gram_matrices_match_numpy_at_any_thread_count(shape, of_rows, engine):
    rng, results = np.random.default_rng(0), set()
    left, right = padded_zeros(*shape), padded_zeros(*shape)
    left[...], right[...] = rng.normal(size=(2, *shape))
    scales = rng.random(shape[of_rows])
    a, b = (x * scales if of_rows else x.T * scales for x in (left, right))
    for threads in (1, 3):
        model = smooth_net(threads=threads)._model.runtime.native_model
        own, mixed = padded_zeros(len(a), len(a)), padded_zeros(len(a), len(a))
        mixed += 1
        engine.add_gram(model, left, left, of_rows, scales, own)
        engine.add_gram(model, left, right, of_rows, scales, mixed)
        assert_close(np.triu(own), np.triu(a @ a.T), "float64")
        assert_close(mixed, 1 + a @ b.T, "float64")
        results.add(np.triu(own).tobytes() + mixed.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("name", CURVED)
def test_residuals_and_their_jacobian_give_the_gradient_of_the_reference(name):
    net, X, y = problem(SMOOTH, CURVED[name], rows=9, inputs=3, dtype="float64")
    weights, model = np.arange(9) % 4, net._model
    terms = terms_of(model, model.runtime.dataset(X, y, weights))
    solver = MarquardtSolver(model, terms, Curvature(()), 0.0, False, np.zeros(0))
    solver._linearize()
    exact, factor = reference.Network(net), net.output.engine_cost.factor
    if name != "stretched":  # whose targets count equally in training, and not in the loss
        assert_close(solver.cost * factor, exact.loss(X, y, weights), "float64")
        found = solver._jacobian.transposed_times(solver._residuals) * factor
        gradients = exact.gradients(X, y, weights)
        assert_close(found, packed({x: gradients[x] for x in net.parameters}), "float64")
    assert solver.step() == (name != "one_class")


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("rows", [3, 200])
def test_a_linear_model_reaches_the_optimum_of_bfgs_in_a_few_steps(name, rows):
    net, X, y = problem([], SMALL[name], rows=rows, inputs=4, dtype="float64")
    if rows == 3 and (net.output.is_classifier or "scale" in name):
        pytest.skip("A bias has no optimum on so few rows.")
    twin = copy.copy(net)
    found = net.fit(X, y, optimizer=LM, epochs=60 if "scale" in name else 25, l2=0.05)
    exact = twin.fit(X, y, optimizer=fm.BFGS(), epochs=300, l2=0.05)
    assert found.loss[-1] == pytest.approx(exact.loss[-1], rel=1e-4)
    assert found.loss[-1] == pytest.approx(net.loss(X, y), rel=1e-9)


@pytest.mark.parametrize("rows", [20, 90])
@pytest.mark.parametrize("l2", [0, 0.01])
def test_a_step_is_the_damped_one_with_its_acceleration(rows, l2, storage, engine):
    (X, y), net = wave(rows), smooth_net(standardize=False)
    net.fit(X, y, optimizer=LM, epochs=10)
    state = net._model.state  # A large damping makes the step short enough to be accelerated.
    curvature = state.curvature._replace(marquardt=MarquardtState(damping := 0.5))
    net._model.state = state._replace(curvature=curvature)
    model, start = reference.Network(net), packed(net.parameters)
    slopes = net.parameter_jacobian(X)[:, 0]
    penalties = 2 * l2 * packed({x: y * 0 + (y.ndim == 2) for x, y in net.parameters.items()})

    def residuals(point):
        ends = np.cumsum([x.size for x in model.parameters.values()])
        for array, values in zip(model.parameters.values(), np.split(point, ends), strict=False):
            array.flat = values
        return model.linear_outputs(X)[:, 0] - y

    assert net.fit(X, y, optimizer=LM, epochs=1, l2=l2).learning_rate[0] < damping
    matrix = slopes.T @ slopes / rows + np.diag(penalties + damping)
    step = -np.linalg.solve(matrix, slopes.T @ residuals(start) / rows + penalties * start)
    bend = ((residuals(start + 0.1 * step) - residuals(start)) / 0.1 - slopes @ step) / 0.05
    step -= np.linalg.solve(matrix, slopes.T @ bend / rows) / 2
    assert_close(packed(net.parameters) - start, step, "float64", slack=100)


@pytest.mark.parametrize("rows", [20, 90])
def test_the_posterior_is_that_of_laplace(rows, storage):
    X, y = wave(rows, noise=0.1)
    net = smooth_net(output=fm.Gaussian(2), standardize=False)
    y = np.column_stack([y, wave(rows, noise=0.01)[1]])
    solver = fm.LeastSquares(net, [fm.Observations(X, y)], bayesian=True)
    for _ in range(30):
        solver.step()
    posterior, state = solver.posterior(), net._model.state.curvature.marquardt
    precisions = np.repeat(state.precisions, [12, 12, 12, 24, 2])
    slopes = (net.parameter_jacobian(X) / posterior.noise[:, None]).reshape(2 * rows, -1)
    hessian = slopes.T @ slopes + np.diag(precisions)
    covariance, root = np.linalg.inv(hessian), posterior.covariance_root
    assert_close(root @ root.T, covariance, "float32")
    assert_close(posterior.leverages, np.diag(slopes @ covariance @ slopes.T), "float32")
    assert posterior.effective_parameters == pytest.approx(posterior.leverages.sum())
    squares = (((net.predict(X) - y) / posterior.noise) ** 2).sum()
    squares += precisions @ packed(net.parameters) ** 2
    logs = np.linalg.slogdet(hessian)[1] - np.log(precisions).sum()
    logs += rows * np.log(2 * np.pi * posterior.noise**2).sum()
    assert posterior.log_evidence == pytest.approx(-(squares + logs) / 2)


def test_the_evidence_finds_the_noise_and_ignores_idle_inputs():
    X, y = wave(150, noise=0.1, inputs=5)
    rows, truth = wave(500, inputs=5, seed=1)
    errors = []
    for optimizer in (LM, BAYESIAN):
        net = smooth_net(5, standardize=False)
        history = net.fit(X, y, optimizer=optimizer, epochs=80)
        errors.append(np.std(net.predict(rows) - truth))
    assert history.settings["validation_rows"] == 0
    assert errors[1] < min(0.06, errors[0] / 2)
    assert net._model.state.curvature.marquardt.variances[0] ** 0.5 == pytest.approx(0.1, rel=0.2)
    sizes = np.linalg.norm(net.weights[0], axis=1)
    assert np.median(sizes[2:]) < 0.1 * sizes[:2].min()


@pytest.mark.parametrize("optimizer", [LM, BAYESIAN])
def test_a_smooth_function_in_raw_units_is_fitted_closely(optimizer, dtype):
    (X, y), (rows, truth) = wave(200), wave(200, seed=1)
    net = smooth_net(dtype=dtype)
    net.fit(1e5 + 1e3 * X, 7 + 1e-4 * y, optimizer=optimizer, epochs=150)
    assert np.std((net.predict(1e5 + 1e3 * rows) - 7) / 1e-4 - truth) < 1e-3


@pytest.mark.parametrize("optimizer", [LM, BAYESIAN])
@pytest.mark.parametrize("rows", [20, 90])
def test_a_fit_resumes_to_the_bit_at_any_thread_count(optimizer, rows, dtype, engine, tmp_path):
    X, y = wave(rows, noise=0.05)
    whole, first = smooth_net(dtype=dtype, threads=1), smooth_net(dtype=dtype, threads=3)
    whole.fit(X, y, optimizer=optimizer, epochs=19)
    first.fit(X, y, optimizer=optimizer, epochs=12)
    first.save(tmp_path / "net")
    for net in (fm.load(tmp_path / "net"), pickle.loads(pickle.dumps(first)), first):
        net.fit(X, y, optimizer=optimizer, epochs=7)
        assert bits(net) == bits(whole)
        assert net.steps_trained == net.epochs_trained == 19


def test_weights_count_as_repeated_rows_and_sparse_rows_as_dense():
    X, y = wave(60, noise=0.1)
    counts, nets = np.arange(60) % 3, [smooth_net(standardize=False) for _ in range(2)]
    settings = {"optimizer": LM, "epochs": 5, "l2": 1e-3}
    nets[0].fit(scipy.sparse.csr_array(X), y, sample_weight=counts, **settings)
    nets[1].fit(X.repeat(counts, axis=0), y.repeat(counts), **settings)
    assert_close(nets[0].predict(X), nets[1].predict(X), "float64", slack=1e3)


def test_heads_with_missing_targets_reach_the_optimum_of_bfgs():
    heads = {x: y for x, y in HEADS.items() if has_curvature(y) and x != "learned_scale"}
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    y = {x: targets_for(head, 150, rng).astype(float) for x, head in heads.items()}
    for values in y.values():
        values[rng.random(150) < 0.2] = np.nan
    nets = [fm.MLP(3, [], heads, seed=0, dtype="float64") for _ in range(2)]
    found = nets[0].fit(X, y | {"huber": None}, optimizer=LM, epochs=20, l2=0.01)
    exact = nets[1].fit(X, y | {"huber": None}, optimizer=fm.BFGS(), epochs=300, l2=0.01)
    assert found.loss[-1] == pytest.approx(exact.loss[-1], rel=1e-6)


def test_frozen_and_fixed_parameters_stay_and_the_others_train():
    net, X, y = problem(EMBEDDINGS, fm.Gaussian(), dtype="float64")
    X[:, -3:] = np.arange(len(X))[:, None] % [3, 40, 1]
    before, loss = bits(net), net.loss(X, y)
    net.fit(X, y, optimizer=LM, epochs=8, freeze=["output", "hidden.3"])
    kept = {x for x, own in bits(net).items() if own == before[x]}
    assert kept == {"output.weight", "output.bias", "hidden.3.scale"} | {
        "hidden.1.rate",
        "hidden.1.offset",
    }
    assert net.loss(X, y) < loss / 2


def test_validation_stops_it_and_a_callback_may_edit_the_weights():
    X, y = wave(60, noise=0.5)
    history = smooth_net(units=30).fit(X, y, optimizer=LM)
    assert history.settings["validation_rows"] > 0
    assert history.best_epoch == np.argmin(history.validation_loss)

    def reset(net, history):
        net.biases[-1][:] += 50 * (history.epochs == 3)

    losses = smooth_net().fit(X, y, optimizer=LM, epochs=12, callbacks=[reset]).loss
    assert losses[3] > losses[2]
    assert losses[-1] < losses[3]


def test_a_converged_fit_goes_on_with_new_data():
    X, y = wave(15)
    net = smooth_net()
    assert net.fit(X, y, optimizer=LM, epochs=200).stopped_by == "converged"
    net.fit(X, -y, optimizer=LM, epochs=200)
    assert net.loss(X, -y) < 1e-20


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize("rows", [400, 90])
def test_corrections_lower_the_error_of_as_many_steps(rows, monkeypatch):
    def error(corrections):
        monkeypatch.setattr(solver, "_MOST_CORRECTIONS", corrections)
        X, y = wave(rows)
        nets = [smooth_net(units=25, seed=seed) for seed in range(3)]
        return np.mean([np.log(x.fit(X, y, optimizer=LM, epochs=35).loss[-1]) for x in nets])

    monkeypatch.setattr(solver, "_PARAMETERS_FOR_A_CORRECTION", 10)
    assert error(8) < error(0) - np.log(2)


@pytest.mark.parametrize(("rows", "units"), [(60_000, 75), (80, 20_000)])
def test_memory_does_not_grow_with_the_product_of_rows_and_parameters(rows, units, monkeypatch):
    monkeypatch.setattr(jacobian, "_KEPT_BYTES", 2**24)
    (X, y), net = wave(rows), smooth_net(units=units)
    net.fit(X[:9], y[:9], optimizer=LM, epochs=1)
    tracemalloc.start()
    net.fit(X, y, optimizer=LM, epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * rows * 4 * units / 2


@pytest.mark.parametrize(
    ("hidden", "output", "settings", "message"),
    [
        (SMOOTH, fm.Laplace(), {}, "Laplace has no Gauss-Newton form"),
        (SMOOTH, fm.Mixture(2), {}, "Mixture has no"),
        (SMOOTH, OUTPUTS["custom"], {}, "CustomCost has no"),
        (SMOOTH, fm.Gaussian(), {"optimizer": BAYESIAN, "l2": 0.1}, "Leave l2 out"),
        (SMOOTH, fm.Gaussian(), {"l1": 0.1}, "cannot take l1"),
        (SMOOTH, fm.Gaussian(), {"precision": "int16"}, "precision"),
        ([fm.BatchNorm()], fm.Gaussian(), {}, "BatchNorm"),
        ([fm.Dropout(0.1)], fm.Gaussian(), {}, "dropout"),
        ([90, 90], fm.Gaussian(250), {}, "at most 8,192 parameters or else 8,192 residuals"),
    ],
)
def test_what_it_cannot_do_is_refused_and_changes_nothing(hidden, output, settings, message):
    net, X, y = problem(hidden, output)
    before = bits(net)
    with pytest.raises(ValueError, match=message):
        net.fit(X, y, **{"optimizer": LM, "epochs": 1} | settings)
    assert bits(net) == before
    with pytest.raises(TypeError, match="LevenbergMarquardt needs all the rows"):
        fm.Trainer(net, LM)


def oscillator(net, times):
    """Returns the terms of u'' + k u = 0 with u(0) = 0 and u(1) = sin(2), for an unknown k."""

    def slopes(values, constants):
        return np.broadcast_to([[constants[0]], [1.0]], values.shape), values[:, 0]

    def function(values, constants):
        return values[:, 1, 0] + constants[0] * values[:, 0, 0]

    seen = np.array([[0], [0.5], [1]])
    return [
        fm.Residuals(times, function, slopes, derivatives=[(), (0, 0)], weight=0.1),
        fm.Observations(seen, np.sin(2 * seen)),
    ]


def test_residuals_solve_an_equation_and_find_its_constant(storage):
    net, times = smooth_net(1), np.linspace(0, 1, 50)[:, None]
    scaling = {"scaling.input_shift": [0.5], "scaling.input_scale": [0.3]}
    net.load_state_dict(net.state_dict() | scaling)
    solver = fm.LeastSquares(net, oscillator(net, times), constants=[1.0])
    for _ in range(100):
        solver.step()
    assert solver.constants[0] == pytest.approx(4, rel=1e-4)
    assert abs(net.predict(times) - np.sin(2 * times[:, 0])).max() < 1e-5
    assert solver.cost < 1e-8
    net.biases[-1][:] += 1
    assert solver.cost > 0.1


def test_a_residual_may_compare_several_points(engine):
    (X, _), net, signs = wave(30), smooth_net(), np.array([1, -1])[:, None, None]
    pairs = fm.Residuals(
        np.stack([X, -X], axis=1),
        lambda values, _: (values * signs).sum(axis=(1, 2, 3)),
        lambda values, _: np.broadcast_to(signs, values.shape),
        weight=4,
    )
    solver = fm.LeastSquares(net, [pairs])
    slopes = (net.parameter_jacobian(X) - net.parameter_jacobian(-X))[:, 0]
    assert_close(solver.sensitivities()[0], 2 * np.linalg.norm(slopes, axis=1), "float64")
    assert solver.cost == pytest.approx(2 * np.mean((net.predict(X) - net.predict(-X)) ** 2))


@pytest.mark.parametrize(
    ("function", "slopes", "message"),
    [
        (lambda v, _: v, lambda v, _: v, r"returns must have the shape \(9,\), not \(9, 1, 1\)"),
        (lambda v, _: v[:, 0, 0], lambda v, _: v[:, 0], r"values must have the shape \(9, 1, 1\)"),
        (lambda v, _: v[:, 0, 0] * np.nan, lambda v, _: v, "NaN or infinite"),
        (lambda v, _: v[:, 0, 0], lambda v, _: v * np.nan, "NaN or infinite"),
    ],
)
def test_bad_residuals_are_refused_and_change_nothing(function, slopes, message):
    net = smooth_net()
    before = bits(net)
    with pytest.raises(ValueError, match=message):
        fm.LeastSquares(net, [fm.Residuals(wave(9)[0], function, slopes)]).step()
    assert bits(net) == before


@pytest.mark.parametrize(
    ("output", "transform"),
    [
        (fm.Bounded(), np.tanh),
        (fm.Huber(), np.asarray),
        (fm.Tweedie(), lambda y: 1e-6 * np.exp(y)),
        (fm.Poisson(), lambda y: 1e-3 * np.exp(y)),
    ],
)
def test_the_evidence_finds_the_size_of_the_noise_under_other_costs(output, transform):
    (X, y), (rows, truth) = wave(100, noise=0.05), wave(300, seed=1)
    net = smooth_net(units=6, output=output)
    net.fit(X, transform(y / 3), optimizer=BAYESIAN, epochs=80)
    assert net.score(rows, transform(truth / 3)) > 0.98


def test_a_pattern_that_first_looks_like_noise_is_found_by_a_second_start():
    x = np.linspace(-1, 1, 80)[:, None]
    noise = np.random.default_rng(0).normal(size=80)
    net = smooth_net(1, units=10)
    net.fit(x, np.sin(10 * x[:, 0]) + 0.05 * noise, optimizer=BAYESIAN, epochs=60)
    assert net.score(x, np.sin(10 * x[:, 0])) > 0.98
    net = smooth_net(1, units=10)
    net.fit(x, noise, optimizer=BAYESIAN, epochs=60)
    assert net._model.state.curvature.marquardt.has_restarted
    assert np.std(net.predict(x)) < 0.2


def test_a_bayesian_fit_on_new_data_wakes_the_inputs_that_the_last_one_ignored():
    (X, _), net = wave(80), smooth_net(units=6)
    for y in (np.sin(X[:, 0]), np.sin(X[:, 0]) + X[:, 1] ** 2):
        net.fit(X, y, optimizer=BAYESIAN, epochs=60)
    assert net.score(X, y) > 0.999


@pytest.mark.parametrize("name", ["values", "constants"])
def test_slopes_that_are_not_the_functions_are_refused(name):
    net, times = smooth_net(1), np.linspace(0, 1, 9)[:, None]
    term = oscillator(net, times)[0]

    def slopes(values, constants):
        by_values, by_constants = term.slopes(values, constants)
        return [-by_values, by_constants] if name == "values" else by_values

    with pytest.raises(ValueError, match=f"by the {name} are not those"):
        fm.LeastSquares(net, [dataclasses.replace(term, slopes=slopes)], constants=[1.0])


def test_loops_of_your_own_match_frames_by_label():
    X, y = wave(40)
    frame, nets = pd.DataFrame(X, columns=["a", "b"]), [smooth_net() for _ in range(4)]
    for net, second in ((nets[0], frame), (nets[1], frame[["b", "a"]])):
        fm.LeastSquares(net, [fm.Observations(frame, y), fm.Observations(second, y)]).step()
    assert bits(nets[0]) == bits(nets[1])
    fm.Trainer(nets[2]).step(frame, y)
    fm.Trainer(nets[3:]).step(frame, [y])
    assert {x.columns for x in nets} == {("a", "b")}


@pytest.mark.parametrize("rows", [6, 40])
def test_leverages_are_the_diagonal_of_the_penalised_hat_matrix(rows):
    X = np.sin(np.arange(2.0 * rows)).reshape(rows, 2)
    net = fm.MLP(2, [fm.Dense(3, "tanh")], fm.Gaussian(), seed=0, dtype="float64")
    solver = fm.LeastSquares(net, [fm.Observations(x, x[:, 0]) for x in (X[:2], X[2:])])
    slopes, found = solver.jacobian(), solver.leverages(penalty=0.01)
    hat = slopes @ np.linalg.solve(slopes.T @ slopes + 0.01 * np.eye(slopes.shape[1]), slopes.T)
    assert [len(x) for x in found] == [2, rows - 2]
    np.testing.assert_allclose(np.concatenate(found), np.diag(hat), atol=1e-10)
    assert solver.step()
    with pytest.raises(ValueError, match="penalty"):
        solver.leverages(-1)
