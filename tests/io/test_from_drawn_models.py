"""Modules and graphs that are drawn at random, with edits: each import is right or is refused."""

from itertools import pairwise

import numpy as np
import pytest

import fusemlp as fm
from cases import onnx_session
from wide_rows import assert_same_on_wide_rows

SEEDS = range(4)
DRAWS = 10


def draw_bound(rng):
    """Of either sign, and from far inside to far outside the ordinary rows."""
    return float(np.float32(rng.choice([-1, 1]) * 10 ** rng.uniform(-3, 12)))


def assert_right_or_refused(cases):
    """Each case is a description, whether it must be accepted, a conversion and a comparison."""
    accepted = 0
    for description, is_convertible, convert, compare in cases:
        try:
            net = convert()
        except ValueError as error:
            assert not is_convertible, f"{description}: {error}"
            continue
        try:
            compare(net)
        except AssertionError as error:
            raise AssertionError(f"{description}: {error}") from error
        accepted += 1
    assert accepted >= DRAWS // 3


# Each is a statement on x, with the bounds low < high and the first column k of a slice.
CONVERTIBLE = [
    "x = x.relu()",
    "x = F.gelu(x)",
    "x = x.tanh()",
    "x = F.leaky_relu(x, 0.2, inplace=True)",
    "x = F.layer_norm(x, x.shape[1:])",
    "x = x.clamp(low, high)",
    "x = x.clamp(min=low)",
    "x = torch.where(x > high, high, x)",
    "x = torch.minimum(x, abs(high) * torch.arange(1, 1 + x.shape[1]))",
    "x = (x - 3) / 0.02",
    "x = x.flip(1)",
    "x[:, k:] = x[:, k:].clamp(low, high)",
    "x[:, k].clamp_(max=high)",
    "x[:, :k] *= -2",
    "x[x < low] = low",
    "x.detach().view(-1).clamp_(min=low)",
    "x.data[:, k] = 1",
    "torch.clamp(x, low, high, out=x)",
]
DOUBTFUL = [
    "x = torch.where(x > high, 0, x)",
    "x = F.threshold(x, low, 0)",
    "x = F.softshrink(x, abs(high))",
    "x = x + (x - high).relu()",
    "x = x * (x.abs().sum(1, keepdim=True) < abs(high))",
    "x[:, k:].tanh_()",
    "x[:, k] += (x[:, 0] - low).clamp(max=0)",
    "x[0] = x[0].clamp(low, high)",
    "x = high * (x / high).tanh()",
]


def drawn_module(rng):
    import torch

    from torch_models import Own, assert_same_everywhere, residual

    def edit():
        statement = rng.choice(DOUBTFUL if rng.random() < 0.15 else CONVERTIBLE)
        low, high = sorted([draw_bound(rng), draw_bound(rng)])
        names = {"low": low, "high": high, "k": int(rng.integers(1, 3))}
        statements.append((str(statement), names))

        def forward(_, x):
            exec(statement, scope := names | {"x": x, "torch": torch, "F": torch.nn.functional})
            return scope["x"]

        return Own(forward)

    torch.manual_seed(rng.integers(2**31))
    statements, widths = [], rng.integers(3, 7, rng.integers(2, 5)).tolist()
    parts = [edit()] if rng.random() < 0.5 else []
    for before, width in pairwise(widths):
        parts += [torch.nn.Linear(before, width), edit()]
        if rng.random() < 0.3:
            parts.append(residual(torch.nn.Linear(width, 5), edit(), torch.nn.Linear(5, width)))
    module = torch.nn.Sequential(*parts)
    return (
        statements,
        all(x in CONVERTIBLE for x, _ in statements),
        lambda: fm.from_torch(module),
        lambda net: assert_same_everywhere(net, module),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_module_is_right_or_refused(seed):
    pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    assert_right_or_refused(drawn_module(rng) for _ in range(DRAWS))


# Each is a list of nodes, which lead from x to y.
CONVERTIBLE_NODES = [
    [("Relu", "x", "y")],
    [("Tanh", "x", "y")],
    [("Softplus", "x", "y")],
    [("Clip", "x low high", "y")],
    [("Max", "x low", "y")],
    [("Max", "x low", "a"), ("Min", "a high", "y")],
    [("Less", "x low", "a"), ("Where", "a low x", "y")],
    [("Mul", "x two", "y")],
]
DOUBTFUL_NODES = [
    [("Greater", "x high", "a"), ("Where", "a low x", "y")],
    [("Sub", "x high", "a"), ("Relu", "a", "b"), ("Add", "x b", "y")],
    [("Abs", "x", "a"), ("Less", "a high", "b"), ("Where", "b x two", "y")],
    [("Floor", "x", "y")],
]


def insert(onnx, graph, after, nodes, constants):
    """Whatever read the value of the node at that place then reads the new nodes' result."""
    prefix, value = f"edit{len(graph.node)}_", graph.node[after].output[0]
    names = {"x": prefix + "x", "y": value}
    graph.node[after].output[0] = names["x"]
    for name, number in constants.items():
        if any(name in inputs.split() for _, inputs, _ in nodes):
            tensor = onnx.numpy_helper.from_array(np.float32(number), prefix + name)
            graph.initializer.append(tensor)
    for place, (operator, *ends) in enumerate(nodes, after + 1):
        ends = ([names.get(x, prefix + x) for x in end.split()] for end in ends)
        graph.node.insert(place, onnx.helper.make_node(operator, *ends))


def drawn_graph(rng, onnx, path):
    """A file of our own with edits, with or without its note."""
    kinds = ["relu", "tanh", "silu", "elu"]
    hidden = [fm.Dense(int(x), rng.choice(kinds)) for x in rng.integers(3, 7, rng.integers(1, 3))]
    fm.MLP(3, hidden, fm.Gaussian(2), seed=int(rng.integers(99))).to_onnx(path)
    model, edits = onnx.load(path), []
    for _ in range(rng.integers(1, 3)):
        choices = DOUBTFUL_NODES if rng.random() < 0.25 else CONVERTIBLE_NODES
        low, high = sorted([draw_bound(rng), draw_bound(rng)])
        own = [i for i, x in enumerate(model.graph.node) if x.op_type in ("Gemm", "Reshape")]
        edits.append((rng.choice(own), choices[rng.integers(len(choices))], low, high))
        insert(onnx, model.graph, *edits[-1][:2], {"low": low, "high": high, "two": 2})
    if rng.random() < 0.3:
        del model.metadata_props[:]
    onnx.save(model, path)
    session = onnx_session(path)
    return (
        edits,
        all(x[1] in CONVERTIBLE_NODES for x in edits),
        lambda: fm.from_onnx(path),
        lambda net: assert_same_on_wide_rows(
            net, lambda X: session.run(None, {"X": np.float32(X)})[0]
        ),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_graph_is_right_or_refused(seed, tmp_path):
    onnx, rng = pytest.importorskip("onnx"), np.random.default_rng(seed)
    assert_right_or_refused(drawn_graph(rng, onnx, tmp_path / "net.onnx") for _ in range(DRAWS))
