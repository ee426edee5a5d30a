"""Races `predict_proba` against ONNX Runtime and OpenVINO, and measures start-up and memory."""

from __future__ import annotations

import itertools
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fusemlp as fm
from report import publish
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


def onnx_runtime(path: Path, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda X: session.run(None, {"X": X})[0]


def openvino(path: Path, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    """In float32, which is not its default on every processor."""
    sys.modules["openvino_telemetry"] = None  # Without it, the import reports to no one.
    from openvino import Core

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda X: request.infer(X, share_inputs=True, share_outputs=True)[0]


PEERS = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}


def time_peer(peer: str, path: Path, rows: int, threads: int) -> float:
    net, predict = fm.load(path), PEERS[peer](path.with_suffix(".onnx"), threads)
    net.threads, batches = 1, itertools.cycle(inputs(rows, net.inputs))
    X = next(batches)
    np.testing.assert_allclose(predict(X), net.predict_proba(X), atol=1e-4)
    return time_calls(lambda: predict(next(batches)))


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
        results = []
        for rows, contender in itertools.product(ROWS, ["fusemlp", *PEERS]):
            with own_process(CORES) as call:
                for shape, path in zip(SHAPES, paths, strict=True):
                    if contender == "fusemlp":
                        seconds = call(time_fusemlp, path, rows)
                    else:
                        seconds = min(
                            call(time_peer, contender, path, rows, x) for x in CORE_COUNTS
                        )
                    row = {"network": "-".join(map(str, shape)), "rows": rows}
                    results.append(row | {"contender": contender, "seconds": seconds})
        publish("serve", results)
        with own_process(CORES) as call:
            print(f"Peak memory grew {call(memory_growth, paths[0])} KB in a million calls")
        serve = f"import fusemlp; fusemlp.load({str(paths[1])!r}).predict_proba([[0.0] * 784])"
        extra = process_seconds(serve) - process_seconds("import numpy")
        print(f"Import, load and predict: {extra:.3f} s more than importing NumPy")


if __name__ == "__main__":
    main()
