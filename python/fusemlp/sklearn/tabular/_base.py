"""The base class of the tabular classifier and regressor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import column_or_1d
from sklearn.utils.validation import check_is_fitted

from ..._data import ColumnLabels
from ..._io import Codec, ModelFile
from ...ensemble.records import networks_file, networks_in
from ...errors import ModelFileError
from ...network import MLP
from .._saving import Saved
from .._types import Array, Label, Path
from . import _format_1
from ._encoder import ENCODER_PARTS, Encoder, FeatureCallback
from ._ensemble.blend import Blend, BlendCache
from ._ensemble.explain import contributions
from ._ensemble.tasks import LogLink
from ._ensemble.training import Training
from ._explanation import Explanation, Labels, read_rows
from ._reading.features import check_list
from ._report import Report
from ._time.prices.elasticities import Elasticities
from ._time.trend import Trend

# `explain` draws this many of a user's background rows, if there are more.
_MOST_BACKGROUND = 256
# The attributes that both estimators save.
SAVED = {
    "_encoder": Encoder,
    "member_weights_": np.ndarray,
    "feature_importances_": np.ndarray,
    "held_out_predictions_": np.ndarray,
    "held_out_score_": float,
    "_background": np.ndarray,
    "_target_labels": list,
}


def target_labels(y: Any) -> list[Label]:
    """Returns the labels of a frame of several targets, or none if they cannot identify them."""
    labels = ColumnLabels.of(y) or ()
    return list(labels) if len(set(labels)) == len(labels) > 1 else []


def as_targets(name: str, y: Any, rows: int, labels: Sequence[Label] = ()) -> Array:
    """Returns an array with one target for each row, or with a row of several.

    A frame's columns are matched with the `labels` of training, if there are any.
    """
    given = ColumnLabels.of(y) if labels else None
    places = None if given is None else given.match(labels, range(len(labels)), name)
    # As objects, a list that mixes text with NaN still shows its NaN.
    has_text = isinstance(y, list | tuple) and any(isinstance(x, str) for x in y)
    y = y.toarray() if issparse(y) else np.asarray(y, object if has_text else None)
    if y.ndim != 2 or y.shape[1] < 2:
        y = column_or_1d(y, warn=True)
    if len(y) != rows:
        table = name.replace("y", "X")
        raise ValueError(
            f"{table} and {name} have inconsistent numbers of samples: {rows}, {len(y)}."
        )
    return y if places is None else y[:, list(places.values())]


class TabularEstimator(Saved):
    """Holds a fitted encoder and ensemble, and predicts with, explains, saves and loads them."""

    _encoder: Encoder
    # A pickle from version 0.2 lacks these two.
    time_column: Any = None
    monotonic_cst: Any = None
    members_: list[MLP]
    member_weights_: Array
    _blends: BlendCache  # It is not saved, and follows changes to the members and their weights.
    _log_link: LogLink | None = None
    _target_labels: Sequence[Label] = ()  # A model from version 0.2 has none.
    _network_attributes: ClassVar[tuple[str, ...]] = ("members_",)  # Each is a list of networks.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.input_tags.sparse = True
        return tags

    def _begin(
        self, X: Any, y: Any, X_val: Any, y_val: Any, groups: Any
    ) -> tuple[Training, dict[str, Array]]:
        """Starts a fit. Returns it with the arrays of y and, if given, of y_val, by name."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together. Pass both, or neither.")
        run = Training(self, X, X_val, groups)
        targets = {"y": as_targets("y", y, run.x_rows)}
        if y_val is not None:
            targets["y_val"] = own = as_targets("y_val", y_val, run.val_rows, target_labels(y))
            if own.shape[1:] != targets["y"].shape[1:]:
                raise ValueError(
                    f"y_val has the shape {own.shape}, but y has {targets['y'].shape}."
                )
        return run, targets

    def _adopt(self, y: Any, **fitted: Any) -> Self:
        """Replaces the whole fitted state at once, so that a failed fit changes nothing."""
        for name in ("feature_names_in_", *self._saved):
            self.__dict__.pop(name, None)
        self.__dict__.update(fitted, _blends=BlendCache())
        if labels := target_labels(y):
            self._target_labels = labels
        self._name_features()
        return self

    def _name_features(self) -> None:
        names, sparse_width = self._encoder.names, self._encoder.sparse_width
        self.n_features_in_ = sparse_width or len(self._encoder.columns)
        if names is not None and not sparse_width and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)

    @property
    def columns_(self) -> Report:
        """How each column of X was read: a dict by label, which prints as a table."""
        check_is_fitted(self)
        return Report.of(self._encoder, getattr(self, "_trend", None))

    def _inputs(self, X: Any, see: FeatureCallback | None = None) -> Array:
        if "_encoder" not in self.__dict__:
            check_is_fitted(self)
        return self._encoder.transform(X, type(self).__name__, see)

    @property
    def _member_blend(self) -> Blend:
        return self._blends.get("members", self.members_, self.member_weights_.tolist())

    def _blend(self, inputs: Array) -> Array:
        """Returns the weighted mean of the members' probabilities or standardised targets."""
        return self._member_blend.predict(inputs, self._log_link)

    def _explained(self, inputs: Array) -> Array:
        """Returns the predictions that `explain` accounts for."""
        raise NotImplementedError

    def _reference_rows(self) -> Array:
        check_is_fitted(self)
        if "_background" not in self.__dict__:
            raise AttributeError(
                "This model is from a version that could not explain. Fit it again."
            )
        return self.__dict__["_background"]

    def _explanation(
        self, X: Any, background: Any, predict: Callable[[Array], Array], outputs: Sequence[Any]
    ) -> Explanation:
        """Explains what `predict` gives for inputs. `outputs` labels its results, if several."""
        if background is None:
            starts = self._reference_rows()
        else:
            try:
                starts = self._inputs(background)
            except (ValueError, TypeError) as error:
                error.args = (f"In background: {error}",)
                raise
            if not len(starts):
                raise ValueError("background needs at least one row.")
            if len(starts) > _MOST_BACKGROUND:
                starts = np.random.RandomState(0).permutation(starts)[:_MOST_BACKGROUND]
        encoder = self._encoder
        inputs, cells, numbers = read_rows(encoder, X, type(self).__name__)
        values = contributions(encoder, inputs, starts, predict)
        columns = [encoder.label(x) for x in range(len(encoder.columns))]
        own = list(outputs) if values.ndim > 2 else None
        expected = predict(starts).mean(axis=0)
        return Explanation.of(values, Labels(expected, columns, own, cells, numbers))

    @property
    def expected_value_(self) -> Any:
        """The mean prediction for the synthetic rows with which `explain` compares.

        They are chosen to make it nearly the mean prediction for the rows of training.
        """
        return self._explained(self._reference_rows()).mean(axis=0)

    def save(self, path: Path) -> None:
        """Writes the model and its preprocessing, without pickle, for `fusemlp.load`."""
        check_is_fitted(self)
        self._save(path, optimizer=False)

    @classmethod
    def _codec(cls, tensors: dict[str, Array]) -> Codec:
        return Codec(*ENCODER_PARTS, *_format_1.PARTS, Trend, Elasticities, tensors=tensors)

    def _has_networks(self) -> bool:
        return all(name in vars(self) for name in self._network_attributes)

    def _networks_file(self, optimizer: bool) -> ModelFile:
        return networks_file({name: getattr(self, name) for name in self._network_attributes})

    def _restore_networks(self, file: ModelFile) -> None:
        self.__dict__.update({name: networks_in(file, name) for name in self._network_attributes})
        self._blends = BlendCache()

    @classmethod
    def _attributes_in(cls, document: dict[str, Any]) -> Mapping[str, Any]:
        return _format_1.attributes_in(document)

    def _state(self) -> dict[str, Any]:
        return {name: x for name, x in super()._state().items() if name != "_blends"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._blends = BlendCache()
        _format_1.add_missing_attributes(self)

    def _check_loaded(self) -> None:
        _format_1.add_missing_attributes(self)
        self._name_features()
        check_list("_target_labels", list(self._target_labels), str | int | float | tuple | None)
        members, columns, width = (
            len(self.members_),
            len(self._encoder.columns),
            self._encoder.width,
        )
        shapes = {
            "member_weights_": (members,),
            "feature_importances_": (columns,),
            "_background": (width,),
        }
        for name in shapes.keys() & vars(self).keys():
            array = getattr(self, name)
            is_real = array.dtype.kind == "f" and np.isfinite(array).all()
            shape = array.shape[1:] if name == "_background" else array.shape
            if not is_real or shape != shapes[name]:
                raise ModelFileError(f"its {name} does not fit its networks and columns.")
        if (self.member_weights_ < 0).any() or not self.member_weights_.any():
            raise ModelFileError("its member_weights_ are negative, or all zero.")
        for name in self._network_attributes:
            if {net.inputs for net in getattr(self, name)} != {self._input_count(name)}:
                raise ModelFileError("its networks disagree with its columns.")
        if not self._is_consistent():
            raise ModelFileError("its networks disagree with its description of the target.")

    def _input_count(self, networks: str) -> int:
        """Returns how many inputs each network in the attribute `networks` must take."""
        return self._encoder.width

    def _is_consistent(self) -> bool:
        """Returns whether the attributes, which may come from a file, can predict together."""
        raise NotImplementedError
