"""Each example at a small size. The MNIST ones read made-up digits."""

import gzip
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """run(name, *arguments) gives the numbers that the example prints after each label."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments, draws=True):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
        assert not draws or (tmp_path / f"{name}.png").stat().st_size > 5000
        lines = (line.partition(": ") for line in capsys.readouterr().out.splitlines())
        return {label: [*map(float, re.findall(r"-?\d+\.?\d*", rest))] for label, _, rest in lines}

    return run


def made_up_digits(rows):
    """Returns made-up images and labels. Each class has its own band of bright pixels."""
    labels = np.arange(rows) % 10
    chance = np.where(np.arange(784) // 78 == labels[:, None], 0.7, 0.1)
    return 255 * (np.random.default_rng(rows).random(chance.shape) < chance), labels


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    for part, rows in (("train", 3600), ("t10k", 600)):
        pixels, labels = made_up_digits(rows)
        for name, array in (("images-idx3", pixels.reshape(-1, 28, 28)), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            contents = gzip.compress(header + array.astype(np.uint8).tobytes(), 1)
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(contents)
    return folder


def test_digits(run):
    assert run("digits", draws=False)["test accuracy"][0] > 96


def test_xor(run):
    printed = run("xor", "--quick")
    for model in ("normal equations", "trained linear model"):
        assert printed[f"{model}, w and b"] == pytest.approx([0, 0, 0.5], abs=1e-3)
    assert printed["three linear layers predict"] == pytest.approx([0.5] * 4, abs=1e-3)
    assert printed["the exact network predicts"] == [0, 1, 1, 0]
    solved, seeds = printed["seeds that solve it"]
    assert 0 < solved < seeds


def test_likelihood(run):
    printed = run("likelihood", "--quick")
    assert 10 * printed["sigmoid, cross-entropy"][0] < printed["sigmoid, squared error"][0]
    assert printed["clipped, squared error"] == [500]


def test_approximation(run):
    printed = run("approximation", "--quick")
    assert printed["3 units"] > printed["10 units"] > printed["100 units"]
    assert max(printed["L1"], printed["L2"]) < printed["no penalty"]


def test_depth(run):
    printed = run("depth", "--quick")
    assert [printed[f"folded by depth {depth}"][0] for depth in (1, 2, 3)] == [4, 16, 64]
    assert printed["depth 4, width 16"][1] < printed["depth 1, width 225"][1]


def test_mixture(run):
    printed = run("mixture", "--quick")
    assert printed["mixture of three"][0] < printed["one Gaussian"][0] - 0.5


def test_emulator(run):
    printed = run("emulator", "--quick")
    assert 3 * printed["SOAP"][0] < printed["Adam"][0]
    assert max(printed["median error of the recovered values"]) < 1


def test_bayesian_optimization(run):
    printed = run("bayesian_optimization", "--quick")
    first, last = printed["above the least value, at first and at last"]
    assert last < first / 2


@pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("gfortran"), reason="It needs a POSIX gfortran."
)
def test_c_and_fortran(run):
    printed = run("c_and_fortran", draws=False)
    assert printed["labels from C that are predict's"] == [178, 178]
    assert printed["largest difference in a probability"][0] < 1e-5
    assert printed["the true distance and height there"] == pytest.approx([50, 9], abs=0.1)
    assert printed["difference from predict"][0] < 1e-11


def test_differential_equations(run):
    printed = run("differential_equations", "--quick")
    found, standard_error = printed["heat loss"]
    assert printed["Burgers, estimated error in millionths"][0] <= 3000
    assert abs(found - 2e4) < 3 * standard_error < 1000


def test_autoencoder(run):
    printed = run("autoencoder", "--quick")
    assert printed["mean error of a rebuilt pixel"][0] < 0.12
    assert printed["trained encoder"][-1] > printed["random encoder"][-1] + 5


def test_actor_critic(run):
    before, after = run("actor_critic", "--quick")["upright before and after"]
    assert before < 5 and after > 80


@pytest.mark.parametrize("name", ["tutorial_mlp", "maxout"])
def test_published_networks(name, run, digits):
    assert run(name, "--data", digits, "--epochs", 20)["test error"][0] < 5


def test_logistic_regression(run, digits):
    printed = run("logistic_regression", "--data", digits, "--epochs", 3, draws=False)
    assert printed["test errors"][:2] == [0, 600]


def test_mnist_from_files_and_from_a_download(run, digits, monkeypatch):
    assert run("mnist", "--data", digits, "--epochs", 1, draws=False)["test accuracy"][0] > 95
    pixels, labels = made_up_digits(12_000)
    download = pixels, labels.astype(str).astype(object)
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda *_, **__: download)
    assert run("mnist", "--epochs", 1, draws=False)["test accuracy"][0] > 95
