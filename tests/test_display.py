"""What the user sees: the progress bar, plots, the configuration and missing extras."""

import contextlib
import io
import os
import subprocess
import sys

import pytest

import fusemlp as fm
from cases import problem
from fusemlp._engine import loader
from fusemlp._train import progress as _progress
from isolation import command


@pytest.fixture
def long_fits(monkeypatch):
    """Makes the progress bar appear at once."""
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", -1)


def test_a_terminal_shows_a_bar_for_a_long_fit_only():
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    script = """
        net, X, y = problem()
        for delay, settings in [(1e9, {}), (-1, {"progress": False}), (-1, {"validation": 0.2})]:
            print("|||", file=sys.stderr, flush=True)
            fm._train.progress._DELAY_SECONDS = delay
            net.fit(X, y, epochs=3, **settings)
    """
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    subprocess.run(command(script), stderr=terminal, check=True, timeout=120)
    os.set_blocking(screen, False)
    _, short, switched_off, long = os.read(screen, 2**16).decode().split("|||")
    os.close(screen), os.close(terminal)
    assert short.strip() == switched_off.strip() == ""
    assert "3.0/3 epochs" in long
    assert "validation_loss=" in long


@pytest.mark.usefixtures("long_fits")
def test_a_log_gets_a_bar_only_on_request(capfd):
    net, X, y = problem()
    net.fit(X, y)
    assert capfd.readouterr() == ("", "")
    net.fit([(X, y)], epochs=10, progress=True)
    assert "10.0/10 epochs" in capfd.readouterr().err


@pytest.mark.usefixtures("long_fits")
def test_a_notebook_shows_a_bar():
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    net, X, y = problem()
    with contextlib.redirect_stderr(cell):
        net.fit(X, y, epochs=10)
    assert "10.0/10 epochs" in cell.getvalue()


@pytest.mark.usefixtures("long_fits")
def test_a_missing_or_closed_stderr_is_no_obstacle():
    (net, X, y), closed = problem(), io.StringIO()
    closed.close()
    for stream in (None, closed):
        with contextlib.redirect_stderr(stream):
            net.fit(X, y)


def test_the_plot_has_a_panel_for_the_loss_and_for_each_metric():
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    net, X, y = problem()
    history = net.fit(X, y, validation=0.2, metrics=["accuracy"], early_stopping=True)
    figure = history.plot()
    figure.savefig(io.BytesIO())
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "accuracy"]
    training, validation, best = figure.axes[0].lines
    assert list(training.get_ydata()) == history.loss
    assert list(validation.get_ydata()) == history.validation_loss
    assert best.get_xdata()[0] == history.best_epoch + 1
    pyplot.close(figure)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    net, X, y = problem()
    for module in ("matplotlib.pyplot", "onnx"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"fusemlp\[plot\]"):
        net.fit(X, y).plot()
    with pytest.raises(ImportError, match=r"fusemlp\[onnx\]"):
        net.to_onnx(tmp_path / "net.onnx")


def test_the_configuration_names_the_instruction_set_and_the_threads(capsys):
    fm.show_config()
    shown = capsys.readouterr().out
    assert f"instruction set: {loader.instruction_set}" in shown
    assert f"threads: {problem()[0].threads}" in shown
