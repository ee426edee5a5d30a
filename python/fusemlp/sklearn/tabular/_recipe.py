"""The default network and training, which depend on a table's size and types alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...callbacks import EarlyStopping
from ...embeddings import CategoryEmbedding, PeriodicEmbedding, PiecewiseEmbedding, Scale
from ...layers import Dense, Dropout, Layer
from ...network import MLP
from ...optimizers import Adam
from ...outputs import Output
from ...schedules import Cosine
from ._encoder import Encoder
from ._features import PIECES

# Beyond this many numbers, embeddings would make the first layer far larger than the rest.
_MOST_EMBEDDED = 256


@dataclass(frozen=True)
class Recipe:
    inputs: int
    hidden: tuple[Layer, ...]
    epochs: int
    batch_size: int

    @classmethod
    def for_table(cls, encoder: Encoder, rows: int, epochs: int | None, is_minor: bool) -> Recipe:
        """A minor network has an easy job: it is small, and trains briefly."""
        layers: list[Layer] = [CategoryEmbedding(encoder.counts)] if encoder.counts else []
        if 0 < encoder.features <= _MOST_EMBEDDED and not is_minor:
            layers.append(PiecewiseEmbedding(encoder.features, 4, PIECES, rate_factor=0.3))
            layers.append(PeriodicEmbedding(encoder.features, 4, 16, frequency=0.3))
        layers.append(Scale(rate_factor=20))
        for units in (32, 32) if is_minor else (128, 128, 128):
            layers += [Dense(units, "mish", init="lecun"), Dropout(0.1)]
        if epochs is None:
            epochs = round(min(max(32 * (6000 / rows) ** 0.5, 12), 200))
        # A small table needs small batches to get enough steps.
        batch = 32 if rows < 2000 else 64 if rows < 4000 else 128
        return cls(encoder.width, tuple(layers), -(-epochs // 2) if is_minor else epochs, batch)

    def member(self, output: Output, seed: int) -> tuple[MLP, dict[str, Any]]:
        """A network, and the settings of its `fit`."""
        settings = {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "optimizer": Adam(Cosine(5e-3, warmup=0.05), beta2=0.95),
            "weight_decay": 0.02,
            "average": 0.99,
            "early_stopping": EarlyStopping(patience=self.epochs),
            "dropout_factor": Cosine(1.0),
        }
        return MLP(self.inputs, self.hidden, output, seed=seed, standardize=False), settings
