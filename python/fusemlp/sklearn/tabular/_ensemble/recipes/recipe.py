"""A recipe, which is a set of hyperparameters for a network and its training."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....embeddings import CategoryEmbedding, GridEmbedding, PeriodicEmbedding, Scale
from .....layers import Dense, Dropout, Layer, Maxout
from .....network import MLP
from .....optimizers import SOAP, Adam
from .....outputs import Output
from .....schedules import Cosine
from ..._encoder import Encoder
from ..._monotone import bounds_of, start_within

# Beyond this many numbers, embeddings would make the first layer far larger than the rest.
_MOST_EMBEDDED = 256
# The batch size for tables of at least so many rows. Small tables need small batches to get
# enough steps.
_BATCH_ROWS = {0: 32, 500: 64, 2000: 128, 4000: 256, 50_000: 512}
# SOAP rotates the sides of a weight matrix that are no longer than this.
_LONGEST_ROTATED = 256
# SOAP takes smaller steps in directions whose gradients are under this, which hold mostly noise.
_SOAP_EPSILON = 1e-4
# A periodic embedding gives each number so many values, which take as long as so much `work`.
_PERIODIC_SIZE, _PERIODIC_WORK = 4, 400


@dataclass(frozen=True)
class Recipe:
    units: tuple[int, ...] = (64, 64, 64)
    activation: str = "mish"
    # Each number is embedded by a grid for each of `pieces`. The first grid has the initial
    # deviation `grid_std` and the rate factor `grid_rate`. Each further grid has `finer_std` and
    # `finer_rate` times those of the one before.
    pieces: tuple[int, ...] = (4, 16)
    grid_size: int = 4
    grid_std: float = 1.0
    finer_std: float = 0.2
    grid_rate: float = 0.3
    finer_rate: float = 1.0
    frequency: float = 0.0  # that of a `PeriodicEmbedding` beside the grids, or 0 for none
    scale_rate: float = 30.0  # the rate factor of the `Scale` on the inputs
    input_dropout: float = 0.1
    dropout: float = 0.05
    dropout_fades: bool = True  # whether dropout falls to zero during training
    uses_soap: bool = False  # whether the optimizer is SOAP, and not Adam
    rate: float = 0.012
    decay: float = 0.1
    l1: float = 3e-5
    average: float = 0.98  # the decay of the weights' moving average
    length: float = 1.0  # multiplies the usual number of epochs for the table's size
    epochs: int | None = None  # a fixed number of epochs, which overrides `length`
    batch: float = 1.0  # multiplies the usual batch size
    uses_encodings: bool = False  # whether the network sees the target-encoded inputs
    uses_log_link: bool = False  # whether it learns the logarithm of a target, if none is negative
    obeys_constraints: bool = True  # whether `monotonic_cst` holds for its networks

    def epochs_for(self, rows: int) -> int:
        usual = min(max(32 * (6000 / rows) ** (0.5 if rows < 6000 else 0.6), 6), 200)
        return self.epochs or max(round(self.length * usual), 2)

    def work(self, encoder: Encoder, rows: int) -> float:
        """Returns a number that is roughly proportional to the time that one network trains for."""
        gridded, periodic = self._embedded_numbers(encoder)
        inputs = encoder.width + self.grid_size * gridded + _PERIODIC_SIZE * periodic
        sizes = np.array(
            [inputs + sum(min(count, 8) for count in encoder.code_counts), *self.units]
        )
        products = sizes[:-1] * sizes[1:]
        if self.uses_soap:  # Rotating a side takes as long as that many more rows in a batch.
            rotated = np.where(sizes <= _LONGEST_ROTATED, sizes, 0)
            products = products * (1 + (rotated[:-1] + rotated[1:]) / self._batch_rows(rows))
        each_row = products.sum() + 40 * sizes.sum() + _PERIODIC_WORK * periodic
        return self.epochs_for(rows) * float(each_row)

    def _batch_rows(self, rows: int) -> int:
        return round(self.batch * max(x for least, x in _BATCH_ROWS.items() if rows >= least))

    def _is_monotone(self, encoder: Encoder) -> bool:
        return self.obeys_constraints and bool(encoder.directions)

    def _embedded_numbers(self, encoder: Encoder) -> tuple[int, int]:
        """Returns how many numbers are embedded by grids, and how many by periodic functions."""
        count = encoder.feature_count if encoder.feature_count <= _MOST_EMBEDDED else 0
        is_periodic = self.frequency and not self._is_monotone(encoder)
        return count if self.pieces else 0, count if is_periodic else 0

    def _unused_inputs(self, encoder: Encoder) -> list[int]:
        encodings = range(encoder.width)[encoder.target_encoding_inputs]
        return [*encoder.hidden_inputs.values(), *(() if self.uses_encodings else encodings)]

    def network(self, encoder: Encoder, output: Output, seed: int, extra: int = 0) -> MLP:
        """Returns a new network for the encoder's inputs, with `extra` more before the codes."""
        layers: list[Layer] = []
        if encoder.code_counts:
            layers.append(CategoryEmbedding(encoder.code_counts))
        gridded, periodic = self._embedded_numbers(encoder)
        if gridded:
            levels = np.arange(len(self.pieces))
            std = (self.grid_std * self.finer_std**levels).tolist()
            rates = (self.grid_rate * self.finer_rate**levels).tolist()
            shape = gridded, self.grid_size, self.pieces
            layers.append(GridEmbedding(*shape, std=std, rate_factor=rates))
        if periodic:
            layers.append(
                PeriodicEmbedding(
                    periodic, _PERIODIC_SIZE, frequency=self.frequency, rate_factor=0.3
                )
            )
        layers.append(Scale(self.scale_rate))
        if self.input_dropout:
            layers.append(Dropout(self.input_dropout))
        is_monotone = self._is_monotone(encoder)
        for units in self.units:
            dense = Dense(units, self.activation, init="he", bias=0.0)
            layers.append(Maxout(units, init="lecun") if is_monotone else dense)
            if self.dropout:
                layers.append(Dropout(self.dropout))
        net = MLP(encoder.width + extra, layers, output, seed=seed, standardize=False)
        # With an input's scale and its weights at zero, neither has a gradient.
        unused = self._unused_inputs(encoder)
        net.parameters[_scale_name(net)][unused] = net.weights[0][unused] = 0
        if is_monotone:
            start_within(net, bounds_of(encoder, net))
        else:  # It starts as nearly a constant. Bounded weights this small would stick at zero.
            net.weights[-1][...] *= 0.01
        return net

    def bounds(self, encoder: Encoder, net: MLP) -> dict[str, Any]:
        """Returns that argument of `MLP.fit` for a network of this recipe."""
        bounds = bounds_of(encoder, net) if self._is_monotone(encoder) else {}
        # Rounding in SOAP's rotations moves weights that have no gradient, and they would grow.
        if self.uses_soap and (unused := self._unused_inputs(encoder)):
            name, is_used = _scale_name(net), np.ones(len(net.weights[0]), bool)
            is_used[unused] = False
            lows = bounds.get(name, [-np.inf])[0]
            bounds[name] = np.where(is_used, lows, 0), np.where(is_used, np.inf, 0)
        return bounds

    def settings(self, rows: int) -> dict[str, Any]:
        """Returns the arguments of `MLP.fit` for a table with that many rows."""
        rate = Cosine(self.rate, warmup=0.05)
        soap = SOAP(rate, 0.9, 0.95, _SOAP_EPSILON, _LONGEST_ROTATED)
        return {
            "epochs": self.epochs_for(rows),
            "batch_size": self._batch_rows(rows),
            "optimizer": soap if self.uses_soap else Adam(rate, beta2=0.95, lazy=True),
            "weight_decay": self.decay,
            "l1": self.l1,
            "average": self.average,
            "dropout_factor": Cosine(1.0) if self.dropout_fades else 1.0,
            "precision": "int16",  # The engine uses it only in the layers where it is faster.
        }

    def varied(self, rng: np.random.RandomState, effort: float = 1.0) -> Recipe:
        """Returns a variant with four random changes. More `effort` makes it larger and longer."""
        changes: dict[str, Any] = {}
        for name in rng.permutation([*_CHOICES, *_RANGES])[:4].tolist():
            if name in _CHOICES:
                changes[name] = _CHOICES[name][rng.randint(len(_CHOICES[name]))]
            else:
                moved = getattr(self, name) * 2 ** rng.uniform(-1.5, 1.5)
                changes[name] = float(np.clip(moved, *_RANGES[name]))
        variant = dataclasses.replace(self, epochs=None, **changes)
        growth = effort ** rng.uniform(0, 0.5)
        return dataclasses.replace(
            variant,
            units=tuple(min(16 * round(x * growth / 16), 256) for x in variant.units),
            length=min(variant.length * effort ** rng.uniform(0, 0.75), 8),
        )


def _scale_name(net: MLP) -> str:
    place = next(x for x, layer in enumerate(net.hidden) if isinstance(layer, Scale))
    return f"hidden.{place}.scale"


_CHOICES: dict[str, list[Any]] = {
    "units": [(64,), (64, 64), (64, 64, 64), (128, 64), (128, 128), (64, 64, 64, 64)],
    "activation": ["mish", "silu", "relu"],
    "pieces": [(), (8,), (4, 16), (2, 8, 32), (4, 16, 64), (4, 16, 64, 256)],
    "grid_size": [4, 8],
    "frequency": [0.0, 0.1, 0.3, 1.0],
    "uses_soap": [False, True],
    "input_dropout": [0.0, 0.05, 0.1, 0.2, 0.4],
    "dropout": [0.0, 0.05, 0.1, 0.2],
    "l1": [0.0, 1e-5, 3e-5, 1e-4, 3e-4],
    "batch": [0.5, 1.0],
    "dropout_fades": [False, True],
    "uses_encodings": [False, True],
    "uses_log_link": [False, True],
}
_RANGES = {
    "rate": (0.003, 0.03),
    "decay": (0.02, 2),
    "scale_rate": (3, 80),
    "grid_std": (0.3, 2),
    "finer_std": (0.1, 0.6),
    "grid_rate": (0.1, 2),
    "finer_rate": (0.3, 2),
}
