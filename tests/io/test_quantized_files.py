"""Quantized networks in files and in ONNX."""

import numpy as np
import pytest

import fusemlp as fm
from cases import onnx_session, problem, with_unit_inputs
from fusemlp import _io

TABLES = [fm.CategoryEmbedding([3, 90]), fm.GridEmbedding(9, pieces=(2, 40))]
HIDDEN = [*TABLES, 130, fm.Residual([fm.Dense(130, "tanh", bias=False)]), fm.Maxout(5)]
NAME = "hidden.3.0.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net"


def quantized_and_rows(bits=8):
    """The network has each kind of rounded matrix, and one of them has input factors."""
    net, X, _ = problem(HIDDEN, fm.Categorical(3), rows=200, inputs=40)
    X[:, -2:] = np.random.default_rng(0).integers(-1, [4, 91], (200, 2))
    net.parameters[NAME][::2] /= 10
    return with_unit_inputs(net).quantize(bits), X


@pytest.mark.parametrize("bits", [8, 16])
def test_a_file_gives_the_network_back(bits, path):
    quantized, X = quantized_and_rows(bits)
    quantized.save(path)
    contents, loaded = path.read_bytes(), fm.load(path)
    assert repr(loaded) == repr(quantized)
    np.testing.assert_array_equal(loaded.linear_outputs(X), quantized.linear_outputs(X))
    loaded.save(path)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("method", ["save", "to_onnx"])
def test_a_file_is_a_quarter_of_the_size(method, path):
    if method == "to_onnx":
        pytest.importorskip("onnx")
    net, sizes = fm.MLP(784, [256, 128], fm.Categorical(10), seed=0), []
    for model in (net, net.quantize()):
        getattr(model, method)(path)
        sizes.append(path.stat().st_size)
    assert sizes[1] < 0.26 * sizes[0]


def entry(document, name=NAME):
    return next(x for x in document["network"]["quantized"] if x["name"] == name)


DAMAGE = {
    "pair of weights": lambda _, arrays: arrays[NAME][:2].fill(65),
    "must be int8 of": lambda _, arrays: arrays.update({NAME: arrays[NAME].astype(np.int16)}),
    "of the shape": lambda _, arrays: arrays.update({NAME: arrays[NAME][1:]}),
    "steps must be": lambda _, arrays: arrays[f"{NAME}.steps"].fill(np.nan),
    "input_factors must be": lambda _, arrays: arrays[f"{NAME}.input_factors"].fill(-1),
    "steps": lambda _, arrays: arrays.pop(f"{NAME}.steps"),
    "0, 8 or 16": lambda document, _: entry(document).update(input_bits=4),
    "no matrix": lambda document, _: entry(document).update(name="output.bias"),
    "is a table": lambda document, _: entry(document, "hidden.0.table1").update(input_bits=16),
    "disagree": lambda document, _: document["network"]["quantized"].pop(),
    "must be float32": lambda document, _: document["network"].update(dtype="float64"),
    "not of the kind": lambda document, _: document.update(model="MLP"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_file_that_breaks_a_rule_is_refused(cause, path):
    quantized_and_rows()[0].save(path)
    file = _io.ModelFile.read(path)
    DAMAGE[cause](*file)
    file.write(path)
    with pytest.raises(fm.ModelFileError, match=cause):
        fm.load(path)


@pytest.mark.parametrize("bits", [8, 16])
def test_onnx_matches_predict(bits, path):
    onnx = pytest.importorskip("onnx")
    quantized, X = quantized_and_rows(bits)
    quantized.to_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert ("MatMulInteger" in operators) == (bits == 8)
    session, wanted = onnx_session(path), quantized.predict_proba(X)
    errors = abs(session.run(None, {"X": X})[0] - wanted) / wanted.std()
    # A difference in a float's last bit now and then moves a rounded input by one step.
    assert np.median(errors) < (1e-5 if bits == 8 else 1e-4)
    assert errors.max() < 0.03
    assert session.run(None, {"X": X[:0]})[0].shape == (0, 3)
    with pytest.raises(ValueError, match="quantized network"):
        fm.from_onnx(path)
    with pytest.raises(ValueError, match="float32"):
        quantized.to_onnx(path, dtype="float64")


def test_an_8_bit_product_has_the_same_bits_in_onnx(path):
    pytest.importorskip("onnx")
    net = fm.MLP(151, [], fm.Gaussian(130, bias=False), seed=0)
    X = problem(rows=200, inputs=151)[1]
    X[::3], X[1::5], X[2::7] = abs(X[::3]), 0, -abs(X[2::7])
    (quantized := net.quantize()).to_onnx(path)
    assert "8-bit inputs" in repr(quantized)
    np.testing.assert_array_equal(onnx_session(path).run(None, {"X": X})[0], quantized.predict(X))
