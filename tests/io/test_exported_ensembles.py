"""An ensemble as one ONNX graph and as one C function."""

import json

import numpy as np
import pytest
from test_c import Compiled, pytestmark  # noqa: F401

import fusemlp as fm
from cases import (
    EMBEDDINGS,
    LAYERS,
    MORE_OUTPUTS,
    OUTPUTS,
    answers,
    assert_close,
    onnx_session,
    problem,
    with_unit_inputs,
)
from ensembles import LABELS, SHUFFLED, WEIGHTS, members, shuffled_members

EVERY_OUTPUT = OUTPUTS | MORE_OUTPUTS


def onnx_results(ensemble, X, folder, **settings):
    onnx = pytest.importorskip("onnx")
    ensemble.to_onnx(path := str(folder / "ensemble.onnx"), **settings)
    onnx.checker.check_model(path, full_check=True)
    session = onnx_session(path)
    dtype = np.float64 if "double" in session.get_inputs()[0].type else np.float32
    found = session.run(None, {"X": np.asarray(X, dtype)})
    return dict(zip((x.name for x in session.get_outputs()), found, strict=True))


def assert_c_agrees(ensemble, X, folder, **settings):
    code = Compiled(ensemble, folder, ["-O0"], jacobian=True, **settings)
    wanted, slopes = answers(ensemble, X), ensemble.jacobian(X)
    assert_close(code.call("predict", X, wanted)[0], wanted, "float32")
    result, jacobian, _ = code.call("jacobian", X, wanted, slopes)
    assert_close(result, wanted, "float32")
    assert_close(jacobian, slopes, "float32")
    return code


@pytest.mark.parametrize("name", EVERY_OUTPUT)
def test_every_output_exports(name, tmp_path):
    nets, X = members(EVERY_OUTPUT[name])
    ensemble = fm.Ensemble(nets, WEIGHTS)
    code = assert_c_agrees(ensemble, X, tmp_path)
    assert code.dtype == np.float64
    if isinstance(ensemble.output, fm.Categorical):
        assert code.call("classify", X)[0] == ensemble.predict(X).tolist()
    wanted = {"probabilities": ensemble.predict_proba(X)} if ensemble.output.is_classifier else {}
    wanted["prediction"] = ensemble.predict(X)
    for dtype in ("float32", "float64"):
        found = onnx_results(ensemble, X, tmp_path, dtype=dtype)
        assert [(k, x.shape) for k, x in found.items()] == [(k, x.shape) for k, x in wanted.items()]
        for key in wanted:
            assert_close(found[key], wanted[key], "float32")


@pytest.mark.parametrize("outputs", [2, 13])
def test_members_may_have_any_layers(outputs, dtype, tmp_path):
    kinds = [EMBEDDINGS, EMBEDDINGS, *(LAYERS[x] for x in ("batch_norm", "concat", "maxout"))]
    nets = [problem(x, fm.Gaussian(outputs), seed=i, dtype=dtype)[0] for i, x in enumerate(kinds)]
    ensemble, X = fm.Ensemble(nets), problem()[1]
    wanted, slopes = ensemble.predict(X), ensemble.jacobian(X)
    result, jacobian, _ = Compiled(ensemble, tmp_path, ["-O0"], jacobian=True).call(
        "jacobian", X, wanted, slopes
    )
    assert_close(result, wanted, dtype)
    assert_close(jacobian, slopes, dtype)
    assert_close(onnx_results(ensemble, X, tmp_path, dtype=dtype)["prediction"], wanted, dtype)


def test_columns_classes_and_heads_are_matched(tmp_path):
    nets, frame = shuffled_members()
    ensemble, X = fm.Ensemble(nets, WEIGHTS), frame.to_numpy()
    labels = ensemble.predict(frame)
    wanted = labels | ensemble.predict_proba(frame)
    found = onnx_results(ensemble, X, tmp_path, dtype="float64")
    assert found["kind"].tolist() == labels["kind"].tolist()
    assert np.array_equal(found["yes"], labels["yes"])
    for head, name in [
        ("kind", "kind.probabilities"),
        ("size", "size"),
        ("yes", "yes.probabilities"),
    ]:
        assert_close(found[name], wanted[head], "float64")
    notes = onnx_session(str(tmp_path / "ensemble.onnx")).get_modelmeta().custom_metadata_map
    assert json.loads(notes["feature_names"]) == SHUFFLED[0]

    code = Compiled(ensemble, tmp_path, jacobian=True)
    joined = np.column_stack([*wanted.values()])
    slopes = np.concatenate([*ensemble.jacobian(frame).values()], axis=1)
    result, jacobian, _ = code.call("jacobian", X, joined, slopes)
    assert_close(result, joined, "float64")
    assert_close(jacobian, slopes, "float64")
    assert code.strings("columns", 4) == SHUFFLED[0]
    assert [LABELS[x] for x in code.call("head_0_classify", X)[0]] == labels["kind"].tolist()


@pytest.mark.parametrize("other", ["float32", "float64"])
def test_quantized_members_export(other, tmp_path):
    net, X, _ = problem([64, 64], inputs=40)
    plain = problem(inputs=40, dtype=other)[0]
    ensemble = fm.Ensemble([with_unit_inputs(net).quantize(), plain, net.quantize(16)], WEIGHTS)
    wanted = ensemble.predict_proba(X)
    assert_close(onnx_results(ensemble, X, tmp_path)["probabilities"], wanted, "float32", 10)
    assert_close(Compiled(ensemble, tmp_path).call("predict", X, wanted)[0], wanted, "float32", 10)


def test_values_that_float32_cannot_hold_stay_in_float64(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2)) + np.array([1.7e9, 0])
    y = 3e8 + (X[:, 0] - 1.7e9) * X[:, 1]
    nets = [fm.MLP(2, [fm.Dense(5, "tanh")], fm.Gaussian(), seed=x) for x in range(2)]
    for net in nets:
        net.fit(X, y, epochs=2)
    ensemble = fm.Ensemble(nets, [1, 2])
    wanted, slopes = ensemble.predict(X), ensemble.jacobian(X)
    assert_close(onnx_results(ensemble, X, tmp_path)["prediction"] - 3e8, wanted - 3e8, "float32")
    result, jacobian, _ = Compiled(ensemble, tmp_path, jacobian=True).call(
        "jacobian", X, wanted, slopes
    )
    assert_close(result - 3e8, wanted - 3e8, "float32")
    assert_close(jacobian, slopes, "float32")


@pytest.mark.parametrize("weights", [[0, 1, 3], [0, 0, 1]])
def test_a_member_of_weight_zero_is_left_out(weights, tmp_path):
    nets, X = members(fm.Gaussian(2))
    nets[0].weights[-1][:] = np.nan
    ensemble = fm.Ensemble(nets, weights)
    assert assert_c_agrees(ensemble, X, tmp_path, dtype="float32").dtype == np.float32
    assert_close(onnx_results(ensemble, X, tmp_path)["prediction"], ensemble.predict(X), "float32")
