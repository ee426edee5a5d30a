"""Training: the steps that every way to train shares, and the loop of `MLP.fit`."""

from .best import BestWeights
from .feed import as_feed
from .fit import Fit
from .follower import Follower
from .gradients import gradients_of, sum_gradients
from .options import Options
from .progress import Progress
from .scoring import measure
from .stepper import DROPOUT_STREAM, Stepper, batch_bounds, check_outcome, optimizer_for
from .updates import Updates

__all__ = [
    "DROPOUT_STREAM",
    "BestWeights",
    "Fit",
    "Follower",
    "Options",
    "Progress",
    "Stepper",
    "Updates",
    "as_feed",
    "batch_bounds",
    "check_outcome",
    "gradients_of",
    "measure",
    "optimizer_for",
    "sum_gradients",
]
