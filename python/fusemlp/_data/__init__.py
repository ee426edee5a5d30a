"""The user's inputs, targets and weights: checked, and in forms that the engine reads."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .classes import array_of_labels, as_class, as_classes, as_codes, in_class_order
from .dataset import (
    Dataset,
    Gather,
    TargetReader,
    as_dataset,
    as_sample_weight,
    check_row_order,
    relative,
)
from .hashing import row_hashes
from .labels import ColumnLabels, Label, are_labels_for, as_label, in_order, targets_in_order
from .matrix import (
    MUTING_SCALE,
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
from .missing import find_missing
from .outliers import are_set_apart, outlying_rows
from .repeats import holdout_keys
from .scaling import FAR_ABOVE, Moments, with_quiet_bins_shrunk
from .targets import (
    COUNTS,
    PROBABILITIES,
    Cost,
    DerivativeSpec,
    EncodedTargets,
    Link,
    Support,
    TargetTable,
    as_labels,
    as_table,
    check_rows,
    check_support,
    squeeze,
    weights_by_class,
)
