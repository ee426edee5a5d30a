"""What tests/test_mpi.py runs on every rank: `mpiexec -n N python mpi_jobs.py NAME FOLDER`."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI

import fusemlp as fm
from cases import assert_all_close, bits, problem, quartic
from fusemlp._engine import cores, loader
from fusemlp._engine.specs import DotPolicy
from fusemlp._train.mpi import communicator
from fusemlp._train.mpi.epochs import own_bounds

comm = MPI.COMM_WORLD
rank, last = comm.rank, comm.size - 1
folder = Path(sys.argv[2])
HIDDEN = (fm.Dense(9, "tanh"), fm.LayerNorm())


def shard(*arrays, sizes=(70, 0, 31)):
    """Returns this rank's shard. Shards are uneven, and with three ranks one is empty."""
    ends = np.cumsum([0, *(sizes if comm.size == 3 else (sizes[0], sizes[2]))])
    return [array[ends[rank] : ends[rank + 1]] for array in arrays]


def model(seed=0, hidden=HIDDEN, output=None):
    return problem(hidden, output, rows=101, seed=seed, dtype="float64")


def assert_same_everywhere(value):
    assert all(other == value for other in comm.allgather(value))


def normalises_the_global_batch():
    hidden = [fm.BatchNorm(), fm.Dense(9, "tanh"), fm.BatchNorm()]
    for average in (None, 0.5):
        matches_one_process(hidden, batch=20, average=average)
    net, X, y = model(hidden=hidden)
    net.fit(*shard(X, y), epochs=1, batch_size=20, comm=comm, sync_every=2)
    np.testing.assert_allclose(net.parameters["hidden.0.variance"], X.var(axis=0, ddof=1), 1e-6)

    def fails(z, y):
        if rank == last:
            raise OSError("The cost failed.")
        return quartic(z, y)

    net, X, y = model(hidden=hidden, output=fm.CustomCost(fails, 2))
    with pytest.raises(OSError, match="The cost failed"):
        net.fit(*shard(X, y), epochs=1, batch_size=20, comm=comm)


def fits_known_derivatives_together():
    alone, X, y = model(output=fm.Gaussian(2))
    net, slopes = model(output=fm.Gaussian(2))[0], 3 * np.sin(X[:, None] + y[..., None])
    slopes[70:, :, 0] = slopes[:70, 1] = np.nan
    settings = {"epochs": 3, "batch_size": 101, "optimizer": fm.SGD(0.1)}
    alone.fit(X, y, jacobian=slopes, **settings)
    X, y, slopes = shard(X, y, slopes)
    net.fit(X, y, jacobian=slopes if len(X) else None, comm=comm, **settings)
    assert_all_close(dict(net.parameters), dict(alone.parameters), "float64")


def matches_one_process(hidden=HIDDEN, batch=16, average=0.5):
    alone, X, y = model(hidden=hidden)
    net = model(seed=rank, hidden=hidden)[0]
    weights = np.arange(101) % 4 + (hidden is not HIDDEN)
    rows = shard(np.arange(101))[0]
    sizes = comm.allgather(len(rows))
    bounds = own_bounds(np.array([*range(0, 100, batch), 101]), sizes, rank)
    batches = comm.allgather(np.split(rows, bounds[1:-1]))
    order = np.concatenate([part for step in zip(*batches, strict=True) for part in step])
    assert sorted(order) == list(range(101))
    settings = {"epochs": 3, "batch_size": batch, "shuffle": False, "l2": 0.01, "clip_norm": 0.5}
    settings |= {"optimizer": fm.Adam(fm.Cosine(0.01)), "metrics": ["accuracy"], "average": average}
    wanted = alone.fit(
        X[order], y[order], sample_weight=weights[order], validation=(-X, y), **settings
    )
    held = shard(-X, y, sizes=(1, 100, 0) if comm.size == 3 else (100, 0, 1))
    found = net.fit(
        X[rows], y[rows], sample_weight=weights[rows], validation=held, comm=comm, **settings
    )
    assert_all_close(dict(net.parameters), dict(alone.parameters), "float64")
    for name in ("loss", "accuracy"):
        np.testing.assert_allclose(found.curves(name), wanted.curves(name), rtol=1e-10)
    assert_same_everywhere(bits(net))


def rounds_to_integers():
    loader.native.set_integer_policy(DotPolicy.FASTEST, True)
    weights = {}
    for precision in ("float32", "int16"):
        net, X, y = problem([fm.Dense(40, "tanh")], rows=101)
        net.fit(*shard(X, y), epochs=3, optimizer=fm.SGD(0.1), precision=precision, comm=comm)
        assert_same_everywhere(bits(net))
        weights[precision] = net.weights[0]
    assert 0 < abs(weights["int16"] - weights["float32"]).max() < 1e-4


def uses_every_row_once():
    seen = []

    def cost(z, y):
        seen.extend(y[:, 0])
        return quartic(z, 0 * y)

    net, X, _ = model(output=fm.CustomCost(cost))
    X, y = shard(X.astype(np.float16), np.arange(101.0))
    for sync_every in (1, 3):
        seen.clear()
        net.fit(X, y, epochs=2, batch_size=7, comm=comm, sync_every=sync_every)
        assert sorted(seen) == sorted([*y, *y])


def averages_weights():
    net, X, _ = model(seed=0, hidden=[32, fm.Dropout(0.1)])
    X, y = shard(X, X[:, :5].argmax(axis=1))
    settings = {"batch_size": 12, "optimizer": fm.Adam(0.02), "comm": comm, "sync_every": 4}
    history = net.fit(X, y, epochs=30, **settings)
    assert history.loss[-1] < history.loss[0] / 4
    assert_same_everywhere((bits(net), net._model.state.slots.tobytes(), history.loss))


def preconditions_together():
    (net, X, y), (alone, _, _) = model(seed=0), model(seed=0)
    settings = {"epochs": 40, "batch_size": 101, "optimizer": fm.SOAP(0.003, epsilon=1e-4)}
    alone.fit(X, y, **settings)
    net.fit(*shard(X, y), comm=comm, **settings)
    assert_all_close(dict(net.parameters), dict(alone.parameters), "float64", slack=1e5)
    history = net.fit(*shard(X, y), comm=comm, sync_every=3, **settings | {"batch_size": 12})
    assert history.loss[-1] < history.loss[0]
    assert_same_everywhere((bits(net), net._model.state.slots.tobytes()))
    with pytest.raises(ValueError, match="LBFGS runs in one process"):
        net.fit(*shard(X, y), comm=comm, optimizer=fm.LBFGS())


def updates_touched_rows_together():
    (net, X, y), (alone, _, _) = model(seed=0), model(seed=0)
    X[:, 3] = 0
    X, first = scipy.sparse.csr_array(X), net.weights[0][3].copy()
    settings = {"epochs": 5, "batch_size": 101, "optimizer": fm.Adam(lazy=True), "l2": 0.1}
    alone.fit(X, y, **settings)
    net.fit(*shard(X, y), comm=comm, **settings)
    assert_all_close(dict(net.parameters), dict(alone.parameters), "float64", slack=1e3)
    net.fit(*shard(X, y), comm=comm, sync_every=3, weight_decay=1, **settings | {"batch_size": 12})
    np.testing.assert_allclose(net.weights[0][3], first, rtol=1e-12)
    assert_same_everywhere((bits(net), net._model.state.slots.tobytes()))


def stops_together():
    net, X, y = model()
    X, y = shard(X, y)
    stopping = fm.EarlyStopping(patience=2)
    history = net.fit(
        X, y, epochs=999, optimizer=fm.Adam(0.1), validation=0.3, early_stopping=stopping, comm=comm
    )
    assert history.stopped_by == "early_stopping"
    assert_same_everywhere((bits(net), history.validation_loss))
    callbacks = [lambda _, history: rank == last and history.epochs == 2]
    callbacks.append(fm.Checkpoint(folder / f"rank{rank}.safetensors"))
    assert net.fit(X, y, callbacks=callbacks, comm=comm).epochs == 2
    assert [path.name for path in folder.iterdir()] == ["rank0.safetensors"]
    limit = 0.05 if rank == last else None
    assert net.fit(X, y, epochs=10**9, time_limit=limit, comm=comm).stopped_by == "time_limit"
    assert_same_everywhere(bits(net))


def shares_the_cores():
    net, X, y = model()
    alone, seen = net.threads, []
    net.fit(*shard(X, y), epochs=1, callbacks=[lambda net, _: seen.append(net.threads)], comm=comm)
    assert seen == [max(1, min(alone, cores.count_physical(cores.process_cores()) // comm.size))]
    assert net.threads == alone


def divides_a_quota():
    cores.quota = lambda: cores.Quota(7, "/job")
    cores.process_cores = lambda: set(range(64))
    communicator.default_threads = lambda: 7
    assert communicator.Communicator(comm).threads_each() == 7 // comm.size


def is_not_pinned():
    """This job is launched with OMP_PROC_BIND in its environment."""
    net, X, y = model()
    masks = []
    net.fit(
        *shard(X, y),
        epochs=1,
        comm=comm,
        callbacks=[lambda *_: masks.append(os.sched_getaffinity(0))],
    )
    assert masks == [os.sched_getaffinity(os.getppid())]


def sends_only_sums_for_metrics():
    net, X, y = problem([], fm.Gaussian(3), rows=101, dtype="float64")
    weights, sizes, gather = np.arange(101) * 1e306, [], communicator.Communicator.gather_on_first

    def spy(self, work):
        sizes.append(len(pickle.dumps(work())))
        return gather(self, work)

    def worst(y, predictions):
        return abs(y - predictions).max()

    communicator.Communicator.gather_on_first, communicator._MESSAGE_ITEMS = spy, 16
    inputs, targets, own = shard(X, y, weights)
    for metric in ("r2", worst):
        history = net.fit(inputs, targets, sample_weight=own, epochs=1, metrics=[metric], comm=comm)
        wanted = net.score(X, y, weights) if metric == "r2" else worst(y, net.predict(X))
        assert next(iter(history.metrics.values())) == [pytest.approx(wanted)]
    assert sizes[0] < 1000


def leaves_frozen_layers_alone():
    for sync_every in (1, 2):
        net, X, y = model()
        before = bits(net)
        net.fit(
            *shard(X, y),
            batch_size=8,
            freeze="hidden",
            average=0.9,
            comm=comm,
            sync_every=sync_every,
        )
        assert [name for name, x in bits(net).items() if x != before[name]] == [
            "output.weight",
            "output.bias",
        ]


def raises_everywhere():
    net, X, y = model(seed=rank)
    X, y = shard(X, y)
    before, is_last = bits(net), rank == last
    for message, arrays, settings in (
        ("NaN at row 0", (X * np.nan if is_last else X, y), {}),
        ("label", (X, y + 5 * is_last), {}),
        ("batch_size must", (X, y), {"batch_size": 1 - is_last}),
        ("disagree on epochs", (X, y), {"epochs": 1 + is_last}),
        ("no rows", (X[:0], y[:0]), {}),
    ):
        with pytest.raises(ValueError, match=message):
            net.fit(*arrays, comm=comm, **settings)
        assert bits(net) == before
    with pytest.raises(ValueError, match="disagree on the architecture"):
        model(hidden=[4 + is_last])[0].fit(X, y, comm=comm)
    for sync_every in (1, 2):
        net = model(hidden=[4], output=fm.Gaussian())[0]
        with pytest.raises(fm.DivergenceError):
            net.fit(
                X, y * (1e200 if is_last else 1), batch_size=8, comm=comm, sync_every=sync_every
            )

    calls = iter(range(20 if is_last else 10**9))
    net = model(output=fm.CustomCost(lambda z, y: (next(calls), quartic(z, y))[1]))[0]
    before = bits(net)
    with pytest.raises(StopIteration if is_last else RuntimeError):
        net.fit(X, y, epochs=10, batch_size=8, comm=comm)
    assert bits(net) == before
    with pytest.raises(ZeroDivisionError if is_last else RuntimeError):
        model()[0].fit(X, y, callbacks=[lambda *_: 1 / (not is_last)], comm=comm)


def scales_and_chooses_together():
    import pandas as pd

    X = np.random.default_rng(0).normal(size=(900, 2)) * [1e3, 1e-3] + [1.7e9, 0]
    X = pd.DataFrame(X[np.argsort(X[:, 0])], columns=["time", "dose"])
    y = 1e7 * X.dose.to_numpy() + (X.time.to_numpy() - 1.7e9) * 10
    own_X, own_y = shard(X, y, sizes=(700, 0, 200))
    net, alone = (fm.MLP(2, [16], fm.Gaussian(), seed=seed) for seed in (rank, 0))
    net.fit(own_X[X.columns[:: -1 if rank else 1]], own_y, epochs=1, comm=comm)
    alone.fit(X, y, epochs=1)
    for name in ("input_shift", "input_scale", "target_scale"):
        np.testing.assert_array_equal(*(x.state_dict()[f"scaling.{name}"] for x in (net, alone)))
    net = fm.MLP(2, [16], fm.Gaussian(), seed=rank)
    history = net.fit(own_X, own_y, comm=comm, callbacks=[lambda *_: None] if rank == 0 else [])
    assert 60 < history.settings["validation_rows"] < 120 and history.validation_loss
    once, twice = (
        fm.MLP(2, [], fm.Gaussian(), seed=0).fit(*rows, epochs=1, validation=0.2, comm=comm)
        for rows in ((own_X, own_y), (X, y))
    )
    assert twice.settings["validation_rows"] == comm.size * once.settings["validation_rows"]
    late = fm.MLP(2, [16], fm.Gaussian(), seed=rank)
    late.fit(own_X, own_y, time_limit=1e-9, comm=comm)
    assert late.score(X, y) > -0.05
    assert_same_everywhere(bits(late))
    assert net.score(X, y) > 0.999
    assert_same_everywhere((history.epochs, pickle.dumps(net)))


def fails_before_fit():
    sys.excepthook = sys.__excepthook__  # as a library that prints tracebacks would
    net, X, y = model()
    if rank == last:
        raise OSError("The shard is missing.")
    net.fit(*shard(X, y), comm=comm)


def train_to_epoch_six(*callbacks):
    net, X, y = model(hidden=[9, fm.Dropout(0.2)])
    path = folder / "checkpoint.safetensors"
    if rank == 0 and path.exists():
        net = fm.load(path)
    epochs = 6 - comm.bcast(net.epochs_trained)
    callbacks = [fm.Checkpoint(path), *callbacks]
    net.fit(*shard(X, y), epochs=epochs, batch_size=16, callbacks=callbacks, comm=comm)


def trains_heads_together():
    heads = {"kind": fm.Categorical(3, class_weight=[1, 2, 5]), "price": fm.Gaussian()}
    X = np.random.default_rng(0).normal(size=(101, 3))
    kind, price = X.argmax(axis=1), np.where(np.arange(101) < 70, 1e5 * X[:, 0], np.nan)
    own_X, *own_y = shard(X, kind, price)
    own_y = dict(zip(heads, own_y, strict=True))
    alone, net, chosen = (fm.MLP(3, [16], heads, seed=0, dtype="float64") for _ in range(3))
    settings = {"epochs": 3, "optimizer": fm.SGD(0.1), "metrics": ["loss", "price.r2"]}
    wanted = alone.fit(X, {"kind": kind, "price": price}, **settings).metrics
    assert_all_close(net.fit(own_X, own_y, comm=comm, **settings).metrics, wanted, "float32")
    assert_all_close(net.state_dict(), alone.state_dict(), "float32")
    chosen.fit(own_X, own_y, comm=comm)
    assert_same_everywhere(bits(chosen))
    assert min(chosen.score(X, {"kind": kind, "price": price}).values()) > 0.8


def is_killed():
    def kill(_, history):
        if rank == last and history.epochs == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    train_to_epoch_six(kill)


globals()[sys.argv[1]]()
