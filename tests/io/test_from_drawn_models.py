"""Modules and graphs that are drawn at random, with edits: each import is right or is refused."""

import copy
import itertools
import warnings

import numpy as np
import pytest

import fusemlp as fm
from cases import answers, onnx_session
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
    for before, width in itertools.pairwise(widths):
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


# Each makes a value from the earlier values x and y. `linear(x, n)` is a layer of n units.
JOINS = [
    "linear(x).tanh()",
    "F.gelu(batch_norm(linear(x)))",
    "batch_norm(x).relu()",
    "x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-3)",
    "F.silu(linear(x, 3)) * linear(x, 3)",
    "F.glu(linear(x, 4))",
    "torch.cat([x, y], 1)",
    "torch.cat([linear(x).relu(), y, 2 - x], 1)",
    "linear(x, y.shape[1]).tanh() - 0.1 * y",
    "linear(linear(x).relu(), 3) + batch_norm(linear(y, 3))",
    "x.flip(1)[:, :3].clamp(-1, 2)",
]
DOUBTFUL_JOINS = [
    "linear(x, 3).sigmoid() * linear(y, 3)",
    "linear(x, 3).relu() * linear(x, 3).clamp(max=1e6)",
    "x / (x.square().mean(1, keepdim=True).sqrt() + 1e-3)",
    "torch.cat([x, y], 1).softmax(1)",
]
ENDINGS = [
    "linear(x)",
    "linear(x).tanh()",
    "linear(x).softmax(1)",
    "1e3 * linear(x, 1) + 5",
    "1 * x",
]


def drawn_branches(rng, path):
    """A module with several inputs and results, whose values read any earlier ones."""
    import torch

    from torch_models import trained_look

    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleList()

        def forward(self, *values):
            values, places = [*values], itertools.count()

            def call(make, x):
                if (place := next(places)) == len(self.parts):
                    self.parts.append(make(x.shape[1]).eval())
                return self.parts[place](x)

            scope = {"torch": torch, "F": torch.nn.functional}
            scope["batch_norm"] = lambda x: call(torch.nn.BatchNorm1d, x)
            scope["linear"] = lambda x, n=0: call(
                lambda width: torch.nn.Linear(width, n or int(rng.integers(2, 6))), x
            )
            for text, x, y in program:
                values.append(eval(text, scope | {"x": values[x], "y": values[y]}))
            return tuple(values[-results:])

    torch.manual_seed(rng.integers(2**31))
    widths, results, program = (
        rng.integers(2, 5, rng.integers(1, 3)).tolist(),
        rng.integers(1, 4),
        [],
    )
    for count in range(len(widths), len(widths) + rng.integers(2, 6)):
        x = count - 1 if rng.random() < 0.7 else rng.integers(count)
        text = rng.choice(DOUBTFUL_JOINS if rng.random() < 0.07 else JOINS)
        program.append((str(text), int(x), int(rng.integers(count))))
    program += [(str(rng.choice(ENDINGS)), count - int(rng.integers(2)), 0) for _ in range(results)]
    module, example = Branches().eval(), tuple(torch.zeros(5, x) for x in widths)
    module(*example)
    trained_look(module)
    is_read = np.ones(sum(widths), bool)  # the exporter leaves out an input that is never used

    def convert():
        if path is None:
            return fm.from_torch(module, example)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, example, path, dynamo=False, input_names=["a", "b"][: len(widths)]
            )
        kept = [x.name for x in pytest.importorskip("onnx").load(path).graph.input]
        is_read[:] = np.repeat([x in kept for x in "ab"[: len(widths)]], widths)
        # Without these, outputs on the way to another would be left out.
        heads = {f"head_{i}": fm.Gaussian(x.shape[1]) for i, x in enumerate(module(*example))}
        return fm.from_onnx(path, output=heads)

    def compare(net):
        exact = copy.deepcopy(module).double()
        for size in (1e-3, 1, 30, 1e4):
            X = np.float32(size * rng.normal(size=(20, sum(widths))))
            found, heads = net.predict(own := X[:, is_read]), dict(net.output.named_heads)
            if not heads:
                found = {"": answers(net, own)}
            found |= {x: net.predict_proba(own)[x] for x in heads if heads[x].is_classifier}
            wanted, near = (
                [
                    x.detach().numpy()
                    for x in exact(*torch.tensor(np.float64(X) * y).split(widths, 1))
                ]
                for y in (1, rng.normal(1, 1e-6, X.shape))
            )
            for ours, theirs, moved in zip(found.values(), wanted, near, strict=True):
                room = 100 * abs(moved - theirs).max() + 1e-4 * abs(theirs).max() + 1e-5
                assert abs(ours.reshape(theirs.shape) - theirs).max() <= room, f"size {size}"

    return (widths, program), all(x not in DOUBTFUL_JOINS for x, *_ in program), convert, compare


@pytest.mark.parametrize("is_exported", [False, True])
def test_drawn_branches_are_right_or_refused(is_exported, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("onnx")
    rng, path = np.random.default_rng(int(is_exported)), tmp_path / "net.onnx"
    assert_right_or_refused(
        drawn_branches(rng, path if is_exported else None) for _ in range(DRAWS)
    )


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
