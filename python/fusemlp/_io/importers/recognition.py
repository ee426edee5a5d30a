"""Turns a trace into a chain of layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._data import Array
from ..._engine import MAX_NESTING
from .assembly import LINKS
from .chain import MAX_ADDED_WEIGHTS, Chain, Map
from .probes import Probe
from .trace import Kind, Span, Step, refuse

# One layer is looked for in at most this many blocks in a row.
_MOST_BLOCKS = 8


def _is_plain(span: Span, *others: Kind) -> bool:
    """Whether running it tells all about it, but for any steps of the `others` kinds."""
    kinds = ("plain", "sum", "prelu", *others)
    is_whole = span.last.is_real and span.last.has_rows(span.rows)
    return is_whole and all(x.kind in kinds for x in span.steps)


def _name(span: Span) -> str:
    names = [*dict.fromkeys(x.name for x in span.steps)]
    return ", ".join([*names[:6], "..."] if len(names) > 6 else names)


def _matrix(span: Span) -> tuple[Array, Array | None]:
    (step,) = span.steps
    assert step.weight is not None
    if not np.isfinite(step.weight).all():
        refuse(step.name, "a weight is NaN or infinite")
    if not step.has_rows(span.rows) or (bias := Probe(span).as_matrix(step.weight)) is None:
        refuse(step.name, "it is not the product of each whole row with one matrix")
    return step.weight, bias if step.has_bias else None


def _add_layer(chain: Chain, blocks: Sequence[Span]) -> int:
    """Adds the layer that the fewest of the first blocks amount to. Returns how many, or 0."""
    for count in range(1, len(blocks) + 1):
        if _is_plain(span := Span.of(blocks[:count])) and (add := Probe(span).as_layer()):
            add(chain)
            return count
    return 0


def _as_linear(span: Span) -> Map | tuple[Array, Array] | None:
    """A map, or a weight and a bias, if the steps are maps and at most one matrix."""
    chain = Chain(span.inputs, scales_inputs=False)
    for block in span.blocks():
        if block.last.kind == "matrix" and len(block.steps) == 1 and not chain.parts:
            chain.matrix(*_matrix(block))
        elif _is_plain(block) and (found := Probe(block).as_map()) is not None:
            chain.map(found)
        else:
            return None
    if not chain.parts:
        return chain.pending
    chain.open()
    arrays = chain.parts[0].arrays
    return arrays["weight"], arrays.get("bias", np.zeros(chain.width))


def _sign(join: Step, side: int) -> float:
    """What a sum multiplies that operand by."""
    operands = (np.full(x.shape, float(i == side)) for i, x in enumerate(join.sources))
    return float(join.run(*operands).flat[0])


def _add_residual(chain: Chain, block: Span, depth: int) -> bool:
    join = block.last
    if join.kind != "sum" or any(x.size != join.size for x in join.sources):
        return False
    if depth == MAX_NESTING:
        refuse(join.name, f"residual sums are nested more than {MAX_NESTING} deep")
    sides = [block.up_to(x) for x in join.sources]
    if set(sides[0].steps) & set(sides[1].steps):
        return False
    for own in sorted((0, 1), key=lambda side: len(sides[side].steps)):
        if (shortcut := _as_linear(sides[own])) is not None:
            break
    else:
        return False
    own_sign, sign = _sign(join, own), _sign(join, 1 - own)

    def branch() -> None:
        _add_blocks(chain, sides[1 - own].blocks(), depth + 1)
        chain.map(Map.of(chain.width, sign))

    if isinstance(shortcut, Map):
        chain.residual(shortcut.then(Map.of(len(shortcut.scale), own_sign)), branch)
    else:
        chain.projection(own_sign * shortcut[0], own_sign * shortcut[1], branch)
    return True


def _add_linear(chain: Chain, block: Span) -> bool:
    """Branches without an activation, such as a dueling head's, are together one matrix."""
    if not _is_plain(block, "matrix") or not (probe := Probe(block)).is_additive():
        return False
    weight = probe.weight(chain.identity(len(probe.zero)))
    if (bias := probe.as_matrix(weight)) is not None:
        is_added = all(x.kind != "matrix" for x in block.steps)
        chain.matrix(weight, bias if bias.any() else None, is_added)
    return bias is not None


def _link_of(blocks: Sequence[Span]) -> str:
    """The name of a last function that no hidden layer can be."""
    if len(blocks) > _MOST_BLOCKS or not _is_plain(span := Span.of(blocks)):
        return ""
    probe = Probe(span)
    # Runtimes take the logarithm of a softmax that has lost its digits, below exp(-700).
    return next((x for x in ("exp", "log_softmax") if probe.agrees(LINKS[x], 1, -700)), "")


def _add_blocks(chain: Chain, blocks: Sequence[Span], depth: int = 0) -> str:
    place = 0
    while place < len(blocks):
        block, count = blocks[place], 1
        if block.last.kind == "matrix" and len(block.steps) == 1:
            chain.matrix(*_matrix(block))
        elif block.last.kind == "dropout" and len(block.steps) == 1:
            chain.dropout(block.last.numbers[0])
        elif not (count := _add_layer(chain, blocks[place : place + _MOST_BLOCKS])):
            if not depth and (link := _link_of(blocks[place:])):
                return link
            if not (_add_residual(chain, block, depth) or _add_linear(chain, block)):
                if all(x.kind != "matrix" for x in block.steps):
                    refuse(_name(block))
                refuse(block.last.name, "its branches are not a shortcut and one chain of layers")
        place += count or 1
    return ""


@np.errstate(all="ignore")
def recognise(span: Span, room: int = MAX_ADDED_WEIGHTS) -> tuple[Chain, str]:
    """Also gives the name of any last function that is not in the chain."""
    for step in span.steps:
        if step.kind == "foreign":
            refuse(step.name, step.objection)
    chain = Chain(span.inputs, room=room)
    return chain, _add_blocks(chain, span.blocks())
