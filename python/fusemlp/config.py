"""The version, and a report of the instruction set and the threads in use."""

from __future__ import annotations

from ._engine import default_threads, loader

__version__ = "0.3.0"


def show_config() -> None:
    """Prints the version, the instruction set in use and the default number of threads."""
    print(f"fusemlp {__version__}")
    print(
        f"instruction set: {loader.instruction_set}, {loader.native.vector_bytes}-byte vectors "
        f"(this processor runs {', '.join(loader.runnable)})"
    )
    print(f"OpenMP: {'yes' if loader.native.has_openmp else 'no, so threads are plain ones'}")
    print(f"threads: {default_threads()}")
