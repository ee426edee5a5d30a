"""A save or an interrupt at any moment, and what a failed call leaves behind."""

import contextlib
import copy
import itertools
import sys
import threading

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import EMBEDDINGS, LAYERS, bits, problem, quartic
from fusemlp._train.fitting import epochs as epochs_module
from isolation import memory_of

PLATEAU = fm.OnPlateau(0.05, patience=1, min_delta=0.02)
SETTINGS = {
    "plain": {},
    "average": {"average": 0.8, "optimizer": fm.Adam(PLATEAU), "freeze": "hidden.0.bias"},
    "validation": {"average": 0.8, "optimizer": fm.SGD(PLATEAU, 0.5), "validation": 0.3},
    "chunks": {"average": 0.8, "optimizer": fm.Adam(fm.StepDecay(0.1, every=1))},
}


@contextlib.contextmanager
def at_every_line(action):
    """A signal handler can run between any two lines of the fit."""

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("fusemlp"):
            return None
        if event == "line":
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def fitter(name, output):
    """A model, and train(net), which takes any copy of it to the end of its third epoch."""
    net, X, y = problem([6, fm.Dropout(0.2)], output, rows=20, threads=1)
    data = ([(X[:12], y[:12]), (X[12:], y[12:])],) if name == "chunks" else (X, y)

    def train(net):
        if epochs := 3 - net.epochs_trained:
            net.fit(*data, epochs=epochs, batch_size=6, **SETTINGS[name])
        return net

    return net, train


@pytest.fixture
def one_step_a_call(monkeypatch):
    monkeypatch.setattr(epochs_module, "_BLOCK_STEPS", 1)


@pytest.mark.usefixtures("one_step_a_call")
@pytest.mark.parametrize(
    "output", [fm.Gaussian(2), fm.CustomCost(quartic, 2)], ids=["own", "custom"]
)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_save_at_any_moment_resumes_to_the_bit(name, output, tmp_path):
    net, train = fitter(name, output)
    wanted, files = bits(train(copy.copy(net))), {}

    def save():
        model = net._model
        if (moment := (id(model.state), model.state.steps)) not in files:
            files[moment] = model.state, tmp_path / str(len(files))
            net.save(files[moment][1])

    with at_every_line(save):
        train(net)
    assert bits(net) == wanted
    steps = set()
    for _, path in files.values():
        resumed = fm.load(path, cost=getattr(output, "function", None))
        steps.add(resumed.steps_trained)
        assert bits(train(resumed)) == wanted
    assert steps == set(range(net.steps_trained + 1))


@pytest.mark.usefixtures("one_step_a_call")
@pytest.mark.parametrize("name", SETTINGS)
def test_an_interrupt_at_any_moment_resumes_to_the_bit(name):
    first, train = fitter(name, fm.Gaussian(2))
    lines = itertools.count()
    with at_every_line(lines.__next__):
        wanted = bits(train(copy.copy(first)))
    for moment in np.random.default_rng(0).choice(next(lines), 150, replace=False):
        net, left = copy.copy(first), iter(range(moment, -(10**9), -1))

        def interrupt(left=left):
            if next(left) == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), at_every_line(interrupt):
            train(net)
        assert bits(train(net)) == wanted, moment


def stopped_in_mid_epoch(**settings):
    calls = itertools.count()
    net, X, y = problem([6], fm.CustomCost(lambda z, y: quartic(z, y + 0 / (next(calls) - 2)), 2))
    with pytest.raises(ZeroDivisionError):
        net.fit(X, y, batch_size=8, **settings)
    assert (net.epochs_trained, net.steps_trained) == (0, 2)
    return net, X, y


def test_only_the_same_batches_go_on_with_a_stopped_epoch():
    net, X, y = stopped_in_mid_epoch()
    for inputs, batch_size, steps in (
        (X, 8, 3),
        (sparse.csr_array(X), 8, 3),
        (-X, 8, 5),
        (X, 9, 5),
    ):
        twin = copy.copy(net)
        twin.fit(inputs, y, epochs=1, batch_size=batch_size)
        assert (twin.epochs_trained, twin.steps_trained) == (1, 2 + steps)


def test_an_edit_of_the_average_after_a_stop_is_trained_from(tmp_path):
    net, X, y = stopped_in_mid_epoch(average=0.5)
    net.biases[-1][:] = 100
    net.save(tmp_path / "net")
    for model in (fm.load(tmp_path / "net", cost=quartic), net):
        model.fit(X, y, epochs=1, batch_size=8, average=0.5)
        assert (model.biases[-1] > 99).all()


def test_a_save_from_another_thread_opens(tmp_path):
    net, X, y = problem([30] * 4, threads=1)
    done = threading.Event()

    def train():
        for settings in itertools.cycle(
            [{}, {"average": 0.9, "freeze": "output"}, {"optimizer": fm.SGD(0.01)}]
        ):
            net.fit(X, y, epochs=1, batch_size=4, **settings)
            if done.is_set():
                return

    (thread := threading.Thread(target=train)).start()
    try:
        for _ in range(150):
            net.save(tmp_path / "net")
            assert fm.load(tmp_path / "net").hidden == net.hidden
    finally:
        done.set()
        thread.join()


BEHIND = {
    **LAYERS,
    "embeddings": [fm.Dense(7, "silu"), *EMBEDDINGS[1:]],
    "codes": [fm.Dense(7, "gelu"), fm.CategoryEmbedding([2, 3]), fm.Dense(5, "silu"), fm.Maxout(3)],
}


@pytest.mark.parametrize("poison", [np.nan, 3e38])
@pytest.mark.parametrize("name", BEHIND)
def test_a_failed_call_leaves_nothing_in_any_buffer(name, poison):
    net, X, y = problem(BEHIND[name], fm.Gaussian(2), threads=1)
    twin, bad = copy.copy(net), X.copy()
    bad[::3] = poison

    def results(net, trainer, X):
        calls = [
            lambda: net.predict(X),
            lambda: net.input_gradients(X, y),
            lambda: net.gradients(X, y).weights[0],
            lambda: net.fit(X, y * (1 if X is not bad else 1e30), epochs=2).loss,
            lambda: trainer.step(X, y * (1 if X is not bad else 1e30)),
            lambda: trainer.backward(np.nan_to_num(trainer.forward(X))),
        ]
        for call in calls:
            with contextlib.suppress(*[ValueError, FloatingPointError] * (X is bad)):
                yield np.asarray(call()).tobytes()
        trainer.clear()

    trainer = fm.Trainer(net)
    trainer.step(X, y), fm.Trainer(twin).step(X, y)
    list(results(net, trainer, bad))
    assert list(results(net, trainer, X)) == list(results(twin, fm.Trainer(twin), X))


@pytest.mark.parametrize("call", range(3))
def test_a_cost_that_refuses_in_training_or_validation_leaves_the_model_as_it_was(call):
    calls = itertools.count()

    def cost(z, y):
        if next(calls) == call:
            raise ValueError("mine")
        return quartic(z, y)

    net, X, y = problem(output=fm.CustomCost(cost, 2))
    before = memory_of(net)
    with pytest.raises(ValueError, match="mine"):
        net.fit(X, y, validation=(X, y), average=0.9)
    assert memory_of(net) == before
    assert net.fit(X, y).loss == problem(output=fm.CustomCost(quartic, 2))[0].fit(X, y).loss


def test_a_cost_is_not_called_on_bad_input():
    net, X, y = problem(output=fm.CustomCost(lambda z, y: quartic(np.asarray_chkfinite(z), y), 2))
    X[5, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 2"):
        net.fit(X, y)


def test_editing_sparse_input_during_a_fit_does_not_reach_it():
    (net, X, y), (twin, _, _) = problem(density=0.5), problem(density=0.5)
    given = sparse.csr_array(X)

    def wreck(*_):
        given.data[::2] = 0
        given.eliminate_zeros()
        given.indices[:] = 10**9

    net.fit(given, y, epochs=3, callbacks=[lambda _, history: history.epochs == 1 and wreck()])
    twin.fit(X, y, epochs=3)
    assert bits(net) == bits(twin)


def test_reshaping_dense_input_during_a_fit_is_refused():
    net, X, y = problem()
    with pytest.raises(ValueError, match="changed its"):
        net.fit(X, y, callbacks=[lambda *_: X.resize((1, 11), refcheck=False)])
