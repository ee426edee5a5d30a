"""A module's import is right for every input, however far out, or is refused."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import fusemlp as fm

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from torch_models import Own, applying, assert_same_everywhere, trained_look  # noqa: E402


def around(edit):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), applying(edit), nn.Linear(6, 3))


def ending_in(edit):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), applying(edit))


def after(statement):
    """A function that runs the statement on x, and returns x."""

    def edit(x):
        exec(statement, {"x": x, "torch": torch, "F": F})
        return x

    return edit


WRITES = [
    "x[:, 1:] = x[:, 1:].clamp(-20, 2)",
    "x[:, 0].clamp_(max=300)",
    "x[:, ::2] *= 3",
    "x[:, 1] = 0",
    "x[:, [0, 2]] = x[:, [2, 0]]",
    "x[x > 500] = 500",
    "x.masked_fill_(x < -70, -70)",
    "x.view(-1).clamp_(-1e4, 9)",
    "x.t()[1].add_(x[:, 0])",
    "x.detach().relu_()",
    "x.data.mul_(2)",
    "x.data = x.data.clamp(min=-40)",
    "x.split(2, 1)[1].neg_()",
    "x.unsqueeze_(1).tanh_().squeeze_(1)",
    "x.copy_(x.sin())",
    "torch.clamp(x, -1e3, 1e5, out=x)",
    "torch.neg(x[:, 0], out=x[:, 1])",
    "torch._foreach_clamp_max_([x], 90.0)",
    "F.dropout(x, 0.5, False).relu_()",
    "F.hardtanh(x[:, :2], -50, 70, inplace=True)",
    "view = x[:, :2]; x += 1; x[:, 1:3] = view.clone()",
    "x.clone().relu_()",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_through_any_view_is_followed(statement):
    assert_same_everywhere(fm.from_torch(module := around(after(statement))), module)


def test_a_write_into_the_input_or_into_a_new_tensor_is_followed():
    def forward(m, x):
        x -= 5
        x[:, 2:].clamp_(max=1e3)
        hidden, out = m.body(x).relu(), torch.empty(len(x), 3)
        out[:, :2], out[:, 2:] = m.mean(hidden), m.spread(hidden)
        out[:, 2].clamp_(-20, 2)
        return out

    module = Own(forward, body=nn.Linear(4, 8), mean=nn.Linear(8, 2), spread=nn.Linear(8, 1))
    assert_same_everywhere(fm.from_torch(module), module)


def test_dropout_on_a_branch_leaves_the_shortcut_alone():
    module = Own(lambda m, x: x + m.f(F.dropout(x, 0.3, False)[:, None])[:, 0], f=nn.Linear(4, 4))
    assert fm.from_torch(module).hidden == (
        fm.Residual([fm.Dropout(0.3), fm.Dense(4, "identity")]),
    )


HIDDEN_EDITS = {
    "far_jump": lambda x: torch.where(x > 1e25, 0, x),
    "narrow_gap": lambda x: torch.where((x > 700) & (x < 700.01), 0, x),
    "gap_by_distance": lambda x: torch.where((x - 4321).abs() < 0.01, 0, x),
    "gap_in_a_slice": lambda x: torch.cat([x[:, :5], x[:, 5:] * ((x[:, 5:] - 99).abs() > 1e-3)], 1),
    "gap_for_each_column": lambda x: x * ((x - 1e3 * torch.arange(1, 7)).abs() > 0.1),
    "narrow_tent": lambda x: torch.maximum(x, x + 1 - 100 * (x - 900).abs()),
    "smooth_bump": lambda x: x * (1 + torch.exp(-((x - 5000) ** 2))),
    "two_columns": lambda x: torch.where((x[:, :1] > 1e6) & (x[:, 1:2].abs() < 1e-9), 0, x),
    "tiny_threshold": lambda x: F.threshold(x, 1e-9, 0),
    "tiny_shrink": lambda x: F.hardshrink(x, 1e-11),
    "low_softplus_threshold": lambda x: F.softplus(x, threshold=8),
    "far_norm_bound": lambda x: x / (x.norm(dim=1, keepdim=True) / 1e15).clamp(min=1),
    "relu_cut_off": lambda x: x * ((x > 0) & (x < 1e14)),
}


@pytest.mark.parametrize("name", HIDDEN_EDITS)
def test_an_edit_that_ordinary_rows_never_reach_is_refused(name):
    with pytest.raises(ValueError, match="Cannot convert"):
        fm.from_torch(around(HIDDEN_EDITS[name]))


INF = float("inf")
BOUNDS = [(0, 1e6), (-1e6, 2), (-1e9, 1e12), (-1e6, INF), (-INF, 1e35), (1e-8, INF), (3, 3)]


@pytest.mark.parametrize(("low", "high"), BOUNDS)
def test_a_clamp_of_any_width_keeps_every_digit(low, high):
    x = np.float32(np.geomspace(1e-30, 1e37, 200)[:, None] * [1, -1])
    net = fm.from_torch(applying(lambda x: x.clamp(low, high)), x)
    assert np.array_equal(net.predict(x), x.clip(low, high))
    for module in (around(lambda x: x.clamp(low, high)), ending_in(lambda x: x.clamp(low, high))):
        assert_same_everywhere(fm.from_torch(module), module)


def test_a_scaling_after_a_clamp_of_the_inputs_is_still_the_models_own():
    module = nn.Sequential(applying(lambda x: (x.clamp(0, 4e9) - 1.7e9) / 1e3), nn.Linear(4, 2))
    net = fm.from_torch(module.double(), dtype="float32")
    assert np.allclose(net.state_dict()["scaling.input_shift"], 1.7e9)
    X = np.random.default_rng(0).normal(1.7e9, 1e3, (20, 4))
    assert np.allclose(net.predict(X), module(torch.tensor(X)).detach(), atol=1e-5)


def _previous_rows(m, x):
    y = x + 1e-12 * m.seen
    m.seen.copy_(x.mean(0))
    return y


def _calibrated_once(m, x):
    m.mean = getattr(m, "mean", x.mean(0))
    return x - m.mean


def _counted_in_python(m, x):
    m.count = getattr(m, "count", 0) + 1
    return x * (1 + 1e-12 * m.count)


STATEFUL = [
    _previous_rows,
    _calibrated_once,
    _counted_in_python,
    lambda m, x: x + 1e-12 * m.seen.add_(1),
]


@pytest.mark.parametrize("forward", STATEFUL)
def test_a_module_with_a_memory_is_refused_and_left_as_it_was(forward):
    module = nn.Sequential(Own(forward, seen=torch.zeros(4)), nn.Linear(4, 2))
    names = set(vars(module[0]))
    with pytest.raises(ValueError, match="earlier calls"):
        fm.from_torch(module)
    assert set(vars(module[0])) == names and not module[0].seen.any()


def test_what_a_module_only_records_does_not_matter():
    def forward(m, x):
        m.seen += x.sum(0)
        m.log.append(x)
        return m.f(x)

    module = Own(forward, seen=torch.zeros(4), f=nn.Linear(4, 2))
    module.log = []
    net = fm.from_torch(module)
    assert module.log == [] and not module.seen.any()
    assert_same_everywhere(net, module)


class Merging(nn.Linear):
    """Eval mode adds a correction to its weights, as low-rank adapters do."""

    is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -1 if mode else 1
            self.is_merged = not mode
        return super().train(mode)


class OwnEval(nn.Sequential):
    def eval(self):
        self.append(nn.Tanh())
        return super().eval()


def test_the_modules_own_train_and_eval_run_and_are_undone():
    module = OwnEval(Merging(4, 3))
    before = module[0].weight.clone()
    net = fm.from_torch(module)
    assert len(module) == 1 and module.training and not module[0].is_merged
    assert torch.equal(module[0].weight, before)
    assert_same_everywhere(net, module)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_of_training_mode_is_refused_and_keeps_its_statistics():
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    traced = torch.jit.trace(module, torch.randn(5, 4), check_trace=False)
    before = copy.deepcopy(traced.state_dict())
    with pytest.raises(ValueError, match="batch_norm"):
        fm.from_torch(traced)
    assert all(torch.equal(x, before[name]) for name, x in traced.state_dict().items())


class Branching(nn.Module):
    def forward(self, x):
        return x if bool(x.max() < 1e9) else -x


@pytest.mark.filterwarnings("ignore")
def test_a_branch_in_torchscript_is_refused():
    with pytest.raises(ValueError, match="may not depend"):
        fm.from_torch(torch.jit.script(nn.Sequential(nn.Linear(4, 2), Branching())))


@pytest.mark.parametrize("inputs", [1, 4])
def test_a_single_column_that_broadcasts_is_not_taken_for_the_width(inputs):
    first = nn.utils.parametrizations.weight_norm(nn.Linear(inputs, 5))
    module = Own(lambda m, x: m.first(x - m.mean), first=first, mean=torch.ones(inputs))
    assert fm.from_torch(module).inputs == inputs


COMPILERS = {
    "frozen": lambda m, x: torch.jit.freeze(torch.jit.script(m)),
    "frozen_trace": lambda m, x: torch.jit.freeze(torch.jit.trace(m, x)),
    "optimized": lambda m, x: torch.jit.optimize_for_inference(torch.jit.trace(m, x)),
    "exported": lambda m, x: torch.export.export(m, (x,), dynamic_shapes=[{0: ROWS}]).module(),
}
ROWS = torch.export.Dim("rows")


@pytest.mark.parametrize("name", COMPILERS)
def test_frozen_and_exported_modules_are_imported(name, dtype):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU6(), nn.Linear(6, 2))
    module = trained_look(module).to(getattr(torch, dtype)).eval()
    with warnings.catch_warnings(action="ignore"):
        compiled = COMPILERS[name](module, x := torch.zeros(3, 4, dtype=getattr(torch, dtype)))
        for _ in range(3):  # TorchScript optimises after its first calls
            compiled(x)
        net = fm.from_torch(compiled)
    assert net.dtype == dtype
    assert_same_everywhere(net, module)


ENDS = {
    "tanh": (torch.tanh, -1, 1),
    "stretched_tanh": (lambda x: 3 - 2 * x.tanh(), 1, 5),
    "stretched_sigmoid": (lambda x: 10 * x.sigmoid(), 0, 10),
    "clamp": (lambda x: x.clamp(-0.5, 1000), -0.5, 1000),
    "tanh_in_a_wide_clamp": (lambda x: (2 * x.tanh()).clamp(-1e3, 1e3), -2, 2),
    "relu": (torch.relu, 0, INF),
    "softplus": (lambda x: F.softplus(x) + 0.1, 0.1, INF),
    "picked": (lambda x: x.tanh()[:, [2, 0, 0]], -1, 1),
    "summed": (lambda x: x.tanh().cumsum(1), -3, 3),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_last_activation_bounds_the_predictions_after_training(name, tmp_path):
    edit, low, high = ENDS[name]
    X = np.random.default_rng(0).normal(size=(64, 4))
    net = fm.from_torch(ending_in(edit), seed=0)
    net.save(tmp_path / "net")
    for twin in (copy.copy(net), fm.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        twin.fit(X, 2e3 * X[:, :3], epochs=30, optimizer=fm.Adam(0.1), weight_decay=0.01)
        found = twin.predict(np.vstack([X, 1e3 * X]))
        assert low - 1e-6 <= found.min() and found.max() <= high + 1e-6
        assert not np.allclose(twin.weights[1], net.weights[1], atol=0.01)


def test_a_last_linear_layer_still_trains():
    assert not fm.from_torch(around(torch.tanh)).output.fixed


def test_the_mean_and_the_mode_of_a_distribution_are_imported():
    laws = torch.distributions
    module = ending_in(lambda x: laws.Normal(x, x.exp(), validate_args=True).mean)
    net = fm.from_torch(module)
    assert_same_everywhere(net, module[:3])
    module, x = ending_in(lambda x: laws.Categorical(logits=x).mode), 9 * torch.randn(50, 4)
    assert fm.from_torch(module).predict(x.numpy()).tolist() == module(x).tolist()
    with pytest.raises(ValueError, match="it is random"):
        fm.from_torch(ending_in(lambda x: laws.Normal(x, 1e-9).sample()))
