"""When real targets share one scale, and what that gains."""

import numpy as np
import pytest

import fusemlp as fm

X = np.random.default_rng(0).random((600, 4))
A, B, C, D = X.T[:, :, None]
PLACES = np.linspace(0, 1, 64)
PEAK = 500 * (0.5 + A) * np.exp(-(((PLACES - 0.4 - 0.2 * B) / (0.03 + 0.03 * C)) ** 2))
WAVE = np.sin(3 * PLACES + A) * (1 + B)
NOISE = np.random.default_rng(1).normal(0, 0.01, (600, 64))
TARGETS = {
    "peak": (PEAK, True),
    "offset_wave": (300 + 20 * WAVE, False),
    "decay": ((100 + 60 * A) * np.exp(-(0.55 + 0.1 * B) * np.arange(24)), False),
    "narrow_lines": (50 * (1 + A) * (np.arange(64) % 16 == 8) + NOISE, True),
    "line_on_noise": (100 * A * (abs(PLACES - 0.5) < 0.1) * (B > 0.2) + NOISE, True),
    "field_and_noise": (np.hstack([1e6 * WAVE, NOISE]), False),
    "curve_and_settings": (
        np.hstack([1e3 * np.maximum(PLACES - 1.2 * A, 0), np.sin(4 * X)]),
        False,
    ),
    "two_fields": (np.hstack([1e6 * WAVE, 1e-3 * WAVE]), False),
    "field_and_number": (np.hstack([1e6 * WAVE, 1e4 * A]), False),
    "interleaved": (WAVE * np.tile([1e6, 1], 32), False),
    "growing_units": (WAVE[:, :12] * 10.0 ** np.arange(12), False),
    "price_and_age": (np.hstack([1e5 * A, 40 * A + D]), False),
}


def scales(*data, **settings):
    net = fm.MLP(4, [], fm.Gaussian(data[-1].shape[1], **settings), seed=0)
    scale = net.fit(*data[:-1], epochs=1).settings["target_scale"]
    assert scale == net.state_dict()["scaling.target_scale"].tolist()
    return np.array(scale)


@pytest.mark.parametrize("name", TARGETS)
def test_only_the_quiet_bins_of_a_spectrum_are_shrunk(name):
    y, shrinks = TARGETS[name]
    apart = scales(X, y, y, shared_scaling=False)
    for data in ((X, y), ([(X[:200], y[:200]), (X[200:], y[200:])],)):
        most = (scales(*data, y) / apart).max()
        assert most == pytest.approx(24 if shrinks else 1, rel=1e-3)
    assert len(set(scales(X, y, y, shared_scaling=True))) == 1


def test_the_small_end_of_a_decay_is_learned():
    y, net = TARGETS["decay"][0], fm.MLP(4, [32], fm.Gaussian(24), seed=0)
    net.fit(X, y)
    assert (((net.predict(X) - y) ** 2).mean(axis=0) < 0.05 * y.var(axis=0)).all()


def test_sharing_lowers_the_error_of_a_spectrum():
    errors = []
    for shares in (None, False):
        net = fm.MLP(4, [64, 64], fm.Gaussian(64, shared_scaling=shares), seed=0)
        net.fit(X, PEAK)
        errors.append(net.loss(X, PEAK))
    assert errors[0] < errors[1] / 2
