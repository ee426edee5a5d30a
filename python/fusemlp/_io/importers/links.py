"""An output's link, such as a sigmoid: finds it in a source, so that it is never applied twice."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from ..._data import Array
from ...outputs import Bounded, Categorical, Output
from .probes import Probe, is_plain
from .trace import Step, StepSpan

# One layer is looked for in at most this many blocks in a row.
MOST_BLOCKS = 8
# Runtimes take the logarithm of a softmax that has lost its digits, below the exponential of this.
LEAST_LOGARITHM = -700
# A result has no bound if it passes `_UNBOUNDED` when the linear layers give values of these sizes.
_SIZES, _UNBOUNDED = (1.0, 30.0, 1e40), 1e15
_LEAST_ROWS = 64  # of each size


def link_of(output: Output) -> str:
    if output.is_classifier:
        return "softmax" if isinstance(output, Categorical) else "sigmoid"
    return "exp" if output.has_log_link else ""


def _picking(source: Step, columns: Array, rows: int, shape: tuple[int, ...] = ()) -> Step:
    step = Step(source.name, "plain", shape or (rows, len(columns)), [source], bounds="none")
    step.run = lambda x: x.reshape(rows, -1)[:, columns].reshape(step.shape)
    return step


def _origin(step: Step, columns: Array, rows: int) -> tuple[Step, Array]:
    """Follows a step's columns back through the steps that only copy them, such as slices."""
    if not (step.is_linear and all(x.is_real and x.has_rows(rows) for x in step.sources)):
        return step, columns
    rng = np.random.default_rng(0)
    values = {x: rng.normal(size=x.shape) for x in step.sources}
    found = step.run(*(values[x] for x in step.sources)).reshape(rows, -1)[:, columns]
    for source, value in values.items():
        table = value.reshape(rows, -1)
        places = {x: place for place, x in enumerate(table[0])}
        picked = np.array([places.get(x, 0) for x in found[0]])
        if np.array_equal(table[:, picked], found):
            return source, picked
    return step, columns


def _on_columns(tail: StepSpan, columns: Array) -> StepSpan:
    """The steps as a function of those columns alone. The other columns get copies of them."""
    rows, places = tail.rows, np.arange(tail.inputs) % len(columns)
    places[columns] = np.arange(len(columns))
    entry = Step(tail.entry.name, "input", (rows, len(columns)))
    copies = {tail.entry: _picking(entry, places, rows, tail.entry.shape)}
    for step in tail.steps:
        copies[step] = dataclasses.replace(step, sources=[copies[x] for x in step.sources])
    return StepSpan(entry, [*copies.values(), _picking(copies[tail.last], columns, rows)], rows)


def without_link(
    span: StepSpan, links: Mapping[str, Callable[[Array], Array]]
) -> tuple[StepSpan, str]:
    """Takes one of the links off the end of the steps. Returns the others, and its name or "".

    The link's results may have been sliced, or joined with others, on their way to the end.
    """
    last, columns = span.last, np.arange(span.outputs)
    while (origin := _origin(last, columns, span.rows))[0] is not last:
        last, columns = origin
    blocks = span.up_to(last).blocks()
    for count in range(1, min(len(blocks), MOST_BLOCKS) + 1):
        tail = StepSpan.of(blocks[-count:])
        if not is_plain(tail) or tail.entry.size != tail.last.size:
            continue
        is_whole = np.array_equal(columns, np.arange(tail.outputs))
        probe = Probe(tail if is_whole else _on_columns(tail, columns))
        for name, link in links.items():
            least = LEAST_LOGARITHM if name == "log_softmax" else -np.inf
            if probe.agrees(link, 1.0 if name in ("log_softmax", "own") else 0.0, least):
                picks = [] if is_whole else [_picking(tail.entry, columns, span.rows)]
                steps = [*span.up_to(tail.entry).steps, *picks]
                return StepSpan(span.entry, steps, span.rows), name
    return span, ""


def _range_of(span: StepSpan) -> tuple[Array, Array]:
    """Each result's least and greatest value, when the linear layers may give any values."""
    rng, found = np.random.default_rng(0), []
    matrices = [x for x in span.steps if x.kind == "matrix"]
    for size in np.repeat(_SIZES, -(-_LEAST_ROWS // span.rows)):
        given = {x: size * rng.normal(size=x.shape) for x in matrices}
        found.append(span(size * rng.normal(size=(span.rows, span.inputs)), given))
    return np.fmin.reduce(np.vstack(found)), np.fmax.reduce(np.vstack(found))


def check_takes_link(span: StepSpan, output: Output, what: str) -> None:
    """Raises unless results that do not end in the output's link can be its linear outputs.

    They can if they have no bounds. Logits may have some, unless they resemble probabilities.
    """
    is_linked = np.ones(span.outputs, bool)
    if not (link_of(output) or isinstance(output, Bounded)):
        is_linked[output.location_outputs or slice(None)] = False
    if not is_linked.any():
        return
    low, high = _range_of(span)
    if not output.is_classifier:
        is_wrong = (low > -_UNBOUNDED) | (high < _UNBOUNDED)
    elif isinstance(output, Categorical) and span.outputs > 1:
        is_wrong = (low >= 0) & (high < _UNBOUNDED)
    else:
        is_wrong = (low >= 0) | (high <= 0)
    if (is_wrong := is_wrong & is_linked & (low < high)).any():
        column = is_wrong.argmax()
        ends = (x * np.inf if abs(x) >= _UNBOUNDED else x for x in (low[column], high[column]))
        raise ValueError(
            f"{what} ends neither in a linear layer nor in exactly the function that {output!r} "
            f"applies to one: its column {column} lies in [{', '.join(f'{x:.3g}' for x in ends)}]. "
            f"Pass Gaussian({span.outputs}) to predict the source's own values, or make the source "
            "return those of its last linear layer."
        )
