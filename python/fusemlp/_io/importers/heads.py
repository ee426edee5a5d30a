"""Makes a head of each of a source's results, and joins their steps into one span."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from ..._data import Array
from ..._engine import head_slices
from ...outputs import Bounded, Heads, Output, Quantile
from .assembly import LINKS, OUTPUTS, Imported, check_suits, end_chain, is_single_logit
from .chain import Chain
from .decisions import decision_in
from .links import check_takes_link, link_of, without_link
from .trace import Step, StepSpan, column_ranges, joined, refuse

Function = Callable[[Array], Array]


def _has_own_link(output: Output | None) -> TypeGuard[Bounded | Quantile]:
    """Whether the output's link depends on its settings, and so is none of `LINKS`."""
    has_steps = isinstance(output, Quantile) and output.width > output.outputs
    return has_steps or isinstance(output, Bounded)


def needs_heads(output: Output | None) -> bool:
    """Whether the output is made here even for a source with one result."""
    return isinstance(output, Heads) or _has_own_link(output)


@dataclass
class _Head:
    output: Output
    span: StepSpan  # to its linear outputs
    link: Function  # from those to the source's result
    width: int  # of that result
    is_logarithm: bool  # the source gives the logarithm of what `link` does


def _head_with_own_link(span: StepSpan, output: Bounded | Quantile, what: str) -> _Head:
    check_suits(output, "", span.outputs, what)

    def link(z: Array) -> Array:
        return output.point_estimate(z).reshape(len(z), -1)

    span, name = without_link(span, {"own": link})
    if not name and isinstance(output, Quantile):
        raise ValueError(
            f"{what} does not end as {output!r} does, which adds a softplus to each quantile to "
            f"get the next. Pass Gaussian({span.outputs}) to predict the source's own values, or "
            "a dict with a Quantile of one level for each of them."
        )
    if not name:
        check_takes_link(span, output, what)
    return _Head(output, span, link if name else np.asarray, span.outputs, False)


def _head(span: StepSpan, output: Output | None, what: str) -> _Head:
    """`what` names the result at the start of a sentence."""
    if not span.last.is_real or not span.last.has_rows(span.rows) or decision_in(span):
        refuse(
            what.replace("The", "the", 1),
            "a head must give real numbers, such as scores, for each row",
        )
    if _has_own_link(output):
        return _head_with_own_link(span, output, what)
    # A softmax or a sigmoid stays a layer if the output has none of its own.
    names = [
        "exp",
        "log_softmax",
        *(("softmax", "sigmoid") if output is None or link_of(output) else ()),
    ]
    span, name = without_link(span, {x: LINKS[x] for x in names})
    width, is_logarithm = span.outputs, name == "log_softmax"
    output, link = output or OUTPUTS[name](width), LINKS[name.removeprefix("log_")]
    check_suits(output, name, width, what)
    if not name:
        check_takes_link(span, output, what)
    if is_single_logit(output, width):
        both = Step(span.last.name, "plain", (span.rows, 2), [span.last], bounds="none")
        both.run = lambda z: np.pad(z.reshape(-1, 1), [(0, 0), (1, 0)])
        span = StepSpan(span.entry, [*span.steps, both], span.rows)
        return _Head(output, span, lambda z: link(z[:, 1:]), width, is_logarithm)
    return _Head(output, span, link, width, is_logarithm)


def _split(span: StepSpan, heads: Heads) -> dict[str, StepSpan]:
    """Divides the columns of a single result among the heads."""
    span = joined([span])
    whole = span.last
    check_suits(heads, "", span.outputs, "The model")
    steps = column_ranges(whole, [(whole.name, (span.rows, x.width)) for x in heads.values()])
    spans = (StepSpan(span.entry, [*span.steps, x], span.rows) for x in steps)
    return dict(zip(heads, spans, strict=True))


class ImportedHeads:
    """The heads for a source's results. `span` leads to all their linear outputs side by side."""

    @np.errstate(all="ignore")
    def __init__(self, results: Mapping[str, StepSpan], output: Output | None) -> None:
        """A dict of outputs is matched with the results by name, or else in order."""
        given: Mapping[str, Output | None] = dict.fromkeys(results)
        if isinstance(output, Heads):
            given = output
            if len(results) == 1 < len(output):
                results = _split(next(iter(results.values())), output)
            elif len(results) == len(output) and results.keys().isdisjoint(output):
                results = dict(zip(output, results.values(), strict=True))
        elif output is not None and len(results) == 1:
            given = dict.fromkeys(results, output)
        if set(given) != set(results) or (output is not None and None in given.values()):
            raise ValueError(
                f"The model has the results {[*results]}, so output must be a dict with those "
                f"keys, or with as many new ones in that order, not {output!r}."
            )
        # The heads are in the order of `output`, and the source's columns in that of its results.
        self._in_source = [*results]
        self._is_single = output is not None and not isinstance(output, Heads)
        self._is_given = output is not None
        self._heads = {
            name: _head(
                results[name], x, "The model" if self._is_single else f"The result {name!r}"
            )
            for name, x in given.items()
        }
        self.span = joined([x.span for x in self._heads.values()])

    def _in_order(self, source: Function) -> Function:
        """Makes the source give its results in the order of the heads, as their links do."""

        def results(X: Array) -> Array:
            ends = np.cumsum([self._heads[x].width for x in self._in_source])
            parts = dict(zip(self._in_source, np.split(source(X), ends[:-1], 1), strict=True))
            heads = self._heads.items()
            return np.hstack([np.exp(parts[k]) if x.is_logarithm else parts[k] for k, x in heads])

        return results

    def assemble(
        self, chain: Chain, link: str, source: Function, exact: Function, **rest: Any
    ) -> Imported:
        """As `assembly.assemble`. `source` and `exact` give all the results side by side."""
        heads = [*self._heads.values()]
        if link:
            refuse(f"the {link} before the model's last function")
        named = tuple((name, x.output) for name, x in self._heads.items())
        output = heads[0].output if self._is_single else Heads(named)

        def links(z: Array) -> Array:
            parts = zip(heads, head_slices(output), strict=True)
            return np.hstack([head.link(z[:, own.columns]) for head, own in parts])

        ending = end_chain(chain, output, self._is_given)
        source, exact = self._in_order(source), self._in_order(exact)
        widths = [x.width for x in heads]
        return Imported(chain.inputs, *ending, links, source, exact=exact, widths=widths, **rest)
