"""The model below `MLP`, and the only code that imports the compiled engine."""

from . import cores, loader, special
from .cores import one_blas_thread, unpinned
from .layout import MAX_NESTING, Layout, Parameter
from .model import Model
from .runtime import MAX_THREADS, Runtime, default_threads
from .slots import EXACT_UPDATES, SLOTS, Bases, Slots
from .snapshot import Reach, Snapshot
from .special import look_up_tables, place_columns
from .specs import (
    Answer,
    Optimization,
    Optimizer,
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
from .units import Units, checked_standardize

__all__ = [
    "BLENDS",
    "EXACT_UPDATES",
    "MAX_NESTING",
    "MAX_THREADS",
    "SLOTS",
    "STEPS",
    "UPDATES",
    "Answer",
    "Bases",
    "Curvature",
    "Layout",
    "Model",
    "OpenEpoch",
    "Optimization",
    "Optimizer",
    "Outcome",
    "Parameter",
    "Patience",
    "Plateau",
    "Reach",
    "Rule",
    "Runtime",
    "Slots",
    "Snapshot",
    "Stage",
    "State",
    "TrainedRows",
    "TrainerSpec",
    "Units",
    "checked_standardize",
    "cores",
    "default_threads",
    "loader",
    "look_up_tables",
    "one_blas_thread",
    "place_columns",
    "settings_table",
    "special",
    "unaveraged",
    "unpinned",
]
