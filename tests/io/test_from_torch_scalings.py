"""A source's own scalings and selections cost no digits, and do not disturb further training."""

import warnings

import numpy as np
import pytest

import fusemlp as fm
from cases import onnx_session

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from torch_models import Own, applying  # noqa: E402

MEAN, SPREAD = torch.tensor([[1.7e9, 101300, 0.01], [100, 800, 0.003]], dtype=torch.float64)
UNIT = np.random.default_rng(0).normal(size=(512, 3))
RAW = UNIT * SPREAD.numpy() + MEAN.numpy()


def module_of(function, inputs=3, outputs=3, dtype="float32"):
    """function(mlp, x) in float64, where only the MLP works in that dtype."""
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))
    dtype = getattr(torch, dtype)
    return Own(lambda m, x: function(lambda u: m.mlp(u.to(dtype)).double(), x), mlp=mlp.to(dtype))


def results_of(module, X):
    return module(torch.tensor(X)).detach().numpy()


def error_of(found, wanted):
    return (abs(found.reshape(wanted.shape) - wanted) / wanted.std(axis=0)).max()


def normal(x):
    return (x - MEAN) / SPREAD


def difference(x):
    return torch.stack([x[:, 0], x[:, 1], x[:, 2] - x[:, 1] / 1e6], 1)


def mixed(x):
    return torch.stack([(x[:, 0] - 1.7e9) / 100, x[:, 2] * 300, (x[:, 1] + x[:, 2]) / 800 - 126], 1)


SOURCES = {
    "mixed_columns": lambda f, x: f(mixed(x)),
    "scaled_after_a_mix": lambda f, x: f(
        (difference(x) - MEAN * torch.tensor([1, 1, -9])) / SPREAD
    ),
    "shortcut": lambda f, x: x + 0.1 * SPREAD * f(normal(x)),
    "shortcut_with_a_small_step": lambda f, x: x + 0.002 * SPREAD * f(normal(x)),
    "shortcut_of_some_columns": lambda f, x: x[:, :2] + (0.1 * SPREAD * f(normal(x)))[:, :2],
    "shortcut_of_one_column_twice": lambda f, x: x[:, [0, 0, 1]] + 50 * f(normal(x)),
    "shortcut_with_a_mix": lambda f, x: difference(x) + SPREAD * f(normal(x)),
    "clamped_shortcut": lambda f, x: (x + 0.1 * SPREAD * f(normal(x))).clamp(min=0),
    "clamped_inputs": lambda f, x: x + SPREAD * f(normal(x.clamp(min=0))),
    "picked_and_clamped": lambda f, x: f((x.flip(1).clamp(min=0) - MEAN.flip(0)) / SPREAD.flip(0)),
    "clamped_outputs": lambda f, x: (f(normal(x)) * SPREAD + MEAN).clamp(min=0),
    "clamped_often": lambda f, x: (f(normal(x)) * 1000 + 1.7e9).clamp(1.7e9 - 200, 1.7e9 + 200),
    "dropout_last": lambda f, x: nn.functional.dropout(f(normal(x)) * SPREAD + MEAN, 1e-4, False),
    "negated_outputs": lambda f, x: (MEAN - f(normal(x)) * SPREAD).flip(1),
    "shifted_outputs": lambda f, x: f(normal(x)) + 1.7e9,
    "mixed_outputs": lambda f, x: difference(f(normal(x)) * SPREAD + MEAN),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_timestamp_keeps_its_digits_in_the_model_and_its_exports(name, dtype, tmp_path):
    module = module_of(SOURCES[name], dtype=dtype)
    net, wanted = fm.from_torch(module, RAW[:2]), results_of(module, RAW)
    net.save(tmp_path / "net")
    net.to_onnx(path := tmp_path / "net.onnx")
    assert net.dtype == dtype
    assert error_of(fm.load(tmp_path / "net").predict(RAW), wanted) < 1e-4
    assert error_of(onnx_session(path).run(None, {"X": RAW})[0], wanted) < 1e-4
    net.to_c(tmp_path / "net.c")
    assert "predict(const double" in (tmp_path / "net.h").read_text()


@pytest.mark.parametrize("name", ["mixed_columns", "shortcut", "clamped_outputs"])
def test_a_timestamp_keeps_its_digits_through_pytorchs_exporter(name, tmp_path):
    module, path = module_of(SOURCES[name]), tmp_path / "net.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(RAW[:4]),), path, dynamo=False)
    assert error_of(fm.from_onnx(path).predict(RAW), results_of(module, RAW)) < 1e-4


def test_a_date_in_float32_keeps_its_digits():
    def dated(f, x):
        return f(torch.stack([(x[:, 0] - 20240100) / 10, x[:, 1], x[:, 2] - x[:, 1]], 1))

    X = np.float32(np.c_[20240102 + 2 * (np.arange(512) % 14), UNIT[:, 1:]])
    module = module_of(dated)
    assert error_of(fm.from_torch(module, X).predict(X), results_of(module, X)) < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: f(torch.stack([(x[:, 1] - x[:, 0]) / 60, x[:, 2]], 1)),
        lambda f, x: x[:, :1] + f(x[:, [2, 2]])[:, :1],
        lambda f, x: x[:, [0, 0, 1]] + f(x[:, [2, 2]]),
    ],
)
def test_times_whose_origin_the_source_never_subtracts_are_taken_in_float64(function):
    module, X = module_of(function, 2), np.c_[RAW[:, 0], RAW[:, 0] + 60 * UNIT[:, 1], UNIT[:, 2]]
    assert error_of(fm.from_torch(module, X).predict(X), results_of(module, X)) < 1e-4


def test_each_of_two_heads_keeps_its_own_scaling():
    def forward(m, x):
        x = m.body(x.float()).tanh()
        return torch.cat([m.time(x).double() * 100 + 1.7e9, m.other(x).double() / 1e4], 1)

    torch.manual_seed(0)
    module = Own(forward, body=nn.Linear(3, 8), time=nn.Linear(8, 1), other=nn.Linear(8, 2))
    net, y = fm.from_torch(module, seed=0), results_of(module, UNIT)
    assert error_of(net.predict(UNIT), y) < 1e-4
    net.fit(UNIT, y, epochs=2, optimizer=fm.Adam(1e-4))
    assert error_of(net.predict(UNIT), y) < 0.1


def test_an_offset_that_a_layer_would_have_to_hold_is_refused_in_float32():
    module = module_of(lambda f, x: (f(x) * 100 + 1.7e9).abs())
    with pytest.raises(ValueError, match="Pass dtype='float64'"):
        fm.from_torch(module, UNIT)
    net = fm.from_torch(module, UNIT, dtype="float64")
    assert error_of(net.predict(UNIT), results_of(module, UNIT)) < 1e-4


def test_a_clamp_at_zero_after_a_scaling_gives_exactly_zero():
    module = module_of(lambda f, x: (f(x) * 77.7 + 3.3).clamp(min=0))
    found = fm.from_torch(module, UNIT).predict(UNIT)
    assert found.min() == 0 and np.array_equal(found == 0, results_of(module, UNIT) == 0)


@pytest.mark.parametrize("name", [x for x in SOURCES if x != "clamped_often"])
def test_fine_tuning_improves_a_model_with_scalings(name):
    module = module_of(SOURCES[name])
    net = fm.from_torch(module, RAW, seed=0)
    with torch.no_grad():
        module.mlp[2].weight.mul_(1.5)
    y = results_of(module, RAW)
    before = net.loss(RAW, y)
    net.fit(RAW, y, epochs=20, batch_size=64, optimizer=fm.Adam(1e-3))
    assert net.loss(RAW, y) < 0.5 * before


def test_fine_tuning_improves_a_model_whose_batch_norm_shrinks_raw_values():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    module[1].running_var.fill_(1e8)
    X = np.float32(1e4 * UNIT)
    net, y = fm.from_torch(module.eval(), seed=0), 1.2 * results_of(module, X)
    before = net.loss(X, y)
    net.fit(X, y, epochs=10, batch_size=64, optimizer=fm.Adam(1e-3))
    assert net.loss(X, y) < 0.5 * before


DROPPING = {
    "slice": lambda f, x: f(x[:, 1:]),
    "zeroed": lambda f, x: f((x * torch.tensor([0, 1, 1, 1]))[:, [0, 2, 3]]),
    "activation": lambda f, x: f(x[:, 1:].tanh()),
    "mix": lambda f, x: f(torch.stack([x[:, 1], x[:, 2], x[:, 3] - x[:, 2]], 1)),
    "shortcut": lambda f, x: x[:, 1:] + f(x[:, 1:]),
    "projection": lambda f, x: x[:, [1, 1, 2]] + f(x[:, 1:]),
}


@pytest.mark.parametrize("name", DROPPING)
def test_a_column_that_the_source_drops_has_no_effect_after_training(name, tmp_path):
    module, X = module_of(DROPPING[name]), np.c_[1e5 + np.arange(512), UNIT]
    net, y = fm.from_torch(module, X, seed=0), 1.2 * results_of(module, X)
    before, others = net.loss(X, y), np.c_[-1e9 * X[:, 0], UNIT]
    net.fit(X, y, epochs=10, batch_size=64, optimizer=fm.Adam(1e-3), weight_decay=0.01)
    assert net.loss(X, y) < 0.5 * before
    assert np.array_equal(net.predict(X), net.predict(others))
    assert not net.jacobian(X[:5])[:, :, 0].any()
    net.to_onnx(path := tmp_path / "net.onnx")
    found = onnx_session(path).run(None, {"X": np.float32(others)})[0]
    assert error_of(found, net.predict(X)) < 1e-4


def ending_in(function):
    return module_of(lambda f, x: function(f(x)))


def test_a_softmax_may_mask_columns_with_infinity():
    mask = torch.tensor([False, True, False])
    module = ending_in(lambda z: z.masked_fill(mask, -torch.inf).softmax(1))
    net = fm.from_torch(module, UNIT, seed=0)
    assert np.allclose(net.predict_proba(UNIT), results_of(module, UNIT), atol=1e-6)
    net.fit(UNIT, labels := 2 * (UNIT[:, 0] > 0), epochs=20, optimizer=fm.Adam(0.02))
    assert net.score(UNIT, labels) > 0.9 and not net.predict_proba(UNIT)[:, 1].any()


def test_an_argmax_may_rank_sigmoids():
    module = ending_in(lambda z: z.sigmoid().argmax(1))
    assert np.array_equal(fm.from_torch(module, UNIT).predict(UNIT), results_of(module, UNIT))


def test_a_last_exponential_may_have_a_factor():
    net = fm.from_torch(module := ending_in(lambda z: z.exp() * 3), UNIT)
    assert net.output == fm.Poisson(3)
    assert np.allclose(net.predict(UNIT), results_of(module, UNIT), rtol=1e-5)


def test_a_source_without_weights_has_nothing_to_fit():
    with pytest.raises(ValueError, match="no parameter to train"):
        fm.from_torch(applying(torch.tanh), UNIT).fit(UNIT, UNIT)
