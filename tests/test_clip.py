"""The layer that clips to fixed bounds. The engine's tests compare it with the reference."""

import numpy as np
import pytest

import fusemlp as fm


def test_each_column_has_its_own_bounds_and_values_between_them_are_unchanged(dtype):
    layer = fm.Clip(np.array([0, -np.inf, -1e9]), [1e6, 2, np.inf])
    X = np.random.default_rng(0).normal(size=(60, 3)) * np.geomspace(1e-20, 1e20, 60)[:, None]
    net, X = fm.MLP(3, [layer], fm.Gaussian(), dtype=dtype), X.astype(dtype)
    assert np.array_equal(net.activations(X, 0), X.clip(layer.low, layer.high))


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ((2, 1), "at most high"),
        ((np.inf, np.inf), "finite number between"),
        ((np.nan, 1), "low must be a number"),
        ((0, [[1]]), "high must be a number"),
        (([0, 0], [1, 1, 1]), "low has 2 numbers, but high has 3"),
        (([0, 0], 1), "hidden.0 has bounds for 2 columns, but it is given 3"),
    ],
)
def test_bad_bounds_are_refused(bounds, cause):
    with pytest.raises(ValueError, match=cause):
        fm.MLP(3, [fm.Clip(*bounds)], fm.Gaussian())
