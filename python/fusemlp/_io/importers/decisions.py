"""Results other than a network's values: its labels, and the extras of a policy."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence

import numpy as np

from ..._data import Array
from .bounds import rows_that_reach_bounds
from .trace import ROWS, Step, StepSpan, refuse

# Scores that are closer than this share of their size may be ranked either way by rounding.
_TIE = 1e-9


def is_policy(ranks: Sequence[int], products: Sequence[Sequence[Hashable]]) -> bool:
    """Whether a model's results are (actions, values, log-probabilities of those actions).

    Each result has a number of axes, and a list of the matrix products that it is computed from.
    """
    if len(ranks) != 3 or ranks[1] > 2 or ranks[2] > 1 or not products[0]:
        return False
    return products[0][-1] in products[2] and products[0][-1] not in products[1]


def decision_in(span: StepSpan) -> Step | None:
    """The first step after the last matrix that turns scores into a label."""
    return next((x for x in span.after_matrices() if x.kind in ("argmax", "threshold")), None)


def scores_of(decision: StepSpan, name: str) -> StepSpan:
    """The steps up to the scores that a decision is made from."""
    if (choice := decision_in(decision)) is None:
        refuse(name, "it is neither real numbers nor the likeliest label")
    if sum(x.kind == "argmax" for x in decision.steps) > 1:
        refuse(name, "it makes several choices, and a network has one softmax")
    return decision.up_to(choice.sources[0])


def _after_fork(scores: StepSpan, decision: StepSpan) -> tuple[StepSpan, StepSpan]:
    """Cuts both spans at the last value from which both of them can be computed."""
    cuts = [[x.entry, *(block.last for block in x.blocks())] for x in (scores, decision)]
    shared = set(cuts[1])
    fork = [x for x in cuts[0] if x in shared and x.has_rows(scores.rows)][-1]
    return scores.after(fork), decision.after(fork)


@np.errstate(all="ignore")
def labels_of(decision: StepSpan, scores: StepSpan, name: str) -> Array | None:
    """Checks that a decision is the likeliest label, or else whether each probability is over 1/2.

    Returns the labels in the first case, and None in the second.
    """
    choice, labels = decision_in(decision), None
    scores, decision = _after_fork(scores, decision)
    X = np.random.default_rng(0).normal(size=(2 * ROWS, decision.inputs))
    X = np.vstack([X, rows_that_reach_bounds(decision)])
    values = scores(X)
    wanted, is_clear = values > 0.5, (abs(values - 0.5) > _TIE) & (abs(values - 0.5) <= 0.5)
    if (
        choice
        and choice in decision.steps
        and choice.kind == "argmax"
        and choice.size == decision.rows
    ):
        with contextlib.suppress(ValueError, LookupError):
            labels = decision.after(choice)(np.arange(values.shape[1])[:, None]).ravel()
            wanted, best = labels[values.argmax(axis=1), None], values.max(axis=1, keepdims=True)
            is_clear = (values >= best - _TIE * abs(best)).sum(axis=1, keepdims=True) == 1
    found = decision(X)
    if found.shape != wanted.shape or (found != wanted)[is_clear].any():
        refuse(name, "it is not the likeliest label")
    return labels
