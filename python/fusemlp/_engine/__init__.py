"""The model below `MLP`, and the only code that imports the compiled engine."""

from . import cores, loader, special
from .cores import unpinned
from .layout import MAX_NESTING, Layout, Parameter
from .model import Model, Snapshot
from .runtime import MAX_THREADS, Runtime, default_threads
from .special import look_up_tables, place_columns
from .specs import (
    SLOTS,
    Answer,
    Optimization,
    Optimizer,
    Outcome,
    Rule,
    Stage,
    TrainerSpec,
    settings_table,
)
from .state import BLENDS, STEPS, UPDATES, OpenEpoch, Patience, Plateau, State, unaveraged
from .units import Units, checked_standardize

__all__ = [
    "BLENDS",
    "MAX_NESTING",
    "MAX_THREADS",
    "SLOTS",
    "STEPS",
    "UPDATES",
    "Answer",
    "Layout",
    "Model",
    "OpenEpoch",
    "Optimization",
    "Optimizer",
    "Outcome",
    "Parameter",
    "Patience",
    "Plateau",
    "Rule",
    "Runtime",
    "Snapshot",
    "Stage",
    "State",
    "TrainerSpec",
    "Units",
    "checked_standardize",
    "cores",
    "default_threads",
    "loader",
    "look_up_tables",
    "place_columns",
    "settings_table",
    "special",
    "unaveraged",
    "unpinned",
]
