"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

from .alone import fit_alone
from .best import BestWeights
from .feed import check_codes
from .follower import Follower
from .gradients import gradients_of, jacobian_of
from .options import Options
from .progress import Progress
from .quasi_newton import Descent, Landscape, LimitedMemory
from .scoring import measure
from .stepper import (
    DROPOUT_STREAM,
    RiskyStepError,
    Stepper,
    batch_bounds,
    check_outcome,
    optimizer_for,
)
from .updates import Updates

__all__ = [
    "DROPOUT_STREAM",
    "BestWeights",
    "Descent",
    "Follower",
    "Landscape",
    "LimitedMemory",
    "Options",
    "Progress",
    "RiskyStepError",
    "Stepper",
    "Updates",
    "batch_bounds",
    "check_codes",
    "check_outcome",
    "fit_alone",
    "gradients_of",
    "jacobian_of",
    "measure",
    "optimizer_for",
]
