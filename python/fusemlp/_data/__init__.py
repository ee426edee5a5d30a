"""The user's inputs, targets and weights: checked, and in forms that the engine reads."""

from .dataset import Dataset, as_dataset, as_sample_weight, deal, relative
from .matrix import BLOCK_BYTES, Array, DenseMatrix, Matrix, as_inputs, cast, is_sparse, real_array
from .targets import (
    COUNTS,
    PROBABILITIES,
    Cost,
    Encoded,
    Support,
    as_labels,
    as_table,
    check_support,
    squeeze,
    weights_by_class,
)

__all__ = [
    "BLOCK_BYTES",
    "COUNTS",
    "PROBABILITIES",
    "Array",
    "Cost",
    "Dataset",
    "DenseMatrix",
    "Encoded",
    "Matrix",
    "Support",
    "as_dataset",
    "as_inputs",
    "as_labels",
    "as_sample_weight",
    "as_table",
    "cast",
    "check_support",
    "deal",
    "is_sparse",
    "real_array",
    "relative",
    "squeeze",
    "weights_by_class",
]
