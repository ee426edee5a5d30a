"""The recipes that race. A recipe is a set of hyperparameters for a network and its training."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....embeddings import CategoryEmbedding, GridEmbedding, Scale
from ....layers import Dense, Dropout, Layer, Maxout
from ....network import MLP
from ....optimizers import Adam
from ....outputs import Output
from ....schedules import Cosine
from .._encoder import Encoder
from .._monotone import bounds_of, start_within

# Beyond this many numbers, embeddings would make the first layer far larger than the rest.
_MOST_EMBEDDED = 256
# The batch size for tables of at least so many rows. Small tables need small batches to get
# enough steps.
_BATCH_ROWS = {0: 32, 500: 64, 2000: 128, 4000: 256, 50_000: 512}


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
    scale_rate: float = 30.0  # the rate factor of the `Scale` on the inputs
    input_dropout: float = 0.1
    dropout: float = 0.05
    dropout_fades: bool = True  # whether dropout falls to zero during training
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
        inputs = encoder.width + (self.grid_size * encoder.feature_count if self.pieces else 0)
        sizes = np.array(
            [inputs + sum(min(count, 8) for count in encoder.code_counts), *self.units]
        )
        return self.epochs_for(rows) * float(sizes[:-1] @ sizes[1:] + 40 * sizes.sum())

    def network(self, encoder: Encoder, output: Output, seed: int, extra: int = 0) -> MLP:
        """Returns a new network for the encoder's inputs, with `extra` more before the codes."""
        layers: list[Layer] = []
        if encoder.code_counts:
            layers.append(CategoryEmbedding(encoder.code_counts, rate_factor=0.3))
        if self.pieces and 0 < encoder.feature_count <= _MOST_EMBEDDED:
            levels = np.arange(len(self.pieces))
            std = (self.grid_std * self.finer_std**levels).tolist()
            rates = (self.grid_rate * self.finer_rate**levels).tolist()
            shape = encoder.feature_count, self.grid_size, self.pieces
            layers.append(GridEmbedding(*shape, std=std, rate_factor=rates))
        layers.append(Scale(self.scale_rate))
        scale = f"hidden.{len(layers) - 1}.scale"
        if self.input_dropout:
            layers.append(Dropout(self.input_dropout))
        is_monotone = self.obeys_constraints and bool(encoder.directions)
        for units in self.units:
            dense = Dense(units, self.activation, init="he", bias=0.0)
            layers.append(Maxout(units, init="lecun") if is_monotone else dense)
            if self.dropout:
                layers.append(Dropout(self.dropout))
        net = MLP(encoder.width + extra, layers, output, seed=seed, standardize=False)
        # With an input's scale and its weights at zero, neither ever has a gradient.
        unused = [*encoder.hidden_inputs.values()]
        if not self.uses_encodings:
            unused += range(encoder.width)[encoder.target_encoding_inputs]
        net.parameters[scale][unused] = net.weights[0][unused] = 0
        if is_monotone:
            start_within(net, bounds_of(encoder, net))
        return net

    def settings(self, rows: int) -> dict[str, Any]:
        """Returns the arguments of `MLP.fit` for a table with that many rows."""
        batch = max(size for least, size in _BATCH_ROWS.items() if rows >= least)
        return {
            "epochs": self.epochs_for(rows),
            "batch_size": round(self.batch * batch),
            "optimizer": Adam(Cosine(self.rate, warmup=0.05), beta2=0.95, lazy=True),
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


_CHOICES: dict[str, list[Any]] = {
    "units": [(64,), (64, 64), (64, 64, 64), (128, 64), (128, 128), (64, 64, 64, 64)],
    "activation": ["mish", "silu", "relu"],
    "pieces": [(), (8,), (4, 16), (2, 8, 32), (4, 16, 64), (4, 16, 64, 256)],
    "grid_size": [4, 8],
    "input_dropout": [0.0, 0.05, 0.1, 0.2],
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

# Each recipe is the best on a different kind of table. A small race takes the first few.
# fmt: off
RECIPES = (
    Recipe(),
    # This one suits values that repeat, each with an effect of its own.
    Recipe(activation="relu", grid_size=8, finer_std=0.4, finer_rate=2, input_dropout=0.05,
           dropout=0, rate=0.02, decay=0.5, length=1.5, uses_encodings=True),
    # This one suits smooth functions.
    Recipe((64, 64), pieces=(), input_dropout=0.2, rate=0.006, decay=0.03, l1=0, average=0.99,
           batch=0.5),
    # This one suits fine detail in few columns, and effects that multiply.
    Recipe(activation="silu", pieces=(4, 16, 64, 256), grid_std=0.6, finer_std=0.3, grid_rate=0.6,
           finer_rate=0.5, scale_rate=40, input_dropout=0, dropout=0.1, rate=0.02, decay=0.2,
           l1=1e-4, uses_log_link=True),
    # This one suits clusters and sharp borders.
    Recipe((64, 64), "relu", (8,), scale_rate=20, input_dropout=0, dropout_fades=False, rate=0.009,
           l1=0, length=1.5),
    # This one suits tables with little noise.
    Recipe((128, 128), pieces=(4, 16, 64), finer_rate=0.5, rate=0.008, length=1.5),
    # This one suits noisy tables, since it is nearly an additive model.
    Recipe((32,), finer_std=0.4, input_dropout=0, dropout=0, rate=0.005, decay=2, length=2),
)
# fmt: on
# The networks that predict the size of the errors, for intervals, can be small.
ERROR_RECIPE = Recipe(
    (32, 32),
    pieces=(),
    input_dropout=0,
    dropout=0.1,
    rate=0.005,
    l1=0,
    length=0.5,
    obeys_constraints=False,
)
