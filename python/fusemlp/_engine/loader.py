"""Imports the best compiled engine that this processor can run."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

from . import cpu
from .cores import obey_openmp_limits, unpinned

__all__ = ["import_engine", "instruction_set", "is_built", "native", "runnable"]

runnable = cpu.instruction_sets()


def is_built(name: str) -> bool:
    package = f"{__package__}.{name}"
    return bool(importlib.util.find_spec(package) and importlib.util.find_spec(f"{package}.native"))


def import_engine(name: str) -> Any:
    # An OpenMP runtime takes the cores of the thread that loads it for all there are.
    with unpinned():
        engine = importlib.import_module(f"{__package__}.{name}.native")
    if not engine.has_openmp:
        obey_openmp_limits(engine)
    return engine


def _chosen_instruction_set() -> str:
    name = os.environ.get("FUSEMLP_ISA")
    if name and name not in (*runnable, "emulated"):
        raise ImportError(
            f"FUSEMLP_ISA is {name!r}, which this processor cannot run. "
            f"Choose from {', '.join(runnable)}, or unset it."
        )
    for candidate in [name] if name else runnable:
        if is_built(candidate):
            return candidate
    raise ImportError(
        f"This installation of fusemlp has no engine for {name or ' or '.join(runnable)}. "
        + ("Unset FUSEMLP_ISA, or install" if name else "Install")
        + " it again with the default FUSEMLP_ENGINES."
    )


instruction_set = _chosen_instruction_set()
if TYPE_CHECKING:
    from . import native
else:
    native = import_engine(instruction_set)
