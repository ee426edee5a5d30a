"""The exceptions that are fusemlp's own."""

from typing import Any


class DivergenceError(FloatingPointError):
    """Training made the loss or a weight NaN or infinite.

    From `fit`, it has the call's `history`, and as `model` a copy of the network with the best
    epoch's weights, or None if no epoch had ended with better weights than the call began with.
    """

    def __init__(self, message: str = "", history: Any = None, model: Any = None) -> None:
        super().__init__(message)
        self.history = history
        self.model = model


class ModelFileError(ValueError):
    """A file is not a whole, unaltered model that this version can open."""
