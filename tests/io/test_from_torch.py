"""PyTorch modules, converted."""

import copy
import warnings

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_close, assert_imported

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from torch_models import Own, activations, applying, models, residual, rows_for, trained_look  # noqa: E402


def convert(module, shape=(6,), name="", **settings):
    dtype = next(module.parameters()).dtype
    net, x = fm.from_torch(module, **settings), rows_for(name, shape).to(dtype)
    assert_imported(copy.copy(net), x.numpy(), module.eval()(x).detach().numpy())
    return net


def around(*layers):
    torch.manual_seed(0)
    return trained_look(nn.Sequential(nn.Linear(6, 7), *layers, nn.Linear(7, 3)))


@pytest.mark.parametrize("name", models())
def test_a_module_predicts_the_same_and_goes_on_training(name, dtype):
    module, shape = models()[name]
    assert convert(module.to(getattr(torch, dtype)), shape, name).dtype == dtype


def test_every_activation_becomes_its_own_kind():
    found = [convert(around(x)).hidden for x in activations()]
    assert [len(x) for x in found] == [1] * len(found)
    names = [fm.activations.name_and_setting(x[0].activation)[0] for x in found]
    assert {*names, "identity"} == set(fm.activations.NAMES)
    assert (fm.Dense(7, fm.LeakyReLU(0.2)),) in found and (fm.Dense(7, fm.ELU(0.5)),) in found


def test_batch_norms_and_dropout_are_kept():
    net, norm = fm.from_torch(models()["batch_norms"][0]), fm.BatchNorm()
    first = fm.Dense(9, "identity", bias=False), norm, fm.Activation("relu")
    assert net.hidden == (norm, *first, fm.Dense(8, "gelu"), norm, fm.Dropout(0.1))
    assert net.output == fm.Categorical(4)


def test_scalings_at_both_ends_stay_out_of_the_weights():
    net = fm.from_torch(models()["surrogate"][0])
    arrays = net.state_dict()
    assert_close(arrays["scaling.input_shift"], [1013, -40, 0.001], "float32")
    assert_close(arrays["scaling.target_scale"], [70, 9], "float32")
    assert net.hidden == (fm.Dense(9, "sin"),)


def _layer_norm(x):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-6)


def _dueling(self, x):
    advantages = self.advantage(x)
    return self.value(x) + advantages - advantages.mean(1, keepdim=True)


SPELLINGS = {
    "relu6": lambda: [nn.ReLU6()],
    "upper_bound": lambda: [applying(lambda x: x.clamp(max=0.3))],
    "sharp_softplus": lambda: [nn.Softplus(beta=100)],
    "celu": lambda: [nn.CELU(0.5)],
    "quick_gelu": lambda: [applying(lambda x: x * torch.sigmoid(1.702 * x))],
    "erf": lambda: [applying(lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)))],
    "logistic": lambda: [applying(lambda x: 1 / (1 + torch.exp(-x)))],
    "log1p": lambda: [applying(lambda x: torch.log(1 + torch.exp(x)))],
    "where": lambda: [applying(lambda x: torch.where(x > 0, x, 0.1 * x))],
    "own_layer_norm": lambda: [applying(_layer_norm)],
    "maxout": lambda: [nn.Linear(7, 21), applying(lambda x: x.view(-1, 7, 3).max(2).values)],
    "reordered": lambda: [nn.Tanh(), applying(lambda x: torch.cat([x[:, 4:], -x[:, :4]], 1))],
    "two_activations": lambda: [nn.Tanh(), nn.BatchNorm1d(7), nn.ReLU(), nn.Identity()],
    "norm_then_sum": lambda: [
        nn.ReLU(),
        nn.BatchNorm1d(7),
        residual(nn.Linear(7, 7), nn.ReLU(), nn.BatchNorm1d(7)),
    ],
    "scaled_sum": lambda: [Own(lambda m, x: 0.5 * x - 0.1 * m.f(x).tanh(), f=nn.Linear(7, 7))],
    "sum_of_curve": lambda: [applying(lambda x: x + torch.tanh(x))],
    "weight_norm": lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(7, 7)), nn.ReLU()],
    "matmul": lambda: [Own(lambda m, x: (x @ m.w + 1).relu(), w=torch.randn(7, 7))],
    "einsum": lambda: [Own(lambda m, x: torch.einsum("ri,oi->ro", x, m.w), w=torch.randn(7, 7))],
    "dueling": lambda: [nn.ReLU(), Own(_dueling, value=nn.Linear(7, 1), advantage=nn.Linear(7, 7))],
    "joined_heads": lambda: [
        Own(lambda m, x: torch.cat([m.f(x), m.g(x)], 1), f=nn.Linear(7, 2), g=nn.Linear(7, 5))
    ],
    "running_sums": lambda: [nn.Tanh(), applying(lambda x: x.cumsum(1))],
    "shared": lambda: [x := nn.Linear(7, 7), nn.ReLU(), x, nn.AlphaDropout(0.1)],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_are_recognised(name):
    convert(around(*SPELLINGS[name]()))


def test_scripted_modules_half_precision_and_inference_mode():
    with warnings.catch_warnings(action="ignore"):
        convert(torch.jit.script(around(nn.BatchNorm1d(7), nn.GELU())))
    module = around(nn.LayerNorm(7), nn.Tanh()).bfloat16()
    with torch.inference_mode():
        net = fm.from_torch(module)
    assert_imported(net, (x := rows_for("", [6])).numpy(), module.float()(x).detach().numpy())


def test_the_module_is_left_as_it_was():
    module = around(nn.BatchNorm1d(7), nn.Dropout().eval())
    before, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    fm.from_torch(module).weights[0][:] = 0
    assert [x.training for x in module] == [True, True, False, True]
    assert all(torch.equal(x, before[name]) for name, x in module.state_dict().items())
    assert torch.equal(seed, torch.get_rng_state())


def test_an_example_gives_the_shape_of_a_row():
    module = nn.Sequential(nn.BatchNorm2d(2), applying(lambda x: x.transpose(1, 3).flatten(1)))
    module = trained_look(module.extend(around()))
    with pytest.raises(ValueError, match="from_torch\\(module, example\\)"):
        fm.from_torch(module)
    convert(module, (2, 1, 3), example=np.zeros((1, 2, 1, 3)))


def test_a_buffer_gives_the_width_of_a_row():
    first = Own(lambda m, x: (x @ m.w).sin(), w=torch.randn(4, 6))
    convert(nn.Sequential(first, around()), (4,))


def test_the_output_may_be_named():
    x, logits = rows_for("", [6]), around(nn.ReLU())
    assert fm.from_torch(logits).output == fm.Gaussian(3)
    net = fm.from_torch(logits, output=fm.Categorical(["a", "b", "c"]))
    assert net.predict(x.numpy()).tolist() == ["abc"[i] for i in logits(x).argmax(1)]
    single = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    assert fm.from_torch(single).output == fm.Bernoulli()
    convert(single, output=fm.Gaussian())
    net = fm.from_torch(single, output=fm.Categorical(["no", "yes"]))
    assert_close(net.predict_proba(x.numpy())[:, 1:], single(x).detach().numpy(), "float32")
    assert convert(logits.append(applying(torch.exp))).output == fm.Poisson(3)
    with pytest.raises(ValueError, match="ends in sigmoid, which Poisson"):
        fm.from_torch(single, output=fm.Poisson())
    with pytest.raises(ValueError, match="3 outputs.*needs 4"):
        fm.from_torch(around(), output=fm.Categorical(4))


REFUSED = {
    "hardswish in Hardswish '1'": lambda: around(nn.Hardswish()),
    "GroupNorm": lambda: around(nn.Linear(7, 8), nn.GroupNorm(2, 8), nn.Linear(8, 7)),
    "BatchNorm1d": lambda: around(nn.BatchNorm1d(7, track_running_stats=False)),
    "Conv2d '0'": lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2)),
    "Embedding '0'": lambda: nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(6, 2)),
    "softmax": lambda: around(nn.Softmax(dim=0)),
    "mean in Own": lambda: around(applying(lambda x: x - x.mean(0))),
    "nan_to_num": lambda: around(applying(torch.nan_to_num)),
    "randn_like": lambda: around(applying(lambda x: x + 1e-9 * torch.randn_like(x))),
    "stays on in eval": lambda: around(applying(F.dropout)),
    "may not depend": lambda: around(applying(lambda x: x if x.sum() > 0 else -x)),
    "mul in Own '1'.*branches": lambda: around(Own(lambda m, x: x * m.f(x), f=nn.Linear(7, 7))),
    "result '1': it does not come": lambda: around().append(applying(lambda x: (x, torch.ones(3)))),
    "does not come from": lambda: around(applying(torch.ones_like)),
    "numpy in Own": lambda: around(applying(lambda x: torch.tensor(x.numpy()))),
    "tolist in Own": lambda: around(applying(lambda x: x + 1e-9 * torch.tensor(x.tolist()))),
    "differs from its source": lambda: around(applying(lambda x: x / len(x))),
    "rounds to torch.float16": lambda: around(applying(lambda x: x.half().float())),
    "shape is read from the rows": lambda: around(applying(lambda x: x * (1 + len(x[x > 1e9])))),
    "randn in Own '1': it is random": lambda: around(applying(lambda x: x + 1e-9 * torch.randn(7))),
    "rounded, or compared": lambda: around().append(applying(lambda x: x.clamp(0, 1).round())),
    "not the likeliest": lambda: around().append(applying(lambda x: x.argmax(0, True) + 0 * x)),
    "outside PyTorch's": lambda: around(applying(lambda x: x + 1e-9 * torch.tensor([*x[0]]))),
    "apply_ in Own": lambda: around(applying(lambda x: x.apply_(lambda y: min(y, 1e9)))),
    "shares the rows' memory": lambda: around(
        applying(lambda x: torch.from_dlpack(torch.to_dlpack(x)))
    ),
    "gt in Own": lambda: around().append(applying(lambda x: x > 0)),
    "lazy parameters": lambda: nn.Sequential(nn.LazyLinear(3)),
    "NaN or infinite": lambda: around(Own(lambda m, x: x @ m.w, w=torch.full((7, 7), np.nan))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_converted_is_refused_by_name(cause):
    with pytest.raises(ValueError, match=cause):
        fm.from_torch(REFUSED[cause]())


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        fm.from_torch(around().state_dict())
