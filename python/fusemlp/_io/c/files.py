"""Puts together the text of the source and of the header."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _checks
from ..._data import Array
from ..._engine import EnsembleModel, Model
from ...config import __version__
from ...outputs import Categorical, Output
from ..atomic import Path, destination, write_atomically
from ..description import (
    column_labels,
    is_out_of_range,
    is_too_coarse,
    label_array,
    members_of,
    results_by_head,
)
from . import compilers, integers, tables
from .derivatives import PASS, jacobian_of
from .function import Stack, needed, statements
from .loops import (
    AVR_ITEM_BYTES,
    INDEX,
    ITEM_BYTES,
    PREAMBLE,
    CTensor,
    Loop,
    block,
    for_loop,
    scratch_bytes,
)
from .maths import functions_for
from .program import Program, c_type

MAX_PARAMETERS = 2**24
MAX_STACK_BYTES = 2**20


def _coarse_column(model: Model | EnsembleModel) -> str:
    """Names the first column that float32 cannot hold, if there is one."""
    if isinstance(model, EnsembleModel):
        found = enumerate(map(_coarse_column, model.models))
        return next((f"{name} in member {number}" for number, name in found if name), "")
    scaler, heads = model.scaler, model.layout.heads
    targets = [
        ("y" if x.number is None else f"head {x.number}", scaler.of_head(x).targets) for x in heads
    ]
    for what, scaling in (("X", scaler.inputs), *targets):
        if scaling and (is_coarse := is_too_coarse(scaling)).any():
            return f"column {is_coarse.argmax()} of {what}"
    return ""


class _Files:
    """The text of both files, in which $ stands for the prefix. A label's $ is escaped."""

    def __init__(self, model: Model | EnsembleModel, g: Program, jacobian: bool) -> None:
        self.g, self.row_type, self.coarse_column = g, c_type(g.row_dtype), _coarse_column(model)
        layout, count = model.layout, len(members_of(model))
        self.title = "A multilayer perceptron"
        if count > 1:
            self.title = f"An ensemble of {count} multilayer perceptrons"
        self.row = CTensor("row", self.row_type, (1, model.layout.inputs))
        found = [
            {name: value for name, (value, _, _) in results.items()}
            for results in results_by_head(g, model, self.row)
        ]
        heads = list(zip(layout.heads, found, strict=True))
        mains = [
            x["probabilities" if head.output.is_classifier else "prediction"] for head, x in heads
        ]
        main = g.joined_results(mains) if layout.has_heads else mains[0]
        self.sizes = {"INPUTS": self.row.size, "OUTPUTS": main.size}
        self.declarations: list[str] = []
        self.definitions: list[str] = []
        self.stack_bytes = self.avr_stack_bytes = 0

        what = "probabilities" if layout.output.is_classifier else "predictions"
        what = "results of all the heads, in order," if layout.has_heads else what
        self._outputs(
            "predict", f"Writes the $OUTPUTS {what} for $INPUTS inputs.", {"result": main}
        )
        start = 0
        for (head, results), own in zip(heads, mains, strict=True):
            # A head goes by its number, since its name need not be a C identifier.
            prefix = "" if head.number is None else f"head_{head.number}_"
            if prefix:
                self.sizes[f"{prefix.upper()}START"] = start
                self.sizes[f"{prefix.upper()}OUTPUTS"] = own.size
            self._extras(prefix, head.output, results)
            start += own.size
        if layout.has_heads:
            self.sizes["HEADS"] = len(heads)
            self._strings("head", "$HEADS", "Each head's name", [x.name for x in layout.heads])
        if jacobian:
            self._jacobian(main)
        if columns := column_labels(model):
            self._strings("column", "$INPUTS", "Each input's name", columns)

    def _extras(self, prefix: str, output: Output, results: dict[str, CTensor]) -> None:
        """Defines the functions that only some outputs have, with that prefix on their names."""
        main = results.pop("prediction")
        if isinstance(output, Categorical):
            self._classify(prefix, main)
            labels = np.arange(output.width) if output.class_labels is None else output.class_labels
            size = f"${prefix.upper()}OUTPUTS"
            self._strings(f"{prefix}label", size, "Each class's label", label_array(labels))
        elif not output.is_classifier and results:
            parts = {"location": main} | results if "location" not in results else results
            sizes = ", ".join(f"{x.size} for {name}" for name, x in parts.items())
            comment = f"Writes the distribution's parameters: {sizes}."
            self._outputs(f"{prefix}distribution", comment, parts)

    def _define(self, comment: str, signature: str, body: list[str]) -> None:
        self.declarations.append(f"/* {comment} */\n{signature};")
        self.definitions.append("\n".join(block(signature, body)))

    def _count_stack(self, stack: Stack, loops: Sequence[Loop]) -> None:
        here, on_avr = (
            stack.bytes(sizes) + max(scratch_bytes(loop, sizes) for loop in loops)
            for sizes in (ITEM_BYTES, AVR_ITEM_BYTES)
        )
        self.stack_bytes = max(self.stack_bytes, here)
        self.avr_stack_bytes = max(self.avr_stack_bytes, on_avr)

    def _signature(self, name: str, results: Iterable[str]) -> str:
        pointers = "".join(f", {self.row_type} *{x}" for x in results)
        return f"void ${name}(const {self.row_type} *row{pointers})"

    def _copy(self, x: CTensor, to: str) -> list[str]:
        cast = "" if x.type == self.row_type else f"({self.row_type})"
        place = f"{x.offset} + j" if x.offset else "j"
        return for_loop("j", x.size, [f"{to} = {cast}{x.array}[{place}];"])

    def _define_from_loops(
        self, comment: str, signature: str, results: Any, end: list[str]
    ) -> None:
        loops = needed(self.g.loops, results)
        steps = [*statements(self.g, loops), end]
        self._count_stack(stack := Stack(self.g, steps), loops)
        self._define(comment, signature, stack.body(itertools.chain(*steps)))

    def _outputs(self, name: str, comment: str, results: Mapping[str, CTensor]) -> None:
        copies = [line for to, x in results.items() for line in self._copy(x, f"{to}[j]")]
        self._define_from_loops(comment, self._signature(name, results), results.values(), copies)

    def _classify(self, prefix: str, place: CTensor) -> None:
        self._define_from_loops(
            f"Returns the likeliest class's place in ${prefix}labels, or -1 if an output is NaN.",
            f"int ${prefix}classify(const {self.row_type} *row)",
            [place],
            [f"return {place.array}[0];"],
        )

    def _jacobian(self, result: CTensor) -> None:
        g, inputs = self.g, self.row.size
        loops = needed(g.loops, [result])
        before, in_each_pass, found, forwards = jacobian_of(g, loops, self.row, result)
        in_each_pass = needed(in_each_pass, [found])
        used = [result, *(x for loop in in_each_pass for x in loop.operands)]
        once = statements(g, needed(loops + before, used))
        place = f"j * {inputs} + {PASS}" if forwards else f"{PASS} * {inputs} + j"
        repeated = [*statements(g, in_each_pass), self._copy(found, f"jacobian[{place}]")]
        passes = for_loop(PASS, min(inputs, result.size), [*itertools.chain(*repeated)])
        end = self._copy(result, "result[j]")
        self._count_stack(stack := Stack(g, once, [*repeated, end]), loops + in_each_pass)
        self._define(
            "As $predict, and sets jacobian[o * $INPUTS + i] to d result[o] / d row[i].",
            self._signature("jacobian", ["result", "jacobian"]),
            stack.body(itertools.chain(*once, passes, end)),
        )

    def _strings(self, name: str, size: str, comment: str, labels: Iterable[Any]) -> None:
        """An array of strings, and a function that copies one of them out of flash."""
        strings, array = tables.Strings(labels), f"const char *const ${name}s[{size}]"
        items, capacity = strings.initializer(), f"${name.upper()}_BYTES"
        self.sizes[capacity[1:]] = strings.sizes.max()
        self.declarations.append(
            f"/* {comment}, in UTF-8. On AVR they take RAM, but only if they are used. */\n"
            f"#ifdef __AVR__\nstatic {array} __attribute__((unused)) = {items};\n"
            f"#else\nextern {array};\n#endif"
        )
        self.definitions.append(f"#ifndef __AVR__\n{array} = {items};\n#endif")
        self.g.constants[starts := f"${name}_starts"] = strings.starts()
        self.g.constants[text := f"${name}_text"] = strings.packed()
        self._define(
            f"Copies ${name}s[place] into {capacity} chars, or no text if there is no such place.",
            f"void $copy_{name}(int place, char *text)",
            [
                "*text = 0;",
                f"if (place < 0 || place >= {size}) return;",
                f"{INDEX} next = $AT({starts}, place);",
                f"while ((*text = (char)$AT({text}, next)) != 0) ++text, ++next;",
            ],
        )

    def header(self) -> Iterator[str]:
        text = (
            f"{self.title}, written by fusemlp {__version__}. It is C99 and C++, and "
            "needs only the maths library. Its functions allocate nothing and keep no state, so "
            f"any threads may call them at once. Their arrays take up to {self.stack_bytes:,} "
            "bytes of the stack."
        )
        if self.coarse_column and self.row_type == "double":
            text += f" They take doubles, which {self.coarse_column} needs."
        title = textwrap.fill(f"{text} */", 96, initial_indent="/* ", subsequent_indent="   ")
        yield "\n\n".join(
            [
                f"{title}\n#ifndef $H\n#define $H",
                "\n".join(f"#define ${name} {size}" for name, size in self.sizes.items()),
                '#ifdef __cplusplus\nextern "C" {\n#endif',
                *self.declarations,
                "#ifdef __cplusplus\n}\n#endif",
                "#endif\n",
            ]
        )

    def _refusals(self, constants: Mapping[str, Array]) -> Iterator[str]:
        yield compilers.avr_refusals(tables.avr_flash_bytes(constants), self.avr_stack_bytes)
        if self.coarse_column and self.row_type == "double":
            yield compilers.short_double_refusal(
                f"It cannot hold {self.coarse_column} to a thousandth of its spread. Subtract "
                "an origin from that column, or change its unit, and fit again."
            )
        elif any(abs(x).max() > np.finfo(np.float32).max for x in constants.values()):
            yield compilers.short_double_refusal("The model has a number that is too large for it.")

    def source(self) -> Iterator[str]:
        """Yields the source. It repeats the header, so it need not know that file's name."""
        code = "\n\n".join(self.definitions)
        used = set(re.findall(r"\$\w+", code))
        constants = {name: array for name, array in self.g.constants.items() if name in used}
        preamble = PREAMBLE.replace("real", self.g.real)
        yield from self.header()
        includes = filter(None, [compilers.INCLUDES, integers.includes_for(code)])
        for part in (*includes, *self._refusals(constants), preamble, tables.ACCESS):
            yield f"\n{part}\n"
        yield f"\n{compilers.STRICT_MATH}\n\n"
        yield from tables.definitions(constants)
        functions = functions_for(self.g.dtype, code), integers.products_for(code)
        for part in filter(None, [*functions, code]):
            yield f"{part}\n\n"
        yield f"{compilers.END_OF_STRICT_MATH}\n"


def _prefixed(pieces: Iterable[str], name: str) -> Iterator[bytes]:
    """Replaces each $ by the prefix, which is in capitals before the name of a macro."""
    for piece in pieces:
        piece = re.sub(r"\$(?=[A-Z])", f"{name.upper()}_", piece) if "$" in piece else piece
        yield piece.replace("$", f"{name}_").encode()


def _program(model: Model | EnsembleModel, dtype: Any) -> Program:
    """Chooses the types. By default, layers keep the model's, and rows are doubles if need be."""
    if dtype is not None:
        return Program(dtype := _checks.float_type("dtype", dtype), dtype)
    # The derivatives by a column whose spread is out of range would overflow inside the layers.
    members = members_of(model)
    scalings = (x for own in members for x in (own.scaler.inputs, *own.scaler.target_scalings))
    if any(x and is_out_of_range(x).any() for x in scalings):
        return Program(np.float64, np.float64)
    dtype = np.result_type(*(x.layout.dtype for x in members))
    return Program(dtype, np.float64 if _coarse_column(model) else dtype)


def export_c(
    model: Model | EnsembleModel, path: Path, name: str, jacobian: bool, dtype: Any
) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,40}", name):
        raise ValueError(
            f"name must be a short C identifier such as 'model' or 'drag_2', not {name!r}."
        )
    stem, suffix = os.path.splitext(path := os.fsdecode(path))
    if suffix.lower() == ".h":
        raise ValueError(f"path names the source, such as {stem + '.c'!r}. The header goes beside.")
    layouts = [x.layout for x in members_of(model)]
    rounded = (x.quantized.integers.size for own in layouts for x in own.stages if x.quantized)
    if (count := sum(x.count for x in layouts) + sum(rounded)) > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {count:,} parameters, and a C file takes at most "
            f"{MAX_PARAMETERS:,}. Use save or to_onnx."
        )
    files = _Files(model, _program(model, dtype), _checks.flag("jacobian", jacobian))
    if files.stack_bytes > MAX_STACK_BYTES:
        purpose = " for a Jacobian" if jacobian else ""
        raise ValueError(
            f"The C functions would need {files.stack_bytes:,} bytes of stack, and the limit is "
            f"{MAX_STACK_BYTES:,}. The layers are too wide{purpose}."
        )
    if files.coarse_column and files.row_type == "float":
        warnings.warn(
            f"A C float cannot hold {files.coarse_column} to a thousandth of its spread. Leave "
            "dtype out, for functions that take doubles.",
            stacklevel=3,
        )
    header = destination(f"{stem}.h")
    write_atomically(path, _prefixed(files.source(), name))
    write_atomically(header, _prefixed(files.header(), name))
