"""The frozen network that `MLP.quantize` returns."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .. import _checks, _io
from .._engine import QuantizedWeights
from .predictor import Predictor

_ONLY_OF_MLP = """
    fit gradients input_gradients jacobian parameters weights biases state_dict load_state_dict
    copy_from with_output reset_optimizer quantize
""".split()  # noqa: SIM905
_CURE = "Use the MLP that it was made from, and call quantize again after any change."


def _bits_of(weights: QuantizedWeights) -> str:
    inputs = f"{weights.input_bits}-bit" if weights.input_bits else "float"
    return f"{8 * weights.integers.itemsize}-bit weights, {inputs} inputs"


class QuantizedMLP(Predictor):
    """A frozen network for serving, whose weights are integers. `MLP.quantize` makes one.

    It predicts as an `MLP` does, but cannot be trained and has no derivatives. Printing it shows
    each layer's bits.
    """

    __module__ = "fusemlp"  # which is what pickles name
    _KIND = "QuantizedMLP"

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        raise TypeError("A QuantizedMLP comes from MLP.quantize, or from fusemlp.load.")

    if not TYPE_CHECKING:  # type checkers would take it that every attribute exists

        def __getattr__(self, name: str) -> NoReturn:
            why = f", since it only predicts. {_CURE}" if name in _ONLY_OF_MLP else "."
            raise AttributeError(f"A QuantizedMLP has no attribute {name!r}{why}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ONLY_OF_MLP:
            raise AttributeError(f"A QuantizedMLP is frozen, so {name} cannot be set. {_CURE}")
        super().__setattr__(name, value)

    def save(self, path: _io.Path) -> None:
        """Writes a safetensors file with the integer weights, atomically, for `fusemlp.load`."""
        self._to_file().write(path)

    def _to_file(self, optimizer: bool = False) -> _io.ModelFile:
        file = super()._to_file(optimizer=False)
        file.document["network"].setdefault("quantized", [])  # if every matrix stayed in float32
        return file

    def to_onnx(self, path: _io.Path, *, dtype: Any = "float32") -> None:
        """Writes an ONNX model with integer weights, and the inputs and outputs of an `MLP`'s."""
        if _checks.float_type("dtype", dtype) != np.float32:
            raise ValueError("A quantized network computes in float32, so dtype must be that.")
        _io.export_onnx(self._model, path, dtype)

    def to_c(
        self, path: _io.Path, name: str = "model", *, jacobian: bool = False, dtype: Any = None
    ) -> None:
        """Writes C99 with integer weights, as `MLP.to_c` does with floats, but no Jacobian."""
        from .._io.c import export_c

        if _checks.flag("jacobian", jacobian):
            raise ValueError("A quantized network has no derivatives, so jacobian must be False.")
        export_c(self._model, path, name, jacobian, dtype)

    def __repr__(self) -> str:
        layout = self._model.layout
        notes: defaultdict[int, dict[str, None]] = defaultdict(dict)
        for name, weights in layout.quantized.items():
            notes[self._place_of(name)][_bits_of(weights)] = None
        shapes = layout.shapes | {name: x.integers.shape for name, x in layout.quantized.items()}
        return self._summary(shapes, {place: "; ".join(x) for place, x in notes.items()})
