"""Training one step at a time, for loops of your own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._train import Learner, UpdateSettings, step_together, update_together
from .network import MLP
from .optimizers import Adam, FullBatch, Optimizer
from .schedules import Setting


def _checked_networks(given: Any) -> tuple[MLP, ...]:
    nets = tuple(given) if isinstance(given, list | tuple) else (given,)
    for net in nets or (given,):
        if not isinstance(net, MLP):
            raise TypeError(f"Trainer needs an MLP or a list of them, not {type(net).__name__}.")
    if len({id(net) for net in nets}) < len(nets):
        raise ValueError("Trainer was given the same network twice.")
    return nets


def _own_names(name: str, place: int, count: int) -> list[str]:
    """Returns what a name such as "output", "1" or "1.hidden.0" means for one of the networks."""
    number, _, rest = name.partition(".")
    if not (number.isascii() and number.isdigit()):
        return [name]
    if int(number) >= count:
        raise ValueError(f"{name!r} names network {number}, and the last is number {count - 1}.")
    return [] if int(number) != place else [rest] if rest else ["hidden", "output"]


def _own_items(setting: Mapping[str, Any], place: int, count: int) -> dict[str, Any]:
    """Returns the items that are for one network. Those for it alone prevail over those for all."""
    items = sorted(setting.items(), key=lambda x: x[0][:1].isdigit())
    return {own: value for name, value in items for own in _own_names(name, place, count)}


class Trainer:
    """Takes the steps that `fit` takes, on batches that you choose.

    `step` trains on the output's own cost. `forward`, `backward` and `update` train on a gradient
    from anywhere, so that networks can be chained. The optimizer's state lives with the network,
    and is saved with it. A step either succeeds, or raises and leaves every network as it was.

    Parameters
    ----------
    net : MLP or list of MLP
        With a list, the methods take and return lists, with an item for each network. One update
        changes them all, and `clip_norm` bounds the norm of all their gradients together.
    optimizer : SGD, Adam or SOAP, or a list with one for each network
        A setting may be a number, `Cosine(steps=)`, `Exponential` or a function of
        `net.steps_trained`.
    l1, l2, weight_decay, clip_norm, max_norm, bounds, freeze, rate_factors, precision
        As for `MLP.fit`. With every layer frozen, `backward` gives only the gradient by the input.
        A name that starts with a network's place in the list, as "1" or "1.output" does, is for
        that network alone.
    """

    # An assignment to any other name, such as `lr`, raises AttributeError.
    __slots__ = ("__weakref__", "_learners", "_nets", "_only", "_optimizer")

    def __init__(
        self,
        net: MLP | Sequence[MLP],
        optimizer: Optimizer | Sequence[Optimizer] = Adam(),
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: Setting = 0.0,
        clip_norm: float | None = None,
        max_norm: float | None = None,
        bounds: Mapping[str, Any] = {},
        freeze: Sequence[str] = (),
        rate_factors: Mapping[str, float] = {},
        precision: str | None = None,
    ) -> None:
        self._nets, self._optimizer = _checked_networks(net), optimizer
        count, is_alone, self._learners = len(self._nets), isinstance(net, MLP), list[Learner]()
        is_listed = isinstance(optimizer, list | tuple) and not is_alone
        optimizers: Any = (
            self._for_each("optimizer", optimizer) if is_listed else [optimizer] * count
        )
        for place, (own, rule) in enumerate(zip(self._nets, optimizers, strict=True)):
            if isinstance(rule, FullBatch):
                raise TypeError(f"{type(rule).__name__} needs all the rows at each step. Use fit.")
            updates = UpdateSettings(
                optimizer=rule, l1=l1, l2=l2, weight_decay=weight_decay, clip_norm=clip_norm,
                max_norm=max_norm, freeze=freeze, rate_factors=rate_factors, precision=precision,
                bounds=bounds,
            )  # fmt: skip
            if not is_alone:
                updates.freeze = [x for y in updates.freeze for x in _own_names(y, place, count)]
                updates.rate_factors = _own_items(updates.rate_factors, place, count)
                updates.bounds = _own_items(updates.bounds, place, count)
            self._learners.append(Learner(own._model, updates, is_alone))
        self._only = self._learners[0] if is_alone else None

    @property
    def net(self) -> Any:
        """The network that it trains, or the tuple of them."""
        return self._nets[0] if self._only else self._nets

    @property
    def optimizer(self) -> Any:
        """The optimizer that it was given. For other settings, make a new Trainer."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, _: Optimizer) -> None:
        raise AttributeError(
            "A Trainer's settings are fixed. Pass a function of the step as the rate, or make a "
            "new Trainer, which goes on from the optimizer's state in the network."
        )

    def _for_each(self, name: str, given: Any) -> Sequence[Any]:
        if not isinstance(given, list | tuple) or len(given) != len(self._nets):
            raise ValueError(
                f"{name} must be a list with an item for each of the {len(self._nets)} networks."
            )
        return given

    def _shared_or_each(self, name: str, given: Any, dimensions: int) -> Sequence[Any]:
        """Returns an array for each network, from one for all of them or from a list of arrays."""
        is_list = isinstance(given, list | tuple) and any(
            x is None or np.ndim(x) >= dimensions for x in given[:1]
        )
        return self._for_each(name, given) if is_list else [given] * len(self._nets)

    def _learner_of(self, net: MLP) -> Learner:
        model = getattr(net, "_model", None)
        for learner in self._learners:
            if learner.model is model:
                return learner
        raise ValueError("net must be one of the networks that this Trainer was given.")

    def step(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """One update on a batch's mean cost, which it returns: with dropout, without penalties.

        For a list of networks, `y` is a list, in which None leaves a network out. `X` and
        `sample_weight` are each one array for all, or a list.
        """
        if only := self._only:
            return only.model.run_exclusively(only.step, X, y, sample_weight)
        inputs, targets = self._shared_or_each("X", X, 2), self._for_each("y", y)
        weights = self._shared_or_each("sample_weight", sample_weight, 1)
        given = zip(self._learners, inputs, targets, weights, strict=True)
        batches = [(x, x.checked(*batch)) for x, *batch in given if batch[1] is not None]
        if not batches:
            raise ValueError("y is missing for every network.")
        costs = iter(step_together(batches))
        for learner, rows, own in zip(self._learners, inputs, targets, strict=True):
            if own is not None:
                learner.note_labels(rows, own)
        return [None if x is None else next(costs) for x in targets]

    def forward(self, X: Any, net: MLP | None = None, *, derivatives: Any = None) -> Any:
        """The linear outputs, (rows, output.width), with new dropout masks at each call.

        It changes nothing of the network. `backward` may follow. For a list of networks, `X` is one
        array for all or a list, and the result is a list. With `net`, only that network runs.
        A network with several heads gives a dict, and `backward` takes one.

        With `derivatives`, it gives what `net.derivatives` does instead, and `backward` takes a
        gradient of that shape.
        """
        if learner := self._only if net is None else self._learner_of(net):
            return learner.forward(X, derivatives)
        inputs = zip(self._learners, self._shared_or_each("X", X, 2), strict=True)
        return [None if rows is None else x.forward(rows, derivatives) for x, rows in inputs]

    def backward(self, d_outputs: Any, net: MLP | None = None, *, of: Any = None) -> Any:
        """Takes a gradient by `forward`'s outputs, and returns the one by its X.

        It adds to the parameters' gradients the sum over the rows, not their mean. For a sparse X
        it returns None. For a list of networks it takes and returns lists, in which None leaves a
        network out, unless `net` or `of` picks one.

        Parameters
        ----------
        of : array, or list of arrays, optional
            What that call of `forward` returned. It is needed if there have been several calls with
            as many rows since the last update.
        """
        learner = self._only if net is None else self._learner_of(net)
        if learner is None and not isinstance(of, list | tuple | None):
            learner = next((x for x in self._learners if x.passes.has(of)), self._learners[0])
        if learner:
            return learner.backward(*learner.checked_gradient(d_outputs, of))
        passes = [None] * len(self._nets) if of is None else self._for_each("of", of)
        given = zip(self._learners, self._for_each("d_outputs", d_outputs), passes, strict=True)
        checked = {x: x.checked_gradient(*rest) for x, *rest in given if rest[0] is not None}
        for learner, (_, gradient) in [*checked.items()][1:]:  # so that a bad one stops them all
            learner.gradient_matrix(gradient).check_finite()
        return [x.backward(*checked[x]) if x in checked else None for x in self._learners]

    def update(self) -> None:
        """Applies the gradients that `backward` has added up, and the penalties. It clears them."""
        update_together(self._learners)

    def clear(self) -> None:
        """Drops the gradients that `backward` has added up, and applies nothing."""
        for learner in self._learners:
            learner.clear()

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Trainer cannot be pickled or copied. Save its network, which holds the optimizer's "
            "state, and make a new Trainer for that."
        )
