"""Compares the engine with the reference, and the reference with finite differences."""

import numpy as np
import pytest

import fusemlp as fm
from cases import assert_all_close, assert_close
from fusemlp import reference


def assert_matches_reference(net, X, y, slack=1, **settings):
    model = reference.Network(net)
    dtype = net.dtype
    assert_close(net.linear_outputs(X), model.linear_outputs(X), dtype, slack)
    if net.output.is_classifier:
        wanted = model.predict_proba(X)
        assert_close(net.predict_proba(X).reshape(wanted.shape), wanted, dtype, slack)
    assert_close(net.loss(X, y), model.loss(X, y), dtype, slack)
    assert_all_close(net.gradients(X, y).parameters, model.gradients(X, y), dtype, slack)
    assert_close(net.input_gradients(X, y), model.input_gradients(X, y), dtype, slack)
    settings = {"epochs": 2, "batch_size": 16, "optimizer": fm.SGD(0.02), **settings}
    assert_close(net.fit(X, y, **settings).loss, model.fit(X, y, **settings), dtype, slack)
    assert_all_close(dict(net.parameters), model.parameters, dtype, slack)


def assert_gradients_match_differences(net, X, y):
    model = reference.Network(net)
    X = X.astype(np.float64)
    rng = np.random.default_rng(1)
    weights = rng.random(len(X))

    def slope(values, direction, weights):
        losses = []
        # A short step is unlikely to cross the kink of a rectifier.
        for step in (1e-7, -2e-7, 1e-7):
            values += step * direction
            losses.append(model.loss(X, y, weights))
        return pytest.approx((losses[0] - losses[1]) / 2e-7, rel=1e-5, abs=1e-7)

    for name, gradient in model.gradients(X, y, weights).items():
        if name.endswith((".mean", ".variance")):  # no optimizer moves these
            continue
        direction = rng.normal(size=gradient.shape)
        assert (gradient * direction).sum() == slope(model.parameters[name], direction, weights)
    if getattr(net.output, "class_weight", None) is None:
        direction = rng.normal(size=X.shape)
        found = (model.input_gradients(X, y) * direction).sum() / len(X)
        assert found == slope(X, direction, None)
