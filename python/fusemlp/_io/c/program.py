"""ONNX's operators as loops over one row."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._data import Array, Scaling
from ..._engine import Model, QuantizedWeights
from ..description import Builder, NamedConstant
from ..spelled_out import SELU_ALPHA, SELU_SCALE, SPELLED_OUT
from .integers import packed
from .loops import COUNTER, INDEX, VECTOR_BYTES, WIDE_BYTES, CTensor, Loop

# Each operator's formula, and then its derivative by each operand. Settings follow the operands.
# A $ marks a function of maths.py. At a corner the slopes are the engine's.
_ELEMENTWISE = {
    "Abs": ("$abs({0})", "$pick({0} > 0, 1, -1)"),
    "Add": ("{0} + {1}", "1", "1"),
    "Clip": ("$pick({0} > {2}, {2}, $pick({0} < {1}, {1}, {0}))",
             "$pick(({0} > {1}) & ({0} < {2}), 1, 0)"),
    "Div": ("{0} / {1}", "1 / {1}", "-{y} / {1}"),
    "Elu": ("$pick({0} > 0, {0}, {1} * $expm1({0}))", "$pick({0} > 0, 1, {y} + {1})"),
    "Erf": ("$erf({0})", "$erf_slope({0})"),
    "Exp": ("$exp({0})", "{y}"),
    "Floor": ("$floor({0})",),
    "LeakyRelu": ("{0} * $pick({0} > 0, 1, {1})", "$pick({0} > 0, 1, {1})"),
    "Max": ("$pick({0} >= {1}, {0}, {1} + 0 * {0})",
            "$pick({0} >= {1}, 1, 0)", "$pick({0} < {1}, 1, 0)"),
    "Min": ("$pick({0} > {1}, {1}, {0})", "$pick({0} > {1}, 0, 1)", "$pick({0} > {1}, 1, 0)"),
    "Mish": ("{0} * $mish_gate({0})", "$mish_slope({0})"),
    "Mul": ("{0} * {1}", "{1}", "{0}"),
    "Relu": ("$pick({0} <= 0, 0, {0})", "$pick({0} > 0, 1, 0)"),
    "Sigmoid": ("$sigmoid({0})", "{y} * (1 - {y})"),
    "Softplus": ("$softplus({0})", "$sigmoid({0})"),
    "Sub": ("{0} - {1}", "1", "-1"),
    "Tanh": ("$tanh({0})", "1 - {y} * {y}"),
}  # fmt: skip
_ELEMENTWISE["PRelu"] = _ELEMENTWISE["LeakyRelu"]
# A product looks for zeros in a row that is not too long to list, if it has enough work to spare.
_MOST_LISTED, _LEAST_SKIPPED_BYTES = 2**13, 128
# Inputs that the engine does not round are rounded to at least this many levels. Those that may
# differ greatly in size get about the precision of a float.
_LEAST_LEVELS, _LEAST_RAW_LEVELS = 2**13, 2**23


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.name in ("int8", "uint8", "int16", "uint32"):
        return f"{dtype.name}_t"
    return {"float32": "float", "float64": "double"}.get(dtype.name, INDEX)


def literal(number: np.floating[Any]) -> str:
    """A C constant of the same type. A subnormal number is zero, as it is to the engine."""
    text = str(number) if abs(number) >= np.finfo(number.dtype).tiny else "0.0"
    return f"{text}f" if number.dtype == np.float32 else text


class Program(Builder):
    """Builds the loops for one row. It has only the operators that description.py uses.

    The layers work in `dtype`. Rows, results and their scaling are in `row_dtype`.
    """

    def __init__(self, dtype: Any, row_dtype: Any) -> None:
        super().__init__(dtype)
        self.has_unit_inputs = False  # whether the scaled columns are of about unit size
        self.real, self.row_dtype = c_type(self.dtype), np.dtype(row_dtype)
        self.loops: list[Loop] = []
        self.constants: dict[str, Array] = {}
        self.variables: dict[str, CTensor] = {}  # each array, whole
        self._has_zeros = {"row"}
        self._unscaled: dict[CTensor, tuple[CTensor, CTensor]] = {}  # integer sums, and steps

    def boundary_dtype(self, scaling: Scaling | None) -> np.dtype[Any]:
        return self.row_dtype

    def begin_network(self, model: Model, prefix: str) -> None:
        super().begin_network(model, prefix)
        self.has_unit_inputs = model.scaler.has_unit_inputs

    def variable(self, shape: Sequence[int], kind: str = "") -> CTensor:
        name = f"v{len(self.variables)}"
        self.variables[name] = CTensor(name, kind or self.real, tuple(shape))
        return self.variables[name]

    def tensor(self, x: Any) -> CTensor:
        if isinstance(x, CTensor):
            return x
        if isinstance(x, int):
            return CTensor(str(x), "int")
        if isinstance(x, float):
            text = literal(self.dtype.type(x))
            return CTensor(f"({text})" if x < 0 else text, self.real)
        name, array = f"constant_{len(self.constants)}", x
        if isinstance(x, NamedConstant):
            name, array = self.prefix + x.name, x.array
        self.constants[name := "$" + name.replace(".", "_")] = array
        return CTensor(name, c_type(array.dtype), array.shape)

    def apply(self, formulas: Sequence[str], *given: Any, kind: str = "") -> CTensor:
        operands = tuple(map(self.tensor, given))
        target = self.variable(np.broadcast_shapes(*(x.shape for x in operands)), kind)
        self.loops.append(Loop(target, formulas[0], operands, tuple(formulas[1:])))
        return target

    def add_to(self, target: CTensor, x: CTensor) -> CTensor:
        self.loops.append(Loop(target, "{0}", (x,), ("1",)))
        return target

    def __getattr__(self, operator: str) -> Callable[..., CTensor]:
        if operator not in _ELEMENTWISE:
            return functools.partial(SPELLED_OUT[operator], self)

        def apply(*operands: Any, **settings: float) -> CTensor:
            kind = getattr(operands[0], "type", "")
            return self.apply(_ELEMENTWISE[operator], *operands, *settings.values(), kind=kind)

        return apply

    def Add(self, x: Any, other: Any) -> CTensor:
        """Adds. The bias of a quantized layer is added in the loop that scales its sums."""
        if isinstance(x, CTensor) and x in self._unscaled:
            return self.apply(["{0} * {1} + {2}"], *self._unscaled[x], other)
        return self.apply(_ELEMENTWISE["Add"], x, other, kind=getattr(x, "type", ""))

    def Relu(self, x: CTensor) -> CTensor:
        self._has_zeros.add((y := self.apply(_ELEMENTWISE["Relu"], x)).array)
        return y

    def gelu_tanh(self, x: CTensor) -> CTensor:
        """GELU as x sigmoid(logit). The tanh form's derivative is NaN where x² overflows."""
        logit = self.apply(("$gelu_logit({0})", "$gelu_logit_slope({0})"), x)
        return self.Mul(x, self.Sigmoid(logit))

    def Selu(self, x: CTensor) -> CTensor:
        return self.Mul(self.Elu(x, alpha=SELU_ALPHA), SELU_SCALE)

    def Sin(self, x: CTensor) -> CTensor:
        """A fast loop takes ordinary angles, and a second loop the few that are too large."""
        y = self.apply(("$wave({0}, 0)", "$wave({0}, 1)"), x)
        self.loops.append(Loop(y, "$far_wave({0}, 0)", (x,), ("$far_wave({0}, 1)",)))
        return y

    def Clip(self, x: CTensor, low: float, high: float) -> CTensor:
        if not x.is_real:
            return self.apply(["{0} < {1} ? {1} : {0} > {2} ? {2} : {0}"], x, low, high, kind=INDEX)
        return self.apply(_ELEMENTWISE["Clip"], x, low, high)

    def Greater(self, a: CTensor, b: Any) -> CTensor:
        return self.apply(["{0} > {1}"], a, b, kind="int")

    def Equal(self, a: CTensor, b: Any) -> CTensor:
        return self.apply(["{0} >= {1} && {0} <= {1}"], a, b, kind="int")

    def Where(self, *operands: Any) -> CTensor:
        slopes = "", "$pick({0}, 1, 0)", "$pick({0}, 0, 1)"
        return self.apply(["$pick({0}, {1}, {2})", *slopes], *operands)

    def Cast(self, x: CTensor, to: Any) -> CTensor:
        """Converts x to another type. A NaN becomes the index 0."""
        kind = c_type(to)
        if kind != INDEX:
            y = self.apply([f"({kind}){{0}}", "1"], x, kind=kind)
            if x.array in self._has_zeros:
                self._has_zeros.add(y.array)
            return y
        return self.apply([f"{{0}} > 0 ? ({kind}){{0}} : 0"], x, kind=kind) if x.is_real else x

    def Identity(self, x: Any) -> CTensor:
        return self.tensor(x)

    def Reshape(self, x: CTensor, shape: Sequence[int]) -> CTensor:
        return x.shaped(1, *shape[1:])

    def Flatten(self, x: CTensor) -> CTensor:
        return x.shaped(1, x.size)

    def Unsqueeze(self, x: CTensor, axes: Sequence[int]) -> CTensor:
        return x.shaped(*x.shape[: axes[0]], 1, *x.shape[axes[0] :])

    def columns(self, x: CTensor, first: int, last: int) -> CTensor:
        return x._replace(shape=(1, last - first), offset=x.offset + first)

    def reordered(self, x: CTensor, order: Sequence[int] | None) -> CTensor:
        """Copies each run of adjacent columns in a loop of its own."""
        if order is None:
            return x
        runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
        parts = (self.columns(x, int(run[0]), int(run[-1]) + 1) for run in runs)
        return self.Concat(*parts, axis=1, kind=x.type)

    def joined_results(self, parts: Sequence[CTensor]) -> CTensor:
        """Returns those results side by side, in the type of a row."""
        rows = (self._as(self.Flatten(x), self.row_dtype) for x in parts)
        return self.Concat(*rows, axis=1, kind=c_type(self.row_dtype))

    def Concat(self, *parts: CTensor, axis: int, kind: str = "") -> CTensor:
        whole, end = self.variable([1, sum(x.size for x in parts)], kind), 0
        for part in parts:
            self.add_to(self.columns(whole, end, end := end + part.size), part)
        return whole

    def Sum(self, *parts: CTensor) -> CTensor:
        return functools.reduce(self.Add, parts)

    def Gather(self, table: Any, rows: CTensor) -> CTensor:
        """Looks up rows of a table. For an array of labels, C returns the indices themselves."""
        if isinstance(table, np.ndarray):
            return rows
        array, _, (_, size), _ = self.tensor(table)
        places = rows.shaped(*rows.shape, 1), CTensor(COUNTER, "int", (size,))
        return self.apply([f"$AT({array}, {{0}} * {size} + {{1}})"], *places)

    def ArgMax(self, x: CTensor, axis: int, keepdims: int) -> CTensor:
        start = x._replace(shape=(1,))
        return self.apply([f"$first_largest(&{{0}}, {x.size})"], start, kind="int")

    def Softmax(self, x: CTensor, axis: int) -> CTensor:
        largest = self.apply([f"$largest(&{{0}}, {x.size})"], x._replace(shape=(1,)))
        powers = self.Exp(self.Sub(x, largest))
        return self.Div(powers, self.ReduceSum(powers, [1]))

    def unit_rms(self, x: CTensor, width: int, epsilon: float) -> CTensor:
        """Normalises a row, even one whose squares overflow."""
        variance = self.Add(self.Mul(self.ReduceSum(self.Mul(x, x), [1]), 1 / width), epsilon)
        formulas = f"$deviation({{0}}, &{{1}}, {x.size})", "1 / (2 * {y})"
        deviation = self.apply(formulas, variance, x._replace(shape=(1,)))
        return self.Mul(x, self.Div(1.0, deviation))

    def column_factors(
        self, gain: NamedConstant, variance: NamedConstant, epsilon: float
    ) -> NamedConstant:
        return gain.with_array(gain.array / np.sqrt(abs(variance.array) + epsilon))

    def ReduceSum(self, x: CTensor, axes: Sequence[int], keepdims: int = 1) -> CTensor:
        before, after = x.shape[: axes[0]], x.shape[axes[0] + 1 :]
        total = self.add_to(self.variable([*before, 1, *after]), x)
        return total if keepdims else total.shaped(*before, *after)

    def _slices(self, x: CTensor) -> list[CTensor]:
        """Splits a tensor of three axes along the middle one."""
        return [self.columns(x, at, at + x.shape[2]) for at in range(0, x.size, x.shape[2])]

    def ReduceMax(self, x: CTensor, axes: Sequence[int], keepdims: int) -> CTensor:
        return functools.reduce(self.Max, self._slices(x))

    def CumSum(self, x: CTensor, axis: int) -> CTensor:
        return self.Concat(*itertools.accumulate(self._slices(x), self.Add), axis=1).shaped(
            *x.shape
        )

    def Gemm(self, x: CTensor, weight: NamedConstant, bias: NamedConstant | None = None) -> CTensor:
        """Appends x @ weight + bias. A narrow layer is stored transposed, to fill the lanes."""
        (inputs, units), lanes = weight.array.shape, VECTOR_BYTES // self.dtype.itemsize
        is_narrow = units < 2 * lanes <= inputs // 2 or units < lanes // 2
        lanes *= WIDE_BYTES // VECTOR_BYTES if units > 16 * lanes else 1
        padded = units if is_narrow else math.ceil(units / lanes) * lanes
        y = self.variable([padded, 1] if is_narrow else [1, padded])
        if bias is not None:
            self.add_to(
                y,
                self.tensor(bias.with_array(np.pad(bias.array, (0, padded - units)))).shaped(
                    *y.shape
                ),
            )
        matrix = np.pad(weight.array, [(0, 0), (0, padded - units)])
        skips = x.array in self._has_zeros and 1 < inputs <= _MOST_LISTED and not is_narrow
        skips = skips and units * self.dtype.itemsize >= _LEAST_SKIPPED_BYTES
        factors = (x, matrix.T) if is_narrow else (x.shaped(inputs, 1), matrix)
        operands = factors[0], self.tensor(weight.with_array(factors[1]))
        self.loops.append(Loop(y, "{0} * {1}", operands, ("{1}",), skips))
        return y.shaped(1, units)

    def _call(self, target: CTensor, statement: str, *operands: CTensor) -> CTensor:
        self.loops.append(Loop(target, statement, operands, is_call=True))
        return target

    def _as(self, x: CTensor, dtype: Any) -> CTensor:
        return x if x.type == c_type(dtype := np.dtype(dtype)) else self.Cast(x, to=dtype)

    def _rounded(self, x: CTensor, weights: QuantizedWeights) -> tuple[CTensor, CTensor]:
        """Returns a row as 16-bit integers, padded to a multiple of four, and their step."""
        settings = f"{x.size}, {weights.levels}, {int(weights.input_bits == 8)}"
        step = self.apply([f"$step_of(&{{0}}, {settings})"], x._replace(shape=(1,)), kind="float")
        rounded = self.variable([1, x.size + -x.size % 4], "int16_t")
        return self._call(rounded, f"$round_row({{0}}, {x.size}, *{{1}}, {{y}})", x, step), step

    def quantized_product(self, x: CTensor, name: str, weights: QuantizedWeights) -> CTensor:
        """Appends x @ weights, with the engine's rounding of x and with integer multiply-adds.

        Where the engine does not round x, and the sums have room for only a few levels, what
        rounding leaves of x is rounded and multiplied in turn.
        """
        if not weights.levels:  # even inputs of 1 and -1 could overflow a sum
            return super().quantized_product(x, name, weights)
        words, bits, inputs = packed(weights.integers)
        table, units = self.tensor(NamedConstant(name, words)), len(weights.steps)
        product = f"$product_{bits}({{0}}, {inputs}, *{{1}}, $TABLE({{2}}), {units}, {{y}})"
        x = self._as(x, np.float32)
        if weights.has_factors:
            x = self.Mul(x, NamedConstant(f"{name}.input_factors", weights.input_factors))
        least_levels = _LEAST_LEVELS if self.has_unit_inputs else _LEAST_RAW_LEVELS
        passes = 1 if weights.input_bits else math.log(2 * least_levels, 2 * weights.levels)
        parts = []
        for _ in range(math.ceil(passes)):
            rounded, step = self._rounded(x, weights)
            sums = self.variable([1, units], "float")
            parts.append(self._call(sums, product, rounded, step, table))
            whole = rounded.shaped(*x.shape)
            x = self.apply(["{0} - (float){1} * {2}"], x, whole, step, kind="float")
        steps = NamedConstant(f"{name}.steps", weights.steps.astype(self.dtype))
        factors = self._as(self.Sum(*parts), self.dtype), self.tensor(steps)
        self._unscaled[y := self.Mul(*factors)] = factors
        return y
