"""Exported graphs, run in ONNX Runtime."""

import numpy as np
import pytest

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, LAYERS, MORE_OUTPUTS, OUTPUTS, assert_close, problem

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def assert_exports(net, X, folder, dtype="float32"):
    X, path = X.astype(dtype), str(folder / "net.onnx")
    net.to_onnx(path, dtype=dtype)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in runner.get_outputs()]
    assert (names[0] == "probabilities") == net.output.is_classifier
    for rows in (X, X[:1]):
        for name, found in zip(names, runner.run(None, {"X": rows}), strict=True):
            if name == "prediction":
                wanted = net.predict(rows)
            elif name == "probabilities":
                wanted = net.predict_proba(rows)
            else:
                wanted = net.predict_distribution(rows).parameters[name]
            assert found.shape == wanted.shape
            assert found.dtype == (np.int64 if wanted.dtype.kind == "i" else dtype)
            assert_close(found, wanted, dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_exports(name, dtype, tmp_path):
    net, X, _ = problem(LAYERS[name], fm.Gaussian(3), dtype=dtype)
    assert_exports(net, X, tmp_path)
    assert_exports(net, X * (1 if name == "sin" else 100), tmp_path)
    assert_exports(net, X, tmp_path, dtype)


@pytest.mark.parametrize("hidden", [EMBEDDINGS, GRIDS], ids=["embeddings", "grids"])
def test_embeddings_keep_float64(hidden, tmp_path):
    net, X, _ = problem(hidden, dtype="float64")
    X[5:, -3:] = np.random.default_rng(0).integers(-1, 5, (len(X) - 5, 3))
    assert_exports(net, X, tmp_path, "float64")


@pytest.mark.parametrize("name", OUTPUTS | MORE_OUTPUTS)
def test_every_output_exports(name, dtype, tmp_path):
    net, X, _ = problem(output=(OUTPUTS | MORE_OUTPUTS)[name], dtype=dtype)
    assert_exports(net, X, tmp_path)
    assert_exports(net, X, tmp_path, dtype)


def test_an_empty_batch_gives_no_rows_and_meets_no_node_that_crashes(tmp_path):
    """ONNX Runtime 1.20 crashes in these if there are no rows."""
    net, X, _ = problem(EMBEDDINGS)
    net.to_onnx(path := tmp_path / "net.onnx")
    assert not {"Einsum", "MatMul", "Transpose"} & {
        node.op_type for node in onnx.load(path).graph.node
    }
    assert onnxruntime.InferenceSession(path).run(None, {"X": X[:0]})[0].shape == (0, 5)


def test_the_opset_and_ir_version_are_pinned(tmp_path):
    problem()[0].to_onnx(tmp_path / "net.onnx")
    model = onnx.load(tmp_path / "net.onnx")
    assert (model.ir_version, [x.version for x in model.opset_import]) == (8, [18])


def test_a_weight_beyond_float32_is_refused(tmp_path):
    net, _, _ = problem(dtype="float64")
    net.weights[1][0, 0] = 1e100
    with pytest.raises(ValueError, match="output.weight.*float32"):
        net.to_onnx(tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
