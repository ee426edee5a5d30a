"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

from .best import BestWeights
from .fitting import Options, Ranks, check_codes, fit
from .gradients import gradients_of, jacobian_of
from .online import OnlineStepper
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
    "Ranks",
    "RiskyStepError",
    "Stepper",
    "UpdateSettings",
    "batch_bounds",
    "check_codes",
    "check_outcome",
    "fit",
    "gradients_of",
    "jacobian_of",
    "measure",
    "optimizer_for",
]
