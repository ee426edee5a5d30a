"""Asks the engine for derivatives by the inputs, and converts them to the user's units."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import _checks
from .._data import Array, Cost, DerivativeSpec, Label, Link, Matrix, row_blocks
from . import loader
from .layout import Layout
from .scaler import Scaler
from .specs import Quantity, Stage

MAX_ORDER = 4
# One call does at most about this many multiply-adds, so that Ctrl-C is handled soon.
_CALL_WORK = 2**30
# These stages and activations have a jump in their slope.
_KINKED = ("relu", "leaky_relu", "prelu", "abs", "hard_tanh", "selu", "elu", "maxout", "clip")

# Each item lists the inputs of one derivative, in ascending order.
Wanted = tuple[tuple[int, ...], ...]


def checked_derivatives(given: Any, inputs: int, labels: Sequence[Label] | None) -> Wanted:
    """Checks the user's list of derivatives. Text names a column of the frame of training."""

    def is_list(item: Any) -> bool:
        return isinstance(item, Iterable) and not isinstance(item, str | bytes)

    def number_of(item: Any) -> int:
        if isinstance(item, str) and labels and item in labels:
            return labels.index(item)
        return _checks.whole("An input in derivatives", item, least=0, most=inputs - 1)

    items = list(given) if is_list(given) and not isinstance(given, set | frozenset) else []
    if not items or not all(map(is_list, items)):
        raise TypeError(
            "derivatives must be a list of tuples of inputs, such as [(), (0,), (0, 1)] for the "
            f"value, a first derivative and a mixed second one, not {given!r}."
        )
    wanted = tuple(tuple(sorted(map(number_of, item))) for item in items)
    if len(highest := max(wanted, key=len)) > MAX_ORDER:
        raise ValueError(f"{highest} is of order {len(highest)}, and the limit is {MAX_ORDER}.")
    return wanted


def highest_order(stage: Stage) -> int:
    """Returns the order of the highest derivative that a stage can give."""
    if stage.kind == "grid_embedding":
        return 0
    if stage.activation == "elu" and stage.settings[0] == 1:
        return 2
    return 1 if stage.kind in _KINKED or stage.activation in _KINKED else MAX_ORDER


def _check_order(layout: Layout, order: int) -> None:
    for number, stage in enumerate(layout.stages):
        if (most := highest_order(stage)) < order:
            place = bisect.bisect_right(layout.nodes, number)
            layer = f"hidden.{place}, {layout.hidden[place]!r},"
            if not most:
                raise ValueError(f"{layer} has a GridEmbedding, which only net.jacobian can take.")
            raise ValueError(
                f"{layer} has no derivative of order {order}, since "
                f"{stage.activation or stage.kind} has a kink. Use a smooth activation, such as "
                "'tanh', 'silu' or 'gelu'."
            )


def check_fixed_statistics(layout: Layout, frozen: Iterable[int]) -> None:
    """Refuses to train on derivatives if a BatchNorm would couple the rows."""
    if live := layout.live_batch_norms(frozen):
        place = bisect.bisect_right(layout.nodes, live[0])
        raise ValueError(
            f"The BatchNorm in hidden.{place} cannot train on derivatives, since it mixes the rows "
            "of a batch. Use LayerNorm, or freeze it."
        )


class DerivativeEvaluator:
    """Computes the derivatives that a spec lists, in the network's own units."""

    def __init__(
        self, layout: Layout, native_model: loader.native.Model, spec: DerivativeSpec
    ) -> None:
        self.spec, self.width = spec, len(spec.inputs)
        self.cost = Cost.external(self.width)._replace(derivatives=spec)
        self._layout, self._native_model = layout, native_model
        terms = sum(2 ** len(x) for x in set(spec.inputs))
        self._call_rows = max(_CALL_WORK // (max(layout.size, 2048) * terms), 8)

    @functools.cached_property
    def _evaluator(self) -> loader.native.Evaluator:
        return loader.native.Evaluator(self._native_model, self.cost, Quantity.NODES, ())

    def __call__(self, inputs: Matrix) -> Array:
        """Returns a column for each derivative."""
        result = np.empty((inputs.rows, self.width), self._layout.dtype)
        size = min(self._call_rows, inputs.block_rows if inputs.whole is None else inputs.rows)
        for rows in row_blocks(inputs.rows, size):
            if not self._evaluator.run(inputs.take(rows), None, [result[rows]]):
                inputs.refuse()
        return result

    def row_gradients(self, frozen: Sequence[int]) -> loader.native.RowGradients:
        """Returns what takes gradients by these derivatives back to the other parameters."""
        return loader.native.RowGradients(self._native_model, self.spec, frozen)


class Derivatives(DerivativeEvaluator):
    """Some derivatives of all that `predict` or `predict_proba` gives, head after head.

    Column d * outputs + k is derivative d of output k. Times `factor` and plus `shift`, it is in
    the user's units.
    """

    def __init__(
        self, layout: Layout, scaler: Scaler, native_model: loader.native.Model, wanted: Wanted
    ) -> None:
        _check_order(layout, max(map(len, wanted)))
        links, columns, stretches, end = list[Link](), list[int](), [], layout.width
        self.heads: dict[str, slice] = {}  # the outputs of each
        for head in layout.heads:
            if (link := head.output.link) is None:
                raise ValueError(
                    f"{head.output!r} has no derivatives but the first, which net.jacobian gives."
                )
            name, count = link
            first = head.columns.start
            if name != "identity":
                links.append(Link(name, first, first + count))
                first, end = end, end + count
            self.heads[head.name] = slice(len(columns), len(columns) + count)
            columns += range(first, first + count)
            targets = scaler.of_head(head).targets
            stretch = (
                (targets.scale, targets.shift)
                if targets
                else getattr(head.output, "stretch", (1.0, 0.0))
            )
            stretches.append([np.broadcast_to(x, count) for x in stretch])
        self.shape = len(wanted), len(columns)
        inputs = tuple(x for x in wanted for _ in columns)
        spec = DerivativeSpec(tuple(links), inputs, tuple(columns) * len(wanted))
        super().__init__(layout, native_model, spec)
        gain, offset = np.concatenate(stretches, axis=1)
        scales = scaler.inputs.scale.tolist() if scaler.inputs else [1.0] * layout.inputs
        with np.errstate(over="ignore"):
            by_inputs = [math.prod(1 / scales[i] for i in x) for x in wanted]
            self.factor = np.outer(by_inputs, gain).ravel()
        self.shift = np.outer([not x for x in wanted], offset).ravel()
        self.is_scaled = bool((self.factor != 1).any() or self.shift.any())

    def in_user_units(self, found: Array) -> Array:
        """Converts the engine's columns. Where there is a scaling, the result is in float64."""
        if not self.is_scaled:
            return found
        result = found * self.factor
        result += self.shift
        return result

    def shaped(self, columns: Array) -> Any:
        """Returns a view of the shape (rows, derivatives, outputs), or one for each named head."""
        whole = columns.reshape(len(columns), *self.shape)
        return whole if "" in self.heads else {x: whole[..., y] for x, y in self.heads.items()}
