"""The model below `MLP`, and the only code that imports the compiled engine."""

# ruff: noqa: F401
# mypy: implicit-reexport

from . import cores, loader, special
from .cores import unpinned
from .derivatives import DerivativeEvaluator, Derivatives, check_fixed_statistics, highest_order
from .ensemble import Alignment, EnsembleModel, MemberColumns
from .layout import MAX_NESTING, HeadSlice, Layout, aligned_zeros, head_slices
from .model import Model
from .runtime import MAX_THREADS, Runtime, default_threads
from .scaler import Scaler, TargetScaler, checked_standardize
from .slots import EXACT_UPDATES, SLOTS, Bases, Slots
from .snapshot import Region, Snapshot
from .special import InputEncoder
from .specs import (
    Optimization,
    OptimizerSpec,
    Outcome,
    Quantity,
    QuantizedWeights,
    Rule,
    Stage,
    TrainerSpec,
    pair_sizes,
    settings_table,
)
from .state import (
    STEPS,
    UPDATES,
    Curvature,
    MarquardtState,
    OpenEpoch,
    Patience,
    Plateau,
    State,
    TrainedRows,
    unaveraged,
)
