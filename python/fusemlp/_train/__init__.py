"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .fitting import Options, Ranks, fit
from .gradients import gradients_of, jacobians_of
from .learner import Learner, step_together, update_together
from .problem import BatchTrainer, Problem
from .progress import Progress
from .scoring import measure
from .stepper import DROPOUT_STREAM, Stepper
from .updates import UpdateSettings
