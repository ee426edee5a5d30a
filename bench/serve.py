"""Races `predict_proba` against ONNX Runtime and OpenVINO, and measures start-up and memory.

fusemlp runs in float32 and after `quantize`. serving_peers.py lists the peers' precisions.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import fusemlp as fm
import serving_peers
from report import INT8, INT16, publish
from serving_peers import Predictor, Variant
from timing import CORES, own_process, time_calls
from workloads import log_uniform, wide_size

SHAPES = (
    (16, 64, 64, 26),
    (784, 100, 10),
    (54, 256, 256, 256, 7),
    (7, 33, 2),
    (301, 519, 131, 45),
    (1024, 1024, 1024, 100),
)
ROWS = (1, 32, 10_000)
DISTINCT_ROWS = 4096
# The most `relative_error` that each precision may have.
TOLERANCES = {"float32": 1e-3, "int16": 0.01, "bfloat16": 0.05, "int8": 0.15}


def drawn_shapes(seed: int, count: int) -> list[tuple[int, ...]]:
    """Draws networks with two or three hidden layers of 400 to 2,048 units."""
    rng = np.random.default_rng(seed)
    return [
        (
            wide_size(rng, 100),
            *(wide_size(rng, 400) for _ in range(rng.integers(2, 4))),
            log_uniform(rng, 5, 200),
        )
        for _ in range(count)
    ]


@functools.lru_cache(1)
def inputs(rows: int, columns: int) -> list[np.ndarray]:
    """Many batches. A processor would learn the branches of one, and keep its weights in cache."""
    count = max(2, DISTINCT_ROWS // rows)
    return list(np.random.default_rng(0).standard_normal((count, rows, columns), np.float32))


def relative_error(predict: Predictor, net: fm.MLP, batches: list[np.ndarray]) -> float:
    """Returns the norm of the error in the centred logits of 64 rows, over the norm of `net`'s.

    Probabilities would hide errors, since an untrained network's are all nearly equal.
    """
    batches = batches[: max(1, 64 // len(batches[0]))]
    found, wanted = (
        np.log(np.concatenate([np.array(f(X)[:64]) for X in batches]))
        for f in (predict, lambda X: net.predict_proba(X[:64]))
    )
    found, wanted = (x - x.mean(axis=1, keepdims=True) for x in (found, wanted))
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def time_variants(variants: list[Variant], path: Path, rows: int) -> dict[str, Any]:
    """Returns the seconds a call, the settings and the error of a contender's fastest variant.

    Each variant is checked and timed briefly, and the two fastest are timed again for longer.
    """
    net = fm.load(path)
    net.threads, batches = 1, inputs(rows, net.inputs)
    stream = itertools.cycle(batches)

    def screen(variant: Variant) -> tuple[float, float]:
        predict = variant.build()
        error, calls = relative_error(predict, net, batches), 0
        start = time.perf_counter()
        while (seconds := time.perf_counter() - start) < 0.02:
            predict(next(stream))
            calls += 1
        return seconds / calls, error

    def timed(variant: Variant) -> float:
        predict = variant.build()
        return time_calls(lambda: predict(next(stream)), 0.12)

    right = []
    for variant in variants:
        seconds, error = screen(variant)
        if error <= TOLERANCES[variant.precision]:
            right.append((seconds, error, variant))
        else:
            print(f"Left out for an error of {error:.2g}: {variant.contender}, {variant.settings}")
    if not right:
        raise RuntimeError(f"{variants[0].contender} gives wrong answers in every variant.")
    # A contender with one variant gets two timings too.
    finalists = (sorted(right, key=lambda x: x[0]) * 2)[:2]
    results = [{"seconds": timed(x), "settings": x.settings, "error": e} for _, e, x in finalists]
    return min(results, key=lambda x: x["seconds"])


def fusemlp_variants(path: Path, rows: int) -> list[Variant]:
    net = fm.load(path)
    return [
        Variant("fusemlp", "float32", "", lambda: net.predict_proba),
        Variant(INT8, "int8", "", lambda: net.quantize().predict_proba),
        Variant(INT16, "int16", "", lambda: net.quantize(bits=16).predict_proba),
    ]


LIBRARIES = {
    "fusemlp": fusemlp_variants,
    "ONNX Runtime": serving_peers.onnx_runtime_variants,
    "OpenVINO": serving_peers.openvino_variants,
}


def time_library(library: str, path: Path, rows: int) -> list[dict[str, Any]]:
    """Returns a result for each of the library's precisions."""
    contenders: dict[str, list[Variant]] = {}
    for variant in LIBRARIES[library](path, rows):
        contenders.setdefault(variant.contender, []).append(variant)
    return [{"contender": name} | time_variants(x, path, rows) for name, x in contenders.items()]


def save_for_serving(shape: tuple[int, ...], path: Path) -> None:
    """ONNX Runtime runs every node of a graph, so it gets one with the probabilities alone."""
    import onnx

    net = fm.MLP(shape[0], shape[1:-1], fm.Categorical(shape[-1]), seed=0)
    net.save(path)
    exported = path.with_suffix(".whole.onnx")
    net.to_onnx(exported)
    onnx.utils.extract_model(exported, path.with_suffix(".onnx"), ["X"], ["probabilities"])


def memory_growth(path: Path) -> int:
    """Kilobytes that the peak grows by, over a million calls."""
    net = fm.load(path)
    rows = itertools.cycle(inputs(1, net.inputs))
    peaks = []
    for calls in (1000, 1_000_000):
        for _ in range(calls):
            net.predict_proba(next(rows))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return peaks[1] - peaks[0]


def process_seconds(code: str) -> float:
    return time_calls(lambda: subprocess.run([sys.executable, "-c", code], check=True), 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the drawn networks")
    parser.add_argument("--count", type=int, default=4, help="networks to draw")
    args = parser.parse_args()
    shapes = [*SHAPES, *drawn_shapes(args.seed, args.count)]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.safetensors") for index in range(len(shapes))]
        results = []
        with contextlib.ExitStack() as stack:
            calls = {x: stack.enter_context(own_process(CORES)) for x in LIBRARIES}
            for shape, path in zip(shapes, paths, strict=True):
                save_for_serving(shape, path)
                # The libraries take turns, so that a slow spell of the machine meets them all.
                for rows, library in itertools.product(ROWS, LIBRARIES):
                    case = {"network": "-".join(map(str, shape)), "rows": rows}
                    results += [case | x for x in calls[library](time_library, library, path, rows)]
        publish("serve", results)
        with own_process(CORES) as call:
            print(f"Peak memory grew {call(memory_growth, paths[0])} KB in a million calls")
        serve = f"import fusemlp; fusemlp.load({str(paths[1])!r}).predict_proba([[0.0] * 784])"
        extra = process_seconds(serve) - process_seconds("import numpy")
        print(f"Import, load and predict: {extra:.3f} s more than importing NumPy")


if __name__ == "__main__":
    main()
