"""Files that earlier versions wrote must open and predict as they did."""

import dataclasses
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fusemlp as fm
import fusemlp.sklearn
import stored
from cases import assert_all_close, assert_close, quartic, stored_training
from fusemlp import _io

FOLDER = Path(__file__).parents[1] / "fixtures"


def stored_models(*patterns):
    found = (path for pattern in patterns for path in FOLDER.glob(pattern))
    paths = sorted(x for x in found if x.suffix in (".safetensors", ".pickle"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(FOLDER)))


def opened(path):
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return fm.load(path, cost=quartic if path.stem in ("custom", "mid_epoch") else None)


@stored_models("format-*/*")
def test_an_old_file_predicts_and_resumes_as_it_did(path):
    net = opened(path)
    with np.load(path.with_suffix(".npz")) as wanted:
        X, y = wanted["X"], wanted["y"]
        assert_close(net.linear_outputs(X), wanted["linear_outputs"], net.dtype)
        assert_close(net.predict(X), wanted["predictions"], net.dtype)
        assert_close(net.loss(X, y), wanted["loss"], net.dtype)
        if "resumed" in wanted:
            net.fit(X, y, epochs=1, **stored_training(path.stem))
            assert_close(net.linear_outputs(X), wanted["resumed"], net.dtype)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("is_saved_again", [False, True])
@stored_models("format-*/estimators/*", "format-*/features/*")
def test_an_old_estimator_answers_as_it_did(path, is_saved_again, tmp_path):
    model = opened(path)
    if is_saved_again:
        model.save(tmp_path / "again")
        model = fm.load(tmp_path / "again")
    is_feature = path.parent.name == "features"
    found = (stored.FEATURES[path.stem].answers if is_feature else stored.answers)(model)
    with np.load(path.with_suffix(".npz")) as wanted:
        assert found.keys() == wanted.keys()
        for name, values in wanted.items():
            if values.dtype.kind == "U":
                assert found[name].tolist() == values.tolist()
            else:
                assert_close(found[name], values, "float32")


def test_the_fixtures_hold_the_features_that_they_are_named_for():
    models = {x.stem: fm.load(x) for x in FOLDER.glob("format-*/features/*.safetensors")}
    assert models.keys() == stored.FEATURES.keys()
    assert "recurring days" in models["panel_forecast"].columns_["day"].note
    assert models["panel_forecast"].columns_["shop"].note == "a key of the series"
    assert models["monotone"].columns_["years"].note == "also 'refused', limits; increasing"
    assert len(models["monotone_quantiles"].members_[0].output) == 3
    assert models["vectors"].columns_["embedding"].kind == "vector"
    assert list(models["wide_sparse"].columns_) == [500, "all columns"]


@stored_models("format-*/heads/*")
def test_an_old_file_with_heads_predicts_and_resumes_as_it_did(path):
    net = opened(path)
    with np.load(path.with_suffix(".npz")) as arrays:
        X, kinds = arrays["X"], ("y", "predictions", "resumed")
        y, predictions, resumed = ({x: arrays[f"{kind}.{x}"] for x in net.output} for kind in kinds)
    assert_all_close(net.predict(X), predictions, net.dtype)
    net.fit(X, y, epochs=1, **stored_training("heads"))
    assert_all_close(net.linear_outputs(X), resumed, net.dtype)


def names_in(part):
    if isinstance(part, str):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from names_in(item)
    elif dataclasses.is_dataclass(part):
        yield type(part).__name__
        yield from names_in(tuple(vars(part).values()))


def test_every_layer_activation_and_output_has_a_fixture():
    nets = [fm.load(path) for path in FOLDER.glob("format-*/*.safetensors")]
    covered = set(names_in(tuple((net.hidden, net.output) for net in nets)))
    assert {*(x.__name__ for x in _io.PARTS), *fm.activations.NAMES} - covered == set()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@stored_models("format-*/**/*")
def test_a_new_pickle_holds_the_file_and_names_only_public_objects(path):
    named = []

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, name))
            return super().find_class(module, name)

    model = opened(path)
    Spy(io.BytesIO(pickle.dumps(model))).load()
    for module, name in named:
        if module.startswith("fusemlp"):
            assert "._" not in module
            assert name in (*fm.__all__, *fusemlp.sklearn.__all__)
    assert safetensors.numpy.load(model.__getstate__()["file"])
