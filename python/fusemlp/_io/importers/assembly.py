"""Ends a chain of layers with an output, and makes a model of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._data import Array, Scaling, as_label
from ..._engine import Model, Scaler, head_slices
from ...layers import Activation, Dense, Layer
from ...outputs import Bernoulli, Categorical, Gaussian, Output, Poisson, layout_of
from ...outputs.base import sigmoid, softmax
from .chain import Chain
from .check import check, check_digits
from .column_map import ColumnMap
from .links import check_takes_link, link_of
from .trace import StepSpan, refuse

# What a source may do to the linear outputs, and the output that then suits it.
LINKS: dict[str, Callable[[Array], Array]] = {
    "": np.asarray,
    "softmax": softmax,
    "log_softmax": lambda z: z - np.logaddexp.reduce(z, axis=1, keepdims=True),
    "sigmoid": sigmoid,
    "exp": np.exp,
}
OUTPUTS: dict[str, Callable[..., Output]] = {
    "": Gaussian,
    "softmax": Categorical,
    "log_softmax": Categorical,
    "sigmoid": Bernoulli,
    "exp": Poisson,
}


@dataclass
class Imported:
    """The layers and arrays of an imported network, and the source to check it against."""

    inputs: int
    hidden: Sequence[Layer]
    output: Output
    arrays: dict[str, Array]  # as in `state_dict`
    link: Callable[[Array], Array]  # from the linear outputs to what the source gives
    source: Callable[[Array], Array] | None  # None for a graph that is known to be this network
    dtype: Any  # the model's default
    columns: Sequence[Any] | None = None
    rounding: float = 0.0  # the source's epsilon, if that is larger than that of `dtype`
    exact: Callable[[Array], Array] | None = None  # the source in float64
    result_dtype: Any = "float32"  # the most precise type in which the source gives its results
    has_unit_inputs: bool = False  # the source standardises every column
    widths: Sequence[int] = ()  # of the source's result for each head, if it has been divided
    target_columns: Sequence[Any] = ()  # the labels of each head's targets, or None

    def model(self, dtype: Any, seed: int) -> Model:
        layout = layout_of(self.inputs, self.hidden, self.output, dtype or self.dtype)
        model = Model(layout, seed)
        columns = None if self.columns is None else tuple(map(as_label, self.columns))
        scaler, arrays = Scaler(columns, standardize="auto").with_arrays(layout, self.arrays)
        for head, labels in zip(layout.heads, self.target_columns, strict=False):
            if labels and head.takes_labels(labels := tuple(map(as_label, labels))):
                scaler = scaler.with_head(head, columns=labels)
        model.scaler = scaler.replace(has_unit_inputs=self.has_unit_inputs)
        for name, view in model.views().items():
            with np.errstate(over="ignore"):
                view[...] = arrays[name]
            if not np.isfinite(view).all():
                raise ValueError(f"The converted {name} is not finite in {layout.dtype}.")
        model.note_change()
        ends = [0, *itertools.accumulate(self.widths)]
        ranges = [slice(*x) for x in itertools.pairwise(ends)] or [slice(None)]
        # Each head is checked alone, so that large results do not hide the errors of small ones.
        for head, own in zip(layout.heads, ranges, strict=True) if self.source else ():
            link, source = _columns_of(self.link, own), _columns_of(self.source, own)
            check(model, link, source, np.dtype(self.dtype), self.rounding)
            if self.exact is not None:
                exact, unit = _columns_of(self.exact, own), model.scaler.of_head(head).target_scale
                check_digits(model, link, exact, np.dtype(self.result_dtype), unit)
        return model


def _columns_of(function: Any, columns: slice) -> Callable[[Array], Array]:
    return lambda X: np.reshape(function(X), (len(X), -1))[:, columns]


def _activation_of(layer: Layer | None) -> Any:
    """The activation that a layer ends in, or "". A gate ends in a product."""
    return layer.activation if isinstance(layer, Dense | Activation) else ""


def _ends_in(chain: Chain) -> str:
    """Returns the chain's last activation if that is a softmax or a sigmoid, or else ""."""
    name = _activation_of(chain.last)
    _, columns, scale, shift = chain.pending
    if name == "sigmoid" and np.array_equal([columns, scale, shift], [[0, 0], [-1, 1], [1, 0]]):
        chain.undo_activation()  # (1 - p, p) is the softmax of (0, z)
        chain.pending = ColumnMap.picking(chain.pending.inputs, np.array([-1, 0]))
        chain.activation(name := "softmax")
    return name if name in ("softmax", "sigmoid") and chain.pending.is_identity else ""


def _scaler(chain: Chain, output: Output) -> Scaler:
    """Takes the pending scale and shift out of the chain, for each head that has real targets."""
    scaler, pending = Scaler(None, chain.scaling), chain.pending
    scale, shift = np.ones(chain.width), np.zeros(chain.width)
    for head in head_slices(output):
        own = Scaling(pending.shift[head.columns], pending.sizes[head.columns])
        is_needed = own.shift.any() or (own.scale != 1).any()
        if is_needed and head.output.location_outputs == slice(0, head.output.width):
            scaler, (shift[head.columns], scale[head.columns]) = (
                scaler.with_head(head, targets=own),
                own,
            )
    chain.pending = pending.split(scale, shift)[0]
    return scaler


def is_single_logit(output: Output, width: int) -> bool:
    """Whether a result of that width is the logit or the probability of the second of 2 labels."""
    return isinstance(output, Categorical) and (output.width, width) == (2, 1)


def check_suits(output: Output, link: str, width: int, what: str) -> None:
    """Raises unless the output suits a result with that link and width, which `what` names."""
    is_single = is_single_logit(output, width)
    if link.removeprefix("log_") not in ("", "sigmoid" if is_single else link_of(output)):
        raise ValueError(
            f"{what} ends in {link}, which {type(output).__name__} does not. "
            f"Pass {OUTPUTS[link].__name__}({width}) for it."
        )
    if output.width != width and not is_single:
        raise ValueError(f"{what} has {width} outputs, but {output!r} needs {output.width}.")


def end_chain(
    chain: Chain, output: Output, is_given: bool
) -> tuple[list[Layer], Output, dict[str, Array]]:
    """Returns the hidden layers, the output with the settings that it needs, and all the arrays."""
    scaler = _scaler(chain, output)
    chain.add_output_matrix()
    *hidden, last = chain.parts
    if is_given and output.has_bias:
        last.arrays.setdefault("bias", np.zeros(output.width))
    # Training a matrix that the source lacks would undo the bounds of the layer before it.
    fixed = output.fixed or (last.is_added and bool(hidden))
    bias = 0.0 if "bias" in last.arrays else False
    arrays = dict(last.named_arrays("output")) | scaler.arrays()
    for index, part in enumerate(hidden):
        arrays.update(part.named_arrays(f"hidden.{index}"))
    output = output.with_settings(init="glorot", bias=bias, fixed=fixed)
    return [x.layer for x in hidden], output, arrays


def _exp_of(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda X: np.exp(function(X))


def assemble(
    chain: Chain,
    link: str,
    output: Output | None,
    labels: Array | None,
    source: Callable[[Array], Array],
    decides: bool = False,
    span: StepSpan | None = None,
    **rest: Any,
) -> Imported:
    """Ends the chain with an output. The `rest` are further fields of `Imported`.

    `link` names any last function that is not in the chain. If the source `decides`, its result is
    a label, and `source` gives the scores from which it takes that label. `span` is the source's
    trace to the same values.
    """
    if output is None and labels is not None:
        are_indices = labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))
        output = Categorical(len(labels) if are_indices else list(labels))
    if not link and (link := _ends_in(chain)):
        # An argmax keeps its sigmoid as a layer, which makes the same ties where it saturates.
        ranks_sigmoids = link == "sigmoid" and decides and labels is not None
        if not ranks_sigmoids and (output is None or link_of(output)):
            chain.undo_activation()
        else:
            link = ""
    is_given, function = output is not None, LINKS[link]
    exact: Callable[[Array], Array] | None = span
    output = output or OUTPUTS[link](chain.width)
    if decides and not (is_given or output.is_classifier):
        refuse("the model's result", "it is rounded, or compared with a threshold")
    if link == "log_softmax":  # the source's least logarithms may have lost their digits
        function, source, exact = softmax, _exp_of(source), exact and _exp_of(exact)
    check_suits(output, link, chain.width, "The model")
    if span is not None and is_given and not link and labels is None:
        check_takes_link(span, output, "The model")
    if is_single_logit(output, chain.width):
        chain.map(ColumnMap.picking(1, np.array([-1, 0])))
        link, function = "", lambda z, single=function: single(z[:, 1:])  # type: ignore[misc]
    layers, output, arrays = end_chain(chain, output, is_given)
    has_probabilities = any(_activation_of(x) in ("softmax", "sigmoid") for x in layers)
    is_changed = chain.parts[-1].is_added and has_probabilities
    if labels is not None and not (decides or link) and is_changed:
        refuse("the model's probabilities", "they are changed after the softmax or the sigmoid")
    return Imported(chain.inputs, layers, output, arrays, function, source, exact=exact, **rest)
