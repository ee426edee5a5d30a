"""Measures the flash and the instructions of generated C on a Cortex-M4, quantized and in floats.

qemu counts the instructions, which are fewer than the cycles of a real processor. The count covers
the whole call, so it includes the rounding of inputs and the activations.
"""

from __future__ import annotations

import argparse
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import fusemlp as fm
from report import ROOT, publish

ROWS = 2
# The last is the autoencoder that MLPerf Tiny uses to detect anomalies.
NETWORKS = [
    (24, 32, 32, 4),
    (40, 96, 48, 6),
    (100, 128, 54, 6),
    (250, 144, 144, 144, 12),
    (784, 100, 10),
    (640, 128, 128, 128, 128, 8, 128, 128, 128, 128, 640),
]
COMPILER = "arm-none-eabi-gcc -mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
# Without the last flag, GCC would call the driver's slow memcpy and memset for plain loops.
FLAGS = "-nostdlib -Wl,--section-start=.vectors=0,-Ttext=0x100 -fno-tree-loop-distribute-patterns"
EMULATOR = "qemu-system-arm -M mps2-an386 -nographic -monitor none -serial none -semihosting"


def measure(net: fm.MLP | fm.QuantizedMLP, X: np.ndarray, level: str) -> tuple[int, float]:
    """Returns the bytes of flash, and the instructions for one row."""
    with tempfile.TemporaryDirectory() as folder:

        def run(command: str, *more: Path) -> str:
            return subprocess.check_output([*command.split(), *more], cwd=folder, text=True)

        net.to_c(Path(folder, "model.c"))
        X.tofile(Path(folder, "rows"))
        run(f"{COMPILER} {FLAGS} {level} -c model.c")
        run(f"{COMPILER} {FLAGS} -O2 -I. model.o", ROOT / "tests" / "io" / "arm_driver.c")
        # The log has a line for each instruction, which ends with the name of its function.
        run(f"{EMULATOR} -singlestep -d exec,nochain -D log -kernel a.out")
        with Path(folder, "log").open() as log:
            instructions = sum(" model_" in line for line in log)
        found, wanted = np.fromfile(Path(folder, "results"), np.float32), net.predict(X).ravel()
        np.testing.assert_allclose(found, wanted, atol=0.03 * abs(wanted).max())
        return int(run("arm-none-eabi-size model.o").split()[6]), instructions / len(X)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", nargs="+", default=["Os", "O2", "O3"], help="of optimisation")
    options = parser.parse_args()
    rng, rows = np.random.default_rng(0), []
    for widths in NETWORKS:
        net = fm.MLP(widths[0], widths[1:-1], fm.Gaussian(widths[-1]), seed=0)
        net.biases = [rng.normal(0, 0.1, x.shape) for x in net.biases]
        X = rng.standard_normal((ROWS, net.inputs), np.float32)
        models = {"float": net, "quantized": net.quantize()}
        for contender, level in itertools.product(models, options.levels):
            flash, instructions = measure(models[contender], X, f"-{level}")
            rows.append(
                {
                    "network": "-".join(map(str, widths)),
                    "contender": contender,
                    "level": level,
                    "flash_bytes": flash,
                    "instructions": instructions,
                    "multiply_adds": sum(x.size for x in net.weights),
                }
            )
    publish("microcontrollers", rows)


if __name__ == "__main__":
    main()
