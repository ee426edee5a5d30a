"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .fitting import Options, Ranks, check_codes, fit
from .gradients import gradients_of, jacobian_of
from .online import OnlineStepper
from .problem import BatchTrainer, Problem
from .progress import Progress
from .scoring import measure
from .stepper import DROPOUT_STREAM, RiskyStepError, Stepper, check_outcome
from .updates import UpdateSettings
