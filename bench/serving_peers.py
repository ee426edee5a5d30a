"""ONNX Runtime and OpenVINO at each of their precisions, with the settings that may be fastest.

Imports are local, since each library has a process to itself.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from timing import CORE_COUNTS, CORES

Predictor = Callable[[np.ndarray], np.ndarray]
# With this import blocked, neither OpenVINO nor NNCF sends usage reports.
sys.modules["openvino_telemetry"] = None


class Variant(NamedTuple):
    """One way to run a contender. The fastest variant that gives right answers counts."""

    contender: str
    precision: str
    settings: str
    build: Callable[[], Predictor]


def onnx_runtime(path: Path, threads: int) -> Predictor:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda X: session.run(None, {"X": X})[0]


@functools.lru_cache(1)
def dynamically_quantized(path: Path) -> dict[str, Path]:
    """Writes the model after `quantize_dynamic` with several settings, and returns the files."""
    import onnx
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic

    prepared = path.with_suffix(".prepared.onnx")
    quant_pre_process(path, prepared, skip_symbolic_shape=True)
    choices = {
        "QInt8": {},
        "QInt8 per channel": {"per_channel": True},
        # Without VNNI, sums of products with 8-bit weights can saturate.
        "QInt8 in 7 bits": {"per_channel": True, "reduce_range": True},
        "QUInt8": {"weight_type": QuantType.QUInt8},
    }
    files = {name: path.with_suffix(f".{name}.onnx") for name in choices}
    for name, settings in choices.items():
        quantize_dynamic(prepared, files[name], **settings)
        operators = {node.op_type for node in onnx.load(files[name]).graph.node}
        if operators & {"Gemm", "FusedGemm", "MatMul"} or "MatMulInteger" not in operators:
            raise RuntimeError(f"quantize_dynamic left float products: {sorted(operators)}.")
    return files


def onnx_runtime_variants(path: Path, rows: int) -> list[Variant]:
    path = path.with_suffix(".onnx")
    models = [("ONNX Runtime", "float32", "float32", path)]
    models += [("ONNX Runtime int8", "int8", *x) for x in dynamically_quantized(path).items()]
    return [
        Variant(name, precision, f"{how}, threads: {n}", functools.partial(onnx_runtime, file, n))
        for (name, precision, how, file), n in itertools.product(models, CORE_COUNTS)
    ]


def openvino(
    path: Path, threads: int, floats: str = "f32", rows: int = -1, streams: int = 1
) -> Predictor:
    """Compiles for batches of `rows` rows, or of any size if that is -1.

    With several streams it takes the throughput hint, and splits each batch between them.
    """
    from openvino import Core

    core = Core()
    model = core.read_model(path)
    model.reshape([rows // streams, model.input().partial_shape[1].get_length()])
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_PRECISION_HINT"] = floats
    if streams > 1:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": streams}
    compiled = core.compile_model(model, "CPU", settings)
    requests = [compiled.create_infer_request() for _ in range(streams)]
    if streams == 1:
        return lambda X: requests[0].infer(X, share_inputs=True, share_outputs=True)[0]

    def predict(X: np.ndarray) -> np.ndarray:
        for request, part in zip(requests, np.split(X, streams), strict=True):
            request.start_async(part, share_inputs=True)
        for request in requests:
            request.wait()
        return np.concatenate([x.get_output_tensor().data for x in requests])

    return predict


@functools.lru_cache(1)
def compressed_by_nncf(path: Path) -> dict[str, Path]:
    """Writes the model with 8-bit weights, and calibrated to int8 throughout. Returns the files.

    With 8-bit weights OpenVINO quantizes the activations dynamically, where the processor can.
    """
    import nncf
    from openvino import Core, save_model

    nncf.disable_logging()
    read = functools.partial(Core().read_model, path)
    columns = read().input().partial_shape[1].get_length()
    batches = list(np.random.default_rng(1).standard_normal((8, 64, columns), np.float32))
    models = {
        "8-bit weights": nncf.compress_weights(read()),
        "calibrated int8": nncf.quantize(read(), nncf.Dataset(batches), subset_size=len(batches)),
    }
    files = {name: path.with_suffix(f".{name}.xml") for name in models}
    for name, model in models.items():
        save_model(model, files[name], compress_to_fp16=False)
    return files


def openvino_variants(path: Path, rows: int) -> list[Variant]:
    from openvino import Core

    path = path.with_suffix(".onnx")
    default = Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    models = [("OpenVINO", "float32", path, "f32")]
    if default != "f32":
        models.append((f"OpenVINO {default.replace('f', 'float')}", "bfloat16", path, default))
    for name, file in compressed_by_nncf(path).items():
        models += [(f"OpenVINO {name}", "int8", file, x) for x in sorted({"f32", default})]
    threads_and_streams = [(n, 1) for n in CORE_COUNTS]
    if CORES > 1 and rows % CORES == 0:
        threads_and_streams.append((CORES, CORES))
    return [
        Variant(
            name,
            precision,
            f"{floats}, threads: {threads}, streams: {streams}",
            functools.partial(openvino, file, threads, floats, rows, streams),
        )
        for name, precision, file, floats in models
        for threads, streams in threads_and_streams
    ]


# Each takes an ONNX file and a number of threads, and runs it in float32.
RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
