"""Lets idle workers train the networks that a race is most likely to need next.

A network depends only on its candidate and its slot, and never on when it trains. So one that was
trained early is the one that would have been trained later, and any other is discarded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..folds import FOLDS
from .candidates import Candidate, ranked
from .trainer import CandidateTrainer

# Of two networks that are as likely to be needed, the slower would delay the race more. Its
# priority rises with this power of its work.
_WORK_POWER = 0.5


def _expected_places(
    race: CandidateTrainer, candidates: Sequence[Candidate], splits: range
) -> list[float]:
    """Estimates each candidate's place, from 1, in the ranking that follows those splits."""
    count = len(candidates)
    # The candidates come in the order of the last ranking, if there has been one.
    places = {x: 1.0 + i if splits.start else (count + 1) / 2 for i, x in enumerate(candidates)}
    finished = [x for x in candidates if len(x.nets) >= splits.stop]
    if len(finished) > 1:
        order = ranked(race.task, *race.out_of_fold(finished, splits.stop)).order
        for place, index in enumerate(order, 1):
            places[finished[index]] = place * (count + 1) / (len(finished) + 1)
    return list(places.values())


def _guesses(
    race: CandidateTrainer, candidates: Sequence[Candidate], splits: range, sizes: Sequence[int]
) -> Iterator[tuple[float, Candidate, int]]:
    """Yields a priority, lower for sooner, with each candidate and slot that could start now."""
    for candidate, place in zip(
        candidates, _expected_places(race, candidates, splits), strict=True
    ):
        urgency = candidate.recipe.work(race.encoder, race.n_training_rows) ** _WORK_POWER
        # A refit takes its number of epochs from all the splits.
        refits = FOLDS if race.can_refit and len(candidate.nets) == FOLDS else 0
        for slot in range(splits.stop, FOLDS + refits):
            # The fewer candidates reach a slot, the better a place it takes to be among them.
            reaching = sizes[slot] if slot < FOLDS else sizes[-1] * (2 - slot / FOLDS)
            if not candidate.has_started(slot):
                yield place / reaching / urgency, candidate, slot


def speculate(
    race: CandidateTrainer, candidates: Sequence[Candidate], splits: range, sizes: Sequence[int]
) -> None:
    """Keeps the workers busy until the candidates have finished those splits.

    `sizes` says how many candidates run each split.
    """
    scheduler = race.scheduler
    needed = [x.started[split] for x in candidates for split in splits if split in x.started]
    while (unfinished := scheduler.unfinished()) and not all(x.future.done() for x in needed):
        for candidate in candidates:
            race.collect_finished(candidate)
        if (idle := scheduler.speculating_workers - len(unfinished)) > 0:
            guesses = sorted(_guesses(race, candidates, splits, sizes), key=lambda x: x[0])
            for _, candidate, slot in guesses[:idle]:
                candidate.started[slot] = scheduler.speculate(
                    race.job(candidate, slot), race.budget
                )
        scheduler.wait_for_one(unfinished)
