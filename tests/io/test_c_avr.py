"""Generated C on simulated AVR processors, where an int has 16 bits and a double has 32."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import fusemlp as fm
from cases import EMBEDDINGS, GRIDS, OUTPUTS, answers, assert_close, problem
from fusemlp import activations

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["avr-gcc", "simavr"])), reason="It needs avr-gcc and simavr."
)

UNO, MEGA = "atmega328p", "atmega2560"
C = "avr-gcc -std=c99 -Os"
# As the Arduino tools build a sketch.
SKETCH = (
    "avr-g++ -x c++ -std=gnu++11 -Os -flto -ffunction-sections -fdata-sections -Wl,--gc-sections"
)
PROGRAM = """
#include <avr/pgmspace.h>
#include <avr/sleep.h>
#include <math.h>
#include <string.h>
#include "model.h"

static void put(char letter) {
  while (!(UCSR0A & 1 << UDRE0)) {}
  UDR0 = letter;
}

/* Prints lines of at most 16 bytes, in hexadecimal. */
static void show(const void *data, size_t size) {
  for (size_t i = 0; i < size; ++i) {
    if (i % 16 == 0) put('=');
    put("0123456789abcdef"[((const uint8_t *)data)[i] >> 4]);
    put("0123456789abcdef"[((const uint8_t *)data)[i] & 15]);
    if (i % 16 == 15 || i == size - 1) put('\\n');
  }
}

static const REAL rows[][MODEL_INPUTS] PROGMEM = {ROWS};

int main(void) {
  UCSR0B = 1 << TXEN0;
  for (size_t r = 0; r < sizeof rows / sizeof *rows; ++r) {
    REAL row[MODEL_INPUTS], result[MODEL_OUTPUTS];
    memcpy_P(row, rows[r], sizeof row);
    BODY
  }
  sleep_mode();
}
"""
PREDICT = "model_predict(row, result); show(result, sizeof result);"
JACOBIAN = """
    REAL slopes[MODEL_OUTPUTS * MODEL_INPUTS];
    model_jacobian(row, result, slopes);
    show(slopes, sizeof slopes);
"""


def build(net, X, folder, body=PREDICT, chip=UNO, command=C, **settings):
    net.to_c(folder / "model.c", **settings)
    real = re.search(r"const (\w+) \*row", (folder / "model.h").read_text())[1]
    rows = ",".join(f"{{{','.join(map(repr, row))}}}" for row in np.asarray(X, float).tolist())
    rows = rows.replace("nan", "NAN").replace("inf", "INFINITY")
    main = PROGRAM.replace("BODY", body).replace("REAL", real).replace("ROWS", rows)
    (folder / "main.c").write_text(main)
    # The model comes first, so that its tables could push the program's own out of reach.
    command = [*command.split(), f"-mmcu={chip}", "model.c", "main.c", "-lm"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def printed(net, X, folder, body=PREDICT, chip=UNO, command=C, **settings):
    built = build(net, X, folder, body, chip, command, **settings)
    assert built.returncode == 0, built.stderr
    simulator = ["simavr", "-m", chip, "-f", "16000000", "a.out"]
    text = subprocess.check_output(
        simulator, cwd=folder, stderr=subprocess.STDOUT, text=True, timeout=120
    )
    return bytes.fromhex("".join(re.findall(r"=([0-9a-f]+)", text)))


def assert_agrees(net, X, folder, jacobian=False, **settings):
    body = PREDICT + JACOBIAN if jacobian else PREDICT
    data = printed(net, X, folder, body, jacobian=jacobian, **settings)
    found, wanted = np.frombuffer(data, "<f4").reshape(len(X), -1), answers(net, X)
    results, slopes = np.hsplit(found, [wanted[0].size])
    assert_close(results.reshape(wanted.shape), wanted, "float32")
    if jacobian:
        assert_close(slopes, net.jacobian(X).reshape(len(X), -1), "float32")


@pytest.mark.parametrize("command", [C, SKETCH, "avr-gcc -Ofast"], ids=["c", "sketch", "fast"])
def test_an_uno_runs_more_weights_than_its_ram_holds(command, dtype, tmp_path):
    net, X, _ = problem([64, fm.Dense(48, "silu")], rows=3, inputs=4, dtype=dtype)
    assert_agrees(net, X * [[1], [1], [300]], tmp_path, command=command)


def test_every_activation_is_right(dtype, tmp_path):
    hidden = [fm.Residual([fm.Activation(name), fm.Scale()]) for name in activations.NAMES]
    hidden = [part for layer in hidden for part in (layer, fm.LayerNorm())]
    net, X, _ = problem(hidden, fm.Gaussian(2), rows=4, inputs=6, dtype=dtype)
    assert_agrees(net, X, tmp_path, jacobian=True, chip=MEGA)


@pytest.mark.parametrize("hidden", [EMBEDDINGS, GRIDS], ids=["embeddings", "grids"])
def test_embeddings_are_read_from_flash(hidden, tmp_path):
    net, X, _ = problem(hidden, OUTPUTS["mixture"], rows=3)
    X[:, -3:] = [[2, 39, 0], [0, 7, 1], [-1, 0.5, 0]]
    assert_agrees(net, X, tmp_path, jacobian=True, chip=MEGA)


@pytest.mark.parametrize(("command", "dtype"), [(C, "float32"), (SKETCH, "float64")])
def test_a_mega_reads_a_matrix_of_more_items_than_an_int_counts(command, dtype, tmp_path):
    net, X, _ = problem([fm.Dense(208, "tanh")], fm.Gaussian(2), 1, 200, dtype=dtype)
    assert_agrees(net, X, tmp_path, chip=MEGA, command=command)


def test_a_mega_reads_a_code_that_an_int_cannot_hold(tmp_path):
    net, X, _ = problem([fm.CategoryEmbedding([40_000], size=1)], fm.Gaussian(), 6, 2)
    X[:, 1] = [0, 4095, 4096, 32_768, 39_999, 40_000]
    assert_agrees(net, X, tmp_path, chip=MEGA)


def test_names_take_no_ram_unless_their_array_is_used(tmp_path):
    columns = [f"sensor {place} on the wall that faces north, in °C" for place in range(60)]
    X = pd.DataFrame(np.random.default_rng(0).normal(5, 3, (30, 60)), columns=columns)
    net = fm.MLP(60, [8], fm.Categorical(["öff", "on"]), seed=0)
    net.fit(X, ["öff", "on"] * 15, epochs=1)
    body = """
        char text[MODEL_COLUMN_BYTES];
        const int place = model_classify(row);
        show(model_labels[place], strlen(model_labels[place]));
        model_copy_label(place, text);
        show(text, strlen(text));
        model_copy_column(59 - r, text);
        show(text, strlen(text));
    """
    wanted = "".join(2 * label + columns[59 - r] for r, label in enumerate(net.predict(X[:4])))
    for chip, command in ((UNO, C), (MEGA, SKETCH)):
        assert printed(net, X[:4], tmp_path, body, chip, command).decode() == wanted


def test_what_cannot_be_right_does_not_compile(tmp_path):
    X = np.random.default_rng(0).normal(size=(50, 2))
    timed, timing = (fm.MLP(2, [4], fm.Gaussian(), seed=0) for _ in range(2))
    timed.fit(X + np.array([0, 1.7e9]), X[:, 0], epochs=1)
    timing.fit(X, X[:, 0] + 1.7e9, epochs=1)
    for net, dtype, cause in [
        (timed, None, "32 bits.*column 1 of X"),
        (timed, "float64", "32 bits.*column 1 of X"),
        (timing, None, "32 bits.*column 0 of y"),
        (fm.MLP(2, [], fm.Gaussian(init=1e50), dtype="float64"), None, "32 bits.*too large"),
        (fm.MLP(2, [100, 100], fm.Gaussian()), None, "more flash"),
        (fm.MLP(2, [600], fm.Gaussian()), None, "more RAM"),
    ]:
        built = build(net, X[:1], tmp_path, dtype=dtype)
        assert built.returncode != 0
        assert re.search(f"#error.*{cause}", built.stderr)
