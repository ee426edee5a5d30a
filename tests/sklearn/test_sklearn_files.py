"""The estimators' safetensors and ONNX files."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusemlp as fm
from cases import onnx_session
from fusemlp._io import Codec, container
from fusemlp.sklearn import MLPClassifier, MLPRegressor, TabularClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sklearn"
CODEC = Codec(fm.ELU)
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(60, 3)), columns=["height", "girth", "âge"])
Z = FRAME.to_numpy() @ RNG.normal(size=(3, 3))
TREES = np.array(["ash", "elm", "érable"])[Z.argmax(axis=1)]
CASES = {
    "strings": (MLPClassifier, {"class_weight": {"ash": 2}, "dropout": 0.2}, TREES),
    "booleans": (MLPClassifier, {"activation": fm.PReLU(0.1)}, Z[:, 0] > 0),
    "integers": (MLPClassifier, {"dtype": np.float32}, Z.argmax(axis=1).astype(np.int32) * 5),
    "one class": (MLPClassifier, {}, np.full(60, 4.0)),
    "multilabel": (MLPClassifier, {"solver": "sgd", "learning_rate": "invscaling"}, Z > 0),
    "real": (MLPRegressor, {"random_state": np.random.RandomState(1)}, Z[:, 0]),
    "counts": (MLPRegressor, {"loss": "poisson", "n_iter_no_change": np.inf}, abs(Z)),
    "quantile": (MLPRegressor, {"loss": "quantile", "quantile": 0.9, "solver": "lbfgs"}, Z),
}


def fitted(case):
    kind, settings, y = CASES[case]
    shared = {"hidden_layer_sizes": (5, 4), "max_iter": 9, "batch_size": 16, "random_state": 0}
    return kind(**shared | settings, learning_rate_init=0.03).fit(FRAME, y), y


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_estimator_predicts_and_trains_like_the_saved_one(case, path):
    model, y = fitted(case)
    model.save(path)
    loaded = fm.load(path)
    assert type(loaded) is type(model)
    for name in (x for x in vars(model) if x.endswith("_")):
        np.testing.assert_equal(getattr(loaded, name), getattr(model, name), name)
    assert_array_equal(loaded.predict(FRAME), model.predict(FRAME), strict=True)
    assert_array_equal(
        loaded.partial_fit(FRAME, y).coefs_[0], model.partial_fit(FRAME, y).coefs_[0]
    )


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_files_of_format_1_still_load(name):
    model = fm.load(FIXTURES / f"{name}.safetensors")
    wanted = json.loads((FIXTURES / "predictions.json").read_text())
    rows = pd.DataFrame(wanted["X"])
    if name == "classifier":
        assert model.predict(rows).tolist() == wanted["labels"]
        assert_allclose(model.predict_proba(rows), wanted["probabilities"], rtol=1e-9)
    else:
        assert_allclose(model.predict(rows), wanted["values"], rtol=1e-9)


@pytest.mark.parametrize(
    "value",
    [
        {1: (None, True), ("a", 2): [b"\xff", -np.inf, 2**70], "dict": {}},
        np.array(["a", 1, None, (1, 2)], object),
        np.array([[np.nan, 0.1]], np.float32),
        np.array([2**64 - 1], np.uint64),
        np.array(["2020-01-01", "NaT"], "datetime64[ns]"),
        np.array([b"ab", b"c"]),
        np.array([], str),
        np.int16(3),
        np.str_("ash"),
        fm.ELU(0.5),
    ],
    ids=repr,
)
def test_values_come_back_with_their_types(value):
    text = json.dumps(CODEC.encode(value), allow_nan=False)
    assert repr(CODEC.decode(json.loads(text))) == repr(value)


def test_a_function_is_left_out_with_a_warning(path):
    model = fitted("strings")[0].set_params(scoring=lambda *_: 0.0)
    with pytest.warns(UserWarning, match="scoring is left out"):
        model.save(path)
    assert fm.load(path).get_params() == model.get_params() | {"scoring": None}


def test_a_subclass_is_saved_as_its_base(path):
    class Narrow(MLPRegressor):
        def __init__(self, units=2):
            super().__init__(hidden_layer_sizes=units, max_iter=1, random_state=0)

    Narrow().fit(FRAME, Z).save(path, optimizer=False)
    assert fm.load(path).hidden_layer_sizes == 2


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("attributes", "classes_", CODEC.encode(np.arange(4))),
        ("attributes", "classes_", {"array": {"dtype": "U999999", "shape": [3], "items": "abc"}}),
        ("attributes", "feature_names_in_", CODEC.encode(np.array(["one"], object))),
        ("attributes", "loss_curve_", 3),
        ("attributes", "predict", 3),
        ("parameters", "alpha", -1),
        ("parameters", "alpha", {"pickle": ""}),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(part, name, value, path):
    fitted("strings")[0].save(path)
    document, arrays = container.ModelFile.read(path)
    document[part][name] = value
    container.ModelFile(document, arrays).write(path)
    with pytest.raises(fm.ModelFileError):
        fm.load(path)


@pytest.mark.parametrize("case", CASES)
def test_onnx_gives_the_estimators_own_answers(case, tmp_path):
    model, _ = fitted(case)
    model.to_onnx(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    *probabilities, prediction = session.run(None, {"X": FRAME.to_numpy(np.float32)})
    if isinstance(model, MLPClassifier):
        assert prediction.tolist() == model.predict(FRAME).tolist()
        assert_allclose(probabilities[0], model.predict_proba(FRAME), atol=1e-5)
    else:
        assert_allclose(prediction, model.predict(FRAME), atol=1e-5)
    notes = session.get_modelmeta().custom_metadata_map
    assert json.loads(notes["feature_names"]) == list(FRAME)


@pytest.mark.parametrize("kind", [MLPClassifier, TabularClassifier])
def test_dates_as_labels_are_exported_as_text(kind, tmp_path):
    days = np.datetime64("2020-01-01") + Z.argmax(axis=1).astype("m8[D]")
    model = kind(random_state=0).fit(FRAME, days)
    model.to_onnx(tmp_path / "model.onnx")
    feed = (
        {"X": FRAME.to_numpy(np.float32)}
        if kind is MLPClassifier
        else {x: FRAME[x].to_numpy() for x in FRAME}
    )
    (found,) = onnx_session(tmp_path / "model.onnx").run(["prediction"], feed)
    assert_array_equal(found.astype("datetime64[D]"), model.predict(FRAME))


def test_a_pickle_keeps_what_a_file_cannot():
    model = fitted("strings")[0].set_params(scoring=len, alpha=-1)
    model.note = {"by": "me"}
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (twin.scoring, twin.alpha, twin.note) == (len, -1, model.note)
        assert vars(twin).keys() >= {name for name in vars(model) if name.endswith("_")}
        assert_array_equal(twin.predict_proba(FRAME), model.predict_proba(FRAME))
        assert not np.shares_memory(twin.coefs_[0], model.coefs_[0])
