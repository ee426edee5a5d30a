"""Prediction, which every network shares, and networks whose weights are rounded for it."""

from .choice import quantized_model
from .predictor import Predictor, by_head, check_has_classes, probabilities_of
from .quantized import QuantizedMLP

__all__ = [
    "Predictor",
    "QuantizedMLP",
    "by_head",
    "check_has_classes",
    "probabilities_of",
    "quantized_model",
]
