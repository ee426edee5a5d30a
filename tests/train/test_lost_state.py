"""A step succeeds or changes nothing, and no call that only reads a model changes it."""

import copy
import pickle
import threading

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import bits, problem
from fusemlp._engine import Model
from isolation import memory_of

OPTIMIZERS = {
    "adam": {},
    "lazy": {"optimizer": fm.Adam(lazy=True)},
    "sgd": {"optimizer": fm.SGD(0.01)},
    "momentum": {"optimizer": fm.SGD(0.01, 0.9)},
    "soap": {"optimizer": fm.SOAP()},
    "clipped": {"optimizer": fm.SGD(0.01), "clip_norm": 1.0},
    "decay_overflows": {"weight_decay": 1e45},
    "penalty_overflows": {"l2": 1e25},
    "rate_overflows": {"optimizer": fm.Adam(1e39)},
}


def is_finite(net):
    return all(np.isfinite(x).all() for x in net._to_file()[1].values())


def take_step(trainer, X, y, in_parts):
    if not in_parts:
        return trainer.step(X, y)
    trainer.backward((trainer.forward(X)[:, 0] - y) / len(y))
    return trainer.update()


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_on_an_outlier_succeeds_or_changes_nothing(name, form, in_parts):
    X = np.random.default_rng(0).normal(size=(32, 4))
    y, refusals = X[:, 0].copy(), 0
    for size in 10.0 ** np.arange(3, 38, 3):
        net = fm.MLP(4, [fm.PeriodicEmbedding(2), 16, 16], fm.Gaussian(), seed=0)
        fm.Trainer(net).step(X, y)
        trainer, before, wild = fm.Trainer(net, **OPTIMIZERS[name]), memory_of(net), X.copy()
        wild[5, 1] = size
        try:
            take_step(trainer, form(wild), y, in_parts)
        except (fm.DivergenceError, ValueError):
            refusals += 1
            assert memory_of(net) == before
        else:
            assert is_finite(net) and np.isfinite(net.predict(X)).all()
    assert refusals > 3


@pytest.mark.parametrize("rows", [3, 64, 1024])
def test_the_guard_sees_every_row_however_the_threads_share_them(engine, rows):
    net, X, y = problem([300, 300], fm.Gaussian(), rows, inputs=600, threads=4)
    trainer = fm.Trainer(net)
    trainer.step(X, y)
    before = memory_of(net)
    for row, column in ((0, 0), (-1, -1), (rows // 2, 299)):
        wild = X.copy()
        wild[row, column] = 1e15
        with pytest.raises(fm.DivergenceError, match="changed nothing"):
            trainer.step(wild, y)
    assert memory_of(net) == before


def test_a_large_step_that_does_no_harm_is_the_step_of_fit():
    net, X, y = problem(output=fm.Gaussian(), standardize=False)
    twin, trainer = copy.copy(net), fm.Trainer(net)
    costs = [trainer.step(1e7 * X, y) for _ in range(3)]
    assert costs == pytest.approx(twin.fit(1e7 * X, y, epochs=3, shuffle=False).loss)
    assert bits(net) == bits(twin)


@pytest.mark.parametrize("batch_size", [37, 20])
@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("good_epochs", [0, 5])
def test_the_model_of_a_divergence_is_never_one_that_a_step_ruined(
    good_epochs, validates, batch_size
):
    net, X, y = problem(output=fm.Gaussian())
    start, ruinous = net.loss(X, y), (good_epochs + 1) * -(-37 // batch_size) - 1
    optimizer = fm.SGD(lambda step: 0.02 if step < ruinous else 1e8)
    with pytest.raises(fm.DivergenceError) as caught:
        net.fit(
            X,
            y,
            epochs=20,
            batch_size=batch_size,
            optimizer=optimizer,
            validation=(X, y) if validates else None,
        )
    if good_epochs:
        assert caught.value.model.loss(X, y) < start
    else:
        assert caught.value.model is None


def test_a_fit_whose_last_step_ruins_the_outputs_is_undone():
    net, X, y = problem(output=fm.Gaussian())
    before = memory_of(net)
    with pytest.raises(fm.DivergenceError):
        net.fit(X, y, epochs=1, optimizer=fm.SGD(1e25))
    assert memory_of(net) == before


def raw_problem():
    X = np.random.default_rng(0).normal(500, 100, (300, 6))
    return fm.MLP(6, [8], fm.Gaussian(), seed=0), X, X[:, 0]


@pytest.mark.parametrize("read", [pickle.dumps, copy.copy, fm.MLP.state_dict])
def test_a_read_that_the_first_fit_overtakes_keeps_the_scaling(read, monkeypatch):
    """The fit runs at the moment when another thread could run it: within the reader's check."""
    net, X, y = raw_problem()
    twin, is_edited = copy.copy(net), Model._is_edited
    net.weights  # noqa: B018

    def overtaken(model):
        monkeypatch.undo()
        net.fit(X, y, epochs=2)
        return is_edited(model)

    monkeypatch.setattr(Model, "_is_edited", overtaken)
    found = read(net)
    twin.fit(X, y, epochs=2)
    assert memory_of(net) == memory_of(twin)
    found = pickle.loads(found) if isinstance(found, bytes) else found
    arrays = found if isinstance(found, dict) else found.state_dict()
    is_trained = (arrays["output.weight"] == net.weights[-1]).all()
    assert is_trained == ("scaling.input_scale" in arrays)


def test_forward_and_backward_leave_another_optimizers_state_alone():
    net, X, y = problem(output=fm.Gaussian())
    net.fit(X, y, epochs=2, optimizer=fm.SGD(0.01, 0.9), average=0.9)
    before, trainer = memory_of(net), fm.Trainer(net)
    trainer.backward(trainer.forward(X))
    assert memory_of(net) == before


@pytest.mark.parametrize("second", ["step", "update", "fit", "reset_optimizer"])
def test_a_second_thread_is_refused_while_a_step_is_running(second):
    def cost(z, y):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            leave.wait(60)
        return ((z - y) ** 2).sum(axis=1) / 2, z - y

    inside, leave = threading.Event(), threading.Event()
    net, X, y = problem(output=fm.CustomCost(cost))
    other = fm.Trainer(net)
    other.step(X, y)
    other.backward(other.forward(X))
    calls = {"step": lambda: other.step(X, y), "update": other.update, "fit": lambda: net.fit(X, y)}
    (thread := threading.Thread(target=fm.Trainer(net).step, args=(X, y))).start()
    inside.wait(60)
    try:
        with pytest.raises(RuntimeError, match="Trainer's step"):
            calls.get(second, net.reset_optimizer)()
    finally:
        leave.set()
        thread.join()
    assert net.steps_trained == 2


@pytest.mark.parametrize("name", ["optimizer", "lr", "l2", "weight_decay", "net"])
def test_an_assignment_to_a_trainer_is_refused(name):
    with pytest.raises(AttributeError):
        setattr(fm.Trainer(problem()[0]), name, 0.1)


@pytest.mark.parametrize("freeze", [[], ["hidden", "output"]])
def test_each_forward_draws_new_dropout_masks(freeze):
    net, X, _ = problem([64, fm.Dropout(0.3)], fm.Gaussian())
    trainer = fm.Trainer(net, freeze=freeze)
    draws = [trainer.forward(X), fm.Trainer(net).forward(X), trainer.forward(X)]
    trainer.backward(draws[-1], of=draws[-1]), trainer.clear()
    draws += [trainer.forward(X) for _ in range(300)]
    assert len({x.tobytes() for x in draws}) == len(draws)
    assert abs(np.mean(draws, axis=0)[:, 0] - net.predict(X)).max() < 0.3 * np.std(draws, 0).max()


@pytest.mark.parametrize("optimizer", [fm.Adam(), fm.SGD(0.01, 0.5)], ids=["adam", "sgd"])
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_backward_trains_as_step_does_on_scaled_targets(size, optimizer):
    X = np.random.default_rng(0).normal(size=(64, 3))
    y, net = size * np.sin(X[:, 0]), fm.MLP(3, [8], fm.Gaussian(), seed=0, dtype="float64")
    net.fit(X, y, epochs=3, optimizer=optimizer)
    whole, parts = (fm.Trainer(copy.copy(net), optimizer, l2=0.01) for _ in range(2))
    by_input = parts.backward(parts.forward(X)[:, 0] - y)
    np.testing.assert_allclose(by_input, net.input_gradients(X, y), rtol=1e-6)
    parts.clear()
    for _ in range(5):
        take_step(whole, X, y, False), take_step(parts, X, y, True)
    np.testing.assert_allclose(parts.net.predict(X), whole.net.predict(X), atol=1e-9 * size)


@pytest.mark.parametrize("optimizer", [fm.SGD(0.01), fm.SGD(0.01, 0.9)], ids=["plain", "momentum"])
@pytest.mark.parametrize("seed", range(3))
def test_sgd_goes_on_after_a_wild_target(seed, optimizer):
    X = np.random.default_rng(seed).normal(size=(32, 4))
    trainer = fm.Trainer(fm.MLP(4, [16, 16], fm.Gaussian(), seed=seed), optimizer)
    costs = [trainer.step(X, X[:, 0]) for _ in range(50)]
    with pytest.raises(fm.DivergenceError):
        trainer.step(X, np.where(np.arange(32) == 3, 99_999_999, X[:, 0]))
    assert [trainer.step(X, X[:, 0]) for _ in range(50)][-1] < costs[-1]


def test_trainers_of_separate_layers_keep_their_own_optimizers_state():
    net, X, y = problem(output=fm.Gaussian(), dtype="float64")
    twin = copy.copy(net)
    body, alone = (fm.Trainer(x, fm.Adam(0.01), freeze=["output"]) for x in (net, twin))
    head = fm.Trainer(net, fm.SGD(1e-300, 0.5), freeze=["hidden"])
    for _ in range(5):
        body.step(X, y), head.step(X, y), alone.step(X, y)
    assert bits(net) == bits(twin)
    assert net.steps_trained == 10


def test_backward_is_refused_after_the_weights_were_replaced():
    (net, X, _), (other, _, _) = problem(), problem(seed=1)
    trainer = fm.Trainer(net)
    for replace in (
        lambda: net.copy_from(other, 0.5),
        lambda: net.load_state_dict(other.state_dict()),
    ):
        outputs = trainer.forward(X)
        replace()
        with pytest.raises(RuntimeError, match="updated since forward"):
            trainer.backward(outputs)
