"""Training under mpiexec, on this machine. The ranks' side is in mpi_jobs.py."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusemlp as fm
from cases import bits
from fusemlp._train.mpi.epochs import own_bounds

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")),
    reason="needs fusemlp's mpi extra, and an mpiexec such as the mpich wheel's",
)


def launch(ranks, name, folder):
    """A hang fails the test, by the time-out."""
    script = Path(__file__).parents[1] / "mpi_jobs.py"
    command = [MPIEXEC, "-n", str(ranks), sys.executable, script, name, folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "name",
    [
        "matches_one_process",
        "normalises_the_global_batch",
        "rounds_to_integers",
        "uses_every_row_once",
        "averages_weights",
        "preconditions_together",
        "updates_touched_rows_together",
        "stops_together",
        "shares_the_cores",
        "divides_a_quota",
        "sends_only_sums_for_metrics",
        "leaves_frozen_layers_alone",
        "raises_everywhere",
        "scales_and_chooses_together",
        "trains_heads_together",
        "fits_known_derivatives_together",
    ],
)
def test_job(name, ranks, tmp_path):
    result = launch(ranks, name, tmp_path)
    assert result.returncode == 0, result.stderr


@needs_mpi
@pytest.mark.skipif(sys.platform != "linux", reason="reads affinity masks")
def test_openmp_does_not_pin_the_ranks_to_one_core(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    result = launch(2, "is_not_pinned", tmp_path)
    assert result.returncode == 0, result.stderr


@needs_mpi
def test_a_rank_that_fails_before_fit_ends_the_job(tmp_path):
    result = launch(2, "fails_before_fit", tmp_path)
    assert result.returncode != 0
    assert "The shard is missing" in result.stderr


@needs_mpi
def test_a_killed_job_resumes_from_its_checkpoint_to_the_bit(tmp_path):
    whole = tmp_path / "whole"
    whole.mkdir()
    assert launch(2, "train_to_epoch_six", whole).returncode == 0
    assert launch(2, "is_killed", tmp_path).returncode != 0
    assert fm.load(tmp_path / "checkpoint.safetensors").epochs_trained in (2, 3)
    assert launch(2, "train_to_epoch_six", tmp_path).returncode == 0
    resumed, wanted = (fm.load(x / "checkpoint.safetensors") for x in (tmp_path, whole))
    assert bits(resumed) == bits(wanted)


@needs_mpi
def test_the_example_trains(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "mpi_train.py"
    command = [MPIEXEC, "-n", "2", sys.executable, script, "--epochs", "10"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    assert float(printed.split()[-1]) > 0.93


@pytest.mark.parametrize("seed", range(20))
def test_shards_fill_each_global_batch_exactly(seed):
    rng = np.random.default_rng(seed)
    rows = [*(rng.integers(50, size=4) * rng.integers(2, size=4)).tolist(), 3]
    rng.shuffle(rows)
    bounds = np.append(np.arange(0, sum(rows), rng.integers(1, 9)), sum(rows))
    shares = np.array([own_bounds(bounds, rows, rank) for rank in range(5)])
    assert (np.diff(shares) >= 0).all()
    assert shares[:, -1].tolist() == rows
    np.testing.assert_array_equal(shares.sum(axis=0), bounds)


def test_sync_every_needs_a_communicator():
    with pytest.raises(ValueError, match="comm"):
        fm.MLP(1, [], fm.Gaussian()).fit([[0.0]], [0.0], sync_every=4)
