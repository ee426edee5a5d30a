"""Opens tabular estimators that were saved or pickled in format 1.

Format 1 parsed cells by other rules, and an old model must go on predicting as it did. Its two
kinds of column therefore keep their own readings here. `fit` never creates them.
"""

from __future__ import annotations

import contextlib
import datetime as dt
import inspect
import math
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from ... import _checks
from .._saving import Saved
from .._types import Array
from ._reading.cells import Cells, Numbers, RawColumn, Times, as_cells
from ._reading.features import EncodedColumn, Feature, Reading, check_list

_BOOLEANS = {"true": 1.0, "false": 0.0}
_MICROSECOND = np.timedelta64(1, "us")
_MISSING_MARKERS = frozenset(
    ("", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "missing",
     "unknown")
)  # fmt: skip


def _number_in(cell: Any) -> float | None:
    """Returns the number that a cell holds or spells, or None."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return None if "_" in cell else float(cell)
        return _BOOLEANS.get(cell.strip().lower())
    if isinstance(cell, dt.timedelta):
        return cell.total_seconds()
    if isinstance(cell, np.timedelta64):
        return float(cell / _MICROSECOND) / 1e6
    if isinstance(cell, dt.time):
        return cell.hour * 3600 + cell.minute * 60 + cell.second + cell.microsecond / 1e6
    return float(cell) if isinstance(cell, Real | Decimal | np.bool_) else None


def _time_in(cell: Any) -> float | None:
    """Returns the seconds since 1970 of a date or its ISO 8601 text, by default in UTC, or None."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, str) and "-" in cell:
        with contextlib.suppress(ValueError):
            cell = dt.datetime.fromisoformat(cell.strip())
    if not isinstance(cell, dt.date):
        return None
    moment = cell if isinstance(cell, dt.datetime) else dt.datetime.combine(cell, dt.time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=dt.UTC)).timestamp()


def _canonical_value(text: str) -> object:
    """Returns the same for all spellings of one number, such as 7, 7.0 and "007"."""
    with contextlib.suppress(ValueError):
        return text if "_" in text else int(text)
    number = _number_in(text)
    return text if number is None or not math.isfinite(number) else number


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING_MARKERS)


@dataclass
class NumberColumn(Reading):
    """Format 1's reading of numbers or dates, with a flag if training had missing values."""

    is_time: bool
    takes_any_text: bool = False  # whether any text counts as missing, or only the usual markers
    has_flag: bool = False
    features: list[Feature] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("is_time", "takes_any_text", "has_flag"):
            _checks.flag(name, getattr(self, name))
        check_list("features", self.features, Feature)

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "date" if self.is_time else "number"

    @property
    def plain_width(self) -> int:
        return int(self.has_flag)

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        values = self.values(title, raw)
        return EncodedColumn(values, np.isnan(values)[:, None] if self.has_flag else None)

    def values(self, name: str, raw: RawColumn) -> Array:
        kind = "dates" if self.is_time else "numbers"
        if isinstance(raw, Cells):
            read = _time_in if self.is_time else _number_in
            numbers = [read(cell) for cell in raw.distinct]
            for cell, number in zip(raw.distinct, numbers, strict=True):
                if number is None and not (self.takes_any_text or _is_missing(cell)):
                    raise ValueError(f"{name} held {kind} in training, but now has {cell!r}.")
            values = np.array(numbers, np.float64)[raw.indices]
        else:
            values = raw.values
            if isinstance(raw, Times) != self.is_time and not np.isnan(values).all():
                raise ValueError(f"{name} held {kind} in training, but now has another type.")
        if (infinite := np.isinf(values)).any():
            raise ValueError(
                f"{name} has an infinite value (inf) at row {infinite.argmax()}. Replace it by a "
                "finite number, or by NaN for missing."
            )
        return values


@dataclass
class CategoryColumn(Reading):
    """Format 1's reading of categories. A code is an index into `categories`; None is missing."""

    kind = "category"
    categories: list[str | None] = field(default_factory=list)
    has_other: bool = False  # whether rare and unseen categories share a code, or else get -1

    def __post_init__(self) -> None:
        check_list("categories", self.categories, str | None)
        _checks.flag("has_other", self.has_other)

    @property
    def code_count(self) -> int:
        return len(self.categories) + self.has_other

    @cached_property
    def _codes(self) -> tuple[dict[object, int], dict[object, int]]:
        """The codes by exact text, and by canonical value."""
        by_text = {category: code for code, category in enumerate(self.categories)}
        by_value = {
            _canonical_value(x): code for x, code in reversed(by_text.items()) if x is not None
        }
        return dict(by_text.items()), by_value

    def encode(self, title: str, raw: RawColumn) -> EncodedColumn:
        cells = as_cells(title, Numbers(raw.values, raw.values) if isinstance(raw, Times) else raw)
        by_text, by_value = self._codes
        other = len(self.categories) if self.has_other else -1

        def code(cell: Any) -> int:
            if cell is None:
                return by_text.get(None, other)
            text = str(cell)
            return by_text[text] if text in by_text else by_value.get(_canonical_value(text), other)

        return EncodedColumn(codes=np.array([code(cell) for cell in cells.distinct])[cells.indices])

    def code_lookup(self) -> tuple[dict[str, int], int]:
        """Returns the codes for ONNX, where "" means missing unless it is itself a category."""
        codes = {"": self.categories.index(None)} if None in self.categories else {}
        codes |= {text: code for code, text in enumerate(self.categories) if text is not None}
        return codes, len(self.categories) if self.has_other else -1


# A model that is saved again keeps these readings, so a file of any format may name them.
PARTS = (NumberColumn, CategoryColumn)


def attributes_in(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the fitted attributes in a file of any format, as the present format writes them."""
    if document["format"] != 1:
        return document["attributes"]

    def with_type(column: dict[str, Any]) -> dict[str, Any]:
        if "categories" in column:
            return column | {"type": "CategoryColumn"}
        features = [feature | {"type": "Feature"} for feature in column["features"]]
        return column | {"type": "NumberColumn", "features": features}

    encoder = document["encoder"]
    columns = [with_type(column) for column in encoder["columns"]]
    return document["fitted"] | {"_encoder": encoder | {"type": "Encoder", "columns": columns}}


def add_missing_attributes(estimator: Saved) -> None:
    """Gives an old estimator the defaults of newer parameters, and equal member weights."""
    state = estimator.__dict__
    for name, parameter in inspect.signature(estimator._public_class()).parameters.items():
        state.setdefault(name, parameter.default)
    if members := state.get("members_"):
        state.setdefault("member_weights_", np.full(len(members), 1 / len(members)))
