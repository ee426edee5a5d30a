"""Races `predict_proba` against ONNX Runtime, and measures a server's start-up and memory."""

from __future__ import annotations

import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fusemlp as fm
from timing import CORE_COUNTS, CORES, own_process, time_calls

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


def inputs(rows: int, columns: int) -> list[np.ndarray]:
    """Many batches. A processor would learn the branches of one, and keep its weights in cache."""
    count = max(2, DISTINCT_ROWS // rows)
    return list(np.random.default_rng(0).standard_normal((count, rows, columns), np.float32))


def time_fusemlp(path: Path, rows: int) -> float:
    net = fm.load(path)
    batches = itertools.cycle(inputs(rows, net.inputs))
    return time_calls(lambda: net.predict_proba(next(batches)))


def time_onnx_runtime(path: Path, rows: int, threads: int) -> float:
    import onnxruntime

    net = fm.load(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"), options)
    feeds, wanted = itertools.cycle([{"X": X} for X in inputs(rows, net.inputs)]), ["probabilities"]
    net.threads, feed = 1, next(feeds)
    np.testing.assert_allclose(
        session.run(wanted, feed)[0], net.predict_proba(feed["X"]), atol=1e-4
    )
    return time_calls(lambda: session.run(wanted, next(feeds)))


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
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.safetensors") for index in range(len(SHAPES))]
        for shape, path in zip(SHAPES, paths, strict=True):
            save_for_serving(shape, path)
        print(f"{'Microseconds a call':32}{'ONNX Runtime':>14}{'fusemlp':>12}{'ratio':>8}")
        for rows in ROWS:
            with own_process(CORES) as call:
                ours = [call(time_fusemlp, path, rows) for path in paths]
            with own_process(CORES) as call:
                theirs = [
                    min(call(time_onnx_runtime, path, rows, threads) for threads in CORE_COUNTS)
                    for path in paths
                ]
            ratios = [peer / own for peer, own in zip(theirs, ours, strict=True)]
            for shape, peer, own, ratio in zip(SHAPES, theirs, ours, ratios, strict=True):
                name = "-".join(map(str, shape))
                print(f"{rows:>6} x {name:23}{peer * 1e6:14,.1f}{own * 1e6:12,.1f}{ratio:7.2f}x")
            print(f"Geometric mean for {rows} rows: {statistics.geometric_mean(ratios):.2f}x")
        with own_process(CORES) as call:
            print(f"Peak memory grew {call(memory_growth, paths[0])} KB in a million calls")
        serve = f"import fusemlp; fusemlp.load({str(paths[1])!r}).predict_proba([[0.0] * 784])"
        extra = process_seconds(serve) - process_seconds("import numpy")
        print(f"Import, load and predict: {extra:.3f} s more than importing NumPy")


if __name__ == "__main__":
    main()
