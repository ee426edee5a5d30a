"""The speed of fusemlp's integer products over its float32, with each set of x86 instructions.

Each figure is a geometric mean over four drawn wide networks, two ReLU and two smooth. Both sides
of a ratio run on the same engine. Instructions that this processor lacks are left out.
"""

from __future__ import annotations

import functools
import itertools
import os
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import fusemlp as fm
from contenders import CONTENDERS, fusemlp_model
from fusemlp._engine import loader
from report import publish
from timing import CORES, instructions_in_use, interleaved_ratios, own_process
from workloads import Workload, drawn_wide, load

ENGINES = ("avx512", "avx2")
PAIRS = 5


def predict_each(net: Any, batches: np.ndarray) -> None:
    for X in batches:
        net.predict_proba(X)


def ratios(job: Workload) -> dict[str, float]:
    """Returns the speed of integers over float32's, for each task."""
    X, y = load(job, Path())
    pairs = {"Training": [CONTENDERS[x](job, X, y).__next__ for x in ("fusemlp", "fusemlp-int16")]}
    given = fusemlp_model(job)[0]
    # A network whose weights were set would not be given 8 bits without typical rows.
    net = fm.MLP(given.inputs, given.hidden, given.output, seed=0)
    batches = {"one row": X[:200, None], "2,000 rows": np.resize(X, (1, 2000, job.inputs))}
    for bits, (size, rows) in itertools.product((8, 16), batches.items()):
        models = (net, net.quantize(bits=bits))
        pairs[f"{bits} bits, {size}"] = [functools.partial(predict_each, x, rows) for x in models]
    return {task: statistics.median(interleaved_ratios(*x, PAIRS)) for task, x in pairs.items()}


def measure(jobs: list[Workload]) -> list[dict[str, Any]]:
    """Times this process's engine with VNNI, if the processor has it, and without."""
    rows = []
    for allows_vnni in (True, False) if loader.native.uses_fused_dots() else (False,):
        loader.native.set_integer_policy(allows_vnni, False)
        rows += [
            {"instructions": instructions_in_use(), "shape": job.describe()}
            | {"task": task, "ratio": ratio}
            for job in jobs
            for task, ratio in ratios(job).items()
        ]
    return rows


def main() -> None:
    rows = []
    for engine in [x for x in ENGINES if x in loader.runnable] or [loader.instruction_set]:
        with mock.patch.dict(os.environ, FUSEMLP_ISA=engine), own_process(CORES) as call:
            rows += call(measure, drawn_wide(2, 4))
    publish("instructions", rows)


if __name__ == "__main__":
    main()
