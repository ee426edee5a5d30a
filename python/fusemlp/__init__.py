"""Fast multilayer perceptrons on a CPU."""

import os

from ._train import mpi as _mpi
from ._train.bounds import Ascending
from .activations import ELU, LeakyReLU, PReLU
from .callbacks import Checkpoint, EarlyStopping
from .config import __version__, show_config
from .distributions import Distribution
from .embeddings import (
    CategoryEmbedding,
    GridEmbedding,
    PeriodicEmbedding,
    PiecewiseEmbedding,
    Scale,
)
from .ensemble import Ensemble
from .errors import DivergenceError, ModelFileError
from .files import load
from .history import History
from .importing import from_onnx, from_sklearn, from_torch
from .initializers import Normal, Orthogonal, Uniform
from .layers import (
    Activation,
    BatchNorm,
    Clip,
    Concat,
    Dense,
    Dropout,
    Gated,
    LayerNorm,
    Maxout,
    Residual,
    RMSNorm,
)
from .least_squares import LeastSquares, Observations, Posterior, Residuals
from .network import MLP
from .optimizers import BFGS, LBFGS, SGD, SOAP, Adam, LevenbergMarquardt
from .outputs import (
    Bernoulli,
    Bounded,
    Categorical,
    CustomCost,
    Gaussian,
    Huber,
    Laplace,
    Mixture,
    Poisson,
    Quantile,
    Tweedie,
)
from .parameters import Gradients
from .schedules import Cosine, Exponential, OnPlateau, Ramp, StepDecay
from .serving import QuantizedMLP
from .trainer import Trainer

__all__ = [
    "BFGS",
    "ELU",
    "LBFGS",
    "MLP",
    "SGD",
    "SOAP",
    "Activation",
    "Adam",
    "Ascending",
    "BatchNorm",
    "Bernoulli",
    "Bounded",
    "Categorical",
    "CategoryEmbedding",
    "Checkpoint",
    "Clip",
    "Concat",
    "Cosine",
    "CustomCost",
    "Dense",
    "Distribution",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Ensemble",
    "Exponential",
    "Gated",
    "Gaussian",
    "Gradients",
    "GridEmbedding",
    "History",
    "Huber",
    "Laplace",
    "LayerNorm",
    "LeakyReLU",
    "LeastSquares",
    "LevenbergMarquardt",
    "Maxout",
    "Mixture",
    "ModelFileError",
    "Normal",
    "Observations",
    "OnPlateau",
    "Orthogonal",
    "PReLU",
    "PeriodicEmbedding",
    "PiecewiseEmbedding",
    "Poisson",
    "Posterior",
    "Quantile",
    "QuantizedMLP",
    "RMSNorm",
    "Ramp",
    "Residual",
    "Residuals",
    "Scale",
    "StepDecay",
    "Trainer",
    "Tweedie",
    "Uniform",
    "__version__",
    "from_onnx",
    "from_sklearn",
    "from_torch",
    "load",
    "show_config",
]

if not _mpi.LAUNCHER_VARIABLES.isdisjoint(os.environ):
    _mpi.abort_job_on_uncaught_exception()
