"""Makes an `MLP` of a model that another library trained."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _checks
from .network import MLP
from .outputs import Output, as_output


def _settings(output: Any, dtype: Any, seed: int | None) -> tuple[Output | None, Any, int]:
    output = None if output is None else as_output(output)
    dtype = None if dtype is None else _checks.float_type("dtype", dtype)
    return output, dtype, _checks.seed(seed)


def from_torch(
    module: Any,
    example: Any = None,
    *,
    output: Output | Mapping[str, Output] | None = None,
    dtype: Any = None,
    seed: int | None = None,
) -> MLP:
    """An MLP that predicts what a PyTorch module does in eval mode, and can go on training.

    The module is left as it was. The result is checked against it on rows that reach each of its
    bounds, and whatever cannot be converted raises a ValueError that names it.

    Parameters
    ----------
    module : torch.nn.Module
        It may be a policy or an actor of stable-baselines3, whose deterministic actions are taken.
    example : tensor or array, or a tuple or dict of them, optional
        A batch of its input, of which only the shape counts. It is needed if the module takes no
        flat rows, picks some of their columns, or is a policy on colour images. The MLP takes each
        row flattened. A module with several inputs needs a batch of each, and the MLP takes their
        columns side by side, in that order.
    output : Output or dict, optional
        The default is Categorical after a last softmax or argmax, Bernoulli after a sigmoid,
        Poisson after an exponential, and otherwise Gaussian. For logits, pass Categorical.
        Several results become heads, and a dict gives their outputs by name or in order.
    dtype : "float32" or "float64", optional
        The default is float64 if the weights are, or if the module takes float64 rows and
        uses a column only in a difference or on a shortcut. Otherwise it is float32.
    seed : int, optional
        For the shuffling and the dropout of further training.
    """
    from ._io.importers import read_torch

    output, dtype, seed = _settings(output, dtype, seed)
    return MLP._of(read_torch(module, example, output).model(dtype, seed))


def from_onnx(
    path: Any,
    *,
    output: Output | Mapping[str, Output] | None = None,
    dtype: Any = None,
    seed: int | None = None,
) -> MLP:
    """As `from_torch`, for an ONNX file from PyTorch, Keras, skl2onnx or `MLP.to_onnx`.

    `path` may also be an `onnx.ModelProto`. It keeps any labels. A damaged file raises
    `ModelFileError`.
    """
    from ._io.importers import read_onnx

    return MLP._of(read_onnx(path, *_settings(output, dtype, seed)))


def from_sklearn(
    estimator: Any, *, output: Output | None = None, dtype: Any = None, seed: int | None = None
) -> MLP:
    """As `from_torch`, for a fitted MLPClassifier or MLPRegressor, scikit-learn's or fusemlp's.

    It may be in a Pipeline after scalers, in a TransformedTargetRegressor with a scaler, or the
    winner of a search. It keeps the labels and the names of the columns.
    """
    from ._io.importers import read_sklearn

    output, dtype, seed = _settings(output, dtype, seed)
    return MLP._of(read_sklearn(estimator, output).model(dtype, seed))
