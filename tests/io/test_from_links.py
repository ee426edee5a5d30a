"""An output's link replaces the source's last function, and is never applied on top of it."""

import warnings

import numpy as np
import pytest

import fusemlp as fm
from cases import answers, assert_close

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from torch_models import applying  # noqa: E402

X = np.float32(3 * np.random.default_rng(0).normal(size=(40, 3)))
FLAG, REAL = fm.Bernoulli(), fm.Gaussian()


@pytest.fixture(params=["torch", "onnx"])
def convert(request, tmp_path):
    """Imports a network with that last function. Returns it with the source's results."""

    def convert(last, width, output):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, width), applying(last))
        wanted = module(torch.tensor(X)).detach().numpy()
        if request.param == "torch":
            return fm.from_torch(module, output=output), wanted
        pytest.importorskip("onnx")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (torch.tensor(X[:5]),), tmp_path / "m.onnx", dynamo=False)
        return fm.from_onnx(tmp_path / "m.onnx", output=output), wanted

    return convert


def beside(first, second=torch.clone):
    return lambda z: torch.cat([first(z[:, :-1]), second(z[:, -1:])], 1)


DIVIDED = {
    "sigmoids": (torch.sigmoid, FLAG, FLAG),
    "sigmoid_kept_for_one": (torch.sigmoid, REAL, fm.Bernoulli(2)),
    "reordered": (lambda z: z.sigmoid()[:, [2, 0, 1]], fm.Bernoulli(2), FLAG),
    "sigmoid_and_value": (beside(torch.sigmoid), FLAG, REAL),
    "softmax_and_rate": (
        beside(lambda z: z.softmax(1), torch.exp),
        fm.Categorical(3),
        fm.Poisson(),
    ),
    "two_softmaxes": (lambda z: z.view(-1, 2, 2).softmax(2).flatten(1), *[fm.Categorical(2)] * 2),
    "rates": (torch.exp, fm.Poisson(), fm.Tweedie()),
    "bounded": (torch.tanh, fm.Bounded(2), fm.Bounded()),
    "levels": (torch.clone, fm.Quantile(0.1), fm.Quantile(0.9)),
}


@pytest.mark.parametrize("name", DIVIDED)
def test_heads_that_divide_a_result_predict_its_columns(name, convert):
    last, *heads = DIVIDED[name]
    net, wanted = convert(last, sum(x.width for x in heads), dict(zip("ab", heads, strict=True)))
    found = [
        (net.predict_proba if x.is_classifier else net.predict)(X)[key]
        for key, x in net.output.items()
    ]
    assert_close(np.column_stack(found), wanted, "float32")


def test_quantiles_that_add_a_softplus_are_kept(convert):
    def last(z):
        return torch.cat([z[:, :1], z[:, :1] + F.softplus(z[:, 1:])], 1)

    net, wanted = convert(last, 2, fm.Quantile([0.1, 0.9]))
    assert_close(net.predict(X), wanted, "float32")


@pytest.mark.parametrize(
    ("last", "width", "output"),
    [
        (lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6), 1, FLAG),
        (lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6), 1, fm.Categorical(2)),
        (lambda z: z.softmax(1).clamp(min=1e-6), 3, fm.Categorical(3)),
        (lambda z: z.softmax(1), 3, {"a": fm.Categorical(2), "b": REAL}),
        (lambda z: z.softmax(1), 2, {"a": FLAG, "b": FLAG}),
        (torch.exp, 1, fm.Categorical(2)),
        (F.softplus, 1, fm.Poisson()),
        (beside(torch.relu), 2, {"a": fm.Tweedie(), "b": REAL}),
        (beside(torch.clone, F.softplus), 2, fm.Gaussian(learn_scale=True)),
        (torch.clone, 3, fm.Quantile()),
    ],
)
def test_a_link_on_top_of_another_function_is_refused(last, width, output, convert):
    with pytest.raises(ValueError, match=r"Pass (Gaussian|Poisson)\(\d\)"):
        convert(last, width, output)


@pytest.mark.parametrize(
    ("last", "output", "link"),
    [
        (torch.relu, fm.Categorical(3), lambda z: z.softmax(1)),
        (lambda z: 5 * z.tanh(), fm.Bernoulli(3), torch.sigmoid),
        (lambda z: z / 1000 + 2, fm.Poisson(3), torch.exp),
    ],
)
def test_logits_and_logarithms_get_the_link(last, output, link, convert):
    net, results = convert(last, 3, output)
    assert_close(answers(net, X), link(torch.tensor(results)).numpy(), "float32")
