"""The estimator that stands in for a Gaussian process."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtri
from sklearn.base import MultiOutputMixin, RegressorMixin, clone
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ... import _checks
from ..._data import ColumnLabels, squeeze
from ..._io import Codec, ModelFile
from ...ensemble import Ensemble
from ...ensemble.records import networks_file, networks_in
from ...errors import ModelFileError
from ...network import MLP
from .. import _constraints, _inputs
from .._saving import Saved
from .._types import Array, Path
from .._workers import Map, thread_map
from ._assembly import assemble
from ._components import Component, Fitted, fit_components
from ._design import Design, Units, scaled, without_copies
from ._failures import suspect_rows
from ._levels import Levels
from ._uncertainty import Remainder, covariances, variances

# Suspect runs are left out if that leaves at most this share of the targets' variance unpredicted.
_PREDICTABLE = 0.25


def _read_jacobian(given: Any, X: Any, shape: tuple[int, int, int]) -> Array:
    """Returns the derivatives as (rows, targets, inputs). A frame is matched with X by label."""
    ours, theirs = ColumnLabels.of(X), ColumnLabels.of(given)
    array = check_array(
        given,
        dtype=np.float64,
        ensure_all_finite="allow-nan",
        ensure_2d=False,
        allow_nd=True,
        input_name="jacobian",
    )
    if ours and theirs and len(ours) == len(theirs) and set(ours) == set(theirs):
        array = array[:, [list(theirs).index(x) for x in ours]]
    short = shape[::2] if shape[1] == 1 else shape
    if array.shape not in (shape, short, (shape[0], *(x for x in shape[1:] if x > 1))):
        raise ValueError(
            f"jacobian must have the shape {shape}, which is (rows, targets, inputs), not "
            f"{array.shape}. An axis of one target may be left out."
        )
    return array.reshape(shape)


def _fit(raw: Design, seed: int, map_: Map) -> tuple[list[Fitted], Units, Remainder]:
    design, units = scaled(raw)
    parts = fit_components(design, seed, map_)
    return parts, units, Remainder.of(design, parts, seed)


def _fit_without_failures(
    X: Array, y: Array, weights: Array | None, jacobian: Array | None, seed: int, map_: Map
) -> tuple[list[Fitted], Units, Remainder]:
    """Leaves out suspect runs, unless the others are only noise, of which those are the signal."""
    raw = without_copies(X, y, weights, jacobian)
    if len(suspects := suspect_rows(raw)):
        failed = np.hstack([raw.X, raw.y])[suspects, None]
        is_failed = (np.hstack([X, y]) == failed).all(axis=2).any(axis=0)
        kept = np.where(is_failed, 0.0, 1.0 if weights is None else weights)
        parts, units, remainder = _fit(without_copies(X, y, kept, jacobian), seed, map_)
        if remainder.error.mean() <= _PREDICTABLE:
            warnings.warn(
                "fit leaves out these rows as failed runs, since their targets are far beyond all "
                f"the others: {np.flatnonzero(is_failed).tolist()}.",
                stacklevel=3,
            )
            return parts, units, remainder
    return _fit(raw, seed, map_)


class SurrogateRegressor(MultiOutputMixin, RegressorMixin, Saved):  # type: ignore[misc]
    """Learns a function from the runs of a simulator or an experiment, with no settings.

    Small networks of several shapes train by Bayesian Levenberg-Marquardt, and those with the most
    evidence are averaged. It takes numbers in their own units, and predicts with an uncertainty as
    scikit-learn's `GaussianProcessRegressor` does. Large designs train with SOAP.

    Parameters
    ----------
    n_jobs : int, optional
        How many networks train at once. The default is one for each core. Results do not depend
        on it.
    random_state : int or RandomState, optional

    Attributes
    ----------
    ensemble_ : fusemlp.Ensemble
        Gives what `predict` does, in the same units, and has `to_c` and `to_onnx`.
    noise_ : float, or an array for several targets
        The standard deviation of what the networks take for noise, in a row of average weight.
    n_features_in_, feature_names_in_
    """

    __module__ = "fusemlp.sklearn"  # Pickles name the class by this public module.
    _saved: ClassVar[Mapping[str, Any]] = {
        "feature_names_in_": np.ndarray,
        "_units": tuple,
        "_components": list,
        "_remainder": Remainder,
    }
    _network_attributes = ("ensemble_", "_nets")

    ensemble_: Ensemble
    _units: tuple[Array, ...]
    _components: list[Component]
    _nets: list[MLP]  # those of each component in turn, in scaled units
    _remainder: Remainder

    def __init__(self, *, n_jobs: int | None = None, random_state: Any = None) -> None:
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, jacobian: Any = None, sample_weight: Any = None) -> Self:
        """Trains new networks. An error leaves the model as it was.

        Parameters
        ----------
        X : array or DataFrame of shape (rows, inputs)
        y : array of shape (rows,) or (rows, targets)
        jacobian : array of shape (rows, targets, inputs), optional
            Known derivatives of y by X, with NaN for unknown ones. An axis of one target may be
            left out.
        sample_weight : array of shape (rows,), optional
            Not negative. A row's noise has a variance in proportion to one over its weight.
        """
        _constraints.check_parameters(self, _constraints.SURROGATE)
        fresh = clone(self)
        rows, y = validate_data(fresh, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y").reshape(len(rows), -1)
        weights = _inputs.check_weights(sample_weight, len(rows), "sample_weight")
        if weights is not None and not weights.any():
            raise ValueError("sample_weight is zero for every row.")
        if jacobian is not None:
            jacobian = _read_jacobian(jacobian, X, (*y.shape, rows.shape[1]))
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with thread_map(self.n_jobs) as map_:
            parts, units, remainder = _fit_without_failures(rows, y, weights, jacobian, seed, map_)
            ensemble = assemble(
                parts, units, X[:1] if hasattr(fresh, "feature_names_in_") else None
            )
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(
            {name: x for name, x in vars(fresh).items() if name.endswith("_in_")},
            ensemble_=ensemble,
            _units=tuple(units),
            _components=[x.component for x in parts],
            _nets=[net for x in parts for net in x.nets],
            _remainder=remainder,
        )
        return self

    @property
    def _parts(self) -> list[Fitted]:
        nets = iter(self._nets)
        return [Fitted(x, list(itertools.islice(nets, len(x.weights)))) for x in self._components]

    @property
    def noise_(self) -> Any:
        check_is_fitted(self)
        variance = self._remainder.unfitted + sum(x.noise @ x.basis**2 for x in self._components)
        return squeeze(np.sqrt(variance)[None] * Units(*self._units).target_scale)[0]

    def _rows(self, X: Any) -> Array:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """Returns (rows,) or (rows, targets) predictions, and with them their uncertainty if asked.

        The standard deviations have that shape too, and the covariances (rows, rows) or (rows,
        rows, targets). Both are those of a new run's error, so they include the noise.
        """
        fitted = self.__dict__
        is_plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind == "f"
        is_plain = is_plain and "ensemble_" in fitted and "feature_names_in_" not in fitted
        if is_plain and not (return_std or return_cov):
            # For speed, such an array is checked only if the ensemble refuses it.
            try:
                return self.ensemble_.predict(X)
            except ValueError:
                pass
        if return_std and return_cov:
            raise ValueError("At most one of return_std and return_cov can be requested.")
        X = self._rows(X)
        mean, units = self.ensemble_.predict(X), Units(*self._units)
        if not (return_std or return_cov):
            return mean
        centred, scale = X - units.input_shift, units.target_scale
        given = self._parts, centred / units.input_scale, len(scale)
        places = (centred / np.minimum(units.input_scale, units.distance_scale)).clip(-1e100, 1e100)
        if return_std:
            rest = self._remainder.variances(places)
            return mean, squeeze(np.sqrt(variances(*given) + rest) * scale)
        total = covariances(*given) + self._remainder.covariances(places)
        return mean, (total * scale**2).reshape(len(X), *mean.shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Returns (rows, 2) or (rows, targets, 2) bounds that hold that share of new runs."""
        coverage = _checks.number("coverage", coverage, above=0, below=1)
        mean, std = self.predict(X, return_std=True)
        return mean[..., None] + std[..., None] * ndtri([0.5 - coverage / 2, 0.5 + coverage / 2])

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Array:
        """Draws (rows, n_samples) or (rows, targets, n_samples) runs, jointly for the rows."""
        count, rng = _checks.whole("n_samples", n_samples), check_random_state(random_state)
        mean, covariance = self.predict(X, return_cov=True)
        values, vectors = np.linalg.eigh(covariance.reshape(len(mean), len(mean), -1).T)
        draws = np.sqrt(values.clip(0))[..., None] * rng.standard_normal((*values.shape, count))
        return mean[..., None] + (vectors @ draws).swapaxes(0, 1).reshape(*mean.shape, count)

    def jacobian(self, X: Any) -> Array:
        """Returns the derivatives of `predict`, as (rows, targets, inputs)."""
        X = self._rows(X)
        return self.ensemble_.jacobian(X)

    def save(self, path: Path) -> None:
        """Writes a safetensors file, without pickle, for `fusemlp.load`."""
        check_is_fitted(self)
        self._save(path, optimizer=False)

    @classmethod
    def _codec(cls, tensors: dict[str, Array]) -> Codec:
        return Codec(Component, Remainder, Levels, tensors=tensors)

    def _has_networks(self) -> bool:
        return "ensemble_" in vars(self)

    def _networks_file(self, optimizer: bool) -> ModelFile:
        file = networks_file({"members": self.ensemble_.members, "scaled": self._nets})
        file.document["weights"] = self.ensemble_.weights.tolist()
        return file

    def _restore_networks(self, file: ModelFile) -> None:
        self.ensemble_ = Ensemble(networks_in(file, "members"), file.document["weights"])
        self._nets, self.n_features_in_ = networks_in(file, "scaled"), self.ensemble_.inputs

    def _check_loaded(self) -> None:
        _constraints.check_parameters(self, _constraints.SURROGATE)
        row = np.zeros((1, self.n_features_in_)) + Units(*self._units).input_shift
        unnamed = self.__copy__()
        names = unnamed.__dict__.pop("feature_names_in_", row[0])
        mean, std = unnamed.predict(row, return_std=True)
        is_whole = sum(len(x.weights) for x in self._components) == len(self._nets)
        if not (is_whole and names.shape == row[0].shape and mean.shape == std.shape):
            raise ModelFileError("its networks disagree with its description of them.")
        if not np.isfinite(std).all():
            raise ModelFileError("its uncertainty is not a number.")
