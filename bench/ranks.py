"""Times training under MPI, with one thread to a rank.

python bench/ranks.py --data FOLDER
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import fusemlp as fm
from workloads import SEVEN, images, initial_weights, load

# A workload, and the steps between exchanges.
CASES = (("wide", 1), *(("mnist-default", k) for k in (1, 4, 16, 64)))
EPOCHS = 6


def run_rank(folder: Path, name: str, sync_every: int) -> None:
    """A single rank trains as a plain process does, without MPI."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    job = next(job for job in SEVEN if job.name == name)
    X, y = load(job, folder)
    steps = len(X) // job.batch
    X, y = (np.array_split(array, comm.size)[comm.rank] for array in (X, y))
    net = fm.MLP(job.inputs, job.hidden, fm.Categorical(job.classes), seed=0, threads=1)
    net.weights = initial_weights(job)
    optimizer = (fm.SGD if job.optimizer == "sgd" else fm.Adam)(job.rate)
    shared = {"comm": comm, "sync_every": sync_every} if comm.size > 1 else {}
    history = net.fit(X, y, epochs=EPOCHS, batch_size=job.batch, optimizer=optimizer, **shared)
    result = {"step": statistics.median(np.diff(history.seconds)) / steps, "loss": history.loss[-1]}
    result["bytes"] = net._model.parameters.nbytes
    if comm.rank == 0:
        if job.data == "mnist":
            pixels, labels = images(folder / "mnist", "t10k")
            result["accuracy"] = net.score(pixels / 255, labels)
        print(json.dumps(result))


def launch(ranks: int, folder: Path, name: str, sync_every: int) -> dict[str, float]:
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [sys.executable, __file__, "--data", folder, "--rank-of", name, str(sync_every)]
    return json.loads(subprocess.check_output([mpiexec, "-n", str(ranks), *command]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return run_rank(args.data, args.rank_of[0], int(args.rank_of[1]))
    for name, sync_every in CASES:
        pairs = [[launch(n, args.data, name, sync_every) for n in (1, 2)] for _ in range(3)]
        ratios = ", ".join(f"{one['step'] / two['step']:.2f}x" for one, two in pairs)
        print(f"{name}, sync_every={sync_every}: two ranks are {ratios} as fast as one")
        print("  one: {}\n  two: {}".format(*pairs[-1]), flush=True)


if __name__ == "__main__":
    main()
