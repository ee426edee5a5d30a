"""Derivatives by the inputs, and training through them, against the reference and JAX."""

import copy
import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, HEADS, LAYERS, MORE_OUTPUTS, OUTPUTS, assert_close, problem
from fusemlp import reference
from fusemlp._engine import highest_order

WANTED = [(), (1,), (0,), (2, 2), (1, 0), (0, 0, 0), (2, 0, 1), (1, 1, 1, 1), (0, 1, 0, 3)]
HIDDEN = LAYERS | {
    "embeddings": EMBEDDINGS,
    "waves": [fm.Scale(), fm.PeriodicEmbedding(4, 5, 7, frequency=0.3), fm.Dense(9, "tanh")],
    "smooth_gates": [fm.Gated(19), fm.Gated(8, "sigmoid", bias=False), fm.Gated(3, "gelu")],
    "smooth_skips": [
        fm.Concat([fm.Dense(5, "tanh"), fm.BatchNorm()]),
        fm.Residual([fm.LayerNorm(), fm.Gated(70), fm.Dense(3, "mish")], shortcut="linear"),
        fm.Residual([fm.Activation("sin")]),
    ],
}
SMOOTH = [fm.Dense(9, "tanh"), fm.Dense(5, "silu")]
LINKED = {x: y for x, y in (OUTPUTS | MORE_OUTPUTS).items() if y.link}


def wanted_of(net):
    order = min(map(highest_order, net._model.layout.stages))
    return [x for x in WANTED if len(x) <= order]


def statistics_of(net):
    return [x for x in net.parameters if x.endswith((".mean", ".variance"))]


def with_codes(name, X):
    if name == "embeddings":
        X[:, -3:] = np.arange(len(X))[:, None] % [3, 40, 1]
    return X


def in_raw_units(output):
    """Returns a network that scales its inputs and targets, its rows, and their units."""
    _, X, y = problem([], output, inputs=4)
    net = fm.MLP(4, SMOOTH, output, seed=0, dtype="float64")
    X = (X + 3) * (units := np.array([1e3, 1e-4, 1, 20]))
    net.fit(X, y if output.location_outputs is None else 1e4 + 300 * y, epochs=1)
    return net, X, units


@pytest.mark.parametrize("name", HIDDEN)
def test_the_reference_matches_differences_of_its_lower_orders(name):
    net, X, _ = problem(HIDDEN[name], fm.Gaussian(2), rows=3, dtype="float64")
    model, X = reference.Network(net), with_codes(name, X.astype(np.float64))
    assert_close(model.derivatives(X, [()])[:, 0], model.linear_outputs(X), "float64")
    for first, *rest in wanted_of(net)[1:]:
        move = 1e-6 * np.eye(X.shape[1])[first]
        above, below = (model.derivatives(X + x, [rest]) for x in (move, -move))
        assert_close(model.derivatives(X, [(first, *rest)]), (above - below) / 2e-6, "float32")


@pytest.mark.parametrize("name", HIDDEN)
def test_every_layer_matches_the_reference(name, engine, dtype):
    net, X, _ = problem(HIDDEN[name], fm.Gaussian(2), rows=21, dtype=dtype)
    X, wanted = with_codes(name, X), wanted_of(net)
    exact = reference.Network(net).derivatives(X, wanted)
    for count in {1, 2, 5, len(wanted)}:
        found = net.derivatives(X, wanted[:count])
        for place in range(found.shape[1]):
            assert_close(found[:, place], exact[:, place], dtype, slack=10)


@pytest.mark.parametrize("name", HIDDEN)
def test_backward_gives_the_slopes_of_the_reference(name, engine):
    net, X, _ = problem(HIDDEN[name], fm.Gaussian(2), rows=5, dtype="float64")
    if any(x.kind == "dropout" for x in net._model.layout.stages):
        pytest.skip("The masks of training have a test of their own.")
    X, wanted = with_codes(name, X.astype(np.float64)), wanted_of(net)
    rng, model = np.random.default_rng(0), reference.Network(net)
    trainer = fm.Trainer(net, fm.SGD(1e-6), freeze=statistics_of(net))
    seeds = rng.normal(size=trainer.forward(X, derivatives=wanted).shape)
    by_input = trainer.backward(seeds)
    trainer.update()

    def slope(arrays, directions):
        sums = []
        for step in (1e-7, -2e-7, 1e-7):
            for array, direction in zip(arrays, directions, strict=True):
                array += step * direction
            sums.append((model.derivatives(X, wanted) * seeds).sum() if step < 0 or not sums else 0)
        return pytest.approx((sums[0] - sums[1]) / 2e-7, rel=1e-5, abs=1e-5)

    names = [x for x, rate in model.rate_factors.items() if rate and x not in statistics_of(net)]
    directions = [rng.normal(size=model.parameters[x].shape) for x in names]
    gradients = [(model.parameters[x] - net.parameters[x]) / model.rate_factors[x] for x in names]
    found = sum((1e6 * x * y).sum() for x, y in zip(gradients, directions, strict=True))
    assert found == slope([model.parameters[x] for x in names], directions)
    direction = rng.normal(size=X.shape) * (np.arange(X.shape[1]) < 8)
    assert (by_input * direction).sum() == slope([X], [direction])


@pytest.mark.parametrize("name", [*HIDDEN, "grids"])
def test_parameter_jacobian_matches_the_gradients_of_the_reference(name, engine, dtype):
    net, X, _ = problem(HIDDEN.get(name, GRIDS), fm.Gaussian(2), rows=70, dtype=dtype)
    X, model = with_codes(name, X), reference.Network(net)
    names = [x for x, rate in model.rate_factors.items() if rate and x not in statistics_of(net)]
    found = net.parameter_jacobian(X)
    for row, output in ((0, 1), (69, 0)):
        own = X[row : row + 1]
        gradients = model.gradients(own, model.linear_outputs(own) - np.eye(2)[output])
        exact = np.concatenate([gradients[x].ravel() for x in names])
        assert_close(found[row, output], exact, dtype)


@pytest.mark.parametrize("name", LINKED)
def test_every_output_gives_the_derivatives_of_its_predictions_in_raw_units(name):
    net, X, units = in_raw_units(LINKED[name])
    found = net.derivatives(X, WANTED)
    predict = net.predict_proba if net.output.is_classifier else net.predict
    assert_close(found[:, 0], predict(X).reshape(len(X), -1), "float64")
    assert_close(found[:, 1] * units[1], net.jacobian(X)[..., 1] * units[1], "float64")
    exact = reference.Network(net).derivatives(X, WANTED)
    for place, inputs in enumerate(WANTED):
        unit = units[list(inputs)].prod()
        assert_close(found[:, place] * unit, exact[:, place] * unit, "float64")


@pytest.mark.parametrize("output", ["gaussian", "categorical", "poisson"])
def test_a_step_on_derivatives_in_raw_units_follows_the_parameter_jacobian(output):
    net, X, _ = in_raw_units(OUTPUTS[output])
    trainer, before = fm.Trainer(net, fm.SGD(1e-9)), net.state_dict()
    seeds = np.random.default_rng(0).normal(size=trainer.forward(X, derivatives=[()]).shape)
    exact = np.einsum("ro,rop->p", seeds[:, 0], net.parameter_jacobian(X))
    by_input = np.einsum("ro,roi->ri", seeds[:, 0], net.jacobian(X))
    assert_close(trainer.backward(seeds), by_input, "float64")
    trainer.update()
    step = np.concatenate([(before[x] - y).ravel() for x, y in net.parameters.items()])
    assert_close(step / np.linalg.norm(step), exact / np.linalg.norm(exact), "float32")


def test_heads_give_and_take_dicts():
    heads = {x: y for x, y in HEADS.items() if y.link}
    net = fm.MLP(4, SMOOTH, heads, seed=0, dtype="float64")
    X = np.random.default_rng(0).normal(size=(9, 4))
    found, exact = net.derivatives(X, WANTED), reference.Network(net).derivatives(X, WANTED)
    for name in heads:
        assert_close(found[name], exact[name], "float64")
    trainer = fm.Trainer(net)
    values = trainer.forward(X, derivatives=[()])
    by_input = trainer.backward(dict.fromkeys(heads) | {"poisson": values["poisson"] * 0 + 1})
    assert_close(by_input, net.jacobian(X)["poisson"].sum(axis=1), "float64")


def test_derivatives_and_their_gradient_match_jax():
    jax = pytest.importorskip("jax")
    hidden = [fm.Dense(9, "tanh"), fm.LayerNorm(), fm.Gated(5, "gelu")]
    net, X, _ = problem(hidden, fm.Gaussian(), rows=4, inputs=2, dtype="float64")

    def value(own, x):
        x = jax.numpy.tanh(x @ own["hidden.0.weight"] + own["hidden.0.bias"])
        x = (x - x.mean()) / (x.var() + 1e-5) ** 0.5 * own["hidden.1.gain"] + own["hidden.1.shift"]
        x = x @ own["hidden.2.weight"] + own["hidden.2.bias"]
        x = jax.nn.gelu(x[:5], approximate=False) * x[5:]
        return (x @ own["output.weight"] + own["output.bias"])[0]

    def mixed(own):
        tensor = jax.jacfwd(jax.jacfwd(jax.jacfwd(value, 1), 1), 1)
        found = jax.vmap(tensor, (None, 0))(own, X.astype(np.float64))[:, 0, 1, 1]
        return (found**2).sum() / 2, found

    with jax.enable_x64(True):
        gradients, exact = jax.jit(jax.grad(mixed, has_aux=True))(before := net.state_dict())
    trainer = fm.Trainer(net, fm.SGD(1e-3))
    found = trainer.forward(X, derivatives=[(0, 1, 1)])
    assert_close(found[:, 0, 0], np.asarray(exact), "float64")
    trainer.backward(found)
    trainer.update()
    for name, gradient in gradients.items():
        assert_close(net.parameters[name], before[name] - 1e-3 * np.asarray(gradient), "float64")


def test_a_point_has_one_dropout_mask_for_all_its_derivatives():
    net, X, _ = problem([SMOOTH[0], fm.Dropout(0.5), SMOOTH[1]], fm.Gaussian(), dtype="float64")

    def forward(X):
        return fm.Trainer(copy.copy(net)).forward(X, derivatives=[(), (0,)])

    move = 1e-6 * np.eye(11)[0]
    assert_close(forward(X)[:, 1], (forward(X + move) - forward(X - move))[:, 0] / 2e-6, "float32")
    assert not np.allclose(forward(X), net.derivatives(X, [(), (0,)]))


@pytest.mark.parametrize("rows", [3, 700])
@pytest.mark.parametrize("units", [20, 130])
def test_steps_have_the_same_bits_at_any_thread_count(rows, units, engine):
    results = set()
    for threads in (1, 2, 5):
        hidden = [fm.Dense(units, "tanh"), fm.LayerNorm(), fm.Gated(units)]
        net, X, _ = problem(hidden, fm.Gaussian(), rows=rows, inputs=3, threads=threads)
        trainer = fm.Trainer(net)
        for _ in range(2):
            by_input = trainer.backward(trainer.forward(X, derivatives=[(0, 0), (1,), (1, 2)]))
            trainer.update()
        arrays = by_input, net.derivatives(X, [(0, 1)]), net.parameter_jacobian(X[:99])
        results.add(b"".join(x.tobytes() for x in arrays))
    assert len(results) == 1


def test_passes_with_and_without_derivatives_add_up_to_one_update():
    net, X, _ = problem(SMOOTH, fm.Gaussian(), dtype="float64")
    twin = copy.copy(net)
    trainer, other = fm.Trainer(net, fm.SGD(0.01)), fm.Trainer(twin, fm.SGD(0.01))
    for _ in range(3):
        slopes, values = trainer.forward(X, derivatives=[(0,)]), trainer.forward(X)
        with pytest.raises(RuntimeError, match="more than once"):
            trainer.backward(slopes)
        trainer.backward(slopes[..., 0], of=slopes)
        trainer.backward(values, of=values)
        trainer.update()
        other.backward(other.forward(X, derivatives=[(), (0,)]))
        other.update()
    assert_close(net.predict(X), twin.predict(X), "float64")


def test_any_form_of_the_rows_and_of_the_list_gives_the_same_result():
    net, X, y = problem(SMOOTH, fm.Gaussian(), inputs=3, density=0.5)
    frame = pd.DataFrame(X, columns=["x", "y", "t"])
    net.fit(frame, y, epochs=1)
    exact = net.derivatives(X, [(0, 2), (1,)])
    for rows, wanted in itertools.product(
        (frame[["t", "x", "y"]], scipy.sparse.csr_array(X), X.tolist(), np.asfortranarray(X)),
        ([("t", "x"), ["y"]], (np.array([2, 0]), range(1, 2))),
    ):
        np.testing.assert_array_equal(net.derivatives(rows, wanted), exact)


@pytest.mark.parametrize(
    ("hidden", "output", "wanted", "message"),
    [
        ([SMOOTH[0], 7], None, [(0, 0)], r"hidden\.1, Dense.*order 2, since relu"),
        ([fm.Residual([fm.Maxout(11)])], None, [(0, 1)], r"hidden\.0, Residual.*maxout"),
        ([fm.Dense(3, "elu")], None, [(0, 0, 0)], "order 3, since elu"),
        ([fm.Dense(3, fm.ELU(0.5))], None, [(0, 0)], "order 2, since elu"),
        ([fm.Gated(3, "relu")], None, [(0, 0)], "relu"),
        ([fm.PiecewiseEmbedding(2)], None, [(0, 0)], "PiecewiseEmbedding"),
        ([fm.GridEmbedding(2)], None, [(0,)], "GridEmbedding"),
        (SMOOTH, fm.Mixture(2), [()], "Mixture"),
        (SMOOTH, fm.Quantile(), [()], "Quantile"),
        (SMOOTH, None, [(0,) * 5], "order 5, and the limit is 4"),
        (SMOOTH, None, [(11,)], "at most 10"),
        (SMOOTH, None, [(-1,)], "at least 0"),
        (SMOOTH, None, [("x",)], "whole number"),
        (SMOOTH, None, (0, 0), "list of tuples"),
        (SMOOTH, None, [], "list of tuples"),
    ],
)
def test_what_cannot_be_given_is_refused_by_name(hidden, output, wanted, message):
    net, X, _ = problem(hidden, output)
    for call in (net.derivatives, fm.Trainer(net).forward):
        with pytest.raises((ValueError, TypeError), match=message):
            call(X, derivatives=wanted)


def test_bad_rows_gradients_and_batch_statistics_are_refused():
    net, X, _ = problem([fm.BatchNorm(), *SMOOTH], fm.Gaussian())
    with pytest.raises(ValueError, match=r"BatchNorm in hidden\.0"):
        fm.Trainer(net).forward(X, derivatives=[(0,)])
    trainer = fm.Trainer(net, freeze="hidden.0")
    found = trainer.forward(X, derivatives=[(), (0,)])
    with pytest.raises(ValueError, match=r"\(37, 2, 1\), not \(37, 1, 2\)"):
        trainer.backward(found.swapaxes(1, 2))
    with pytest.raises(ValueError, match="d_outputs has a NaN"):
        trainer.backward(found * np.nan)
    X[3, 4] = np.nan
    with pytest.raises(ValueError, match="NaN at row 3, column 4"):
        net.derivatives(X, [(0,)])


def test_lazy_adam_moves_only_the_inputs_that_occur_or_are_differentiated_by():
    net = fm.MLP(4, [fm.Dense(17, "tanh")], fm.Gaussian(), seed=0)
    trainer, before = fm.Trainer(net, fm.Adam(lazy=True), weight_decay=0.1), net.weights[0].copy()
    trainer.backward(trainer.forward(scipy.sparse.eye(1, 4), derivatives=[(2,)]))
    trainer.update()
    assert (net.weights[0] != before).any(axis=1).tolist() == [True, False, True, False]
