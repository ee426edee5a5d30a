"""Turns a trace into a chain of layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._data import Array
from ..._engine import MAX_NESTING
from .assembly import LINKS
from .chain import MAX_ADDED_WEIGHTS, Chain, Linear
from .column_map import ColumnMap
from .input_scaling import input_scaling
from .probes import Probe, is_plain
from .trace import Step, StepSpan, refuse

# One layer is looked for in at most this many blocks in a row.
_MOST_BLOCKS = 8


def _name(span: StepSpan) -> str:
    names = [*dict.fromkeys(x.name for x in span.steps)]
    return ", ".join([*names[:6], "..."] if len(names) > 6 else names)


def _matrix(span: StepSpan) -> tuple[Array, Array | None]:
    (step,) = span.steps
    assert step.weight is not None
    if not np.isfinite(step.weight).all():
        refuse(step.name, "a weight is NaN or infinite")
    if not step.has_rows(span.rows) or (bias := Probe(span).as_matrix(step.weight)) is None:
        refuse(step.name, "it is not the product of each whole row with one matrix")
    return step.weight, bias if step.has_bias else None


def _add_layer(chain: Chain, blocks: Sequence[StepSpan]) -> int:
    """Adds the layer that the fewest of the first blocks amount to. Returns how many, or 0."""
    for count in range(1, len(blocks) + 1):
        if is_plain(span := StepSpan.of(blocks[:count])) and (add := Probe(span).as_layer()):
            add(chain)
            return count
    return 0


def _scale_after_matrices(span: StepSpan) -> Array | None:
    """How far each result of linear steps moves when the results of their matrices move by 1."""
    if not (matrices := [x for x in span.steps if x.kind == "matrix"]):
        return None
    rng, zeros = np.random.default_rng(0), np.zeros((span.rows, span.inputs))
    moved = {x: rng.choice([-1.0, 1.0], x.shape) for x in matrices}
    return abs(span(zeros, moved) - span(zeros, {x: 0 * y for x, y in moved.items()})).max(axis=0)


def _as_linear(chain: Chain, span: StepSpan) -> Linear | None:
    """The steps as one matrix. They may have branches, as a dueling head does."""
    if not is_plain(span, "matrix") or not (probe := Probe(span)).is_additive():
        return None
    weight = probe.weight(chain.identity(len(probe.zero)))
    bias = probe.as_matrix(weight)
    return None if bias is None else Linear(weight, bias, _scale_after_matrices(span))


def _as_shortcut(chain: Chain, span: StepSpan) -> ColumnMap | Linear | None:
    if not span.steps:
        return ColumnMap.of(span.inputs)
    return (Probe(span).as_map() if is_plain(span) else None) or _as_linear(chain, span)


def _sign(join: Step, side: int) -> float:
    """Returns the factor by which a sum multiplies its operand number `side`."""
    operands = (np.full(x.shape, float(i == side)) for i, x in enumerate(join.sources))
    return float(join.run(*operands).flat[0])


def _add_residual(chain: Chain, block: StepSpan, depth: int) -> bool:
    join = block.last
    if join.kind != "sum" or any(x.size != join.size for x in join.sources):
        return False
    if depth == MAX_NESTING:
        refuse(join.name, f"residual sums are nested more than {MAX_NESTING} deep")
    sides = [block.up_to(x) for x in join.sources]
    if set(sides[0].steps) & set(sides[1].steps):
        return False
    for own in sorted((0, 1), key=lambda side: len(sides[side].steps)):
        if (shortcut := _as_shortcut(chain, sides[own])) is not None:
            break
    else:
        return False
    own_sign, sign = _sign(join, own), _sign(join, 1 - own)

    def branch() -> None:
        _add_blocks(chain, sides[1 - own].blocks(), depth + 1)
        chain.map(ColumnMap.of(chain.width, sign))

    if isinstance(shortcut, ColumnMap):
        chain.residual(shortcut.then(ColumnMap.of(len(shortcut.scale), own_sign)), branch)
    else:
        weight, bias = own_sign * shortcut.weight, own_sign * shortcut.bias
        chain.projection(Linear(weight, bias, shortcut.scale), branch)
    return True


def _add_linear(chain: Chain, block: StepSpan) -> bool:
    if (function := _as_linear(chain, block)) is not None:
        chain.linear(function)
    return function is not None


def _link_of(chain: Chain, blocks: Sequence[StepSpan]) -> str:
    """Names a last function that no hidden layer can be. A factor on exp goes into the chain."""
    if len(blocks) > _MOST_BLOCKS or not is_plain(span := StepSpan.of(blocks)):
        return ""
    factor = (probe := Probe(span)).zero
    is_positive = len(factor) == chain.width and (factor > 0).all()
    if is_positive and probe.agrees(lambda X: np.exp(X + np.log(factor)), factor):
        chain.map(ColumnMap.of(chain.width, 1.0, np.log(factor)))
        return "exp"
    # Runtimes take the logarithm of a softmax that has lost its digits, below exp(-700).
    return "log_softmax" if probe.agrees(LINKS["log_softmax"], 1, -700) else ""


def _add_blocks(chain: Chain, blocks: Sequence[StepSpan], depth: int = 0) -> str:
    has_matrix = [any(x.kind == "matrix" for x in block.steps) for block in blocks]
    place, end = 0, int(max(np.flatnonzero(has_matrix), default=len(blocks)))
    while place < len(blocks):
        block, count = blocks[place], 1
        chain.is_past_matrices = not depth and place > end
        if block.last.kind == "matrix" and len(block.steps) == 1:
            chain.matrix(*_matrix(block))
        elif block.last.kind == "dropout" and len(block.steps) == 1:
            chain.dropout(block.last.numbers[0])
        elif not (count := _add_layer(chain, blocks[place : place + _MOST_BLOCKS])):
            if not depth and (link := _link_of(chain, blocks[place:])):
                return link
            if not (_add_residual(chain, block, depth) or _add_linear(chain, block)):
                if not has_matrix[place]:
                    refuse(_name(block))
                refuse(block.last.name, "its branches are not a shortcut and one chain of layers")
        place += count or 1
    return ""


@np.errstate(all="ignore")
def recognise(span: StepSpan, max_added_weights: int = MAX_ADDED_WEIGHTS) -> tuple[Chain, str]:
    """Returns the chain of layers, and the name of any last function that is not in it."""
    for step in span.steps:
        if step.kind == "unsupported":
            refuse(step.name, step.reason)
    scaling, is_underdetermined = input_scaling(span)
    chain = Chain(span.inputs, scaling, max_added_weights)
    chain.has_unknown_origin = is_underdetermined
    return chain, _add_blocks(chain, span.blocks())
