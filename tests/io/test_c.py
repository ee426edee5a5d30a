"""Generated C, compiled and called."""

import ctypes
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, LAYERS, MORE_OUTPUTS, OUTPUTS, answers, assert_close, problem
from fusemlp import activations

pytestmark = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("cc"), reason="It needs a POSIX C compiler."
)

WARNINGS = """
    -Werror -Wall -Wextra -pedantic -Wshadow -Wconversion -Wdouble-promotion -Wfloat-equal
    -Wcast-qual -Wundef -Wvla -Wmissing-declarations
""".split()  # noqa: SIM905
# The compiler splits AVX-512's vectors into those that the processor has.
AS_FOR_AVX512 = "-O1 -D__AVX512F__"
FAST_MATH = [
    "gcc -Ofast",
    "clang -Ofast -march=native",
    "clang -O2 -ffast-math",
    "gcc -O3 -ffast-math -march=native",
]
CORTEX_M = ["arm-none-eabi-gcc", "-std=c99", "-mthumb", "-Os"]
COMPILERS = {
    "gcc": ["gcc", "-std=c99", "-O3"],
    "g++": ["g++", "-x", "c++", "-std=c++11", "-O2", "-ffast-math"],
    "clang": ["clang", "-std=c99", "-O2"],
    "clang++": ["clang++", "-x", "c++", "-std=c++20"],
    "avr-gcc": ["avr-gcc", "-std=c99", "-mmcu=atmega1284p", "-Os"],
    "avr-g++": ["avr-g++", "-x", "c++", "-std=c++11", "-mmcu=atmega2560", "-Os"],
    "cortex-m0": [*CORTEX_M, "-mcpu=cortex-m0"],
    "cortex-m4": [*CORTEX_M, "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
}
EVERYTHING = [
    *EMBEDDINGS[:-1],
    GRIDS[2],
    150,
    fm.Dense(3, "identity"),
    *map(fm.Activation, activations.NAMES),
    fm.Residual([fm.LayerNorm(), fm.Dropout(0.1, rescale=False), fm.Maxout(3)]),
]


class Compiled:
    def __init__(self, net, folder, flags=("-O1",), name="model", cc="cc", without="", **settings):
        """`without` starts the lines that are left out of the source."""
        if not shutil.which(cc):
            pytest.skip(f"It needs {cc}.")
        net.to_c(source := folder / f"{name}.c", name, **settings)
        if without:
            source.write_text(re.sub(f"{without}.*", "", source.read_text()))
        unit, library = source.with_suffix(".o"), source.with_suffix(".so")
        command = [cc, "-std=c99", *WARNINGS, *flags, "-fPIC", "-c", source, "-o", unit]
        subprocess.run(command, check=True)
        # Linking with -ffast-math would change the floating-point mode of this process.
        subprocess.run([cc, "-shared", unit, "-lm", "-o", library], check=True)
        self.library, self.name = ctypes.CDLL(str(library)), name
        takes_doubles = "const double *row" in source.with_suffix(".h").read_text()
        self.dtype = np.dtype(np.float64 if takes_doubles else np.float32)

    def call(self, function, X, *like):
        """Fills an array like each of `like`, row by row. Also gives what is returned."""
        arrays = [np.ascontiguousarray(X, self.dtype)]
        arrays += [np.full(x.shape, np.nan, self.dtype) for x in like]
        function = getattr(self.library, f"{self.name}_{function}")
        rows = [[x[i : i + 1].ctypes for x in arrays] for i in range(len(X))]
        return [*arrays[1:], [function(*pointers) for pointers in rows]]

    def strings(self, name, count):
        found = (ctypes.c_char_p * count).in_dll(self.library, f"{self.name}_{name}")
        return [x.decode() for x in found]

    def copied(self, name, place):
        text = ctypes.create_string_buffer(b"?" * 99)
        getattr(self.library, f"{self.name}_copy_{name}")(place, text)
        return text.value.decode()


def assert_agrees(net, X, code, slack=1):
    wanted, slopes = answers(net, X), net.jacobian(X)
    assert_close(code.call("predict", X, wanted)[0], wanted, net.dtype, slack)
    result, jacobian, _ = code.call("jacobian", X, wanted, slopes)
    assert_close(result, wanted, net.dtype, slack)
    assert_close(jacobian, slopes, net.dtype, slack)


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_predicts_and_has_its_jacobian(name, dtype, tmp_path):
    # With more outputs than inputs the derivatives go forwards, and otherwise backwards.
    net, X, _ = problem(LAYERS[name], fm.Gaussian(13 if dtype == "float64" else 3), dtype=dtype)
    assert_agrees(net, X, Compiled(net, tmp_path, jacobian=True))


@pytest.mark.parametrize("outputs", [2, 12])
@pytest.mark.parametrize("hidden", [EMBEDDINGS, GRIDS], ids=["embeddings", "grids"])
def test_embeddings_take_codes_and_anything_else(hidden, outputs, dtype, tmp_path):
    net, X, _ = problem(hidden, fm.Gaussian(outputs), dtype=dtype)
    X[5:, -3:] = np.random.default_rng(0).integers(-1, 5, (len(X) - 5, 3))
    X[0, -2] = 1e30 if hidden is EMBEDDINGS else 0
    assert_agrees(net, X, Compiled(net, tmp_path, jacobian=True))


@pytest.mark.parametrize("name", OUTPUTS | MORE_OUTPUTS)
def test_every_output_gives_its_prediction_and_its_distribution(name, tmp_path):
    output = (OUTPUTS | MORE_OUTPUTS)[name]
    _, X, y = problem(output=output, inputs=4)
    X, y = 900 + 70 * X, 50 + 9 * y if output.location_outputs else y
    net = fm.MLP(4, [fm.Dense(9, "tanh")], output, seed=0)
    net.fit(X, y, epochs=2)
    assert "scaling.input_scale" in net.state_dict()
    assert_agrees(net, X, code := Compiled(net, tmp_path, jacobian=True))
    if isinstance(output, fm.Categorical):
        assert code.call("classify", X)[0] == net.predict(X).tolist()
    if isinstance(output, fm.Mixture) or getattr(output, "learn_scale", False):
        wanted = [*net.predict_distribution(X).parameters.values()]
        for found, parameter in zip(code.call("distribution", X, *wanted), wanted, strict=False):
            assert_close(found, parameter, "float32")


@pytest.mark.parametrize("flags", ["-O0", "-O3 -march=native", "-Ofast", AS_FOR_AVX512])
@pytest.mark.parametrize(
    "widths", [(1, 1, 1), (70, 105, 15), (300, 200, 33), (2, 64, 168)], ids=str
)
def test_products_of_any_shape_agree(widths, flags, dtype, tmp_path):
    inputs, units, outputs = widths
    hidden = [units, fm.LayerNorm(), fm.Dense(units, "gelu")]
    net, X, _ = problem(hidden, fm.Gaussian(outputs), 5, inputs, density=0.6, dtype=dtype)
    assert_agrees(net, X, Compiled(net, tmp_path, flags.split(), jacobian=True))


def activation_alone(name, dtype):
    """A network that only applies it, and rows from the corners to the largest numbers."""
    net = fm.MLP(8, [fm.Activation(name)], fm.Gaussian(8, init=np.eye(8), bias=False), dtype=dtype)
    far = np.geomspace(1e12, 1e38, 20)
    edges = [0, 1, *np.linspace(86, 90, 9), 100, *np.linspace(707, 711, 9), 1000]
    sizes = np.concatenate([edges, np.geomspace(1e-12, 1e12, 150), np.linspace(0, 30, 152), far])
    return net, np.stack([sizes, -sizes], axis=1).astype(dtype).reshape(-1, 8)


def assert_activation_agrees(net, X, code):
    step = 2e-6 if net.dtype == "float32" else 1e-14
    result, jacobian, _ = code.call("jacobian", X, X, slopes := net.jacobian(X))
    for found in (result, code.call("predict", X, X)[0]):
        np.testing.assert_allclose(found, net.predict(X), rtol=step, atol=step, equal_nan=False)
    np.testing.assert_allclose(jacobian, slopes, rtol=step, atol=4 * step, equal_nan=False)


@pytest.mark.parametrize("name", activations.NAMES)
def test_activations_are_exact_at_corners_and_far_out_and_pass_a_nan_on(name, dtype, tmp_path):
    net, X = activation_alone(name, dtype)
    assert_activation_agrees(net, X, code := Compiled(net, tmp_path, ["-O3"], jacobian=True))
    assert np.isnan(code.call("predict", [[np.nan] + [0] * 7], X[:1])[0][0, 0])


@pytest.mark.parametrize("name", activations.NAMES)
def test_activations_stay_exact_under_fast_math(name, dtype, tmp_path):
    """The commands take turns, so that each activation meets both compilers."""
    net, X = activation_alone(name, dtype)
    cc, *flags = FAST_MATH[(activations.NAMES.index(name) + 2 * (dtype == "float32")) % 4].split()
    assert_activation_agrees(net, X, Compiled(net, tmp_path, flags, cc=cc, jacobian=True))


@pytest.mark.parametrize(
    ("command", "without"),
    [*((x, "") for x in FAST_MATH), *((x, "#pragma float_control") for x in FAST_MATH[1:3])],
)
def test_saturated_units_survive_fast_math(command, without, tmp_path):
    """Clang ignores float_control on some processors."""
    hidden = [fm.Residual([fm.Activation(x)]) for x in ("sigmoid", "silu", "softplus", "mish")]
    net = fm.MLP(8, hidden, fm.Bernoulli(8, init=np.eye(8)), seed=0)
    X = np.random.default_rng(0).choice([-1e30, -1e4, -100, -88.5, -1, 0.5, 100, 1e30], (30, 8))
    cc, *flags = command.split()
    assert_agrees(net, X, Compiled(net, tmp_path, flags, cc=cc, without=without, jacobian=True))


@pytest.mark.parametrize("command", ["cc -O1", *FAST_MATH[:2]])
def test_layer_norm_takes_numbers_whose_squares_overflow(command, dtype, tmp_path):
    net, X, _ = problem([fm.LayerNorm()], fm.Gaussian(3), dtype=dtype)
    cc, *flags = command.split()
    code = Compiled(net, tmp_path, flags, cc=cc, jacobian=True)
    sizes = np.geomspace(1e10, np.finfo(dtype).max / 1e3, len(X))[:, None]
    wanted = net.predict(X.astype(dtype) * 1e10)
    result, jacobian, _ = code.call("jacobian", X * sizes, wanted, net.jacobian(X))
    assert_close(result, wanted, dtype)
    assert abs(jacobian).max() < 1e-8


@pytest.mark.parametrize("command", FAST_MATH[:2])
def test_a_nan_is_an_unknown_code_under_fast_math(command, tmp_path):
    net, X, _ = problem([EMBEDDINGS[0], 9], rows=3)
    X[:, -3:] = -1
    wanted, X[:, -2] = net.predict_proba(X), np.nan
    cc, *flags = command.split()
    found = Compiled(net, tmp_path, flags, cc=cc).call("predict", X, wanted)[0]
    assert_close(found, wanted, "float32")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_it_compiles_without_a_warning(compiler, dtype, tmp_path):
    command = COMPILERS[compiler]
    if not shutil.which(command[0]):
        pytest.skip(f"It needs {command[0]}.")
    for output in (fm.Categorical(["é", "b"]), OUTPUTS["mixture"]):
        hidden = EVERYTHING if output.is_classifier else []
        problem(hidden, output, dtype=dtype)[0].to_c(tmp_path / "model.c", jacobian=True)
        (tmp_path / "user.c").write_text('#include "model.h"\n#include "model.h"\n')
        subprocess.run([*command, *WARNINGS, "-c", "model.c", "user.c"], cwd=tmp_path, check=True)


@pytest.mark.skipif(not shutil.which(CORTEX_M[0]), reason="It needs the Cortex-M compiler.")
def test_firmware_gets_no_writable_data_no_doubles_and_no_library_but_maths(tmp_path):
    problem(EVERYTHING)[0].to_c(tmp_path / "model.c", jacobian=True)
    subprocess.run([*COMPILERS["cortex-m4"], "-c", "model.c"], cwd=tmp_path, check=True)
    listing = subprocess.check_output(["arm-none-eabi-nm", "model.o"], cwd=tmp_path, text=True)
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtRrU")
    # Compilers write the last two for plain loops, even where there is no C library.
    allowed = {"sinf", "cosf", "sqrtf", "floorf", "memset", "memcpy"}
    assert {name for kind, name in symbols if kind == "U"} <= allowed


def test_threads_get_the_same_answers(tmp_path):
    net, X, _ = problem([200, 200], rows=500)
    code, wanted = Compiled(net, tmp_path), net.predict_proba(X)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: code.call("predict", X, wanted)[0], range(8)):
            assert_close(found, wanted, "float32")


def test_labels_and_names_stay_text(tmp_path):
    texts = [
        '"; int x = 1; //',
        "*/ #line",
        "a\\",
        "??/",
        "new\nline\r",
        "é猫1",
        "$H {0} %s v0",
        "",
    ]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 8)), columns=texts)
    net = fm.MLP(8, [4], fm.Categorical(texts), seed=0)
    net.fit(X, texts * 5, epochs=1)
    code = Compiled(net, tmp_path, name="Pets_2")
    assert code.strings("labels", 8) == code.strings("columns", 8) == texts
    for name in ("label", "column"):
        assert [code.copied(name, place) for place in range(-1, 9)] == ["", *texts, ""]
    assert [texts[x] for x in code.call("classify", X)[0]] == net.predict(X).tolist()
    assert code.call("classify", [[np.nan] * 8]) == [[-1]]
    net.to_c(tmp_path / "*\\\n#line.c")
    assert all("#line" not in x.read_text("ascii") for x in tmp_path.glob("*.[ch]"))


def test_two_models_share_one_unit(tmp_path):
    for name in ("first", "second"):
        problem([fm.Dense(5, "tanh")])[0].to_c(tmp_path / f"{name}.c", name=name)
    includes = [f'#include "{x}.{y}"\n' for y in "hc" for x in ("first", "second")]
    (tmp_path / "both.c").write_text("".join(includes))
    subprocess.run(["cc", "-std=c99", *WARNINGS, "-c", "both.c"], cwd=tmp_path, check=True)


def test_the_stack_does_not_grow_with_depth(tmp_path):
    sizes = []
    for depth in (3, 30):
        fm.MLP(64, [64] * depth, fm.Gaussian()).to_c(tmp_path / "model.c")
        sizes.append(re.findall(r"([\d,]+)\s+bytes", (tmp_path / "model.h").read_text()))
    assert sizes[0] == sizes[1] != []


def fitted_with(column, target, output=None):
    """A float32 network, whose second column and whose target have that mean and deviation."""
    rng = np.random.default_rng(0)
    unit = rng.normal(size=(200, 3))
    X, y = unit * [1, column[1], 1] + [0, column[0], 0], target[0] + target[1] * unit[:, 1]
    net = fm.MLP(3, [fm.Dense(8, "tanh")], output or fm.Gaussian(learn_scale=True), seed=0)
    net.fit(X, y > 0 if net.output.is_classifier else y, epochs=3)
    return net, X


TIME, PLAIN = (1.7e9, 100), (0, 1)


@pytest.mark.parametrize("command", FAST_MATH[:2])
@pytest.mark.parametrize(("column", "target"), [(TIME, PLAIN), (PLAIN, TIME)], ids=["X", "y"])
def test_a_time_gets_doubles_around_layers_of_floats(column, target, command, tmp_path):
    net, X = fitted_with(column, target)
    cc, *flags = command.split()
    code, wanted = Compiled(net, tmp_path, flags, cc=cc, jacobian=True), net.predict(X)
    assert "float model_hidden_0_weight" in (tmp_path / "model.c").read_text()
    result, jacobian, _ = code.call("jacobian", X, wanted, slopes := net.jacobian(X))
    location, scale, _ = code.call("distribution", X, wanted, wanted)
    for found in (code.call("predict", X, wanted)[0], result, location):
        assert_close(found - target[0], wanted - target[0], "float32")
    assert_close(scale, net.predict_distribution(X).parameters["scale"], "float32")
    assert_close(jacobian, slopes, "float32")


@pytest.mark.parametrize("output", [fm.Categorical(2), fm.Quantile([0.1, 0.3, 0.5, 0.9])])
def test_other_outputs_take_a_time(output, tmp_path):
    net, X = fitted_with(TIME, PLAIN, output)
    assert_agrees(net, X, Compiled(net, tmp_path, jacobian=True))


def test_a_column_beyond_the_range_of_a_float_gets_doubles_throughout(tmp_path):
    net, X = fitted_with((0, 1e-50), PLAIN)
    code, wanted = Compiled(net, tmp_path, jacobian=True), net.predict(X)
    result, jacobian, _ = code.call("jacobian", X, wanted, X)
    assert_close(result, wanted, "float32")
    step = np.array([0, 1e-52, 0])
    rise = net.predict(X + step) - net.predict(X - step)
    np.testing.assert_allclose(jacobian[:, 1] * 2e-52, rise, atol=1e-5)


def test_floats_for_a_time_can_be_asked_for_and_get_a_warning(tmp_path):
    net, X = fitted_with(TIME, PLAIN)
    with pytest.warns(UserWarning, match="column 1 of X.*Leave dtype out"):
        single = Compiled(net, tmp_path, name="single", dtype="float32")
    for code, rows in ((single, X.astype("f4")), (Compiled(net, tmp_path, dtype="float64"), X)):
        assert code.dtype == rows.dtype
        assert_close(code.call("predict", rows, X[:, 0])[0], net.predict(rows), "float32")


@pytest.mark.parametrize("name", ["", "2a", "a b", "a;", "é", "_a", "a__b", "a\n", "a" * 99, None])
def test_a_name_that_is_not_an_identifier_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="C identifier"):
        problem()[0].to_c(tmp_path / "model.c", name=name)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_written_is_refused_and_leaves_no_file(tmp_path):
    ruined, path = problem()[0], tmp_path / "model.c"
    ruined.weights[0][0, 0] = np.nan
    for net, to, cause in [
        (ruined, path, "hidden.0.weight.*not finite"),
        (problem()[0], tmp_path / "model.h", "names the source"),
        (fm.MLP(1, [], fm.Categorical(["a", "b\0"])), path, "zero byte"),
        (fm.MLP(1, [300_000], fm.Gaussian()), path, "stack"),
        (fm.MLP(4096, [], fm.Gaussian(4096, init=0.0)), path, "at most 16,777,216"),
    ]:
        with pytest.raises(ValueError, match=cause):
            net.to_c(to)
    assert not list(tmp_path.iterdir())
