"""The benchmarks' tables, from made-up results."""

import runpy
from pathlib import Path

import pandas as pd

TABLES = runpy.run_path(Path(__file__).parents[1] / "bench" / "report.py")["TABLES"]


def timings(case, seconds):
    return [case | {"contender": name, "seconds": x} for name, x in seconds.items()]


def test_training_is_compared_with_the_fastest_peer_at_any_precision():
    ours = {"fusemlp": 2.0, "fusemlp int16": 1.0}
    rows = timings({"shape": "a", "activation": "relu"}, ours | {"JAX": 6, "JAX bfloat16": 4})
    rows += timings({"shape": "b", "activation": "tanh"}, ours | {"JAX": 1, "JAX bfloat16": 3})
    assert TABLES["wide"](pd.DataFrame(rows)).splitlines()[2:] == [
        "| a | JAX bfloat16 | 2.00x | 4.00x | 2.00x |",
        "| b | JAX | 0.50x | 1.00x | 2.00x |",
        "| **ReLU, geometric mean** |  | 2.00x | 4.00x | 2.00x |",
        "| **Smooth, geometric mean** |  | 0.50x | 1.00x | 2.00x |",
        "| **Geometric mean** |  | 1.00x | 2.00x | 2.00x |",
    ]


def test_float32_serving_meets_float32_peers_and_quantized_serving_meets_all():
    seconds = {"fusemlp": 4.0, "fusemlp int8": 1, "fusemlp int16": 2}
    seconds |= {"ONNX Runtime": 8, "OpenVINO": 6, "OpenVINO bfloat16": 3}
    rows = [x for size in (1, 32) for x in timings({"network": "a", "rows": size}, seconds)]
    floats, quantized = TABLES["serve"](pd.DataFrame(rows)).split("\n\n")
    assert "| 2.00x | 2.00x | 1.50x |" in floats
    assert "| a | OpenVINO bfloat16 | 3.00x | 1.50x |" in quantized


def test_an_error_is_marked_only_if_it_is_beyond_two_percent_and_the_spread():
    cases = {"near": (1.0, 1.01), "noisy": (1.2, 1.05), "worse": (1.0, 1.05)}
    rows = [
        {"problem": name, "optimizer": "Adam", "float32": error, "int16": error * ratio}
        for name, (second_error, ratio) in cases.items()
        for error in (1.0, second_error)
    ]
    assert TABLES["precision"](pd.DataFrame(rows)).splitlines()[2:5] == [
        "| near | 1.010 (0.0%) |",
        "| noisy | 1.050 (12.9%) |",
        "| worse | **1.050 (0.0%)** |",
    ]
