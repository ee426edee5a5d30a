"""A whole network: outputs, gradients and training."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._data import Array, Cost, Scaling, is_sparse
from .._engine import Slots
from .._train import DROPOUT_STREAM
from ..network import MLP
from ..optimizers import Optimizer
from ..outputs import Categorical, CustomCost, Heads, Output
from . import derivatives as duals
from .activations import log_softmax, sigmoid, softplus
from .costs import COSTS
from .layers import LayerResult, PassState, affine, chain
from .optimizers import RULES, RuleState, UpdateStep
from .random import draw, permutation


def _unscaled(output: Output, scaling: Scaling | None, z: Array) -> tuple[Array, Array]:
    """Returns the linear outputs in the targets' units, and their derivatives by z."""
    z, slopes = z.copy(), np.ones_like(z)
    if scaling is not None and (locations := output.location_outputs):
        for column in range(locations.start, z.shape[1]):
            shift, scale = (x[(column - locations.start) % len(x)] for x in scaling)
            own = z[:, column].copy()
            if column < locations.stop:
                z[:, column], slopes[:, column] = own * scale + shift, scale
            else:
                size = scale * softplus(own)
                z[:, column] = size + np.log(-np.expm1(-size))
                slopes[:, column] = scale * sigmoid(own) / sigmoid(z[:, column])
    return z, slopes


def _head_cost(output: Output, scaling: Scaling | None, cost: Cost, z: Array, y: Array) -> Any:
    """Returns one head's costs and their gradient by z, which is in the network's units."""
    if scaling is None:
        return COSTS[cost.name](z, y, cost.settings)
    y, lengths = (
        (y - scaling.shift) / scaling.scale,
        output.length_setting(scaling.scale) / scaling.scale,
    )
    if cost.name != "huber":
        return COSTS[cost.name](z, y, cost.settings if output.cost_degree else (lengths,))
    # A Huber cost whose delta is below 1 is divided by it, so that its slope reaches 1.
    parts = [COSTS["huber"](z[:, [i]], y[:, [i]], (x,)) for i, x in enumerate(lengths)]
    (costs, slopes), unit = zip(*parts, strict=True), np.minimum(lengths, 1)
    return (np.column_stack(costs) / unit).sum(axis=1), np.hstack(slopes) / unit


class Network:
    """A float64 copy of a model's parameters and scaling, which computes in NumPy alone.

    The optimizer's state is not copied, so `fit` matches `MLP.fit` only for an untrained model.
    It never chooses a scaling of its own.
    """

    def __init__(self, net: MLP) -> None:
        self.hidden, self.output, self.seed = net.hidden, net.output, net.seed
        self.parameters = {name: x.astype(np.float64) for name, x in net.parameters.items()}
        self.rate_factors = {x.name: x.tensor.rate_factor for x in net._model.layout.parameters}
        self._layout, self.all_updates = net._model.layout, 0
        self.weight_names = [x.name for x in net._model.layout.parameters if x.tensor.is_weight]
        self.states: dict[str, RuleState] = defaultdict(dict)
        self.updates: dict[str, int] = defaultdict(int)
        self.steps = self.shuffles = 0
        scaler = net._model.scaler
        self.input_shift = scaler.inputs.shift if scaler.inputs else 0.0
        self.input_scale = scaler.inputs.scale if scaler.inputs else 1.0
        self._heads = [(head, scaler.of_head(head)) for head in self._layout.heads]
        self.target_scaling = None if self._layout.has_heads else self._heads[0][1].targets

    def _forward(self, X: Any, run: PassState) -> LayerResult:
        run.machine_epsilon = float(np.finfo(self._layout.dtype).eps)
        scaled = (np.asarray(X, np.float64) - self.input_shift) / self.input_scale
        hidden, hidden_backward = chain(self.hidden, scaled, "hidden", run)
        z, output_backward = affine(hidden, "output", run)
        # Several heads stay in the network's units, which are those of their cost.
        z, slopes = _unscaled(self.output, self.target_scaling, z)
        return z, lambda d_z: hidden_backward(output_backward(d_z * slopes)) / self.input_scale

    def _cost_of_heads(self, cost: Cost, z: Array, y: Array) -> tuple[Array, Array]:
        costs, gradient = np.zeros(len(z)), np.zeros_like(z)
        for number, (head, scaler) in enumerate(self._heads):
            columns, factors = cost.columns_of(number)
            rows = y[:, factors] > 0
            weights = y[rows, factors] * head.output.weight / scaler.cost_unit
            if rows.any():
                own = cost.heads[number], z[rows, head.columns], y[rows, columns]
                values, slopes = _head_cost(head.output, scaler.targets, *own)
                costs[rows] += weights * values
                gradient[rows, head.columns] = weights[:, None] * slopes
        return costs, gradient

    def _targets_of_heads(
        self, rows: int, y: Any, sample_weight: Any
    ) -> tuple[Array, Array, Callable[..., Any]]:
        given, (targets, cost, _) = self.output.target_table("", y, rows, np.dtype(np.float64))
        weights, table = (
            np.ones(rows) * (1 if sample_weight is None else sample_weight),
            targets.array,
        )
        for columns, factors in map(cost.columns_of, range(len(cost.heads))):
            if total := weights @ table[:, factors]:
                table[:, factors] *= weights @ ~np.isnan(given[:, columns.start]) / total
        return table, weights / weights.mean(), functools.partial(self._cost_of_heads, cost)

    def _targets(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[Array, Array, Callable[..., Any]]:
        """Returns the targets as a matrix, row weights with a mean of 1, and the cost function."""
        if isinstance(self.output, Heads):
            return self._targets_of_heads(len(X), y, sample_weight)
        y = self.output.read_targets("y", y).astype(np.float64)
        targets, cost, weights = self.output.encode_targets("y", y, y.dtype)
        weights = np.ones(len(y)) * (1 if weights is None else weights)
        weights *= 1 if sample_weight is None else sample_weight

        def function(z: Array, y: Array) -> Any:
            if isinstance(self.output, CustomCost):
                return self.output.evaluate_cost(z, y)
            settings = cost.settings
            if self.target_scaling is not None and not self.output.cost_degree:
                settings = (self.output.length_setting(self.target_scaling.scale),)
            if cost.by_target:  # each target has bounds of its own
                factors = cost.factor * np.reshape(cost.by_target, (3, -1))[1]
                each = [COSTS[cost.name](z[:, [i]], y[:, [i]], ()) for i in range(len(factors))]
                costs, slopes = zip(*each, strict=True)
                return [factors @ np.array(costs), factors * np.hstack(slopes)]
            return [cost.factor * x for x in COSTS[cost.name](z, y, settings)]

        return targets.array, weights / weights.mean(), function

    def _batch(
        self,
        X: Any,
        y: Array,
        weights: Array,
        cost: Callable[..., Any],
        run: PassState | None = None,
    ) -> tuple[float, dict[str, Array], Array]:
        """Returns the mean weighted cost, and its gradients for the parameters and for X."""
        run = run or PassState(self.parameters)
        z, backward = self._forward(X, run)
        costs, gradient = cost(z, y)
        d_input = backward(gradient * weights[:, None] / len(z))
        return float(np.mean(costs.ravel() * weights)), run.gradients, d_input

    def _by_head(self, X: Any) -> Iterator[tuple[str, Output, Array]]:
        z = self._forward(X, PassState(self.parameters))[0]
        for head, scaler in self._heads:
            scaling = None if head.number is None else scaler.targets
            yield head.name, head.output, _unscaled(head.output, scaling, z[:, head.columns])[0]

    def linear_outputs(self, X: Any) -> Any:
        found = {name: z for name, _, z in self._by_head(X)}
        return found.get("", found)

    def predict_proba(self, X: Any) -> Any:
        found = {
            name: np.exp(log_softmax(z)) if isinstance(output, Categorical) else sigmoid(z)
            for name, output, z in self._by_head(X)
            if output.is_classifier or not name
        }
        return found.get("", found)

    def derivatives(self, X: Any, wanted: Sequence[Sequence[int]]) -> Any:
        """Returns what `MLP.derivatives` does."""
        run = PassState(self.parameters, machine_epsilon=float(np.finfo(self._layout.dtype).eps))
        found = defaultdict(list)
        for inputs in wanted:
            x = duals.plus(duals.seeded(np.asarray(X, np.float64), inputs), -self.input_shift)
            hidden = duals.chain(self.hidden, x / self.input_scale, "hidden", run)
            z = duals.affine(hidden, "output", self.parameters)
            for head, scaler in self._heads:
                link, count = head.output.link
                gain, offset = getattr(head.output, "stretch", (1, 0))
                offset, gain = scaler.targets or (offset, gain)
                own = duals.SMOOTH[link](z[..., head.columns][..., :count])
                found[head.name].append(duals.plus(own * gain, offset)[-1])
        stacked = {name: np.stack(x, axis=1) for name, x in found.items()}
        return stacked.get("", stacked)

    def loss(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return self._batch(X, *self._targets(X, y, sample_weight))[0]

    def gradients(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, Array]:
        """Returns the gradient of `loss` with respect to each parameter, by name."""
        return self._batch(X, *self._targets(X, y, sample_weight))[1]

    def input_gradients(self, X: Any, y: Any) -> Array:
        """Returns the gradient of each row's cost with respect to that row of X."""
        targets, _, cost = self._targets(X, y, None)
        return self._batch(X, targets, np.full(len(targets), len(targets)), cost)[2]

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        epochs: int,
        batch_size: int,
        optimizer: Optimizer,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: Any = 0.0,
        clip_norm: float = np.inf,
        max_norm: float = np.inf,
        bounds: Mapping[str, Any] = {},
        freeze: Sequence[str] = (),
        average: float = 0.0,
        shuffle: bool = True,
        sample_weight: Any = None,
    ) -> list[float]:
        """Trains as `MLP.fit` does and returns each epoch's loss. Schedules must be functions."""
        own = self.output.engine_cost
        is_rescaled = own.factor != 1 or (not own.heads and self._heads[0][1].cost_unit != 1)
        if self.target_scaling is not None or is_rescaled or own.by_target:
            raise ValueError("The reference trains only on targets that the model does not scale.")
        was_sparse, X = is_sparse(X), X.toarray() if is_sparse(X) else np.asarray(X)
        y, weights, cost = self._targets(X, y, sample_weight)
        averages: dict[str, Any] = defaultdict(float)
        losses = []
        trained = [
            name
            for name, factor in self.rate_factors.items()
            if factor and not any(f"{name}.".startswith(f"{x}.") for x in freeze)
        ]
        statistics = {x.name for x in self._layout.parameters if x.tensor.is_statistic}
        live, trained = (
            statistics.intersection(trained),
            [x for x in trained if x not in statistics],
        )
        # With BatchNorm, a last batch of one row joins the one before.
        cuts = range(batch_size, len(X) - bool(live), batch_size)
        for _ in range(epochs):
            order = np.arange(len(X))
            if shuffle:
                order = permutation(len(X), self.seed, self.shuffles)
                self.shuffles += 1
            losses.append(0.0)
            for rows in np.split(order, cuts):
                key = draw(self.seed ^ DROPOUT_STREAM, self.steps)
                run = PassState(self.parameters, key, is_sparse=was_sparse, live_means=live)
                loss, gradients, _ = self._batch(X[rows], y[rows], weights[rows], cost, run)
                losses[-1] += loss * len(rows) / len(X)
                gradients = {name: gradients[name] for name in trained}
                norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
                clipped = clip_norm / norm if norm > clip_norm else 1
                gradients = {name: clipped * gradient for name, gradient in gradients.items()}
                self._update(gradients, optimizer, (l1, l2, weight_decay), run.touched)
                for name in set(self.weight_names) & set(trained):
                    norms = np.linalg.norm(self.parameters[name], axis=0)
                    self.parameters[name] /= np.maximum(norms / max_norm, 1)
                for name in trained:
                    if named := [x for x in bounds if f"{name}.".startswith(f"{x}.")]:
                        self.parameters[name] = self.parameters[name].clip(
                            *bounds[max(named, key=len)]
                        )
                self.parameters |= run.statistics
                self.steps += 1
                for name, value in self.parameters.items():
                    averages[name] = average * averages[name] + (1 - average) * value
        if average:
            self.parameters = {name: x / (1 - average**self.steps) for name, x in averages.items()}
            key = draw(self.seed ^ DROPOUT_STREAM, self.steps)
            self._forward(X, run := PassState(self.parameters, key, live_means=live, measures=True))
            self.parameters |= run.statistics
        return losses

    def _update(
        self,
        gradients: dict[str, Array],
        optimizer: Optimizer,
        penalties: tuple[Any, ...],
        touched: dict[str, Array],
    ) -> None:
        settings: tuple[Any, ...] = (*penalties, optimizer.lr, optimizer._momentum)
        l1, l2, decay, rate, momentum = (x(self.steps) if callable(x) else x for x in settings)
        rule, values = optimizer._rule, dict(self.parameters)
        matrices = {
            self._layout.parameters[x.weight].name: x for x in Slots.of(rule).matrices(self._layout)
        }
        self.all_updates += 1
        for name in gradients.keys() & self.weight_names:
            gradients[name] = gradients[name] + l1 * np.sign(values[name]) + 2 * l2 * values[name]
            is_decayed = touched[name][:, None] if rule.is_lazy and name in touched else True
            self.parameters[name] = values[name] * np.where(is_decayed, 1 - rate * decay, 1)
        for name in list(gradients):
            if (gradient := gradients.pop(name, None)) is None:
                continue
            self.updates[name] += 1
            step = UpdateStep(
                rule, rate * self.rate_factors[name], momentum, self.updates[name], self.all_updates
            )
            bias, d_bias = name.replace(".weight", ".bias"), None
            if matrix := matrices.get(name):
                sides = [matrix.left, matrix.right]
                if self._layout.parameters[matrix.weight].tensor.transposed:
                    sides.reverse()
                step = step._replace(axes=tuple(axis for axis in (0, 1) if sides[axis]))
                if matrix.has_bias:
                    d_bias = gradients.pop(bias, None)
                    gradient = np.vstack([gradient, 0 * values[bias] if d_bias is None else d_bias])
            state, before = self.states[name], dict(self.states[name])
            change = RULES[rule.name](gradient, state, step)
            if rule.is_lazy and name in touched:
                rows = touched[name][:, None]
                change = np.where(rows, change, 0)
                state |= {x: np.where(rows, state[x], before.get(x, 0)) for x in state}
            self.parameters[name] = self.parameters[name] + change[: len(values[name])]
            if d_bias is not None:
                self.parameters[bias] = values[bias] + change[-1]
