"""Runs the benchmarks whose tables are in the manual, and writes results.json and those tables.

python bench/record.py --data FOLDER --processor "an AMD EPYC (Zen 3)" [NAME ...]

All of them take more than an hour. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from report import OUTPUT_VARIABLE, RESULTS, ROOT, write_page
from timing import CORES, instructions_in_use

COMMANDS = {
    "race": "race.py --data DATA --chart docs/images/race.png",
    "sweep": "race.py --sweep 5 --count 25 --rounds 1 --peers jax jax-bf16 torch-bf16",
    "wide": "race.py --wide 1 --peers jax jax-bf16 torch torch-bf16 torch-bf16-compiled",
    "int16_sweep": "race.py --sweep 5 --count 25 --alone",
    "precision": "precision.py --data DATA",
    "instructions": "instructions.py",
    "quantized_accuracy": "quantized_accuracy.py --data DATA",
    "microcontrollers": "microcontrollers.py",
    "cores": "cores.py",
    "builds": "builds.py --data DATA",
    "features": "features.py --data DATA",
    "modern_layers": "modern_layers.py",
    "sparse_steps": "sparse_steps.py",
    "accuracy": "accuracy.py --chart docs/images/accuracy.png",
    "marquardt_steps": "marquardt.py steps",
    "marquardt_accuracy": "marquardt.py accuracy",
    "derivatives": "derivatives.py",
    "equations_smooth": "equations.py smooth",
    "equations_hard": "equations.py hard",
    "equations_deepxde": "equations.py deepxde --cap 70",
    "steps": "steps.py",
    "reinforcement": "reinforcement.py",
    "initial_weights": "initial_weights.py --data DATA",
    "defaults": "defaults.py --data DATA",
    "serve": "serve.py",
    "c_code": "c_code.py",
    "entry_points": "entry_points.py",
    "estimators": "estimators.py --data DATA",
    "surrogates": "surrogates.py",
    "tabular": "tabular.py --data DATA",
    "tabular_large": "tabular.py --large --splits 1",
    "tabular_limit": "tabular.py --data DATA --limit 60",
    "forecasts": "forecasts.py",
    "monotone": "monotone.py --data DATA",
    "tabular_sizes": "tabular_sizes.py",
    "tabular_cores": "tabular_cores.py --data DATA",
}


def run(command: str, data: Path) -> list[dict[str, Any]]:
    """Its raw rows, to five digits."""
    words = [os.fspath(data) if x == "DATA" else x for x in f"bench/{command}".split()]
    with tempfile.NamedTemporaryFile() as file:
        variables = os.environ | {OUTPUT_VARIABLE: file.name}
        subprocess.run([sys.executable, *words], cwd=ROOT, env=variables, check=True)
        return json.loads(
            Path(file.name).read_text(), parse_float=lambda x: float(f"{float(x):.5g}")
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMMANDS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--processor", required=True, help="its name, for the captions")
    args = parser.parse_args()
    machine = f"{CORES} cores of {args.processor} with {instructions_in_use()}"
    results = json.loads(RESULTS.read_text())
    for name in args.names or COMMANDS:
        rows = run(COMMANDS[name], args.data.resolve())
        results[name] = {
            "command": f"python bench/{COMMANDS[name]}",
            "machine": machine,
            "rows": rows,
        }
        # A line for each row.
        RESULTS.write_text(json.dumps(results).replace("}, ", "},\n").replace("[{", "[\n{") + "\n")
    write_page()


if __name__ == "__main__":
    main()
