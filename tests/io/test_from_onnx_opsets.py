"""The importer gives each operator the meaning that ONNX Runtime does, at every opset."""

import numpy as np
import pytest

import fusemlp as fm
from fusemlp._io.importers import onnx_nodes, onnx_operators

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

OLDEST, NEWEST = 7, 23  # ONNX Runtime runs nothing older
X = np.float32(3 * np.random.default_rng(0).normal(size=(2, 3, 4)))
VALUES = {
    "x": X,
    "thin": X[:, :1, :1],
    "flat": X[:, 0],
    "positive": abs(X) + 0.5,
    "far": X * 300,
    "mask": X > 0,
    "other_mask": X > 1,
    "row": X[0, 0],
    "matrix": X[0],
    "channels": abs(X[0, :, 0]),
    "column": X[0, :, :1],
    "plane": abs(X[1]),
    "low": np.float32(-1),
    "high": np.float32(2),
    "whole": np.int64([7, -7, 5]),
    "divisors": np.int64([2, 2, -3]),
    **{name: np.int64(x) for name, x in {"one": 1, "first": [1], "last": [-1], "two": [2]}.items()},
    "ends": np.int64([-1, 0]),
    "sizes": np.int64([1, 3]),
    "shape": np.int64([0, -1]),
    "whole_shape": np.int64([2, 3, 4]),
    "pads": np.int64([0, 1, 2, 0, 0, 1]),
    "places": np.int64([[0, 1], [1, -1]]),
}
UNARY = """
    Abs ArgMax Celu Clip Cos Dropout Elu Erf Exp Flatten Floor Gelu GlobalAveragePool HardSigmoid
    HardSwish Identity IsNaN LeakyRelu LogSoftmax Mish Neg Reciprocal Relu Round Selu Shape Sigmoid
    Sign Sin Size Softmax Softplus Tanh ThresholdedRelu Transpose
"""
BINARY = "Add Div Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub Sum PRelu Equal"
REDUCTIONS = [x for x in onnx_nodes._STANDARD if x.startswith("Reduce")]
# Each is tried at every opset at which it is a valid node.
NODES = [
    *(f"{x}(x)" for x in UNARY.split()),
    *(f"{x}(x, row)" for x in BINARY.split()),
    *(f"{x}(far)" for x in ("Softplus", "Sigmoid", "Mish", "LogSoftmax", "Softmax")),
    *(f"{x} <axis = {y}> (x)" for x in ("Softmax", "LogSoftmax", "Flatten") for y in (0, 1, -1)),
    *(f"{x} <alpha = 0.3> (x)" for x in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu")),
    *(x + y for x in REDUCTIONS for y in ("(x)", " <axes = [1]> (x)", " <keepdims = 0> (x, ends)")),
    *("Log(positive)", "Sqrt(positive)", "Pow(positive, row)", "Pow(x, two)", "Not(mask)"),
    *("And(mask, other_mask)", "Or(mask, other_mask)", "Where(mask, x, row)", "PRelu(x, column)"),
    *("Div(whole, divisors)", "Mod(whole, divisors)", "Mod <fmod = 1> (x, row)"),
    *(
        "Clip <min = -1.0> (x)",
        "Clip <min = -1.0, max = 2.0> (x)",
        "Clip(x, low)",
        "Clip(x, , high)",
    ),
    *("Clip(x, low, high)", "Clip(x, high, low)", 'Gelu <approximate = "tanh"> (x)'),
    *("ArgMax <axis = -1, keepdims = 0> (x)", "Cast <to = 7> (x)", "CastLike(x, whole)"),
    *(
        "Concat <axis = 1> (x, positive)",
        "Gather <axis = 2> (x, ends)",
        "Expand(thin, whole_shape)",
    ),
    *("CumSum(x, one)", "CumSum <exclusive = 1, reverse = 1> (x, one)", "MatMul(x, row)"),
    "Gemm <transB = 1, alpha = 2.0, beta = 0.5> (flat, matrix, channels)",
    *("Reshape(x, shape)", "Shape <start = 1> (x)", "Transpose <perm = [0, 2, 1]> (x)"),
    *("Squeeze(thin)", "Squeeze <axes = [1, 2]> (thin)", "Squeeze <axes = [-1, 1]> (thin)"),
    *("Squeeze(thin, last)", "Unsqueeze <axes = [3, 1]> (x)", "Unsqueeze <axes = [-1, -2]> (x)"),
    *("Unsqueeze(x, ends)", "Slice <starts = [1], ends = [-1], axes = [2]> (x)"),
    *("Slice(x, first, last, two)", "Slice(x, last, first, two, last)", "Range(low, high, high)"),
    *("Pad <pads = [0, 1, 2, 0, 0, 1], value = 2.0> (x)", "Pad(x, pads, high)", "Pad(x, pads)"),
    *('Pad <mode = "reflect"> (x, pads)', "Pad(x, sizes, , last)", "ScatterND(x, places, flat)"),
    *(
        "Split <axis = 2> (x)",
        "Split <axis = 2, split = [1, 3]> (x)",
        "Split <axis = 2> (x, sizes)",
    ),
    *("Split <axis = 1, num_outputs = 2> (x)", "ReduceSum <noop_with_empty_axes = 1> (x)"),
    "BatchNormalization <epsilon = 0.1> (x, channels, channels, channels, channels)",
    "BatchNormalization <spatial = 0> (x, plane, plane, plane, plane)",
    "InstanceNormalization <epsilon = 0.1> (x, channels, channels)",
    *("LayerNormalization(x, row)", "LayerNormalization <axis = 1> (x, plane, matrix)"),
    *("RMSNormalization(x, row)", "RMSNormalization <axis = 1, epsilon = 0.1> (x, plane)"),
    *("ConstantOfShape(sizes)", "Constant <value_floats = [1.0, 2.0]> ()"),
]


def parsed(text):
    return onnx.parser.parse_node(("y, z = " if text.startswith("Split") else "y = ") + text)


def run_by_runtime(node, given, opset):
    """Its results, or None if the node is not valid at that opset."""
    helper, options = onnx.helper, onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in given.items()]
    outputs = [*map(helper.make_empty_tensor_value_info, node.output)]
    graph = helper.make_graph([node], "g", [], outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = 8, {"": opset}
    try:
        onnx.checker.check_node(node, context)
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})
    except Exception:
        return None


def opsets_of(operator):
    """Each one at which the operator changed, and the one before."""
    schemas = onnx.defs.get_all_schemas_with_history()
    changes = {x.since_version for x in schemas if x.name == operator and not x.domain}
    return sorted(
        {min(max(x - y, OLDEST), NEWEST) for x in changes for y in (0, 1)} - {min(changes) - 1}
    )


@pytest.mark.parametrize("text", NODES)
def test_a_node_means_what_it_does_to_onnx_runtime(text):
    node, compared = parsed(text), 0
    if not onnx.defs.has(node.op_type):
        pytest.skip("This version of onnx lacks the operator.")
    given = {x: np.asarray(VALUES[x]) for x in node.input if x}
    for opset in opsets_of(node.op_type):
        if (wanted := run_by_runtime(node, given, opset)) is not None:
            tracer = onnx_nodes.OnnxTracer(onnx, opset, 0, 2)
            tracer.values = {name: onnx_nodes.in_float64(x) for name, x in given.items()}
            tracer.add(node)
            for name, values in zip(node.output, wanted, strict=True):
                assert tracer.values[name].shape == values.shape, f"opset {opset}"
                assert np.allclose(tracer.values[name], values, 1e-4, 1e-5), f"opset {opset}"
            compared += 1
    assert compared


def test_every_standard_operator_is_compared():
    known = {*onnx_nodes._STANDARD, *onnx_operators.OWN_KERNELS} - {
        parsed(x).op_type for x in NODES
    }
    assert known == {"Binarizer", "Erfc", "Scaler", "Swish", "ZipMap"}


def model_of(nodes, opset):
    header = f'<ir_version: 3, opset_import: ["" : {opset}]>'
    weights = "w = Constant <value = float[2, 3] {1, 2, 3, -4, 5, 0}> ()  h = MatMul(x, w)"
    text = f"g (float[N, 1, 2] x) => (float[N, 1, 3] y) {{ {weights} {nodes} }}"
    return onnx.parser.parse_model(header + text)


def test_softmax_spans_the_later_axes_only_before_opset_13():
    net = fm.from_onnx(model_of("y = Softmax <axis = 1> (h)", 11))
    assert np.allclose(net.predict_proba([[1, 0]]), np.exp([1, 2, 3]) / np.exp([1, 2, 3]).sum())
    assert (fm.from_onnx(model_of("y = Softmax <axis = 1> (h)", 13)).predict([[1, 0]]) == 1).all()


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Dropout <ratio = 0.1> (h)", "training mode"),
        ("y = Add <broadcast = 1, axis = 0> (h, h)", "broadcasts along an axis"),
    ],
)
def test_what_only_the_oldest_opsets_mean_is_refused(nodes, cause):
    with pytest.raises(ValueError, match=cause):
        fm.from_onnx(model_of(nodes, 6))
