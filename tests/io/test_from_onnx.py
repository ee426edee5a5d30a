"""ONNX files from other exporters, from fusemlp, and from nobody to be trusted."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import (
    EMBEDDINGS,
    GRIDS,
    LAYERS,
    OUTPUTS,
    answers,
    assert_close,
    assert_imported,
    bits,
    problem,
)
from fusemlp._io import folded

onnx = pytest.importorskip("onnx")

EXPORTED = Path(__file__).parents[1] / "fixtures" / "exported"
FILES = sorted({x.stem for x in EXPORTED.glob("*.onnx")} - {"keras-normalization"})
RELEASED = [x for x in FILES if x.startswith("fusemlp")]


@pytest.mark.parametrize("name", FILES)
def test_what_exporters_write_predicts_the_same_and_goes_on_training(name):
    with np.load(EXPORTED / f"{name}.npz") as wanted:
        assert_imported(fm.from_onnx(EXPORTED / f"{name}.onnx"), wanted["X"], wanted["outputs"])


@pytest.mark.parametrize("name", ["activations", "layer_norms"])
def test_each_of_pytorchs_spellings_gives_the_same_layers(name):
    nets = [fm.from_onnx(x) for x in EXPORTED.glob(f"[ds]*-{name}.onnx")]
    shapes = [
        {name: x.shape for name, x in net.parameters.items() if "slope" not in name} for net in nets
    ]
    assert shapes == [shapes[0]] * 3


def test_keras_layers_come_out_whole():
    net = fm.from_onnx(EXPORTED / "keras-norms.onnx")
    assert net.hidden[:2] == (fm.Dense(8), fm.Dense(7, "elu"))
    assert net.hidden[2].layers[-2:] == (fm.LayerNorm(1e-3), fm.Dense(7, "identity"))
    assert fm.from_onnx(EXPORTED / "keras-binary.onnx").output == fm.Bernoulli()


def test_a_file_that_lacks_its_constants_is_refused():
    with pytest.raises(ValueError, match="normalization.*constant that the file lacks"):
        fm.from_onnx(EXPORTED / "keras-normalization.onnx")


OWN = {name: (hidden, None) for name, hidden in LAYERS.items()}
OWN |= {"embeddings": (EMBEDDINGS, None), "grids": (GRIDS, None)}
OWN |= {f"output_{name}": ([4], output) for name, output in OUTPUTS.items() if name != "custom"}


@pytest.mark.parametrize("name", OWN)
def test_our_own_file_gives_the_very_same_model(name, dtype, tmp_path):
    net, _, _ = problem(*OWN[name], dtype=dtype)
    net.to_onnx(tmp_path / "net.onnx", dtype=dtype)
    twin, net = fm.from_onnx(tmp_path / "net.onnx"), fm.MLP._of(folded(net._model))
    assert (twin.hidden, twin.output, bits(twin)) == (net.hidden, net.output, bits(net))


def without_notes(path):
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("name", LAYERS)
def test_our_own_graph_is_read_without_its_note(name, dtype, tmp_path):
    net, X, _ = problem(LAYERS[name], dtype=dtype)
    net.to_onnx(path := tmp_path / "net.onnx", dtype=dtype)
    assert_imported(fm.from_onnx(without_notes(path)), X, answers(net, X))


@pytest.mark.parametrize("output", [fm.Gaussian(), fm.Categorical(["b", "é", "a"])], ids=str)
def test_scaling_columns_and_labels_come_back(output, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "net.onnx"
    X = pd.DataFrame(rng.normal([1.7e9, 40, 0], [1e3, 9, 1], (90, 3)), columns=["t", "age", "z"])
    net = fm.MLP(3, [8], output, seed=0)
    net.fit(X, ["a", "b", "é"] * 30 if output.is_classifier else 1e3 * X["age"], epochs=2)
    net.to_onnx(path)
    assert (twin := fm.from_onnx(path)).columns == net.columns
    assert np.array_equal(twin.predict(X.iloc[:, ::-1]), net.predict(X))
    twin = fm.from_onnx(without_notes(path))
    assert twin.output == output
    assert_close(answers(twin, X), answers(net, X), "float32")


def test_a_graph_that_was_edited_is_believed_over_its_note(tmp_path):
    net, _, _ = problem(output=fm.Gaussian())
    net.to_onnx(path := tmp_path / "net.onnx")
    model = onnx.load(path)
    next(x for x in model.graph.node if x.op_type == "Relu").op_type = "Tanh"
    onnx.save(model, path)
    assert fm.from_onnx(path).hidden == (fm.Dense(9, "tanh"),)


@pytest.mark.parametrize("name", RELEASED)
def test_a_file_of_an_earlier_release_still_matches_its_note(name):
    assert isinstance(fm.from_onnx(EXPORTED / f"{name}.onnx").hidden[0], fm.CategoryEmbedding)


def exported(net, folder):
    net.to_onnx(folder / "net.onnx")
    return onnx.load(folder / "net.onnx")


def append_node(model, operator, *constants):
    """It goes before the graph's last node, which is an Identity."""
    graph, names = model.graph, [f"added{i}" for i in range(len(constants))]
    graph.initializer.extend(map(onnx.numpy_helper.from_array, map(np.float32, constants), names))
    node = onnx.helper.make_node(operator, [graph.node[-1].input[0], *names], ["edited"])
    graph.node[-1].input[0] = "edited"
    graph.node.insert(len(graph.node) - 1, node)
    return model


def test_a_far_clamp_that_was_added_is_kept_or_the_file_is_refused(tmp_path):
    net, X, _ = problem(output=fm.Gaussian())
    twin = fm.from_onnx(append_node(exported(net, tmp_path), "Clip", -1e9, 1e7))
    assert_close(twin.predict(1e12 * X), net.predict(1e12 * X).clip(-1e9, 1e7), "float32")
    net, _, _ = problem(EMBEDDINGS, fm.Gaussian())
    with pytest.raises(ValueError, match="Cannot convert"):
        fm.from_onnx(append_node(exported(net, tmp_path), "Min", 1e7))


def test_new_names_and_new_weights_do_not_void_the_note(tmp_path):
    net, X, _ = problem(EMBEDDINGS, fm.Huber())
    model = exported(net, tmp_path)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "price"
    bias = next(x for x in model.graph.initializer if x.name == "output.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(net.biases[-1] + 5, bias.name))
    twin = fm.from_onnx(model)
    assert twin.output == fm.Huber()
    assert_close(twin.predict(X), net.predict(X) + 5, "float32")


def test_a_fixed_output_stays_fixed_even_in_an_edited_file(tmp_path):
    net = fm.MLP(3, [fm.Dense(2, "tanh")], fm.Gaussian(2, fixed=True), seed=0)
    model = exported(net, tmp_path)
    twins = fm.from_onnx(model), fm.from_onnx(model, output=fm.Gaussian(2))
    for twin in (*twins, fm.from_onnx(append_node(model, "Mul", 3))):
        assert twin.hidden == net.hidden and twin.output.fixed


def test_tensors_may_lie_in_a_file_beside_it_but_nowhere_else(tmp_path):
    net, X, _ = problem([40])
    (folder := tmp_path / "inner").mkdir()
    net.to_onnx(path := folder / "net.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data")
    for given in (path, onnx.load(path)):
        assert_imported(fm.from_onnx(given), X, answers(net, X))
    with pytest.raises(ValueError, match="other files"):
        fm.from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "data").write_bytes((folder / "data").read_bytes())
    for key, value in (("location", "../data"), ("location", "lost"), ("length", str(2**40))):
        model = onnx.load(path, load_external_data=False)
        entries = (y for x in model.graph.initializer for y in x.external_data if y.key == key)
        next(entries).value = value
        (folder / "bad.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(fm.ModelFileError, match="bad.onnx"):
            fm.from_onnx(folder / "bad.onnx")


def written(folder, nodes, inputs="float[N, 2] x", outputs="float[N, 2] y", opset=18):
    weights = "w = Constant <value = float[2, 2] {1, 2, 3, 5}> ()"
    text = f"g ({inputs}) => ({outputs}) {{ {weights} {nodes} }}"
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 2]>'
    onnx.save(onnx.parser.parse_model(header + text), folder / "net.onnx")
    return folder / "net.onnx"


def test_a_single_row_several_inputs_and_dropout(tmp_path):
    assert (
        fm.from_onnx(written(tmp_path, "y = MatMul(x, w)", "float[2] x", "float[2] y")).inputs == 2
    )
    nodes = """x = Concat <axis = 1> (a, b)  rate = Constant <value = float {0.3}> ()
               kept = Dropout(x, rate)  y = MatMul(kept, w)"""
    net = fm.from_onnx(written(tmp_path, nodes, "float[N, 1] a, float[N, 1] b"))
    assert (net.columns, net.hidden) == (("a", "b"), (fm.Dropout(0.3),))
    assert net.predict([[1, 1]]).tolist() == [[4, 7]]


def test_weight_norm_and_linear_branches_become_one_matrix(tmp_path):
    nodes = """norms = ReduceL2 <axes = [0]> (w)  unit = Div(w, norms)  a = MatMul(x, unit)
               b = ReduceMean <axes = [1]> (x)  y = Concat <axis = 1> (a, b)"""
    net = fm.from_onnx(written(tmp_path, nodes, outputs="float[N, 3] y", opset=13))
    assert net.hidden == ()
    wanted = [[1 / 10**0.5, 2 / 29**0.5, 0.5], [3 / 10**0.5, 5 / 29**0.5, 0.5]]
    assert_close(net.weights[0], wanted, "float32")


def test_a_small_file_cannot_ask_for_a_large_matrix_of_sums(tmp_path):
    nodes = "axis = Constant <value = int64 {1}> ()  y = CumSum(x, axis)"
    with pytest.raises(ValueError, match=r"over 4,\d+,\d+ weights"):
        fm.from_onnx(written(tmp_path, nodes, "float[N, 30000] x"))


BIG = "big = Constant <value = int64[2] {%d, %d}> ()"
REFUSED = [
    ("HardSwish", "h = MatMul(x, w)  y = HardSwish(h)"),
    ("Imputer", "h = ai.onnx.ml.Imputer <imputed_value_floats = [0.0]> (x)  y = MatMul(h, w)"),
    ("IsNaN", "gap = IsNaN(x)  zero = Constant <value = float {0}> ()  y = Where(gap, zero, x)"),
    ("RandomNormalLike.*random", "noise = RandomNormalLike(x)  y = Add(x, noise)"),
    ("Softmax", "y = Softmax <axis = 0> (x)"),
    ("Cast.*loses digits", "h = Cast <to = 10> (x)  y = Cast <to = 1> (h)"),
    ("Relu.*not well formed", "y = Relu(nothing)"),
    (
        "ConstantOfShape.*proportion",
        BIG % (2**20, 2**20) + "h = ConstantOfShape(big)  y = Add(x, h)",
    ),
    ("Expand.*proportion", BIG % (2**28, 2) + "m = ReduceMean(x)  y = Expand(m, big)"),
    ("Pad.*proportion", "p = Constant <value = int64[4] {0, 0, 0, 999999999}> ()  y = Pad(x, p)"),
    (
        "Range.*proportion",
        "a = Constant <value_float = 1.0> ()  b = Constant <value_float = 1e10> ()"
        "h = Range(a, b, a)  y = Add(x, h)",
    ),
    (
        "Range.*proportion",
        "a = Constant <value = double {1e17}> ()  b = Constant <value = double {1.000000001e17}> ()"
        "c = Constant <value = double {1}> ()  h = Range(a, b, c)  y = Add(x, h)",
    ),
    (
        "Pad.*proportion",
        "p = Constant <value = int64[4] {0, 99999999, 0, -99999999}> ()  y = Pad(x, p)",
    ),
    (
        "Expand.*proportion",
        BIG % (0, 1) + "e = ConstantOfShape(big)  s = Constant <value = int64[1] {99999999}> ()"
        "h = Expand(e, s)  t = ReduceSum(h)  y = Add(x, t)",
    ),
    ("differs from its source", "n = Size(x)  f = Cast <to = 1> (n)  y = Div(x, f)"),
    ("rounded, or compared", "h = MatMul(x, w)  y = Round(h)"),
    ("last of equal", "h = Relu(x)  y = ArgMax <axis = 1, select_last_index = 1> (h)"),
    (
        "Add.*proportion",
        BIG % (10**5, 1)
        + "a = ConstantOfShape(big)  b = Transpose(a)  h = Add(a, b)  y = Add(x, h)",
    ),
]


@pytest.mark.parametrize(("cause", "nodes"), REFUSED, ids=[x for x, _ in REFUSED])
def test_what_cannot_be_converted_is_refused_by_name_before_it_is_allocated(cause, nodes, tmp_path):
    fm.from_onnx(written(tmp_path, "y = MatMul(x, w)"))
    path = written(tmp_path, nodes)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            fm.from_onnx(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("cause", "inputs"),
    [
        ("'x'.*proportion", "float[N, 2000000000] x"),
        ("'x'.*proportion", "float[2000000000, 2] x"),
        ("'x'.*fixed size", "float[N, M] x"),
        ("'x'.*text", "string[N, 2] x"),
        ("'x'.*proportion", "float[N, 500000] x"),
        (r"over 4,\d+,\d+ weights", "float[N, 5000] x"),
    ],
)
def test_an_input_that_cannot_be_is_refused(cause, inputs, tmp_path):
    with pytest.raises(ValueError, match=cause):
        fm.from_onnx(written(tmp_path, "y = Relu(x)", inputs))


def test_a_second_head_is_not_dropped(tmp_path):
    nodes, outputs = "h = MatMul(x, w)  y = Softmax(h)  z = Tanh(h)", "float[N, 2] y, float[N, 2] "
    assert fm.from_onnx(written(tmp_path, nodes, outputs=outputs + "h")).output.is_classifier
    net = fm.from_onnx(written(tmp_path, nodes, outputs=outputs + "z"))
    assert [*map(type, net.output.values())] == [fm.Categorical, fm.Gaussian]
    assert_close(net.predict([[0.1, 0]])["z"], np.tanh([[0.1, 0.2]]), "float32")


def test_a_label_must_be_the_likeliest_on_every_row(tmp_path):
    outputs = "float[N, 2] y, int64[N, 1] z"
    start = "h = MatMul(x, w)  y = Softmax(h)  far = Constant <value = float {1e9}> ()"
    net = fm.from_onnx(written(tmp_path, start + "z = ArgMax <axis = 1> (h)", outputs=outputs))
    assert net.output == fm.Categorical(2)
    for wrong in ("c = Min(h, far)", "c = Neg(h)"):
        path = written(tmp_path, f"{start} {wrong}  z = ArgMax <axis = 1> (c)", outputs=outputs)
        with pytest.raises(ValueError, match="'z'.*not the likeliest"):
            fm.from_onnx(path)


def test_probabilities_that_were_edited_are_not_taken_for_logits(tmp_path):
    nodes = """h = MatMul(x, w)  p = Softmax(h)  half = Constant <value = float {0.5}> ()
               y = Mul(p, half)  z = ArgMax <axis = 1> (p)"""
    with pytest.raises(ValueError, match="changed after the softmax"):
        fm.from_onnx(written(tmp_path, nodes, outputs="float[N, 2] y, int64[N, 1] z"))


def test_three_heads_are_not_taken_for_a_policy(tmp_path):
    nodes = (
        "y = MatMul(x, w)  u = Constant <value = float[2] {1, 2}> ()  v = MatMul(x, u)  z = Exp(v)"
    )
    net = fm.from_onnx(written(tmp_path, nodes, outputs="float[N, 2] y, float[N] v, float[N] z"))
    assert [*net.output] == ["y", "v", "z"]


def test_arithmetic_that_rounds_whole_numbers_is_refused(tmp_path):
    nodes = "m = ReduceMean <axes = [1]> (x)  y = Cast <to = 1> (m)"
    with pytest.raises(ValueError, match="ReduceMean.*whole numbers"):
        fm.from_onnx(written(tmp_path, nodes, "int64[N, 2] x", opset=13))


def test_a_damaged_file_is_read_or_refused(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "net.onnx"
    whole = np.fromfile(EXPORTED / "script_11-batch_norms.onnx", np.uint8)
    for data in (whole[:0], whole[:500], whole[::-1]):
        data.tofile(path)
        with pytest.raises(fm.ModelFileError, match="net.onnx"):
            fm.from_onnx(path)
    refusals = 0
    for _ in range(150):
        data = whole.copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        data.tofile(path)
        try:
            assert fm.from_onnx(path).inputs == 6
        except ValueError:
            refusals += 1
    assert 0 < refusals < 150
