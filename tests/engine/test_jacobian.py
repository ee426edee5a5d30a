"""`MLP.jacobian`, from either end, against the reference's gradients and finite differences."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, LAYERS, NUMBER_EMBEDDINGS, OUTPUTS, assert_close, problem
from fusemlp import reference

HIDDEN = LAYERS | {"embeddings": EMBEDDINGS, "waves": NUMBER_EMBEDDINGS, "grids": GRIDS}


@pytest.mark.parametrize("outputs", [3, 11, 21])
@pytest.mark.parametrize("name", HIDDEN)
def test_every_layer_matches_the_reference(name, outputs, engine, dtype):
    net, X, _ = problem(HIDDEN[name], fm.Gaussian(outputs), dtype=dtype)
    model = reference.Network(net)
    z = model.linear_outputs(X)
    wanted = np.stack([model.input_gradients(X, z - unit) for unit in np.eye(outputs)], axis=1)
    assert_close(net.jacobian(X), wanted, dtype)


@pytest.mark.parametrize("inputs", [1, 40])
@pytest.mark.parametrize("output", OUTPUTS)
def test_every_output_matches_finite_differences_in_raw_units(output, inputs):
    _, X, y = problem([], OUTPUTS[output], inputs=inputs)
    net = fm.MLP(inputs, [fm.Dense(9, "tanh")], OUTPUTS[output], seed=0, dtype="float64")
    units = np.geomspace(1e3, 1e-3, inputs)
    X = X * units
    if net.output.location_outputs is not None:
        y = 1e4 + y * np.geomspace(1e3, 1, y.shape[1])
    net.fit(X, y, epochs=2)
    predict = net.predict_proba if net.output.is_classifier else net.predict
    moves = 1e-5 * np.diag(units)
    wanted = np.stack([(predict(X + x) - predict(X - x)).reshape(37, -1) / 2e-5 for x in moves], 2)
    assert_close(net.jacobian(X) * units, wanted, "float32", slack=0.1)


@pytest.mark.parametrize("ends", [(4, 70), (70, 4)])
def test_blocks_threads_and_forms_change_no_bit(ends):
    net, X, _ = problem([40, 40], fm.Gaussian(ends[1]), 5000, ends[0], density=0.5, threads=3)
    whole = net.jacobian(X)
    net.threads = 1
    assert whole.shape == (5000, *ends[::-1])
    for form in (np.asarray, scipy.sparse.csr_array, pd.DataFrame):
        np.testing.assert_array_equal(net.jacobian(form(X[-3:])), whole[-3:])


def test_bad_rows_are_refused():
    net, X, _ = problem()
    X[5, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 2"):
        net.jacobian(X)


@pytest.mark.parametrize("output", [fm.Gaussian(100), fm.Categorical(100), fm.Poisson(100)])
def test_one_block_needs_no_second_array_of_its_size(output):
    net, X, _ = problem([16], output, 1000, 4, dtype="float64")
    tracemalloc.start()
    try:
        whole, peak = net.jacobian(X), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.7 * whole.nbytes
    net.jacobian(-X)
    assert_close(whole[-3:], net.jacobian(X[-3:]), "float64")
