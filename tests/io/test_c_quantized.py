"""Generated C for quantized models: on this processor, on emulated Arm, and on simulated AVR."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import test_c_avr as avr
from test_c import COMPILERS, FAST_MATH, WARNINGS, Compiled, pytestmark  # noqa: F401

import fusemlp as fm
from cases import (
    EMBEDDINGS,
    GRIDS,
    LAYERS,
    OUTPUTS,
    answers,
    assert_close,
    problem,
    with_unit_inputs,
)
from fusemlp._engine import Layout, Model, QuantizedWeights
from fusemlp._io.c import export_c

M4 = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
BOARD = "qemu-system-arm -nographic -monitor none -serial none -semihosting -M {} -kernel"
ARM = {
    "m4": (f"{M4} -O2", BOARD.format("mps2-an386")),
    "m4_unoptimised": (f"{M4} -O0", BOARD.format("mps2-an386")),
    "m4_fewer_registers": (
        f"{M4} -O3 -fno-omit-frame-pointer -ffixed-r9",
        BOARD.format("mps2-an386"),
    ),
    "m0": ("-mcpu=cortex-m0 -Os", BOARD.format("microbit")),
    "neon": ("-mcpu=cortex-a7 -mfloat-abi=hard -O2", "qemu-arm -cpu cortex-a7"),
}
UNDEFINED = "-fsanitize=undefined,float-cast-overflow -fsanitize-undefined-trap-on-error"
HOST = {
    "sse2": "gcc -O2",
    "native": "gcc -O3 -march=native",
    "no_avx512": "clang -O2 -march=native -U__AVX512BW__",
    "plain": f"gcc -O1 -U__SSE2__ -U__ARM_NEON {UNDEFINED}",
}


def on_host(net, X, folder, command="cc -O1", **settings):
    cc, *flags = command.split()
    code = Compiled(net, folder, flags, cc=cc, **settings)
    return code.call("predict", X, answers(net, X[:1]).repeat(len(X), axis=0))[0]


def on_arm(net, X, folder, flags, emulator):
    if not all(map(shutil.which, tools := ["arm-none-eabi-gcc", emulator.split()[0]])):
        pytest.skip(f"It needs {' and '.join(tools)}.")
    net.to_c(folder / "model.c")
    X.tofile(folder / "rows")
    cc = ["arm-none-eabi-gcc", "-std=c99", "-mthumb", *flags.split()]
    # A board starts from the vectors at address 0, where Linux lets no program be.
    places = ["-Wl,--section-start=.vectors=0,-Ttext=0x100"] if "-kernel" in emulator else []
    driver = Path(__file__).with_name("arm_driver.c")
    for command in (
        [*cc, *WARNINGS, "-c", "model.c"],
        [*cc, "-nostdlib", *places, "-I.", "model.o", driver, "-lgcc"],
        [*emulator.split(), "a.out"],
    ):
        subprocess.run(command, cwd=folder, check=True, timeout=120)
    return np.fromfile(folder / "results", np.float32).reshape(len(X), -1)


def on_avr(net, X, folder, chip=avr.UNO, command=avr.C):
    if not all(map(shutil.which, ["avr-gcc", "simavr"])):
        pytest.skip("It needs avr-gcc and simavr.")
    data = avr.printed(net, X, folder, chip=chip, command=command)
    return np.frombuffer(data, "<f4").reshape(len(X), -1)


class Chain:
    """Quantized layers of given units, greatest weight and input bits, with nothing between."""

    output = fm.Gaussian()

    def __init__(self, inputs, *layers):
        rng, quantized, fan_in = np.random.default_rng(0), {}, inputs
        names = [f"hidden.{place}.weight" for place in range(len(layers) - 1)] + ["output.weight"]
        for name, (units, largest, bits) in zip(names, layers, strict=True):
            integers = rng.integers(-largest, largest, (fan_in, units), np.int16, endpoint=True)
            steps, factors = (rng.uniform(0.5, 2, n).astype(np.float32) for n in (units, fan_in))
            quantized[name] = QuantizedWeights(integers, steps / (4 * largest), factors, bits)
            fan_in = units
        hidden = tuple(fm.Dense(x[0], "identity", bias=False) for x in layers[:-1])
        output = fm.Gaussian(fan_in, bias=False)
        self.model = Model(Layout(inputs, hidden, output, "float32", quantized), 0)
        self.predict, self.weights = self.model.runtime.outputs, quantized

    def to_c(self, path, name="model"):
        export_c(self.model, path, name, False, None)


def assert_exact(run):
    """Only products lie between the roundings, so C must give the engine's bits."""
    # The widths leave every remainder of a word, and lie on both sides of each block of vectors.
    widths = [(67, 64, 8), (130, 127, 16), (81, 32767, 16), (16, 64, 8), (1, 64, 8), (7, 2000, 16)]
    net = Chain(13, *widths)
    X = np.random.default_rng(0).standard_t(3, (10, 13)).astype(np.float32)
    X[0], X[1], X[2], X[3], X[4] = 0, abs(X[1]), -abs(X[2]), 1e30 * X[3], 1e-25 * X[4]
    X[5] = 3 * np.sign(net.weights["hidden.0.weight"].integers[:, 0])
    wanted = net.predict(X)
    X[-3, 0], X[-2, 5], X[-1, 12], wanted[-3:] = np.nan, np.inf, -np.inf, np.nan
    np.testing.assert_array_equal(run(net, X), wanted)


def assert_agrees(found, quantized, net, X):
    """A tie that is rounded the other way is rare, and costs about as much as any rounding."""
    wanted = answers(quantized, X)
    errors = abs(found.reshape(wanted.shape) - wanted).reshape(len(X), -1).max(axis=1)
    least = 5e-4 * abs(wanted).max()
    assert np.median(errors) < least
    assert errors.max() < least + 2 * abs(wanted - answers(net, X)).max()


def fitted_classifier(inputs, *hidden):
    """Returns a network that has learned enough to keep 8 bits in each layer, and three rows."""
    X = np.random.default_rng(0).normal(5, 3, (600, inputs)).astype(np.float32)
    net = fm.MLP(inputs, hidden, fm.Categorical(6), seed=0, threads=1)
    net.fit(X, X[:, :6].argmax(axis=1), epochs=5)
    return net, X[:3]


@pytest.mark.parametrize("name", HOST)
def test_products_are_exact_on_this_processor(name, tmp_path):
    assert_exact(lambda net, X: on_host(net, X, tmp_path, f"{HOST[name]} -ffp-contract=off"))


@pytest.mark.parametrize("name", ARM)
def test_products_are_exact_on_arm(name, tmp_path):
    assert_exact(lambda net, X: on_arm(net, X, tmp_path, *ARM[name]))


def test_products_are_exact_on_a_mega(tmp_path):
    assert_exact(lambda net, X: on_avr(net, X, tmp_path, avr.MEGA))


@pytest.mark.parametrize(("inputs", "largest"), [(50, 127), (3000, 32767)])
def test_inputs_that_the_engine_does_not_round_keep_their_precision(inputs, largest, tmp_path):
    net = Chain(inputs, (5, largest, 0))
    matrix = net.weights["output.weight"].as_floats()
    net.model.views()["output.weight"][:] = matrix
    X = np.random.default_rng(0).standard_normal((20, inputs), np.float32)
    assert_close(on_host(net, X, tmp_path), X @ matrix, "float32", slack=10)


@pytest.mark.parametrize("name", ["residual", "no_bias", "clip", "embeddings", "grids"])
@pytest.mark.parametrize("bits", [8, 16])
def test_layers_of_every_kind_agree(name, bits, tmp_path):
    hidden = (LAYERS | {"embeddings": EMBEDDINGS, "grids": GRIDS})[name]
    net, X, _ = problem([*hidden, 70, 70], OUTPUTS["mixture"])
    X[:, -3:] = np.random.default_rng(0).integers(-1, 5, (len(X), 3))
    assert_agrees(
        on_host(quantized := with_unit_inputs(net).quantize(bits), X, tmp_path), quantized, net, X
    )


@pytest.mark.parametrize("command", FAST_MATH)
def test_fast_math_agrees(command, tmp_path):
    net, X, _ = problem([70, fm.Dense(70, "gelu")], inputs=40)
    assert_agrees(
        on_host(quantized := with_unit_inputs(net).quantize(), X, tmp_path, command),
        quantized,
        net,
        X,
    )


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_timestamp_is_scaled_in_doubles(dtype, tmp_path):
    _, X, y = problem(output=fm.Gaussian(), inputs=20)
    net, X = fm.MLP(20, [70, 70], fm.Gaussian(), seed=0), X + 1.7e9 * np.eye(20)[3]
    net.fit(X, y, epochs=2)
    assert_agrees(on_host(quantized := net.quantize(), X, tmp_path, dtype=dtype), quantized, net, X)


def test_a_large_raw_column_does_not_round_the_others_away(tmp_path):
    net, X, _ = problem([40], fm.Categorical(3), inputs=6)
    net.weights[0][0] = 0.3 * np.sign(net.weights[0][0])
    net.weights[0][0, ::2], net.weights[1][1::2], X[:, 0] = 0, 0, 3e3
    found = on_host(net.quantize(), X, tmp_path)
    np.testing.assert_allclose(
        found,
        net.predict_proba(X),
        atol=1e-3,
    )


@pytest.mark.parametrize("name", [*COMPILERS, "native"])
def test_compilers_give_no_warning(name, tmp_path):
    command = COMPILERS.get(name, [*COMPILERS["g++"], "-march=native"])
    if not shutil.which(command[0]):
        pytest.skip(f"It needs {command[0]}.")
    Chain(13, (32, 64, 8), (7, 2000, 16)).to_c(tmp_path / "chain.c", "chain")
    problem([*EMBEDDINGS, 70])[0].quantize().to_c(tmp_path / "model.c")
    (tmp_path / "both.c").write_text('#include "chain.c"\n#include "model.c"\n')
    subprocess.run([*command, *WARNINGS, "-c", "both.c"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("widths", "command"), [((100, 128, 54), avr.C), ((16, 200, 82), avr.SKETCH)], ids=["c", "ino"]
)
def test_an_uno_holds_twenty_thousand_weights(widths, command, tmp_path):
    net, X = fitted_classifier(*widths)
    assert sum(x.size for x in net.weights) >= 20_000
    found = on_avr(quantized := net.quantize(), X, tmp_path, command=command)
    assert_agrees(found, quantized, net, X)
    assert flash_bytes("avr-size", tmp_path / "a.out") <= 32_256


def test_a_mega_reads_a_table_of_an_odd_size(tmp_path):
    net, X, _ = problem([fm.CategoryEmbedding([2000], size=9), 20], rows=5, inputs=3)
    X[:, -1] = [0, 1820, 1821, 1999, -1]
    assert_agrees(
        on_avr(quantized := with_unit_inputs(net).quantize(), X, tmp_path, avr.MEGA),
        quantized,
        net,
        X,
    )


def flash_bytes(tool, path):
    text, data = subprocess.check_output([tool, path], text=True).split()[6:8]
    return int(text) + int(data)


def test_a_cortex_m4_needs_a_third_of_the_flash(tmp_path):
    net, X = fitted_classifier(40, 96, 96)
    quantized, sizes = net.quantize(), []
    for model in (net, quantized):
        found = on_arm(model, X, tmp_path, *ARM["m4"])
        sizes.append(flash_bytes("arm-none-eabi-size", tmp_path / "model.o"))
    assert_agrees(found, quantized, net, X)
    assert sizes[1] < sizes[0] / 3


def test_a_jacobian_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no derivatives"):
        problem()[0].quantize().to_c(tmp_path / "model.c", jacobian=True)
    assert not list(tmp_path.iterdir())
