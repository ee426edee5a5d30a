"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

from .fitting import Options, Ranks, check_codes, fit
from .gradients import gradients_of, jacobian_of
from .online import OnlineStepper
from .problem import BatchTrainer, Problem
from .progress import Progress
from .scoring import measure
from .stepper import DROPOUT_STREAM, RiskyStepError, Stepper, check_outcome
from .updates import UpdateSettings

__all__ = [
    "DROPOUT_STREAM",
    "BatchTrainer",
    "OnlineStepper",
    "Options",
    "Problem",
    "Progress",
    "Ranks",
    "RiskyStepError",
    "Stepper",
    "UpdateSettings",
    "check_codes",
    "check_outcome",
    "fit",
    "gradients_of",
    "jacobian_of",
    "measure",
]
