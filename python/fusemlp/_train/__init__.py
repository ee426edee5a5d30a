"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

# ruff: noqa: F401
# mypy: implicit-reexport

from .fitting import Options, Ranks, check_codes, fit, labels_of, remember_labels
from .gradients import gradients_of, jacobians_of
from .known_derivatives import read_jacobian, with_jacobian
from .learner import Learner, step_together, update_together
from .marquardt import (
    FunctionTerm,
    MarquardtSolver,
    Posterior,
    Term,
    check_has_curvature,
    parameter_jacobian,
    terms_of,
    trained_numbers,
)
from .problem import BatchTrainer, Problem
from .progress import Progress
from .scoring import measure
from .stepper import DROPOUT_STREAM, Stepper
from .updates import UpdateSettings
