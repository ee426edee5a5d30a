"""Steps of one's own."""

import copy
import importlib.util
import pickle

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import LAYERS, OUTPUTS, assert_all_close, assert_close, bits, problem
from fusemlp import reference
from isolation import memory_of

HIDDEN = [20, fm.Dropout(0.2), fm.LayerNorm(), fm.Dense(9, "prelu")]
SETTINGS = {
    "adam": {},
    "sgd": {"optimizer": fm.SGD(0.1), "l1": 0.01, "l2": 0.01},
    "limits": {
        "optimizer": fm.SGD(0.1, 0.9),
        "clip_norm": 0.2,
        "max_norm": 0.8,
        "weight_decay": 0.1,
    },
    "schedules": {
        "optimizer": fm.Adam(fm.Exponential(0.01, 0.5)),
        "weight_decay": lambda step: step % 2,
    },
    "frozen": {"freeze": ["hidden.0", "output.bias"], "weight_decay": 0.5},
}


def batches(rows, size):
    return [slice(first, first + size) for first in range(0, rows, size)]


def assert_steps_equal_fit(net, X, y, size, **settings):
    twin, trainer = copy.copy(net), fm.Trainer(net, **settings)
    history = twin.fit(X, y, epochs=2, batch_size=size, shuffle=False, **settings)
    for loss in history.loss:
        costs = [trainer.step(X[rows], y[rows]) * len(y[rows]) for rows in batches(len(y), size)]
        assert sum(costs) / len(y) == pytest.approx(loss)
    assert bits(net) == bits(twin)
    assert net.steps_trained == twin.steps_trained


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("name", SETTINGS)
def test_steps_give_the_bits_of_fit(engine, name, size, dtype):
    assert_steps_equal_fit(
        *problem(HIDDEN, rows=133, dtype=dtype, threads=2), size, **SETTINGS[name]
    )


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name != "class_weight"])
def test_a_step_takes_any_output(name):
    assert_steps_equal_fit(*problem(output=OUTPUTS[name]), 8)


@pytest.mark.parametrize(
    "form", [sparse.csr_array, np.asfortranarray, np.ndarray.tolist, np.float16]
)
def test_a_step_takes_any_form_of_data_and_weights(form):
    net, X, y = problem(output=OUTPUTS["class_weight"])
    twin, trainer = copy.copy(net), fm.Trainer(net)
    soft = np.eye(3)[y]
    for targets, weights in (
        (y, None),
        (y, None),
        (y.tolist(), np.arange(37)),
        (soft, None),
        (soft, None),
    ):
        wanted = twin.fit(form(X), targets, sample_weight=weights, epochs=1, shuffle=False).loss[0]
        assert trainer.step(form(X), targets, weights) == wanted
    assert bits(net) == bits(twin)


def test_batches_may_change_size():
    net, X, y = problem(rows=600, dtype="float64")
    model, trainer = reference.Network(net), fm.Trainer(net, fm.SGD(0.1, 0.5))
    for rows in (3, 600, 1, 2, 2, 40, 39, 600):
        trainer.step(X[:rows], y[:rows])
        model.fit(
            X[:rows], y[:rows], epochs=1, batch_size=rows, optimizer=fm.SGD(0.1, 0.5), shuffle=False
        )
    assert_all_close(dict(net.parameters), model.parameters, "float64")


def test_steps_fits_and_files_share_the_optimizers_state(tmp_path):
    net, X, y = problem(HIDDEN)
    twin, trainer = copy.copy(net), fm.Trainer(net)
    twin.fit(X, y, epochs=7, shuffle=False)
    for _ in range(2):
        trainer.step(X, y), trainer.step(X, y)
        net.fit(X, y, epochs=1, shuffle=False)
    net.save(tmp_path / "net")
    fm.Trainer(resumed := fm.load(tmp_path / "net")).step(X, y)
    assert bits(resumed) == bits(twin)


def test_a_trainer_follows_a_change_of_optimizer_between_its_steps():
    net, X, y = problem()
    twin, trainers = copy.copy(net), [fm.Trainer(net), fm.Trainer(net, fm.SGD(0.1, 0.5))]
    for which in (0, 0, 1, 1, 0, 0):
        trainers[which].step(X, y)
        twin.fit(X, y, epochs=1, shuffle=False, optimizer=[fm.Adam(), fm.SGD(0.1, 0.5)][which])
    assert bits(net) == bits(twin)


def spoiled(array, value):
    array = array.astype(float)
    array[3] = value
    return array


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("output", "change", "match"),
    [
        (None, lambda X, y: (spoiled(X, np.nan), y), "NaN at row 3"),
        (None, lambda X, y: (X[:, 1:], y), "10 columns"),
        (None, lambda X, y: (np.ma.masked_greater(X, 1), y), "masked"),
        (None, lambda X, y: (X, y[1:]), "37 rows"),
        (None, lambda X, y: (X, y + 1), "label 5"),
        (None, lambda X, y: (X, spoiled(y, 0.5)), "label 0.5"),
        (None, lambda X, y: (X, y.astype(str)), "real numbers"),
        (None, lambda X, y: (X, y, -np.ones(37)), "negative weight"),
        (fm.Bernoulli(), lambda X, y: (X, spoiled(y, 2)), "Bernoulli targets"),
        (fm.Poisson(), lambda X, y: (X, spoiled(y, -1)), "Poisson targets"),
        (fm.Gaussian(), lambda X, y: (X, spoiled(y, np.nan)), "NaN at row 3"),
        (fm.Gaussian(), lambda X, y: (X, spoiled(y, 1e60)), "too large"),
        (fm.Gaussian(), lambda X, y: (X, spoiled(y, 1e30)), "diverged.*changed nothing"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(output, change, match, is_first):
    net, X, y = problem(output=output)
    net.fit(X, y, epochs=1, optimizer=fm.SGD(0.01, 0.5), average=0.5)
    trainer = fm.Trainer(net)
    if not is_first:
        trainer.step(X, y)
    before = memory_of(net)
    with pytest.raises((ValueError, TypeError, fm.DivergenceError), match=match):
        trainer.step(*change(X, y))
    assert memory_of(net) == before
    trainer.step(X, y)


@pytest.mark.parametrize("name", LAYERS)
def test_backward_gives_the_references_gradients(engine, name, dtype):
    net, X, y = problem(LAYERS[name], fm.Gaussian(3), dtype=dtype, threads=2)
    model, trainer = reference.Network(net), fm.Trainer(net, fm.SGD(0.02))
    has_dropout = "Dropout" in repr(net.hidden)
    wanted = model.input_gradients(X, y)
    by_input = trainer.backward((trainer.forward(X) - y) / len(X))
    if not has_dropout:
        assert_close(by_input * len(X), wanted, dtype)
    trainer.update()
    model.fit(X, y, epochs=1, batch_size=len(X), optimizer=fm.SGD(0.02), shuffle=False)
    assert_all_close(dict(net.parameters), model.parameters, dtype)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", SETTINGS)
def test_gradients_add_up_over_parts_of_a_batch_each_with_its_own_dropout(name, form):
    net, X, y = problem(HIDDEN, fm.Gaussian(), dtype="float64")
    twin, trainer = copy.copy(net), fm.Trainer(net, **SETTINGS[name])
    for _ in range(3):
        for rows in (slice(5), slice(5, 30), slice(30, None)):
            by_input = trainer.backward((trainer.forward(form(X[rows])) - y[rows])[:, 0] / len(X))
            assert (by_input is None) == (form is not np.asarray)
        trainer.update()
        trainer.update()  # has nothing to apply
    twin.fit(X, y, epochs=3, shuffle=False, **SETTINGS[name])
    assert_all_close(dict(net.parameters), dict(twin.parameters), "float64", slack=100)


def chained(optimizer):
    rng = np.random.default_rng(0)
    first = fm.MLP(5, [fm.Dense(8, "tanh")], fm.Gaussian(3), seed=0, dtype="float64")
    second = fm.MLP(3, [fm.Dense(6, "silu")], fm.Gaussian(2), seed=1, dtype="float64")
    start = [x.copy() for net in (first, second) for x in net.parameters.values()]
    X, y = rng.normal(size=(20, 5)), rng.normal(size=(20, 2))
    lower, upper = fm.Trainer(first, optimizer), fm.Trainer(second, optimizer)
    for _ in range(10):
        lower.backward(upper.backward((upper.forward(lower.forward(X)) - y) / len(X)))
        lower.update(), upper.update()
    return X, y, start, [x for net in (first, second) for x in net.parameters.values()]


def test_chained_trainers_match_one_network():
    X, y, start, found = chained(fm.Adam(0.01))
    hidden = [fm.Dense(8, "tanh"), fm.Dense(3, "identity"), fm.Dense(6, "silu")]
    whole = fm.MLP(5, hidden, fm.Gaussian(2), dtype="float64")
    whole.load_state_dict(dict(zip(whole.parameters, start, strict=True)))
    whole.fit(X, y, epochs=10, optimizer=fm.Adam(0.01))
    for ours, wanted in zip(found, whole.parameters.values(), strict=True):
        assert_close(ours, wanted, "float64")


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_chained_trainers_match_pytorch():
    import torch

    X, y, start, found = chained(fm.Adam(0.01))
    p = [torch.tensor(x, requires_grad=True) for x in start]
    optimizer = torch.optim.Adam(p, 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        code = torch.tanh(torch.tensor(X) @ p[0] + p[1]) @ p[2] + p[3]
        z = torch.nn.functional.silu(code @ p[4] + p[5]) @ p[6] + p[7]
        (((z - torch.tensor(y)) ** 2).sum() / 2 / len(X)).backward()
        optimizer.step()
    for ours, theirs in zip(found, p, strict=True):
        assert_close(ours, theirs.detach().numpy(), "float64")


def test_a_wholly_frozen_trainer_only_passes_gradients_through():
    net, X, y = problem(output=fm.Gaussian())
    net.fit(X, y, epochs=1)
    before, trainer = memory_of(net), fm.Trainer(net, fm.SGD(1.0), freeze=["hidden", "output"])
    trainer.forward(X)
    assert_close(trainer.backward(np.ones(len(X))), net.input_gradients(X), "float32")
    trainer.update()
    assert memory_of(net) == before
    with pytest.raises(ValueError, match="no parameter to train"):
        trainer.step(X, y)


def test_calls_out_of_order_and_bad_gradients_are_refused():
    net, X, y = problem(output=fm.Gaussian(2))
    trainer = fm.Trainer(net)
    with pytest.raises(RuntimeError, match="forward first"):
        trainer.backward(y)
    trainer.forward(X), trainer.step(X, y)
    with pytest.raises(RuntimeError, match="updated since forward"):
        trainer.backward(y)
    before = memory_of(net)
    trainer.forward(X)
    for bad, match in (
        (y[1:], r"\(37, 2\)"),
        (spoiled(y, np.inf), "d_outputs has an infinite value at row 3"),
    ):
        with pytest.raises(ValueError, match=match):
            trainer.backward(bad)
    trainer.backward(np.full(y.shape, 3e38))
    with pytest.raises(RuntimeError, match="forward first"):
        trainer.backward(y)
    with pytest.raises(fm.DivergenceError, match="gradient"):
        trainer.update()
    trainer.backward(trainer.forward(X))
    trainer.clear(), trainer.update()
    with pytest.raises(ValueError, match="NaN at row 3"):
        trainer.forward(spoiled(X, np.nan))
    assert memory_of(net) == before
    with pytest.raises(RuntimeError, match="being fitted"):
        net.fit(X, y, callbacks=[lambda *_: trainer.step(X, y)])


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"optimizer": fm.Adam(fm.Cosine(0.1))}, "Cosine follows the epochs"),
        ({"weight_decay": fm.StepDecay(0.1)}, "function of the step"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"freeze": ["hidden.1"]}, "'hidden.1', which is not a layer"),
        ({"freeze": [0]}, "names such as"),
        ({"clip_norm": 0}, "clip_norm"),
    ],
)
def test_a_senseless_setting_is_refused_by_name(settings, match):
    with pytest.raises((ValueError, TypeError), match=match):
        fm.Trainer(problem()[0], **settings)


def test_pickling_a_trainer_says_what_to_do_instead():
    with pytest.raises(TypeError, match="Save its network"):
        pickle.dumps(fm.Trainer(problem()[0]))
