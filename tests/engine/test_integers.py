"""The integer kernels give the bits of an exact reference, on every instruction set."""

import numpy as np
import pytest
import scipy.sparse

import fusemlp as fm
from fusemlp._engine import Layout, Model, QuantizedWeights
from fusemlp._engine.specs import DotPolicy
from fusemlp.reference import product_in_16_bits, quantized_product

# Rows, inputs and units. They lie just off the sizes of words, vectors, tiles, masks and panels.
SHAPES = [(1, 1, 13), (7, 3, 17), (29, 33, 65), (50, 129, 31), (97, 255, 150), (530, 70, 129)]


@pytest.fixture(params=[DotPolicy.PLAIN, DotPolicy.FUSED, DotPolicy.WINOGRAD], ids=lambda x: x.name)
def integers(request, engine):
    """Rounds every product, with each kernel that the engine has for this processor."""
    engine.set_integer_policy(request.param, True)
    yield
    engine.set_integer_policy(DotPolicy.FASTEST, False)


def drawn(rng, shape, density=1.0):
    """Returns heavy-tailed numbers, in rows and columns of very different sizes."""
    sizes = 10.0 ** rng.uniform(-2, 2, (shape[0], 1)) * 10.0 ** rng.uniform(-1, 1, shape[1])
    return (rng.standard_t(3, shape) * sizes * (rng.random(shape) < density)).astype(np.float32)


def three_products(X, W, G, threads=1):
    """Returns X W, G W' and X' G, as a Trainer computes them."""
    output = fm.Gaussian(W.shape[1])
    net = fm.MLP(len(W), [], output, threads=threads, standardize=False)
    net.weights = [W]
    # Momentum keeps the first step, which is minus the gradient, apart from the weights.
    trainer = fm.Trainer(net, fm.SGD(1.0, momentum=0.5), precision="int16")
    forward, backward = trainer.forward(X), trainer.backward(G)
    return (
        forward,
        backward,
        net._model.layout.weights_in(trainer._only.pending.stepper._gradient)[0],
    )


@pytest.mark.parametrize("density", [1.0, 0.05])
@pytest.mark.parametrize(("rows", "inputs", "units"), SHAPES[2:])
def test_the_products_of_training_are_exact(integers, rows, inputs, units, density):
    rng = np.random.default_rng(rows)
    X, G = drawn(rng, (rows, inputs), density), drawn(rng, (rows, units), density)
    W = drawn(rng, (inputs, units))
    operands = (X, W), (G, W.T), (X.T, G)
    for found, (a, b) in zip(three_products(X, W, G, threads=3), operands, strict=True):
        np.testing.assert_array_equal(found, product_in_16_bits(a, b))


def test_blocks_of_rows_that_take_different_kernels_are_exact(integers):
    """Each product has several blocks, which share the rounded B unless their densities differ."""
    rng = np.random.default_rng(0)
    X, W, G = (drawn(rng, shape) for shape in ((1500, 70), (70, 1000), (1500, 1000)))
    for batch in (X, G):
        batch[760:1150] *= rng.random((390, batch.shape[1])) < 0.02
    for found, (a, b) in zip(three_products(X, W, G), ((X, W), (G, W.T), (X.T, G)), strict=True):
        np.testing.assert_array_equal(found, product_in_16_bits(a, b))
    np.testing.assert_array_equal(three_products(G, W.T, X)[2], product_in_16_bits(G.T, X))


def test_sums_reach_their_bound_without_overflow(integers):
    """Parallel rows and columns give the largest sums, and a lone item the largest integer."""
    for vector in (np.ones(200), np.eye(200)[7], np.where(np.arange(200) % 2, 1, -1)):
        X = np.outer(np.linspace(-2, 2, 200), vector).astype(np.float32)
        for found, exact in zip(three_products(X, X.T, X), (X @ X.T, X @ X, X.T @ X), strict=True):
            scale = np.linalg.norm(X, axis=1).max() * np.linalg.norm(X, axis=0).max()
            np.testing.assert_allclose(found, exact, atol=1e-3 * max(scale, abs(exact).max()))


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_items_whose_squares_leave_the_range_of_floats_are_multiplied(integers, size):
    rng = np.random.default_rng(0)
    X, W, G = (rng.standard_normal((40, 40), np.float32) for _ in range(3))
    forward, _, gradient = three_products(X * np.float32(size), W, G)
    np.testing.assert_allclose(forward / size, X @ W, atol=0.02)
    np.testing.assert_allclose(gradient / size, X.T @ G, atol=0.02)


def quantized_layer(integers, input_bits, rng, threads=1):
    inputs, units = integers.shape
    steps, factors = (rng.uniform(0.5, 2, size).astype(np.float32) for size in (units, inputs))
    weights = QuantizedWeights(integers, steps, factors, input_bits)
    model = Model(Layout(inputs, (), fm.Gaussian(units), "float32", {"output.weight": weights}), 0)
    model.runtime.set_threads(threads)
    return model.runtime.outputs, weights


@pytest.mark.parametrize(("bits", "largest"), [(8, 64), (16, 127), (16, 32767)])
@pytest.mark.parametrize(("rows", "inputs", "units"), [*SHAPES, (1, 301, 150), (3, 4200, 300)])
def test_a_quantized_layer_is_exact(integers, rows, inputs, units, bits, largest):
    rng = np.random.default_rng(rows)
    values = rng.integers(-largest, largest, (inputs, units), np.int16, endpoint=True)
    predict, weights = quantized_layer(values, bits, rng, threads=3)
    X = drawn(rng, (rows, inputs), 0.7)
    X[::3], X[1::5] = abs(X[::3]), 0
    expected = quantized_product(X, weights)
    np.testing.assert_array_equal(predict(X), expected)
    np.testing.assert_array_equal(predict(scipy.sparse.csr_array(X)), expected)


@pytest.mark.parametrize("pair", [(64, 64), (-64, -64), (127, 1), (-127, -1), (127, -127)])
def test_the_largest_pairs_of_8_bit_weights_do_not_saturate(integers, pair):
    values = np.tile(np.array(pair, np.int8)[:, None], (20, 16))
    predict, weights = quantized_layer(values, 8, np.random.default_rng(0))
    X = np.ones((3, 40), np.float32) / weights.input_factors
    X[1, 0], X[2] = -X[1, 0], -X[2]
    np.testing.assert_array_equal(predict(X), quantized_product(X, weights))


def test_the_largest_sum_of_a_16_bit_layer_does_not_overflow(integers):
    predict, weights = quantized_layer(
        np.full((999, 5), 3000, np.int16), 16, np.random.default_rng(0)
    )
    X = np.ones((1, 999), np.float32) / weights.input_factors
    np.testing.assert_allclose(predict(X), X @ weights.as_floats(), rtol=1e-5)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("second", [1e30, -1e30, 1.0])
def test_a_row_that_overflows_before_a_quantized_layer_is_not_given_a_finite_answer(
    engine, bits, second
):
    weights = QuantizedWeights(
        np.ones((20, 16), np.int8), *(np.ones(x, np.float32) for x in (16, 20)), bits
    )
    layout = Layout(
        2, (fm.Dense(20, "identity"),), fm.Gaussian(16), "float32", {"output.weight": weights}
    )
    model = Model(layout, 0)
    model.views()["hidden.0.weight"][:, 7] = 1e30
    found = model.runtime.outputs(np.array([[1e30, second], [-1e30, second], [0, 0]], np.float32))
    assert np.isfinite(found).any(axis=1).tolist() == [False, False, True]
