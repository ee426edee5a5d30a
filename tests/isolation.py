"""Runs code in a new Python process, and captures all that a model remembers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_PRELUDE = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
"""
_MODELS = """
import numpy as np
import fusemlp as fm
from cases import bits, problem
from fusemlp._engine.loader import native as engine
from fusemlp._engine.specs import ThreadPolicy

def thread_count():
    return len(os.listdir("/proc/self/task"))
"""


def command(*parts, bare=False):
    """Returns a command that runs the code, after the names in `_MODELS` unless it is `bare`."""
    source = "\n".join(textwrap.dedent(part) for part in parts)
    return [sys.executable, "-c", _PRELUDE + ("" if bare else _MODELS) + source]


def environment(**variables):
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("OMP_")}
    return {**inherited, "OPENBLAS_NUM_THREADS": "1", **variables}


def run(*parts, bare=False, **variables):
    """Returns what the code prints. It fails if the code does, or if it hangs."""
    done = subprocess.run(
        command(*parts, bare=bare),
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr}"
    return done.stdout.strip()


def memory_of(net):
    """Returns the weights, the optimizer's state and the positions of the random streams."""
    document, arrays = net._to_file()
    return document, {name: array.tobytes() for name, array in arrays.items()}
