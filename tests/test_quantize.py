"""`MLP.quantize`: what the frozen network predicts, and which bits its layers get."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, LAYERS, OUTPUTS, problem
from fusemlp._engine import pair_sizes
from fusemlp.serving.probing import looks_trained
from fusemlp.serving.rounding import rounded
from fusemlp.sklearn import MLPClassifier, TabularRegressor

KINDS = {**LAYERS, "embeddings": EMBEDDINGS, "grids": GRIDS}


def bits_of(quantized):
    """Returns the bits of each matrix's weights and inputs."""
    matrices = quantized._model.layout.quantized.values()
    return [(8 * x.integers.itemsize, x.input_bits) for x in matrices]


def error_of(quantized, net, X):
    exact = net.linear_outputs(X)
    return np.sqrt(((quantized.linear_outputs(X) - exact) ** 2).mean() / exact.var(axis=0).mean())


def wide(**settings):
    return problem([200, 130], inputs=300, **settings)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.1), (16, 0.02)])
@pytest.mark.parametrize("name", KINDS)
def test_every_layer_is_quantized_closely(name, bits, most, dtype):
    net, X, y = problem([*KINDS[name], 130, 130], rows=200, dtype=dtype)
    X[:, -3:] = X[:, -3:] if name != "embeddings" else -1.0 * (X[:, -3:] > 0)
    net.fit(X, y, epochs=1, optimizer=fm.SGD(1e-6))  # which shows it that X has unit size
    quantized = net.quantize(bits)
    assert 0 < error_of(quantized, net, X) < most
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
    assert bits_of(net.quantize()) == wanted
    assert "8-bit weights, 8-bit inputs" in repr(net.quantize())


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


def test_drawn_matrices_are_told_from_slightly_trained_ones():
    rng = np.random.default_rng(0)
    uniform, normal = rng.uniform(-1, 1, (100, 80)), rng.normal(size=(100, 80))
    assert not any(map(looks_trained, (uniform, normal, 0 * normal)))
    assert looks_trained(uniform + normal / 5)
    assert looks_trained(normal + rng.normal(size=80) / 3)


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
    quantized, X = net.quantize(), np.rint(9 * X)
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


def test_the_networks_of_estimators_can_be_quantized():
    X = np.random.default_rng(0).normal(size=(200, 5))
    net = MLPClassifier(max_iter=5, tol=9, n_iter_no_change=1, random_state=0).fit(X, X[:, 0] > 0)
    assert error_of(net.network_.quantize(), net.network_, X) < 0.05
    table = TabularRegressor(n_members=2, epochs=3, random_state=0, n_jobs=1).fit(X, X[:, 0])
    member = table.members_[0]
    rows = np.random.default_rng(0).uniform(-1, 1, (50, member.inputs))
    assert error_of(member.quantize(), member, rows) < 0.1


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
