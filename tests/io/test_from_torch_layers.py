"""Normalisations, gates, skips and several inputs are imported at their own size."""

import copy
import warnings

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_close, statistics_of

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from torch_models import Own, applying, assert_same_everywhere, residual, trained_look  # noqa: E402

Linear, Norm, Sequential = nn.Linear, nn.BatchNorm1d, nn.Sequential


def mlp(inputs, outputs, *last):
    return Sequential(Linear(inputs, 7), nn.Tanh(), Linear(7, outputs), *last)


def projection(*shortcut):
    return Own(lambda m, x: (m.f(x) + m.g(x)).relu(), f=mlp(6, 4), g=Sequential(*shortcut))


def two_matrices(gate, bias=True):
    return Own(lambda m, x: gate(m.f(x), m.g(x)), f=Linear(6, 4, bias), g=Linear(6, 4, bias))


def one_matrix(gate):
    return Sequential(Linear(6, 8), applying(lambda x: gate(*x.chunk(2, -1))))


class OwnRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def _dense_net(self, x):
    features = [x]
    for layer in self.layers:
        features.append(layer(torch.cat(features, 1)))
    return self.last(torch.cat(features, 1))


def _input_skips(self, x):
    hidden = self.first(x).relu()
    for layer in self.layers:
        hidden = layer(torch.cat([hidden, x], -1)).relu()
    return hidden


def joined(first, *after):
    join = Own(lambda m, x: torch.cat([x, m.f(x)][:: 1 if first else -1], 1), f=mlp(6, 3))
    return Sequential(join, *after, Linear(9, 4))


# Each takes 6 columns and gives 4, and comes with the layer that it must be converted to.
BLOCKS = {
    "projection": (fm.Residual, lambda: projection(Linear(6, 4))),
    "normalised_projection": (fm.Residual, lambda: projection(Linear(6, 4, False), Norm(4))),
    "two_deep_branches": (fm.Residual, lambda: projection(Linear(6, 4), nn.SiLU())),
    "swiglu": (fm.Gated, lambda: two_matrices(lambda a, b: F.silu(a) * b, bias=False)),
    "geglu": (fm.Gated, lambda: two_matrices(lambda a, b: a * F.gelu(b))),
    "reglu": (fm.Gated, lambda: one_matrix(lambda a, b: a.relu() * b)),
    "second_half": (fm.Gated, lambda: one_matrix(lambda a, b: F.gelu(b, approximate="tanh") * a)),
    "glu": (fm.Gated, lambda: Sequential(Linear(6, 8), nn.GLU())),
    "two_matrix_maxout": (fm.Maxout, lambda: two_matrices(torch.maximum)),
    "rms_norm": (fm.RMSNorm, lambda: Sequential(nn.RMSNorm(6), Linear(6, 4))),
    "own_rms_norm": (fm.RMSNorm, lambda: Sequential(OwnRMSNorm(6), Linear(6, 4))),
    "batch_norm": (fm.BatchNorm, lambda: Sequential(Norm(6, 1e-3, 0.3), mlp(6, 4, Norm(4)))),
    "input_first": (fm.Concat, lambda: joined(True)),
    "input_last": (fm.Concat, lambda: joined(False, Norm(9), nn.ReLU6(), nn.RMSNorm(9))),
    "dense_net": (
        fm.Concat,
        lambda: Own(
            _dense_net,
            layers=nn.ModuleList(Sequential(Linear(x, 2), nn.SiLU()) for x in (6, 8, 10)),
            last=Linear(12, 4),
        ),
    ),
    "input_skips": (
        fm.Concat,
        lambda: Own(
            _input_skips, first=Linear(6, 4), layers=nn.ModuleList(Linear(10, 4) for _ in "ab")
        ),
    ),
    "gated_residual": (
        fm.Residual,
        lambda: Sequential(
            residual(OwnRMSNorm(6), two_matrices(lambda a, b: F.silu(a) * b), Linear(4, 6)),
            Linear(6, 4),
        ),
    ),
}


def module_with(name):
    torch.manual_seed(0)
    module = Sequential(Linear(3, 6), nn.Tanh(), BLOCKS[name][1](), nn.Tanh(), Linear(4, 2))
    return trained_look(module)


def assert_own_size(net, module):
    trained = [x for name, x in net.parameters.items() if name not in statistics_of(net)]
    assert sum(x.size for x in trained) == sum(x.numel() for x in module.parameters())


def from_exported(module, example, path, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), example, path, dynamo=False)
    return fm.from_onnx(path, **settings)


def assert_trains_alike(net, module):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(16, 3)), rng.normal(size=(16, 2))
    assert_own_size(net, module)
    assert_same_everywhere(net, module)
    trainer, optimizer = (
        fm.Trainer(net, fm.SGD(0.1, momentum=0)),
        torch.optim.SGD(module.parameters(), 0.1),
    )
    for _ in range(3):
        trainer.backward((trainer.forward(X) - y) / 16)
        trainer.update()
        optimizer.zero_grad()
        ((module(torch.tensor(X)) - torch.tensor(y)).square().sum() / 32).backward()
        optimizer.step()
    assert_close(net.predict(X), module.eval()(torch.tensor(X)).detach().numpy(), "float64")


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_trains_step_for_step_as_its_source_does(name):
    net = fm.from_torch(module := module_with(name).double())
    assert any(isinstance(x, BLOCKS[name][0]) for x in net.hidden)
    assert_trains_alike(net, module)


def with_factor(function, factor):
    torch.manual_seed(0)
    block = Own(function, f=mlp(6, 6))
    block.factor = factor
    return Sequential(Linear(3, 6), block, Linear(6, 2)).double()


@pytest.mark.parametrize("start", [0.0, 1e-5, 0.5])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x + m.factor * m.f(x),
        lambda m, x: x * m.factor.view(1, -1) + m.f(x),
        lambda m, x: m.f(x).tanh() * m.factor,
        lambda m, x: x + m.factor * F.rms_norm(m.f(x), [6], eps=1e-5),
    ],
)
def test_a_learned_factor_trains_as_in_the_source(function, start):
    module = with_factor(function, nn.Parameter(torch.full([6], start)))
    assert_trains_alike(fm.from_torch(module), module)


@pytest.mark.parametrize("is_learned", [True, False])
def test_a_small_shared_factor_trains_only_if_the_sources_does(is_learned):
    factor = nn.Parameter(torch.tensor(1e-3), requires_grad=is_learned)
    net = fm.from_torch(with_factor(lambda m, x: x + m.factor * m.f(x), factor))
    assert net.hidden[1].layers[-1] == fm.Scale(rate_factor=float(is_learned))


@pytest.mark.parametrize("name", [x for x in BLOCKS if x not in ("rms_norm", "input_last")])
def test_an_exported_block_keeps_its_size(name, tmp_path):
    pytest.importorskip("onnx")
    module = module_with(name)
    net = from_exported(module, (torch.zeros(5, 3),), tmp_path / "net.onnx")
    assert any(isinstance(x, BLOCKS[name][0]) for x in net.hidden)
    assert_own_size(net, module)
    assert_same_everywhere(net, module)


@pytest.mark.parametrize(
    "gate",
    [
        lambda a, b: F.silu(a.clamp(max=1e9)) * b,
        lambda a, b: a.relu() * b.clamp(min=-1e9),
        lambda a, b: a.sigmoid() * b.tanh(),
        lambda a, b: F.silu(a) * b.flip(1),
    ],
)
def test_what_only_resembles_a_gate_is_refused(gate):
    with pytest.raises(ValueError, match="Cannot convert"):
        fm.from_torch(one_matrix(gate))


def test_a_last_gate_is_not_taken_for_a_last_sigmoid():
    net = fm.from_torch(Sequential(Linear(6, 8), nn.GLU()))
    assert net.hidden == (fm.Gated(4, "sigmoid"),) and not net.output.is_classifier


def test_a_batch_norm_keeps_its_settings_and_may_lack_a_gain():
    module = Sequential(Norm(3, 1e-3, 0.3, affine=False), Linear(3, 4), Norm(4, momentum=None))
    net = fm.from_torch(trained_look(module))
    assert net.hidden[::2] == (fm.BatchNorm(0.3, 1e-3), fm.BatchNorm())
    assert module.training and (net.parameters["hidden.0.gain"] == 1).all()
    assert_close(net.parameters["hidden.0.variance"], module[0].running_var.numpy(), "float32")
    assert_same_everywhere(net, module)


def test_a_first_batch_norm_keeps_the_digits_of_a_timestamp():
    module = trained_look(Sequential(Norm(2), mlp(2, 1))).double().eval()
    module[0].running_mean[0], module[0].running_var[0] = 1.7e9, 100
    X = np.random.default_rng(0).normal([1.7e9, 0], [10, 1], (20, 2))
    found = fm.from_torch(module, dtype="float32").predict(X)
    assert_close(found, module(torch.tensor(X)).detach().numpy().ravel(), "float32")


class Critic(nn.Module):
    def __init__(self, function, inputs):
        super().__init__()
        self.function, self.first, self.rest = function, Linear(6, 5), mlp(inputs, 6)

    def forward(self, obs, action):
        return self.function(self, obs.flatten(1), action)


CRITICS = {
    "joined": (lambda m, obs, action: m.rest(torch.cat([action, obs], 1)), 8),
    "late_action": (lambda m, obs, action: m.rest(torch.cat([m.first(obs).relu(), action], 1)), 7),
    "dynamics": (lambda m, obs, action: obs + m.rest(torch.cat([obs, action / 2], 1)), 8),
}


@pytest.mark.parametrize("name", CRITICS)
def test_several_inputs_lie_side_by_side(name, tmp_path):
    torch.manual_seed(0)
    module, obs, action = Critic(*CRITICS[name]), torch.randn(9, 2, 3), torch.randn(9, 2)
    X, wanted = torch.cat([obs.flatten(1), action], 1).numpy(), module(obs, action).detach()
    for example in ((obs, action), [obs.numpy(), action.numpy()], {"obs": obs, "action": action}):
        assert_close(fm.from_torch(module, example).predict(X), wanted.numpy(), "float32")
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(copy.deepcopy(module), (obs, action))
    assert_close(fm.from_torch(traced, (obs, action)).predict(X), wanted.numpy(), "float32")
    pytest.importorskip("onnx")
    net = from_exported(module, (obs, action), tmp_path / "net.onnx")
    assert_close(net.predict(X), wanted.numpy(), "float32")


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.f(torch.cat([m.first(x[:, :2]).tanh(), x[:, 2:]], 1)),
        lambda m, x: torch.cat([m.f(h := m.body(x).tanh()), m.g(h)], 1),
    ],
    ids=["late_input", "private_layers"],
)
def test_unused_weights_do_not_change_the_steps_of_adam(function, is_exported, tmp_path):
    torch.manual_seed(0)
    module = Own(function, first=Linear(2, 4), body=Linear(3, 5), f=mlp(5, 2), g=mlp(5, 2)).double()
    X = torch.randn(16, 3, dtype=torch.float64)
    if is_exported:
        pytest.importorskip("onnx")
    net = (
        from_exported(module, (X,), tmp_path / "net.onnx")
        if is_exported
        else fm.from_torch(module, X)
    )
    trainer = fm.Trainer(net, fm.Adam(0.01, epsilon=1e-8))
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(10):
        trainer.backward(trainer.forward(X.numpy()))
        trainer.update()
        optimizer.zero_grad()
        (module(X).square().sum() / 2).backward()
        optimizer.step()
    assert_close(net.predict(X.numpy()), module(X).detach().numpy(), "float64")


def test_branches_on_different_columns_stay_apart():
    def forward(m, x):
        return m.last(torch.cat([m.f(x[:, :2]).relu(), m.g(x[:, 2:]).relu()], 1))

    module = Own(forward, f=Linear(2, 4), g=Linear(3, 4), last=Linear(8, 1))
    net = fm.from_torch(module, np.zeros((1, 5)))
    assert [type(x) for x in net.hidden[:2]] == [fm.Concat, fm.Concat]
    assert_same_everywhere(net, module)


def test_several_inputs_need_an_example_of_each():
    module, obs = Critic(*CRITICS["joined"]), torch.zeros(1, 6)
    for example in (None, obs):
        with pytest.raises(ValueError, match="several inputs. Pass a batch of each"):
            fm.from_torch(module, example)
    with pytest.raises(ValueError, match=r"example\[1\] must be a batch"):
        fm.from_torch(module, (obs, 2))
    with pytest.raises(ValueError, match="not those of the module's forward"):
        fm.from_torch(module, {"obs": obs, "act": obs})
