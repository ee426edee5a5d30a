"""The exception classes that fusemlp defines."""

from typing import Any


class DivergenceError(FloatingPointError):
    """Training made the loss or a weight NaN or infinite.

    When `fit` raises it, `history` is the call's history, and `model` is a copy of the network with
    the best epoch's weights. `model` is None if no epoch improved on the call's first weights.
    """

    def __init__(self, message: str = "", history: Any = None, model: Any = None) -> None:
        super().__init__(message)
        self.history = history
        self.model = model


class ModelFileError(ValueError):
    """A file is damaged, is not a fusemlp model, or has a format newer than this version reads."""
