"""What this installation runs on."""

from __future__ import annotations

from . import _core, _cpu
from ._threads import default_threads

__version__ = "0.1.0"


def show_config() -> None:
    """Prints the version, the instruction set in use and the default number of threads."""
    engine = _core.engine
    print(f"fusemlp {__version__}")
    print(
        f"instruction set: {_core.instruction_set}, {engine.vector_bytes}-byte vectors "
        f"(this processor runs {', '.join(_cpu.instruction_sets)})"
    )
    print(f"OpenMP: {'yes' if engine.has_openmp else 'no, so everything runs on one thread'}")
    print(f"threads: {default_threads()}")
