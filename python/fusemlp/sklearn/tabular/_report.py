"""The report in `columns_`, which says how each column was read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._encoder import Encoder
from ._reading.features import LeftOut, Reading
from ._reading.quantities import QuantityReading
from ._time.trend import Trend


class ColumnReport(NamedTuple):
    kind: str  # "number", "date", "category", "text", "vector" or "left out"
    layout: str
    missing: float  # the share of training's rows, or NaN if that is not known
    note: str  # why it was left out, the words among its values, or its part in a forecast


def _first_few(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 5 else [*items[:5], "..."])


def _report_on(column: Reading, powers: Sequence[float]) -> ColumnReport:
    if not column.is_used:
        reason = column.reason if isinstance(column, LeftOut) else "it hardly varies"
        return ColumnReport(LeftOut.kind, "", column.missing, reason)
    words = [repr(x) for x in column.words if x] if isinstance(column, QuantityReading) else []
    words += ["limits"] if getattr(column, "limits", None) else []
    notes = [f"also {_first_few(words)}"] if words else []
    if direction := getattr(column, "direction", 0):
        notes.append("increasing" if direction > 0 else "decreasing")
    if len(powers):
        notes.append("elasticity " + _first_few([f"{x:.2g}" for x in powers]))
    if column.hidden_width and not column.has_logarithm:
        notes.append("a key of the series" if column.kind == "category" else "the time")
    if isinstance(column, QuantityReading) and column.calendar is not None:
        notes.append(f"recurring days: {_first_few(column.calendar.names)}")
    return ColumnReport(column.kind, column.layout, column.missing, "; ".join(notes))


class Report(dict[Any, ColumnReport]):
    """A dict from each column's label to its `ColumnReport`, which prints as a table."""

    @classmethod
    def of(cls, encoder: Encoder, trend: Trend | None) -> Report:
        powers: dict[int | None, list[float]] = {}
        if trend is not None and (own := trend.elasticities) is not None:
            powers = dict(zip(own.places, own.powers[-1].tolist(), strict=True))
        return cls(
            (encoder.label(index), _report_on(x, powers.get(encoder.hidden_inputs.get(index), ())))
            for index, x in enumerate(encoder.columns)
        )

    def __repr__(self) -> str:
        lines = [("column", *ColumnReport._fields)]
        for label, (kind, layout, missing, note) in self.items():
            share = "" if math.isnan(missing) else f"{missing:.1%}"
            lines.append((repr(label), kind, layout, share, note))
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Prints the table in IPython, which would otherwise show a plain dict."""
        printer.text(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({label: tuple(report) for label, report in self.items()},)
