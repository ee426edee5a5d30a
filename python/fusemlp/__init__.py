"""Fast multilayer perceptrons on a CPU."""

import os

from . import _mpi
from ._config import __version__, show_config
from ._container import ModelFileError
from ._load import load
from ._parameters import Gradients
from ._stepper import DivergenceError
from .activations import ELU, LeakyReLU, PReLU
from .callbacks import Checkpoint, EarlyStopping
from .distributions import Distribution
from .embeddings import CategoryEmbedding, PeriodicEmbedding, PiecewiseEmbedding, Scale
from .history import History
from .initializers import Normal, Uniform
from .layers import Dense, Dropout, LayerNorm, Maxout, Residual
from .network import MLP
from .optimizers import SGD, Adam
from .outputs import (
    Bernoulli,
    Categorical,
    CustomCost,
    Gaussian,
    Huber,
    Laplace,
    Mixture,
    Poisson,
    Quantile,
)
from .schedules import Cosine, Exponential, OnPlateau, Ramp, StepDecay

__all__ = [
    "ELU",
    "MLP",
    "SGD",
    "Adam",
    "Bernoulli",
    "Categorical",
    "CategoryEmbedding",
    "Checkpoint",
    "Cosine",
    "CustomCost",
    "Dense",
    "Distribution",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Exponential",
    "Gaussian",
    "Gradients",
    "History",
    "Huber",
    "Laplace",
    "LayerNorm",
    "LeakyReLU",
    "Maxout",
    "Mixture",
    "ModelFileError",
    "Normal",
    "OnPlateau",
    "PReLU",
    "PeriodicEmbedding",
    "PiecewiseEmbedding",
    "Poisson",
    "Quantile",
    "Ramp",
    "Residual",
    "Scale",
    "StepDecay",
    "Uniform",
    "__version__",
    "load",
    "show_config",
]

if not _mpi.LAUNCHER_VARIABLES.isdisjoint(os.environ):
    _mpi.abort_job_on_uncaught_exception()
