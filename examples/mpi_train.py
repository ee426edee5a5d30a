"""Trains one network on several processes: mpiexec -n 2 python examples/mpi_train.py"""

import argparse
import os

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

import fusemlp as fm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", default="digits.safetensors", help="resumed if it exists")
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--sync-every", type=int, default=1)
args = parser.parse_args()
comm = MPI.COMM_WORLD

# A real job would read only its own shard.
X, y = load_digits(return_X_y=True)
mine = np.arange(comm.rank, len(X), comm.size)

# Every rank starts from rank 0's model, so only rank 0 needs to see the checkpoint.
net = fm.MLP(64, [128], fm.Categorical(10), seed=0)
if comm.rank == 0 and os.path.exists(args.checkpoint):
    net = fm.load(args.checkpoint)

if (epochs_left := args.epochs - comm.bcast(net.epochs_trained)) > 0:
    history = net.fit(
        X[mine] / 16,
        y[mine],
        epochs=epochs_left,
        batch_size=64,
        optimizer=fm.Adam(0.005),
        validation=0.2,
        metrics=["accuracy"],
        callbacks=[fm.Checkpoint(args.checkpoint)],
        comm=comm,
        sync_every=args.sync_every,
    )
    if comm.rank == 0:
        print(f"{comm.size} ranks, validation accuracy {history.latest('accuracy'):.3f}")
