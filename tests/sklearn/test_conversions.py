"""From scikit-learn's perceptrons, directly and through skl2onnx; and ours through skl2onnx."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import fusemlp as fm
import fusemlp.sklearn as ours
from cases import answers, assert_close, assert_imported, onnx_session
from sklearn import neural_network as theirs
from sklearn import preprocessing as scalers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal([1013, 40, 0, 5], [70, 9, 1e-3, 0], (60, 4))
LATER = X + 2 * (X - X.mean(axis=0))[::-1]
TARGETS = {
    "words": np.array(["cat", "é", "dog"] * 20),
    "two_words": np.where(X[:, 1] > 40, "yes", "no"),
    "zero_or_one": 1 * (X[:, 1] > 40),
    "numbers": np.arange(60) % 4 * 10 - 10,
    "multilabel": 1 * (X[:, :3] > [1013, 40, 0]),
    "real": X[:, 1] / 10,
    "two_reals": X[:, :2] / 100,
}
SCALERS = [
    scalers.StandardScaler(),
    scalers.StandardScaler(with_mean=False),
    scalers.StandardScaler(with_std=False),
    scalers.MinMaxScaler((-2, 1)),
    scalers.MinMaxScaler(clip=True),
    scalers.MaxAbsScaler(),
    scalers.RobustScaler(),
    scalers.RobustScaler(with_centering=False),
]


def fitted(library, target, scaler=SCALERS[0], rows=X, **settings):
    kind = library.MLPRegressor if "real" in target else library.MLPClassifier
    mlp = kind(hidden_layer_sizes=(7, 5), max_iter=5, random_state=0, **settings)
    return make_pipeline(scaler, mlp).fit(rows, TARGETS[target])


def assert_same(net, model, rows=LATER):
    if net.output.is_classifier:
        assert net.predict(rows).tolist() == model.predict(rows).tolist()
    wanted = model.predict_proba(rows) if net.output.is_classifier else model.predict(rows)
    assert_imported(net, rows, wanted)


@pytest.mark.parametrize("library", [theirs, ours], ids=["theirs", "ours"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_pipeline_predicts_the_same_with_its_labels(library, target):
    assert_same(fm.from_sklearn(model := fitted(library, target)), model)


@pytest.mark.parametrize("scaler", SCALERS, ids=str)
def test_every_scaler_goes_in_front(scaler):
    assert_same(fm.from_sklearn(model := fitted(theirs, "real", scaler)), model)


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        *((theirs, {"activation": x}) for x in ("identity", "logistic", "tanh")),
        (ours, {"activation": fm.PReLU(), "dropout": 0.2}),
        *((ours, {"loss": x}) for x in ("poisson", "huber", "quantile")),
    ],
)
def test_activations_dropout_and_losses_are_kept(library, settings):
    net = fm.from_sklearn(model := fitted(library, "real", **settings))
    if library is ours:
        assert (net.hidden, net.output) == (model[-1].network_.hidden, model[-1].network_.output)
    assert_close(net.predict(LATER), model.predict(LATER), "float64")


def test_searches_nested_pipelines_scaled_targets_and_frames():
    frame = pd.DataFrame(X, columns=[*"abcd"])
    inner = make_pipeline(make_pipeline(SCALERS[5], "passthrough"), fitted(theirs, "real"))
    model = TransformedTargetRegressor(inner, transformer=scalers.StandardScaler())
    model = GridSearchCV(model, {"check_inverse": [False]}, cv=2).fit(frame, 1e4 * X[:, 1])
    net = fm.from_sklearn(model)
    assert_close(net.predict(frame[[*"dcba"]]), model.predict(frame), "float64")
    assert_close(net.state_dict()["scaling.target_shift"], 1e4 * X[:, 1].mean(), "float64")


@pytest.mark.parametrize("bounds", [(0, 1), (-1e6, 3), (0, 1e6)])
def test_a_scaler_that_clips_does_so_however_far_out_and_after_training(bounds):
    model = fitted(theirs, "real", scalers.MinMaxScaler(bounds, clip=True))
    net, far = fm.from_sklearn(model), X + 1e9 * (X - X.mean(axis=0))
    assert net.hidden[0] == fm.Clip(*bounds)
    assert_close(net.predict(far), model.predict(far), "float64")
    assert_same(net, model)
    assert np.array_equal(net.predict([[1e6] * 4]), net.predict([[1e12] * 4]))


def test_the_dtype_follows_the_weights_unless_it_is_given():
    model = fitted(theirs, "words", rows=X.astype(np.float32))
    assert fm.from_sklearn(model).dtype == np.float32
    assert fm.from_sklearn(model, dtype="float64").dtype == np.float64
    assert fm.from_sklearn(fitted(theirs, "words"), dtype="float32").dtype == np.float32


def test_what_cannot_be_converted_is_refused_by_name():
    class Squaring(scalers.StandardScaler):
        def transform(self, X):
            return super().transform(X) ** 2

    for error, cause, model in [
        (ValueError, "SimpleImputer", fitted(theirs, "real", SimpleImputer())),
        (ValueError, "Ridge", Ridge().fit(X, X[:, 0])),
        (ValueError, "Squaring.*transform method of its own", fitted(theirs, "real", Squaring())),
        (NotFittedError, "MLPRegressor", theirs.MLPRegressor()),
        (TypeError, "not str", "model.pkl"),
    ]:
        with pytest.raises(error, match=cause):
            fm.from_sklearn(model)


def through_skl2onnx(model, rows, folder, **settings):
    # It may not import with the newest scikit-learn.
    skl2onnx = pytest.importorskip("skl2onnx", exc_type=ImportError)
    ours.register_skl2onnx()
    (folder / "m.onnx").write_bytes(
        skl2onnx.to_onnx(model, rows[:1], **settings).SerializeToString()
    )
    return folder / "m.onnx"


@pytest.mark.parametrize("library", [theirs, ours], ids=["theirs", "ours"])
@pytest.mark.parametrize("target", TARGETS)
def test_what_skl2onnx_writes_is_read_with_its_labels(library, target, dtype, tmp_path):
    model = fitted(library, target, SCALERS[4] if target == "words" else SCALERS[0])
    net = fm.from_onnx(through_skl2onnx(model, X.astype(dtype), tmp_path))
    assert net.dtype == dtype
    assert_same(net, model)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("opset", [None, 12])
def test_a_pipeline_with_our_estimator_exports_with_skl2onnx(target, opset, dtype, tmp_path):
    model, rows = fitted(ours, target, activation="gelu" if opset else "mish"), LATER.astype(dtype)
    options = {} if "real" in target else {"zipmap": False}
    opset = opset if dtype == "float32" else None
    path = through_skl2onnx(model, rows, tmp_path, options=options, target_opset=opset)
    found = onnx_session(path).run(None, {"X": rows})
    if "real" in target:
        assert_close(found[0], model.predict(rows).reshape(60, -1), dtype)
    else:
        assert found[0].tolist() == model.predict(rows).tolist()
        assert_close(found[1], model.predict_proba(rows), dtype)


def test_probabilities_come_as_dicts_by_default_as_for_scikit_learn(tmp_path):
    rows = X.astype(np.float32)
    path = through_skl2onnx(model := fitted(ours, "words"), rows, tmp_path)
    by_label = onnx_session(path).run(["output_probability"], {"X": rows})[0]
    assert_close([x["dog"] for x in by_label], model.predict_proba(rows)[:, 1], "float32")


def test_a_drop_in_keeps_float64_in_onnx_and_is_read_back(tmp_path):
    pytest.importorskip("onnx")
    rows = scalers.scale(X)
    (model := fitted(ours, "two_words")[-1]).to_onnx(tmp_path / "m.onnx", dtype="float64")
    net = fm.from_onnx(tmp_path / "m.onnx")
    assert_close(answers(net, rows), model.predict_proba(rows), "float64")
    assert net.output == fm.Categorical(["no", "yes"])


def test_importing_fusemlp_imports_none_of_these_libraries():
    code = (
        "import sys, fusemlp._io.importers; print(*{'torch', 'onnx', 'sklearn'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
