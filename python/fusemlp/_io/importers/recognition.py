"""Turns a trace into a chain of layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ..._data import Array
from ..._engine import MAX_NESTING
from .assembly import LINKS
from .chain import MAX_ADDED_WEIGHTS, Chain, Linear
from .column_map import ColumnMap
from .input_scaling import input_scaling
from .links import LEAST_LOGARITHM, MOST_BLOCKS
from .probes import Probe, is_plain
from .trace import Step, StepSpan, refuse, refuse_unsupported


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
    has_bias = any(x.has_bias for x in span.steps)
    return None if bias is None else Linear(weight, bias, _scale_after_matrices(span), has_bias)


def _as_map(span: StepSpan) -> ColumnMap | None:
    if not span.steps:
        return ColumnMap.of(span.inputs)
    return Probe(span).as_map() if is_plain(span) else None


def _sign(join: Step, side: int) -> float:
    """Returns the factor by which a sum multiplies its operand number `side`."""
    operands = (np.full(x.shape, float(i == side)) for i, x in enumerate(join.sources))
    return float(join.run(*operands).flat[0])


def _add_branch(chain: Chain, span: StepSpan, depth: int, factor: float = 1.0) -> None:
    if depth == MAX_NESTING:
        refuse(span.last.name, f"skip connections are nested more than {MAX_NESTING} deep")
    _add_blocks(chain, span.blocks(), depth + 1)
    chain.map(ColumnMap.of(chain.width, factor))


def _add_residual(chain: Chain, block: StepSpan, depth: int) -> bool:
    join = block.last
    if join.kind != "sum" or any(x.size != join.size for x in join.sources):
        return False
    sides = [block.up_to(x) for x in join.sources]
    if set(sides[0].steps) & set(sides[1].steps) - block.entry_maps():
        return False
    adds = [
        functools.partial(_add_branch, chain, x, depth, _sign(join, i)) for i, x in enumerate(sides)
    ]
    order = sorted((0, 1), key=lambda side: len(sides[side].steps))
    for own in order:
        is_learned = chain.is_hidden and any(x.is_learned_scale for x in sides[own].steps)
        if not is_learned and (shortcut := _as_map(sides[own])) is not None:
            signed = shortcut.then(ColumnMap.of(len(shortcut.scale), _sign(join, own)))
            chain.residual(signed, adds[1 - own])
            return True
    # The side with fewer matrices is the shortcut.
    order.sort(key=lambda side: sum(x.kind == "matrix" for x in sides[side].steps))
    chain.projection(*(adds[x] for x in order))
    return True


def _add_parallel_matrices(chain: Chain, block: StepSpan) -> bool:
    """Adds matrices side by side as one, with a layer on all their results, such as a gate."""
    ends, readers = [x for x in block.steps if x.kind == "matrix"], block.readers()
    share_operand = len({x.sources[0] for x in ends}) == 1
    for place, end in enumerate(ends):
        # A bias may be a step of its own.
        while (
            len(after := [*readers[end]]) == 1 and after[0].is_linear and len(after[0].sources) == 1
        ):
            ends[place] = end = after[0]
    if len(ends) < 2 or not all(x.has_rows(block.rows) for x in ends):
        return False
    if (spans := block.cut_at(ends)) is None or not is_plain(spans[1]):
        return False
    # One matrix would train weights between branches that the source keeps apart.
    if not share_operand and spans[1].outputs >= spans[1].inputs:
        return False
    if (add := Probe(spans[1]).as_layer()) is None or not _add_linear(chain, spans[0]):
        return False
    add(chain)
    return True


def _add_concat(chain: Chain, block: StepSpan, depth: int) -> list[StepSpan]:
    """Puts the result of the block's first branch beside its entry, if branches are joined in it.

    Returns the blocks that lead from there to its last step, or none if it did not.
    """
    joins = {x for x in block.steps if x.is_linear and len(set(x.sources)) > 1} - block.entry_maps()
    if not _has_matrix(block):  # the sums are then parts of a formula, and not shortcuts
        joins = {x for x in joins if x.kind != "sum"}
    if not joins or (end := block.first_branch_end()) is None:
        return []
    spans = block.cut_at([block.entry, end])
    assert spans is not None
    chain.concat(lambda: _add_branch(chain, block.up_to(end), depth))
    return spans[1].blocks()


def _add_linear(chain: Chain, block: StepSpan) -> bool:
    if (function := _as_linear(chain, block)) is not None:
        chain.linear(function)
    return function is not None


def _link_of(chain: Chain, blocks: Sequence[StepSpan]) -> str:
    """Names a last function that no hidden layer can be. A factor on exp goes into the chain."""
    if len(blocks) > MOST_BLOCKS or not is_plain(span := StepSpan.of(blocks)):
        return ""
    factor = (probe := Probe(span)).zero
    is_positive = len(factor) == chain.width and (factor > 0).all()
    if is_positive and probe.agrees(lambda X: np.exp(X + np.log(factor)), factor):
        chain.map(ColumnMap.of(chain.width, 1.0, np.log(factor)))
        return "exp"
    return "log_softmax" if probe.agrees(LINKS["log_softmax"], 1, LEAST_LOGARITHM) else ""


def _add_single_step(chain: Chain, block: StepSpan) -> bool:
    """Adds a step that is a layer by its kind."""
    match block.last.kind if len(block.steps) == 1 else "":
        case "matrix":
            chain.matrix(*_matrix(block))
        case "dropout":
            chain.dropout(block.last.numbers[0])
        case "batch_norm":
            (Probe(block).as_batch_norm() or refuse(block.last.name))(chain)
        case "plain" if block.last.is_learned_scale:
            if (found := _as_map(block)) is None or not found.is_diagonal:
                return False
            chain.learned_scale(found.scale)
        case _:
            return False
    return True


def _has_matrix(block: StepSpan) -> bool:
    return any(x.kind == "matrix" for x in block.steps)


def _add_branching(chain: Chain, block: StepSpan, depth: int) -> list[StepSpan]:
    """Adds a block that is no single layer, or its start. Returns the blocks that remain of it."""
    if _add_residual(chain, block, depth) or _add_parallel_matrices(chain, block):
        return []
    # One matrix for x beside x @ weight would hold an identity, which the source does not train.
    skips = block.entry_maps() & {*block.last.sources} if block.last.kind == "plain" else ()
    has_skip = _has_matrix(block) and any(_as_map(block.up_to(x)) for x in skips)
    if not has_skip and _add_linear(chain, block):
        return []
    if (rest := _add_concat(chain, block, depth)) or _add_linear(chain, block):
        return rest
    if not _has_matrix(block):
        refuse(_name(block))
    refuse(block.last.name, "its branches are not joined by a sum, a concatenation or a gate")


def _add_blocks(chain: Chain, blocks: list[StepSpan], depth: int = 0) -> str:
    """Adds the blocks, and returns the name of any last function that is not in the chain."""
    has_matrix = any(map(_has_matrix, blocks))
    while blocks:
        chain.is_past_matrices = not depth and has_matrix and not any(map(_has_matrix, blocks))
        if count := _add_single_step(chain, blocks[0]) or _add_layer(chain, blocks[:MOST_BLOCKS]):
            blocks = blocks[count:]
        elif not depth and (link := _link_of(chain, blocks)):
            return link
        else:
            blocks = _add_branching(chain, blocks[0], depth) + blocks[1:]
    return ""


@np.errstate(all="ignore")
def recognise(span: StepSpan, max_added_weights: int = MAX_ADDED_WEIGHTS) -> tuple[Chain, str]:
    """Returns the chain of layers, and the name of any last function that is not in it."""
    refuse_unsupported(span.steps)
    scaling, is_underdetermined = input_scaling(span)
    chain = Chain(span.inputs, scaling, max_added_weights)
    chain.has_unknown_origin = is_underdetermined
    return chain, _add_blocks(chain, span.blocks())
