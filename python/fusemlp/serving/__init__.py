"""Prediction, which every network shares, and networks whose weights are rounded for it."""

from .choice import quantized_model
from .predictor import Predictor
from .quantized import QuantizedMLP

__all__ = ["Predictor", "QuantizedMLP", "quantized_model"]
