"""Several networks as one model."""

from .model import Ensemble

__all__ = ["Ensemble"]
