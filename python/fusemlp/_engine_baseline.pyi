# The module of every instruction set has this interface.
from collections.abc import Iterable

from numpy.typing import ArrayLike

from . import _core
from ._core import Array

activations: list[str]
costs: list[str]
optimizers: list[str]
vector_bytes: int
has_openmp: bool

def available_threads() -> int: ...
def set_exact_threads(exact: bool, /) -> None: ...
def permutation(size: int, seed: int, counter: int, /) -> Array: ...
def erfc(x: ArrayLike, /) -> Array: ...
def lgamma(x: ArrayLike, /) -> Array: ...

# A submodule, written as a class.
class float32:
    class Model:
        def __init__(self, inputs: int, stages: Iterable[_core.Stage], flat: Array, /) -> None: ...

    class Method: ...

    class Trainer:
        def __init__(
            self, model: float32.Model, cost: _core.Cost, rows: int, sparse: bool, /
        ) -> None: ...
        def method(self, method: _core.Method, /) -> float32.Method: ...
        def run(
            self,
            method: float32.Method,
            inputs: object,
            targets: object,
            weights: Array | None,
            order: Array | None,
            bounds: Array,
            settings: Array,
            reports: Array,
            threads: int,
            seconds: float,
            /,
        ) -> tuple[int, int]: ...

    class Evaluator:
        def __init__(
            self, model: float32.Model, cost: _core.Cost, answer: int, node: int, /
        ) -> None: ...
        def run(self, inputs: object, targets: object, threads: int, /) -> Array | None: ...
        def try_run(self, inputs: object, most_rows: int, threads: int, /) -> Array | None: ...

    @staticmethod
    def multiply_add_rate(threads: int, rounds: int, /) -> float: ...

float64 = float32
