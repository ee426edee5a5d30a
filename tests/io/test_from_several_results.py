"""Modules and graphs with several results become networks with several heads."""

import collections
import warnings

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_close

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from torch_models import Own, applying  # noqa: E402

X = np.float32(2 * np.random.default_rng(0).normal(size=(40, 3)))
Pair = collections.namedtuple("Pair", "mean log_std")


def module_of(function):
    torch.manual_seed(0)
    heads = {"a": nn.Linear(6, 2), "b": nn.Linear(6, 2), "v": nn.Linear(6, 1)}
    deep = {x: nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2)) for x in "fg"}
    return Own(lambda m, x: function(m, m.body(x).tanh()), body=nn.Linear(3, 6), **heads, **deep)


def results_of(module):
    found = module(torch.tensor(X))
    return [x.detach().numpy() for x in (found.values() if isinstance(found, dict) else found)]


def assert_heads(net, wanted):
    for (name, head), values in zip(net.output.items(), wanted, strict=True):
        found = (net.predict_proba if head.is_classifier else net.predict)(X)[name]
        assert_close(found.reshape(values.shape), values, "float32")


TWO = fm.Gaussian(2)
# Each comes with its default heads, and whether the output layer holds all their weights.
SOURCES = {
    "actor_critic": (
        lambda m, h: (m.a(h).softmax(1), m.v(h).squeeze(1)),
        {"0": fm.Categorical(2), "1": fm.Gaussian()},
        True,
    ),
    "tasks": (
        lambda m, h: {"flags": m.a(h).sigmoid(), "price": 1e4 * m.b(h) + 1e5, "n": m.v(h).exp()},
        {"flags": fm.Bernoulli(2), "price": TWO, "n": fm.Poisson()},
        True,
    ),
    "chunks": (lambda m, h: [*m.a(h).chunk(2, 1)], dict.fromkeys("01", fm.Gaussian()), True),
    "clamped": (
        lambda m, h: Pair(m.a(h), m.b(h).clamp(-0.2, 0.1)),
        dict.fromkeys(Pair._fields, TWO),
        False,
    ),
    "private_layers": (
        lambda m, h: (m.f(h).tanh(), m.g(h).softmax(1), m.v(h)),
        {"0": TWO, "1": fm.Categorical(2), "2": fm.Gaussian()},
        False,
    ),
    "chained": (lambda m, h: (m.g(h) + (a := m.a(h)), m.f(h) - a), {"0": TWO, "1": TWO}, False),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_result_becomes_a_head(name, tmp_path):
    function, heads, is_one_layer = SOURCES[name]
    net, wanted = fm.from_torch(module := module_of(function), seed=0), results_of(module)
    assert net.output.with_settings(bias=0.0) == heads
    assert (net.hidden == (fm.Dense(6, "tanh"),)) == is_one_layer != net.output.fixed
    assert_heads(net, wanted)
    y = {key: np.roll(x, 1, axis=0) for key, x in net.predict(X).items()}
    before = net.loss(X, y)
    net.fit(X, y, epochs=10, optimizer=fm.Adam(1e-3))
    assert net.loss(X, y) < before
    pytest.importorskip("onnx")
    path = tmp_path / "net.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(X[:5]),), path, dynamo=False)
    net = fm.from_onnx(path)
    assert [*net.output.with_settings(bias=0.0).values()] == [*heads.values()]
    assert_heads(net, wanted)


def test_private_layers_train_as_in_the_source():
    module = module_of(lambda m, h: (m.f(h), m.g(h).tanh())).double()
    net, rows = fm.from_torch(module), np.float64(X)
    trainer, optimizer = (
        fm.Trainer(net, fm.SGD(0.01, momentum=0)),
        torch.optim.SGD(module.parameters(), 0.01),
    )
    for _ in range(3):
        trainer.backward(trainer.forward(rows))
        trainer.update()
        optimizer.zero_grad()
        sum(x.square().sum() / 2 for x in module(torch.tensor(rows))).backward()
        optimizer.step()
    for found, wanted in zip(net.predict(rows).values(), module(torch.tensor(rows)), strict=True):
        assert_close(found, wanted.detach().numpy(), "float64")


def test_a_dict_of_outputs_is_matched_by_name_or_in_order():
    module = module_of(
        lambda m, h: {"kind": m.a(h).log_softmax(1), "on": m.v(h), "u": 2 * m.b(h).tanh()}
    )
    logarithms, logit, bounded = results_of(module)
    share = 1 / (1 + np.exp(-logit))
    outputs = (
        fm.Categorical(["x", "y"]),
        fm.Categorical(["no", "yes"]),
        fm.Bounded(2, low=-2, high=2),
    )
    wanted = np.exp(logarithms), np.c_[1 - share, share], bounded
    net = fm.from_torch(module, output=dict(zip(["u", "on", "kind"], outputs[::-1], strict=True)))
    assert net.hidden == (fm.Dense(6, "tanh"),)
    assert_heads(net, wanted[::-1])
    assert_heads(fm.from_torch(module, output=dict(zip("abc", outputs, strict=True))), wanted)
    for output in (TWO, {"kind": TWO}, dict.fromkeys(["kind", "b", "c"], TWO)):
        with pytest.raises(ValueError, match=r"results \['kind', 'on', 'u'\], so output must"):
            fm.from_torch(module, output=output)
    with pytest.raises(ValueError, match="result 'a' ends in log_softmax, which Gaussian"):
        fm.from_torch(module, output=dict.fromkeys("abc", TWO))


def test_one_result_may_be_divided_among_heads():
    module = module_of(lambda m, h: m.a(h))
    net = fm.from_torch(module, output={"a": fm.Gaussian(), "b": fm.Laplace()})
    assert_heads(net, np.array(results_of(module)).T)
    with pytest.raises(ValueError, match="2 outputs.*needs 4"):
        fm.from_torch(module, output={"a": TWO, "b": TWO})


def test_a_bounded_output_takes_the_place_of_a_last_tanh():
    module = nn.Sequential(nn.Linear(3, 2), applying(lambda x: 3 * x.tanh() + 1))
    net = fm.from_torch(module, output=fm.Bounded(2, low=-2, high=4))
    assert net.hidden == () and not net.output.fixed
    assert_close(net.predict(X), np.array(results_of(module)), "float32")
    with pytest.raises(ValueError, match="neither in a linear layer nor"):
        fm.from_torch(module, output=fm.Bounded(2))


def test_a_label_is_no_head():
    with pytest.raises(ValueError, match="result '0': a head must give real numbers"):
        fm.from_torch(module_of(lambda m, h: (m.a(h).argmax(1), m.v(h))))
