"""The model below `MLP`, and the only code that imports the compiled engine."""

from . import cores, loader, special
from .cores import one_blas_thread, unpinned
from .layout import MAX_NESTING, Layout, Parameter
from .model import Model
from .runtime import MAX_THREADS, Runtime, default_threads
from .scaler import Scaler, checked_standardize
from .slots import EXACT_UPDATES, SLOTS, Bases, Slots
from .snapshot import Region, Snapshot
from .special import InputEncoder
from .specs import (
    Optimization,
    OptimizerSpec,
    Outcome,
    Rule,
    Stage,
    TrainerSpec,
    settings_table,
)
from .state import (
    BLENDS,
    STEPS,
    UPDATES,
    Curvature,
    OpenEpoch,
    Patience,
    Plateau,
    State,
    TrainedRows,
    unaveraged,
)

__all__ = [
    "BLENDS",
    "EXACT_UPDATES",
    "MAX_NESTING",
    "MAX_THREADS",
    "SLOTS",
    "STEPS",
    "UPDATES",
    "Bases",
    "Curvature",
    "InputEncoder",
    "Layout",
    "Model",
    "OpenEpoch",
    "Optimization",
    "OptimizerSpec",
    "Outcome",
    "Parameter",
    "Patience",
    "Plateau",
    "Region",
    "Rule",
    "Runtime",
    "Scaler",
    "Slots",
    "Snapshot",
    "Stage",
    "State",
    "TrainedRows",
    "TrainerSpec",
    "checked_standardize",
    "cores",
    "default_threads",
    "loader",
    "one_blas_thread",
    "settings_table",
    "special",
    "unaveraged",
    "unpinned",
]
