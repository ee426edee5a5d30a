"""The user's inputs, targets and weights: checked, and in forms that the engine reads."""

from .classes import array_of_labels, as_class, as_classes, as_codes
from .dataset import Dataset, Gather, TargetReader, as_dataset, as_sample_weight, relative
from .hashing import row_hashes
from .labels import ColumnLabels, Label, as_label, in_order
from .matrix import (
    Array,
    DenseMatrix,
    Matrix,
    Scaling,
    SparseMatrix,
    as_dense,
    as_inputs,
    cast,
    is_sparse,
    real_array,
    row_blocks,
    rows_per_block,
)
from .outliers import are_set_apart, outlying_rows
from .repeats import holdout_keys
from .scaling import FAR_ABOVE, Moments
from .targets import (
    COUNTS,
    PROBABILITIES,
    Cost,
    EncodedTargets,
    Support,
    as_labels,
    as_table,
    check_support,
    squeeze,
    weights_by_class,
)

__all__ = [
    "COUNTS",
    "FAR_ABOVE",
    "PROBABILITIES",
    "Array",
    "ColumnLabels",
    "Cost",
    "Dataset",
    "DenseMatrix",
    "EncodedTargets",
    "Gather",
    "Label",
    "Matrix",
    "Moments",
    "Scaling",
    "SparseMatrix",
    "Support",
    "TargetReader",
    "are_set_apart",
    "array_of_labels",
    "as_class",
    "as_classes",
    "as_codes",
    "as_dataset",
    "as_dense",
    "as_inputs",
    "as_label",
    "as_labels",
    "as_sample_weight",
    "as_table",
    "cast",
    "check_support",
    "holdout_keys",
    "in_order",
    "is_sparse",
    "outlying_rows",
    "real_array",
    "relative",
    "row_blocks",
    "row_hashes",
    "rows_per_block",
    "squeeze",
    "weights_by_class",
]
