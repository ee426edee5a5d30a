"""A model scales raw data itself, and every public number stays in the user's units."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import fusemlp as fm
from cases import OUTPUTS, assert_all_close, assert_close, bits, onnx_session, problem
from checks import assert_gradients_match_differences
from fusemlp import reference
from isolation import memory_of

REAL = ["gaussian", "many_gaussians", "learned_scale", "laplace", "huber", "mixture", "quantile"]


def raw(rows=300, outputs=1, seed=0, offset=1.7e9):
    """A time, a tiny dose, a price that is often zero, a flag and a constant."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, 3))
    price = np.where(z[:, 2] > 0, 5e4 * z[:, 2], 0)
    time = offset + (300 * z[:, 0]).round()
    X = np.column_stack([time, 1e-7 * z[:, 1], price, z[:, 2] > 1, np.full(rows, 40)])
    signal = z[:, :1] + z[:, 1:2] + 0.1 * rng.normal(size=(rows, outputs))
    return X, np.squeeze((signal + 30) * np.resize([200, 0.004, 1], outputs))


def fitted(output=None, hidden=(9,), offset=1.7e9, **settings):
    output = output or fm.Gaussian()
    X, y = raw(outputs=output.outputs, offset=offset)
    net = fm.MLP(5, hidden, output, seed=0, **settings)
    net.fit(X, y, epochs=3, optimizer=fm.Adam(0.01))
    return net, X, y


@pytest.mark.parametrize("name", REAL)
def test_the_engine_matches_the_reference_in_the_users_units(name, engine, dtype):
    net, X, y = fitted(OUTPUTS[name], [fm.Dense(9, "tanh")], dtype=dtype)
    model = reference.Network(net)
    assert_close(net.linear_outputs(X), model.linear_outputs(X), dtype)
    assert_close(net.loss(X, y), model.loss(X, y), dtype)
    gradients = net.gradients(X, y)
    assert_close(gradients.objective, model.loss(X, y), dtype)
    assert_all_close(gradients.parameters, model.gradients(X, y), dtype, 10)
    scale = net.state_dict()["scaling.input_scale"]
    assert_close(net.input_gradients(X, y) * scale, model.input_gradients(X, y) * scale, dtype, 10)
    still = net.fit(X, y, epochs=1, optimizer=fm.SGD(1e-30), validation=(X, y))
    assert_close(still.loss + still.validation_loss, [model.loss(X, y)] * 2, dtype)


@pytest.mark.parametrize("name", ["gaussian", "learned_scale", "mixture", "quantile"])
def test_the_reference_matches_finite_differences(name):
    _, X, y = problem(output=OUTPUTS[name])
    X, y = 3 * X + 7, y * np.resize([3, 0.5], y.shape[1]) + 9
    net = fm.MLP(11, [fm.Dense(9, "tanh")], OUTPUTS[name], seed=0)
    net.fit(X, y, epochs=1)
    assert {"scaling.input_shift", "scaling.target_shift"} <= net.state_dict().keys()
    assert_gradients_match_differences(net, X, y)


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.uint8, np.int64])
@pytest.mark.parametrize("columns", [3, 16, 531])
def test_it_is_the_same_as_training_on_scaled_copies(kind, columns, engine, dtype):
    rng = np.random.default_rng(0)
    X, y = rng.integers(1, 256, (70, columns)).astype(kind), rng.normal(500, 80, 70)
    net = fm.MLP(columns, [9], fm.Gaussian(), seed=0, dtype=dtype, threads=2)
    twin = fm.MLP(columns, [9], fm.Gaussian(), seed=0, dtype=dtype, standardize=False)
    net.fit(X, y, epochs=2, batch_size=16)
    state = {name.removeprefix("scaling."): x for name, x in net.state_dict().items()}
    np.testing.assert_allclose(state["input_scale"], X.astype(float).std(axis=0), rtol=1e-5)
    scaled = (X - state["input_shift"]) * (1 / state["input_scale"])
    twin.fit(scaled, (y - state["target_shift"]) / state["target_scale"], epochs=2, batch_size=16)
    assert bits(net) == bits(twin)
    wanted = twin.predict(scaled) * state["target_scale"] + state["target_shift"]
    for form in (X, X[::-1].copy()[::-1], np.asfortranarray(X), X.tolist()):
        np.testing.assert_array_equal(net.predict(form), wanted)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: rng.normal(size=shape),
        lambda rng, shape: rng.uniform(size=shape),
        lambda rng, shape: rng.integers(2, size=shape),
        lambda rng, shape: rng.integers(256, size=shape) * (rng.random(shape) < 0.02) / 255,
    ],
)
@pytest.mark.parametrize("rows", [1, 2, 5, 400])
def test_scaled_data_is_left_alone(draw, rows):
    X = draw(np.random.default_rng(0), (rows, 60))
    nets = [fm.MLP(60, [9], fm.Gaussian(), seed=0, standardize=x) for x in ("auto", False)]
    for net in nets:
        net.fit(X, X[:, 0], epochs=1)
    assert nets[0].predict(X).tobytes() == nets[1].predict(X).tobytes()


def test_true_scales_even_what_is_near_unit_size():
    X = np.random.default_rng(0).uniform(size=(99, 2))
    net = fm.MLP(2, [], fm.Gaussian(), standardize=True)
    net.fit(X, X[:, 0], epochs=1)
    np.testing.assert_allclose(net.state_dict()["scaling.input_shift"], X.mean(axis=0), rtol=1e-5)


def edit(net):
    net.weights[0][0, 0] += 1


@pytest.mark.parametrize(
    ("change", "is_scaled"),
    [
        (lambda net: net.weights[0].sum(), True),
        (lambda net: net.predict(np.ones((1, 5))), True),
        (edit, False),
        (lambda net: net.load_state_dict(net.state_dict()), False),
        (lambda net: net.copy_from(copy.copy(net)), False),
        (lambda net: fm.Trainer(net).step(np.ones((1, 5)), [1]), False),
    ],
)
def test_only_drawn_weights_are_given_a_scaling(change, is_scaled):
    net = fm.MLP(5, [9], fm.Gaussian(), seed=0)
    change(net)
    for each in (pickle.loads(pickle.dumps(net)), copy.copy(net), net):
        each.fit(*raw(), epochs=1)
        assert ("scaling.input_scale" in each.state_dict()) == is_scaled


def test_a_refused_first_fit_leaves_no_scaling():
    X, y = raw()
    net = fm.MLP(5, [9], fm.Gaussian(), seed=0)
    before = memory_of(net)
    with pytest.raises(fm.DivergenceError):
        net.fit(pd.DataFrame(X), y, epochs=9, optimizer=fm.SGD(1e9))
    with pytest.raises(ValueError, match="NaN at row 7, column 0"):
        net.fit(np.where(np.arange(300)[:, None] == 7, np.nan, X), y)
    assert memory_of(net) == before


def refilled(X, y):
    """Chunks that all share one array."""
    room = np.empty((50, 5))
    for first in range(0, len(X), 50):
        room[:] = X[first : first + 50]
        yield room, y[first : first + 50]


FORMS = {
    "sparse": lambda X, y: (scipy.sparse.csr_array(X), y),
    "frame": lambda X, y: (pd.DataFrame(X).astype({0: np.int64}), y),
    "chunks": lambda X, y: (lambda: refilled(X, y),),
    "iterator": lambda X, y: (refilled(X, y),),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_model(form):
    X, y = raw()
    net, twin = (fm.MLP(5, [9], fm.Gaussian(), seed=0) for _ in range(2))
    net.fit(*FORMS[form](X, y), epochs=1, batch_size=25, shuffle=False)
    twin.fit(X, y, epochs=1, batch_size=25, shuffle=False)
    assert_all_close(net.state_dict(), twin.state_dict(), "float32")
    assert net.state_dict()["scaling.input_shift"][2:4].tolist() == [0, 0]
    np.testing.assert_allclose(net.predict(scipy.sparse.csc_array(X)), twin.predict(X), rtol=1e-6)


def test_rows_without_weight_have_no_say():
    X, y = raw()
    weights = np.arange(300) % 3
    net, twin = (fm.MLP(5, [], fm.Gaussian()) for _ in range(2))
    twin.fit(X.repeat(weights, axis=0), y.repeat(weights), epochs=1)
    X[weights == 0], y[weights == 0] = 1e12, 1e12
    net.fit(X, y, sample_weight=weights, epochs=1)
    for name in ("input_shift", "input_scale", "target_scale"):
        np.testing.assert_array_equal(*(x.state_dict()[f"scaling.{name}"] for x in (net, twin)))


def test_codes_and_layers_without_a_bias_keep_their_meaning():
    X, y = raw()
    X[:, 4] = np.arange(300) % 90
    net = fm.MLP(5, [fm.CategoryEmbedding([90]), fm.Dense(9, bias=False)], fm.Gaussian(bias=False))
    net.fit(X, y, epochs=1)
    assert net.state_dict()["scaling.input_scale"][4] == 1
    assert net.predict([[0, 0, 0, 0, -1]]) == 0


@pytest.mark.parametrize("name", [*REAL, "poisson"])
@pytest.mark.parametrize("offset", [1e4, 1.7e9])
def test_files_copies_and_exports_keep_the_scaling(name, offset, tmp_path):
    net, X, _ = fitted(OUTPUTS[name], offset=offset)
    net.save(tmp_path / "net.safetensors")
    twins = [fm.MLP(5, net.hidden, net.output) for _ in range(2)]
    twins[0].load_state_dict(net.state_dict())
    twins[1].copy_from(net)
    wanted = net.predict_distribution(X).parameters
    for twin in (*twins, fm.load(tmp_path / "net.safetensors"), copy.deepcopy(net)):
        np.testing.assert_equal(twin.predict_distribution(X).parameters, wanted)
    np.testing.assert_array_equal(
        net.with_output(fm.Bernoulli()).activations(X), net.activations(X)
    )
    net.to_onnx(tmp_path / "net.onnx")
    session = onnx_session(tmp_path / "net.onnx")
    found = session.run(None, {"X": X if offset > 1e6 else X.astype(np.float32)})
    for result, values in zip(session.get_outputs(), found, strict=True):
        np.testing.assert_allclose(values, wanted.get(result.name, net.predict(X)), rtol=1e-4)


def test_networks_in_different_units_are_not_blended():
    with pytest.raises(ValueError, match="scale their data differently"):
        fitted()[0].copy_from(fitted(offset=0)[0], 0.5)


@pytest.mark.parametrize("name", ["gaussian", "learned_scale", "quantile"])
def test_a_trainer_works_in_the_users_units(name):
    net, X, y = fitted(OUTPUTS[name], [fm.Dense(9, "tanh")], dtype="float64")
    twin = copy.copy(net)
    trainer = fm.Trainer(net)
    wanted = twin.fit(X, y, epochs=3, batch_size=300, shuffle=False).loss
    assert [trainer.step(X, y) for _ in range(3)] == pytest.approx(wanted)
    np.testing.assert_allclose(outputs := trainer.forward(X), net.linear_outputs(X))
    step = np.array([0, 1e-12, 0, 0, 0])
    slopes = (net.linear_outputs(X + step) - net.linear_outputs(X - step)) / 2e-12
    np.testing.assert_allclose(
        trainer.backward(np.ones_like(outputs))[:, 1], slopes.sum(axis=1), 1e-3
    )
    last = net.output.width - 1
    np.testing.assert_allclose(net.input_gradients(X, output=last)[:, 1], slopes[:, last], 1e-3)


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
@pytest.mark.parametrize(
    "output",
    [fm.Gaussian(), fm.Laplace(), fm.Huber(), fm.Gaussian(learn_scale=True), fm.Quantile()],
)
def test_intervals_cover_at_any_scale(output, size):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 2))
    y = (X[:, 0] + 0.2 * rng.normal(size=8000)) * size
    net = fm.MLP(2, [16], output, seed=0)
    net.fit(X[:4000], y[:4000])
    low, high = net.predict_distribution(X[4000:]).quantile([0.05, 0.95]).T
    assert np.mean((low < y[4000:]) & (y[4000:] < high)) == pytest.approx(0.9, abs=0.035)
    assert (high - low).mean() < 0.75 * size


def test_a_time_survives_as_a_target_and_large_counts_are_learned():
    X = np.random.default_rng(0).normal(size=(300, 1))
    for output, y in ((fm.Gaussian(), 1.7e9 + X[:, 0]), (fm.Poisson(), 1e7 * np.exp(X[:, 0] / 3))):
        net = fm.MLP(1, [16], output, seed=0)
        net.fit(X, y)
        assert net.score(X, y) > 0.99


def test_a_frames_columns_are_matched_by_label():
    X, y = raw()
    frame = pd.DataFrame(X, columns=list("abcde"))
    net = fm.MLP(5, [9], fm.Gaussian(), seed=0)
    other = frame[list("edcba")].assign(note="text")
    history = net.fit(frame, y, epochs=1, validation=(other, y))
    assert history.validation_loss == [net.loss(X, y)]
    net = pickle.loads(pickle.dumps(net))
    assert net.columns == tuple("abcde")
    for form in (other, pl.from_pandas(other), pa.Table.from_pandas(other)):
        np.testing.assert_array_equal(net.predict(form), net.predict(X))
    for call in (net.predict, lambda X: net.fit(X, y), lambda X: fm.Trainer(net).step(X, y)):
        with pytest.raises(ValueError, match=r"lacks columns.*\['c'\]"):
            call(frame.rename(columns={"c": "z"}))


def test_zeros_that_stand_for_unknown_do_not_hide_the_other_values():
    rng = np.random.default_rng(0)
    years, is_known = rng.normal(1980, 30, (2000, 1)), rng.random(2000) > 0.05
    net = fm.MLP(1, [16], fm.Gaussian(), seed=0)
    net.fit(years * is_known[:, None], years[:, 0])
    assert net.score(years[is_known], years[is_known, 0]) > 0.99
