"""`MLP.quantize`: what the frozen network predicts, and which bits its layers get."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler, StandardScaler

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, LAYERS, OUTPUTS, problem, with_unit_inputs
from fusemlp._engine import pair_sizes
from fusemlp._io import folded
from fusemlp.serving.rounding import rounded
from fusemlp.sklearn import MLPClassifier

KINDS = {**LAYERS, "embeddings": EMBEDDINGS, "grids": GRIDS}


def bits_of(quantized):
    """Returns the bits of each matrix's weights and inputs."""
    matrices = quantized._model.layout.quantized.values()
    return [(8 * x.integers.itemsize, x.input_bits) for x in matrices]


def error_of(quantized, net, X):
    exact = net.linear_outputs(X)
    return np.sqrt(((quantized.linear_outputs(X) - exact) ** 2).mean() / exact.var(axis=0).mean())


def wide(**settings):
    net, X, y = problem([200, 130], inputs=300, **settings)
    return with_unit_inputs(net), X, y


@pytest.mark.parametrize(("bits", "most"), [(8, 0.1), (16, 0.02)])
@pytest.mark.parametrize("name", KINDS)
def test_every_layer_is_quantized_closely(name, bits, most, dtype):
    net, X, _ = problem([*KINDS[name], 130, 130], rows=200, dtype=dtype)
    X[:, -3:] = X[:, -3:] if name != "embeddings" else -1.0 * (X[:, -3:] > 0)
    quantized = with_unit_inputs(net).quantize(bits)
    assert 0 < error_of(quantized, net, X) < most
    net = fm.MLP._of(folded(net._model))
    assert (quantized.hidden, quantized.inputs, quantized.dtype) == (net.hidden, 11, np.float32)
    assert [x.shape for x in quantized.activations(X)] == [x.shape for x in net.activations(X)]


@pytest.mark.parametrize("name", OUTPUTS)
def test_every_output_predicts_and_scores(name):
    net, X, y = problem([130, 130], OUTPUTS[name])
    quantized = net.quantize(16)
    assert quantized.predict(X).shape == net.predict(X).shape
    assert quantized.loss(X, y) == pytest.approx(net.loss(X, y), rel=0.01)
    assert quantized.score(X, y) == pytest.approx(net.score(X, y), rel=0.01, abs=0.03)


@pytest.mark.parametrize("standardize", ["auto", False])
@pytest.mark.parametrize("widths", [(784, 256, 128), (301, 519, 131), (54, 256, 256, 256)])
def test_large_layers_of_ordinary_networks_get_8_bits(widths, standardize):
    net = fm.MLP(widths[0], widths[1:], fm.Categorical(7), seed=0, standardize=standardize)
    wanted = [(8, 8)] * len(widths[1:]) + [(8, 0)]
    assert bits_of(net.quantize()) == wanted
    X = np.random.default_rng(0).standard_normal((2000, widths[0]), np.float32)
    net.fit(X, X[:, :7].argmax(axis=1), epochs=2)
    if standardize:
        assert bits_of(pickle.loads(pickle.dumps(net)).quantize()) == wanted
        assert "8-bit weights, 8-bit inputs" in repr(net.quantize())
    else:
        assert set(bits_of(net.quantize())) == {(16, 0)}
        assert bits_of(net.quantize(X=X))[0][0] == 8


def test_a_first_layer_that_is_wide_enough_to_be_sparse_multiplies_floats():
    assert bits_of(fm.MLP(9000, [64], fm.Bernoulli(), seed=0).quantize())[0] == (8, 0)


def raw_table(rows=3000):
    """Returns heavy-tailed columns of very different sizes and centres, and a smooth target."""
    rng = np.random.default_rng(0)
    Z = rng.standard_t(3, (rows, 40))
    X = Z * 10.0 ** rng.uniform(-2, 4, 40) + np.r_[[2000.0] * 5, [0] * 35]
    return X, np.tanh(Z[:, :8]).sum(axis=1)


def test_a_network_that_scales_a_raw_table_keeps_its_accuracy_labels_and_columns():
    X, y = raw_table()
    X, y = pd.DataFrame(X).add_prefix("x"), np.where(y > 0, "high", "low")
    net = fm.MLP(40, [128, 128], fm.Categorical(["high", "low"]), seed=0)
    net.fit(X, y, epochs=10)
    quantized = net.quantize()
    assert bits_of(quantized)[:2] == [(8, 8), (8, 8)]
    assert (quantized.predict(X.iloc[:, ::-1]) == net.predict(X)).mean() > 0.99


def test_a_standardisation_that_was_folded_into_the_weights_survives():
    X, y = raw_table()
    mean, deviation = X.mean(axis=0), X.std(axis=0)
    deviation[:5], X[:, :5] = 10, (X - mean)[:, :5] / deviation[:5] * 10 + mean[:5]
    scaled = fm.MLP(40, [128, 128], fm.Gaussian(), seed=0, standardize=False)
    scaled.fit((X - mean) / deviation, y, epochs=10)
    net = fm.MLP(40, [128, 128], fm.Gaussian(), standardize=False)
    net.weights, net.biases = scaled.weights, scaled.biases
    net.weights[0][...] /= deviation[:, None]
    net.biases[0][...] -= mean @ net.weights[0]
    assert error_of(quantized := net.quantize(), net, X) < 0.04
    assert bits_of(quantized)[0][0] == 16


def test_a_classifier_that_was_trained_on_raw_columns_keeps_16_bits():
    X, y = raw_table()
    net = fm.MLP(40, [128, 128], fm.Bernoulli(), seed=0, standardize=False)
    net.fit(X, y > 0, epochs=2)
    assert {weights for weights, _ in bits_of(net.quantize())} == {16}


def test_an_accurate_regression_gets_the_bits_that_it_needs():
    X = np.random.default_rng(0).normal(size=(4000, 40))
    y = X @ np.linspace(-1, 1, 40)
    net = fm.MLP(40, [fm.Dense(128, "identity")] * 2, fm.Gaussian(), seed=0)
    net.fit(X, y + np.sin(np.arange(4000)) / 50, epochs=20, optimizer=fm.Adam(fm.Cosine(1e-3)))
    assert error_of(net.quantize(), net, X) * y.std() < 0.005


def cancelling(size, inputs, columns=(0,)):
    """Returns a network whose logits are small differences of values of that size, and rows."""
    rng = np.random.default_rng(0)
    net = fm.MLP(inputs, [64], fm.Bernoulli(), seed=0)
    X = rng.normal(size=(500, inputs))
    X[:, columns] = size * rng.uniform(1, 2, (500, 1))
    first, last = net.weights
    first[columns, :] = abs(first[columns, :])
    slopes = first[columns, :].sum(axis=0).astype(float)
    last[:, 0] -= slopes * (slopes @ last[:, 0]) / (slopes @ slopes)
    return net, X


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    ("size", "inputs", "columns"), [(100, 1001, [7]), (100, 40, [7]), (1e5, 40, [3, 7])]
)
def test_large_raw_columns_that_cancel_survive(size, inputs, columns, bits):
    net, X = cancelling(size, inputs, columns)
    for rows in (None, X):
        quantized = pickle.loads(pickle.dumps(net.quantize(bits, X=rows)))
        assert error_of(quantized, net, X) < 0.05


def test_layers_after_a_bounded_activation_get_8_bits_whatever_the_inputs():
    net = problem([fm.Dense(128, "tanh"), 128], inputs=40)[0]
    assert [weights for weights, _ in bits_of(net.quantize())[:2]] == [16, 8]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("scaler", "bits"),
    [(StandardScaler(), 8), (StandardScaler(with_std=False), 16), (RobustScaler(), 16)],
)
def test_only_a_full_standardisation_shows_that_imported_inputs_have_unit_size(scaler, bits):
    X = np.random.default_rng(0).normal(3, 2, (500, 40))
    pipeline = make_pipeline(scaler, MLPClassifier((128,), max_iter=20, random_state=0))
    net = fm.from_sklearn(pipeline.fit(X, X[:, 0] > 3))
    assert bits_of(net.quantize())[0][0] == bits
    net.fit(X, X[:, 0] > 3, epochs=1)
    assert bits_of(net.quantize())[0][0] == bits


@pytest.mark.parametrize(
    "output", [fm.Gaussian(learn_scale=True), fm.Mixture(2, 2), fm.Quantile(outputs=2)], ids=repr
)
def test_a_learned_spread_sets_the_error_allowed(output):
    net, X, _ = problem([128, 128], output, rows=300, inputs=40)
    soft = slice(output.location_outputs.stop, None)
    with_unit_inputs(net).weights[-1][:, soft] = 0
    net.biases[-1][soft] = 3
    assert bits_of(net.quantize())[0] == (8, 8)
    net.biases[-1][soft] = -7
    assert abs(net.quantize().linear_outputs(X) - net.linear_outputs(X)).std() < 3e-4


@pytest.mark.parametrize("output", [fm.Gaussian(3), fm.Tweedie(3), fm.Quantile(0.5, 3)], ids=repr)
def test_a_regression_of_unknown_noise_stays_accurate_unless_targets_show_noise(output):
    net, X, _ = problem([128, 128], output, rows=300, inputs=40)
    assert error_of(with_unit_inputs(net).quantize(), net, X) < 5e-4
    y = net.predict(X) * np.random.default_rng(0).uniform(0, 2, (300, 3))
    assert bits_of(net.quantize(X=X, y=y))[0][0] == 8


def test_given_rows_are_checked_and_may_have_any_form():
    X, y = raw_table(300)
    frame = pd.DataFrame(X).add_prefix("x")
    net = fm.MLP(40, [64, 64], fm.Gaussian(), seed=0)
    net.fit(frame, y, epochs=3)
    wanted = net.quantize(X=X).predict(X)
    for rows in (frame.iloc[:, ::-1], scipy.sparse.csr_array(X), X.tolist()):
        np.testing.assert_array_equal(net.quantize(X=rows).predict(X), wanted)
    for rows, cause in ((X[:1], "at least"), (X[:, 1:], "40"), (X * np.nan, "NaN"), (None, "X")):
        with pytest.raises(ValueError, match=cause):
            net.quantize(X=rows, y=y if rows is None else None)


def test_pairs_of_weights_stay_within_the_limit_and_use_it():
    matrix = np.random.default_rng(0).uniform(-0.2, 1, (501, 300)).astype(np.float32)
    sizes = pair_sizes(rounded(matrix, np.ones(501, np.float32), 8, 8).integers)
    assert 127 <= sizes.min() <= sizes.max() <= 128


def test_a_layer_whose_sums_would_overflow_multiplies_floats():
    matrix = np.ones((200_000, 2), np.float32)
    assert rounded(matrix, np.ones(200_000, np.float32), 8, 8).input_bits == 0


def test_zero_weights_and_constant_outputs_are_exact():
    net, X, _ = wide()
    net.weights[1][...] = 0
    net.biases[1][...] = 0
    np.testing.assert_array_equal(net.quantize().linear_outputs(X), net.linear_outputs(X))


def test_a_fixed_output_keeps_its_bounds():
    hidden = [fm.Dense(70, "identity"), fm.Clip(-0.3, 0.7)]
    net = fm.MLP(11, hidden, fm.Gaussian(70, fixed=True), seed=0)
    found = net.quantize().predict(100 * problem()[1])
    assert (found.min(), found.max()) == (np.float32(-0.3), np.float32(0.7))


def test_a_row_gives_the_same_bits_in_any_form_batch_or_thread():
    net, X, _ = problem([200, 130], inputs=300, rows=300, density=0.3)
    quantized, X = with_unit_inputs(net).quantize(), np.rint(9 * X)
    wanted = quantized.predict_proba(X)
    quantized.threads = 3
    forms = [X.astype(float), X.astype(int), np.asfortranarray(X), scipy.sparse.csr_array(X)]
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(quantized.predict_proba, forms):
            np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(quantized.predict_proba(X[7:8]), wanted[7:8])
    X[5, 3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        quantized.predict(X)


def test_it_is_repeatable_and_apart_from_the_float_network():
    net, X, y = wide(threads=3)
    quantized = net.quantize()
    wanted = quantized.linear_outputs(X)
    twins = [net.quantize(), copy.copy(quantized), copy.deepcopy(quantized)]
    assert {x.threads for x in twins} == {3}
    net.fit(X, y, epochs=1)
    for twin in (quantized, *twins, pickle.loads(pickle.dumps(quantized))):
        assert type(twin) is fm.QuantizedMLP
        np.testing.assert_array_equal(twin.linear_outputs(X), wanted)


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    net = wide()[0]
    quantized = net.quantize()
    for name in ("fit", "jacobian", "input_gradients", "weights", "copy_from", "quantize"):
        with pytest.raises(AttributeError, match=f"{name}.*only predicts"):
            getattr(quantized, name)
    with pytest.raises(AttributeError, match="frozen"):
        quantized.weights = net.weights
    for call in (fm.Trainer, net.copy_from, fm.QuantizedMLP):
        with pytest.raises(TypeError, match="QuantizedMLP"):
            call(quantized)
    with pytest.raises(ValueError, match="no derivatives"):
        quantized.to_c(tmp_path / "net.c", jacobian=True)


@pytest.mark.parametrize("bits", [4, 32, "8", 8.5, None, True])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="bits must be 8 or 16"):
        problem()[0].quantize(bits)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e100])
def test_a_weight_that_is_not_finite_is_refused(value):
    net, _, _ = problem(dtype="float64")
    net.weights[1][0, 0] = value
    with pytest.raises(ValueError, match="output.weight"):
        net.quantize()
