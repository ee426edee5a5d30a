"""Puts together the text of the source and of the header."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ... import _checks
from ..._data import Array
from ..._engine import Model
from ...config import __version__
from ...outputs import Categorical
from ..atomic import Path, destination, write_atomically
from ..description import is_too_coarse, label_array, linear_outputs, results_of
from .derivatives import PASS, jacobian_of
from .function import Stack, needed, statements
from .loops import PREAMBLE, Tensor, block, counting, scratch_bytes
from .maths import functions_for
from .program import Program

MAX_PARAMETERS = 2**24
MAX_STACK_BYTES = 2**20


def _string(label: Any) -> str:
    """A literal of its UTF-8, in which only letters, digits and harmless marks are not escaped."""
    data = str(label).encode(errors="replace")
    if 0 in data or len(data) > 4095:
        raise ValueError(
            f"A C string cannot hold the label {str(label)[:50]!r}: it has a zero byte, or more "
            "than 4,095 bytes."
        )
    text = re.sub(rb"[^\w .,:;()+=<>-]", lambda x: b"\\%03o" % x[0][0], data)
    return f'"{text.decode()}"'


def _initializer(items: Iterable[str], in_line: int) -> Iterator[str]:
    items = iter(items)
    while line := ", ".join(itertools.islice(items, in_line)):
        yield f"  {line},\n"
    yield "};\n\n"


def _copy(x: Tensor, to: str) -> list[str]:
    return counting("j", x.size, [f"{to} = {x.array}[{f'{x.offset} + ' * bool(x.offset)}j];"])


class _Files:
    """In its text, $ stands for the prefix. Labels cannot hold one, since it is escaped."""

    def __init__(self, model: Model, dtype: Any, jacobian: bool) -> None:
        g = self.g = Program(dtype)
        output, units = model.layout.output, model.units
        self.row = Tensor("row", g.real, (1, model.layout.inputs))
        found = results_of(g, output, linear_outputs(g, model, self.row), units.targets)
        results = {name: value for name, (value, _, _) in found.items()}
        main = results.pop("probabilities" if output.is_classifier else "prediction")
        self.sizes = {"INPUTS": self.row.size, "OUTPUTS": main.size}
        self.declarations: list[str] = []
        self.definitions: list[str] = []
        self.stack_bytes, self._scratch = 0, max(map(scratch_bytes, g.loops))

        what = "probabilities" if output.is_classifier else "predictions"
        self._outputs(
            "predict", f"Writes the $OUTPUTS {what} for $INPUTS inputs.", {"result": main}
        )
        if isinstance(output, Categorical):
            self._classify(results["prediction"])
            labels = np.arange(output.width) if output._labels is None else output._labels
            self._strings("labels", "$OUTPUTS", "Each class's label", label_array(labels))
        elif not output.is_classifier and results:
            parts = {"location": main} | results if "location" not in results else results
            sizes = ", ".join(f"{x.size} for {name}" for name, x in parts.items())
            self._outputs("distribution", f"Writes the distribution's parameters: {sizes}.", parts)
        if jacobian:
            self._jacobian(main)
        if units.columns:
            self._strings("columns", "$INPUTS", "Each input's name", units.columns)

    def _define(self, comment: str, signature: str, stack: Stack, lines: Iterable[str]) -> None:
        self.stack_bytes = max(self.stack_bytes, stack.bytes + self._scratch)
        self.declarations.append(f"/* {comment} */\n{signature};")
        self.definitions.append("\n".join(block(signature, stack.body(lines))))

    def _signature(self, name: str, results: Iterable[str]) -> str:
        pointers = "".join(f", {self.g.real} *{x}" for x in results)
        return f"void ${name}(const {self.g.real} *row{pointers})"

    def _straight(self, comment: str, signature: str, results: Any, end: list[str]) -> None:
        steps = [*statements(self.g, needed(self.g.loops, results)), end]
        self._define(comment, signature, Stack(self.g, steps), itertools.chain(*steps))

    def _outputs(self, name: str, comment: str, results: Mapping[str, Tensor]) -> None:
        copies = [line for to, x in results.items() for line in _copy(x, f"{to}[j]")]
        self._straight(comment, self._signature(name, results), results.values(), copies)

    def _classify(self, place: Tensor) -> None:
        self._straight(
            "Returns the likeliest class's place in $labels, or -1 if an output is NaN.",
            f"int $classify(const {self.g.real} *row)",
            [place],
            [f"return {place.array}[0];"],
        )

    def _jacobian(self, result: Tensor) -> None:
        g, inputs = self.g, self.row.size
        loops = needed(g.loops, [result])
        before, in_each_pass, found, forwards = jacobian_of(g, loops, self.row, result)
        in_each_pass = needed(in_each_pass, [found])
        used = [result, *(x for loop in in_each_pass for x in loop.operands)]
        once = statements(g, needed(loops + before, used))
        place = f"j * {inputs} + {PASS}" if forwards else f"{PASS} * {inputs} + j"
        repeated = [*statements(g, in_each_pass), _copy(found, f"jacobian[{place}]")]
        passes = counting(PASS, min(inputs, result.size), [*itertools.chain(*repeated)])
        end = _copy(result, "result[j]")
        self._define(
            "As $predict, and sets jacobian[o * $INPUTS + i] to d result[o] / d row[i].",
            self._signature("jacobian", ["result", "jacobian"]),
            Stack(g, once, [*repeated, end]),
            itertools.chain(*once, passes, end),
        )

    def _strings(self, name: str, size: str, comment: str, labels: Iterable[Any]) -> None:
        declaration = f"const char *const ${name}[{size}]"
        self.declarations.append(f"/* {comment}, in UTF-8. */\nextern {declaration};")
        items = "".join(_initializer(map(_string, labels), 1))
        self.definitions.append(f"{declaration} = {{\n{items}".rstrip())

    def interface(self) -> str:
        return "\n\n".join(
            [
                "\n".join(f"#define ${name} {size}" for name, size in self.sizes.items()),
                '#ifdef __cplusplus\nextern "C" {\n#endif',
                *self.declarations,
                "#ifdef __cplusplus\n}\n#endif",
            ]
        )

    def title(self) -> str:
        text = (
            f"A multilayer perceptron, written by fusemlp {__version__}. It is C99 and C++, and "
            "needs only the maths library. Its functions allocate nothing and keep no state, so "
            f"any threads may call them at once. Their arrays take up to {self.stack_bytes:,} "
            "bytes of the stack. */"
        )
        return textwrap.fill(text, 96, initial_indent="/* ", subsequent_indent="   ")

    def _constant(self, name: str, array: Array) -> Iterator[str]:
        kind, text = (self.g.real, self.g.literal) if array.dtype.kind == "f" else ("int", str)
        yield f"static const {kind} {name}[{array.size}] $ALIGNED = {{\n"
        yield from _initializer(map(text, array.flat), 24 // array.itemsize)

    def header(self) -> Iterator[str]:
        yield f"{self.title()}\n#ifndef $H\n#define $H\n\n{self.interface()}\n\n#endif\n"

    def source(self) -> Iterator[str]:
        """It repeats the header, so the name of a file is never part of the text."""
        code = "\n\n".join(self.definitions)
        yield f"{self.title()}\n#include <math.h>\n#include <stdint.h>\n\n"
        yield f"{self.interface()}\n\n{PREAMBLE.replace('real', self.g.real)}\n\n"
        used = set(re.findall(r"\$\w+", code))
        for name, array in self.g.constants.items():
            yield from self._constant(name, array) if name in used else ()
        yield "\n\n".join([*functions_for(self.g, code), code]) + "\n"


def _prefixed(pieces: Iterable[str], name: str) -> Iterator[bytes]:
    """Macros are in capitals."""
    for piece in pieces:
        piece = re.sub(r"\$(?=[A-Z])", f"{name.upper()}_", piece) if "$" in piece else piece
        yield piece.replace("$", f"{name}_").encode()


def _warn_of_coarse_columns(model: Model, dtype: np.dtype[Any]) -> None:
    units = model.units
    for what, scaling in (("X", units.inputs), ("y", units.targets)):
        if dtype == np.float32 and scaling and (is_coarse := is_too_coarse(scaling)).any():
            warnings.warn(
                f"A C float cannot hold column {is_coarse.argmax()} of {what} to a thousandth of "
                "its spread. Pass dtype='float64', for functions that take doubles.",
                stacklevel=4,
            )


def export_c(model: Model, path: Path, name: str, jacobian: bool, dtype: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,40}", name):
        raise ValueError(
            f"name must be a short C identifier such as 'model' or 'drag_2', not {name!r}."
        )
    stem, suffix = os.path.splitext(path := os.fsdecode(path))
    if suffix.lower() == ".h":
        raise ValueError(f"path names the source, such as {stem + '.c'!r}. The header goes beside.")
    if model.layout.count > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {model.layout.count:,} parameters, and a C file takes at most "
            f"{MAX_PARAMETERS:,}. Use save or to_onnx."
        )
    dtype = model.layout.dtype if dtype is None else _checks.float_type("dtype", dtype)
    files = _Files(model, dtype, _checks.flag("jacobian", jacobian))
    if files.stack_bytes > MAX_STACK_BYTES:
        raise ValueError(
            f"The C functions would need {files.stack_bytes:,} bytes of stack, and the limit is "
            f"{MAX_STACK_BYTES:,}. The layers are too wide{' for a Jacobian' * jacobian}."
        )
    _warn_of_coarse_columns(model, dtype)
    header = destination(f"{stem}.h")
    write_atomically(path, _prefixed(files.source(), name))
    write_atomically(header, _prefixed(files.header(), name))
