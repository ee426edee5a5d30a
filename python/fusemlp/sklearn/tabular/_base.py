"""What the tabular classifier and regressor share."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ... import _checks, _io
from ..._data import BLOCK_BYTES, Array, as_sample_weight, relative
from ..._train import Progress
from ...errors import ModelFileError
from ...network import MLP
from ...outputs import Output
from .._saving import Record, Saved
from ._encoder import ENCODER_PARTS, Encoder, tag_format_1
from ._ensemble import Budget, Member, assign_folds, held_out_outputs, train_members
from ._recipe import Recipe
from ._report import Report
from ._signals import Signals
from ._table import Table, read_table

# The held-out rows that calibration sees, at least, however many classes there are.
_LEAST_SAMPLE = 500


class TabularEstimator(Saved):
    n_members: int
    epochs: int | None
    column_types: Any = None  # which a pickle of format 1 lacks
    time_limit: float | None
    n_jobs: int | None
    progress: bool | None
    random_state: Any

    _encoder: Encoder
    _network_attributes: ClassVar[tuple[str, ...]] = ("members_",)  # each is a list

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _begin(self, X: Any, y: Any, sample_weight: Any) -> Training:
        members = _checks.whole("n_members", self.n_members, least=2, most=1000)
        epochs = None if self.epochs is None else _checks.whole("epochs", self.epochs)
        deadline = None
        if self.time_limit is not None:
            deadline = time.time() + _checks.number("time_limit", self.time_limit, above=0)
        if self.progress is not None:
            _checks.flag("progress", self.progress)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = read_table(X)
        # As objects, a list that mixes text with NaN still shows its NaN.
        has_text = isinstance(y, list | tuple) and any(isinstance(x, str) for x in y)
        y = column_or_1d(np.asarray(y, object if has_text else None), warn=True)
        if len(y) != table.rows:
            raise ValueError(
                f"X and y have inconsistent numbers of samples: {table.rows}, {len(y)}."
            )
        weights = (
            None if sample_weight is None else relative(as_sample_weight(sample_weight, len(y)))
        )
        return Training(self, table, y, weights, members, epochs, deadline)

    def _adopt(self, encoder: Encoder, **fitted: Any) -> Self:
        """Replaces the whole fitted state at once, so that a failed fit changes nothing."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fitted, _encoder=encoder, n_features_in_=len(encoder.columns))
        if encoder.names is not None and all(isinstance(name, str) for name in encoder.names):
            self.feature_names_in_ = np.array(encoder.names, object)
        return self

    @property
    def columns_(self) -> Report:
        """How each column of X was read: a dict by label, which prints as a table."""
        check_is_fitted(self)
        return Report.of(self._encoder)

    def _inputs(self, X: Any, see: Any = None) -> Array:
        check_is_fitted(self)
        return self._encoder.transform(X, type(self).__name__, see)

    def save(self, path: _io.Path) -> None:
        """Writes the model and its preprocessing, without pickle, for `fusemlp.load`."""
        check_is_fitted(self)
        self._save(path, optimizer=False)

    @classmethod
    def _codec(cls, tensors: dict[str, Array]) -> _io.Codec:
        return _io.Codec(*ENCODER_PARTS, tensors=tensors)

    def _has_networks(self) -> bool:
        return all(name in vars(self) for name in self._network_attributes)

    def _network_record(self, optimizer: bool) -> Record:
        networks: dict[str, list[_io.Document]] = {name: [] for name in self._network_attributes}
        arrays: dict[str, Array] = {}
        for name, documents in networks.items():
            for index, net in enumerate(getattr(self, name)):
                document, own = _io.to_record(net._model, optimizer=False)
                documents.append(document)
                arrays |= {f"{name}{index}/{key}": array for key, array in own.items()}
        return {"networks": networks}, arrays

    def _restore_networks(self, document: _io.Document, arrays: Mapping[str, Array]) -> None:
        by_network: dict[str, dict[str, Array]] = {}
        for key, array in arrays.items():
            owner, name = key.split("/")
            by_network.setdefault(owner, {})[name] = array
        for name in self._network_attributes:
            self.__dict__[name] = [
                MLP._of(_io.from_record(each, by_network[f"{name}{index}"]))
                for index, each in enumerate(document["networks"][name])
            ]

    @classmethod
    def _attributes_in(cls, document: _io.Document) -> Mapping[str, Any]:
        if document["format"] == 1:
            return document["fitted"] | {"_encoder": tag_format_1(document["encoder"])}
        return document["attributes"]

    def _check_loaded(self) -> None:
        self._adopt(self._encoder)
        for name in self._network_attributes:
            if {net.inputs for net in getattr(self, name)} != {self._encoder.width}:
                raise ModelFileError("its networks disagree with its columns.")
        if not self._is_consistent():
            raise ModelFileError("its networks disagree with its description of the target.")

    def _is_consistent(self) -> bool:
        """Whether the attributes that a file gave can predict together."""
        raise NotImplementedError


class Training:
    """The checked data and settings of one fit."""

    def __init__(
        self,
        owner: TabularEstimator,
        table: Table,
        y: Array,
        weights: Array | None,
        members: int,
        epochs: int | None,
        deadline: float | None,
    ) -> None:
        self._table, self.y, self.weights = table, y, weights
        self._owner, self._members, self._epochs, self._deadline = owner, members, epochs, deadline
        self._rng = check_random_state(owner.random_state)

    def encode(self, targets: Array, classes: int | None = None) -> Array:
        """Learns to read the table. Returns the targets of the rows that have weight.

        The others could fill a fold, so they are left out.
        """
        weights = self.weights
        if weights is not None and not weights.any():
            raise ValueError("sample_weight or class_weight is zero for every row.")
        if (len(targets) if weights is None else np.count_nonzero(weights)) < 2:
            raise ValueError("Training needs at least 2 rows, but there is only 1 sample.")
        signals = functools.cache(lambda: Signals.of(targets, classes, weights))
        self.encoder, self.inputs = Encoder.fit_transform(
            self._table, self._owner.column_types, signals
        )
        if weights is not None and not (kept := weights > 0).all():
            self.inputs, self.weights, targets = self.inputs[kept], weights[kept], targets[kept]
        return targets

    def train(
        self, targets: Array, output: Output, *, is_minor: bool = False, time_share: float = 1.0
    ) -> tuple[list[MLP], Array, Array]:
        """Returns the networks, the rows that they held out, and those rows' linear outputs.

        With very many outputs, the rows are a sample.
        """
        recipe = Recipe.for_table(self.encoder, len(targets), self._epochs, is_minor)
        count = min(2 if is_minor else self._members, len(targets))
        # Few members would each lose too many rows, so some folds then go unheld.
        folds = count if is_minor else min(max(count, 5), len(targets))
        fold_of = assign_folds(targets, folds, self._rng)
        members = [
            Member(*recipe.member(output, int(self._rng.randint(2**31))), fold)
            for fold in range(count)
        ]
        deadline = self._deadline and time.time() + time_share * (self._deadline - time.time())
        progress = Progress(False if is_minor else self._owner.progress, count, "member")
        arrays = self.inputs, targets, self.weights
        try:
            nets = train_members(
                members, arrays, fold_of, Budget(deadline, progress), self._owner.n_jobs
            )
        finally:
            progress.close()
        held = np.flatnonzero(fold_of < count)
        most = max(_LEAST_SAMPLE, BLOCK_BYTES // 2 // output.width)
        if output.width > 1 and len(held) > most:
            held = self._rng.choice(held, most, replace=False)
        return nets, held, held_out_outputs(nets, self.inputs, fold_of, held)
