"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

from .alone import fit_alone
from .best import BestWeights
from .chunks import check_codes
from .gradients import gradients_of, jacobian_of
from .online import OnlineStepper
from .options import Options
from .progress import Progress
from .quasi_newton import LimitedMemory, Objective, QuasiNewtonSolver
from .scoring import measure
from .stepper import (
    DROPOUT_STREAM,
    RiskyStepError,
    Stepper,
    batch_bounds,
    check_outcome,
    optimizer_for,
)
from .updates import UpdateSettings

__all__ = [
    "DROPOUT_STREAM",
    "BestWeights",
    "LimitedMemory",
    "Objective",
    "OnlineStepper",
    "Options",
    "Progress",
    "QuasiNewtonSolver",
    "RiskyStepError",
    "Stepper",
    "UpdateSettings",
    "batch_bounds",
    "check_codes",
    "check_outcome",
    "fit_alone",
    "gradients_of",
    "jacobian_of",
    "measure",
    "optimizer_for",
]
