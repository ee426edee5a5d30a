"""Models and data that several test files use."""

import numpy as np
import pytest

import fusemlp as fm
from fusemlp import activations


def quartic(z, y):
    return ((z - y) ** 4).sum(axis=1) / 40, (z - y) ** 3 / 10


LAYERS = {
    **{name: [fm.Dense(19, name), fm.Dense(7, name)] for name in activations.NAMES},
    "settings": [
        fm.Dense(9, fm.LeakyReLU(0.3)),
        fm.Dense(9, fm.ELU(0.5)),
        fm.Dense(5, fm.PReLU(-1)),
    ],
    "linear": [],
    "activation_layers": [
        part
        for name in activations.NAMES
        for part in (fm.Residual([fm.Activation(name)]), fm.LayerNorm())
    ],
    "norm_before_activation": [
        fm.Dense(18, "identity", bias=False),
        fm.LayerNorm(),
        fm.Activation(fm.ELU(0.5)),
        fm.Dropout(0.2),
        fm.Dense(9, "tanh"),
        fm.Activation("silu"),
    ],
    "no_bias": [fm.Dense(21, bias=False), fm.Maxout(4, bias=False)],
    "maxout": [fm.Maxout(17, 3), fm.Maxout(5, 2), fm.Maxout(16, 1)],
    "dropout": [fm.Dropout(0.2, rescale=False), 21, fm.Dropout(0.4), fm.Dense(9, "tanh")],
    "clip": [
        fm.Clip(-1.5, 2),
        fm.Dense(19, "identity"),
        fm.Clip([-0.7, 0.2, -np.inf] * 6 + [0.1], 0.9),
        fm.Dense(3, "tanh"),
        fm.Clip(high=[np.inf, 0.1, 0.5]),
    ],
    "layer_norm": [fm.LayerNorm(), fm.Dense(18, "tanh"), fm.LayerNorm(1e-3)],
    "rms_norm": [fm.RMSNorm(), fm.Dense(18, "tanh"), fm.RMSNorm(1e-3)],
    "batch_norm": [
        fm.BatchNorm(),
        fm.Dense(19, "identity", bias=False),
        fm.BatchNorm(0.3, 1e-3),
        fm.Activation("prelu"),
        fm.Residual([fm.Dense(19, "tanh"), fm.BatchNorm()]),
        fm.Dense(7, "silu"),
        fm.BatchNorm(),
        fm.Dropout(0.1),
    ],
    "gated": [
        fm.Gated(19),
        fm.Gated(8, "sigmoid", bias=False),
        fm.Gated(16, "relu"),
        fm.Gated(3, "tanh"),
    ],
    "concat": [
        fm.Concat([fm.Dense(5, "tanh")]),
        fm.Concat([fm.Dropout(0.2), 18, fm.Concat([fm.Activation("sin")])]),
        fm.Dense(7, "silu"),
        fm.Concat([fm.Gated(2)]),
    ],
    "projection": [
        fm.Residual([fm.Dropout(0.1), fm.Dense(18, "tanh")], shortcut="linear"),
        fm.Residual([33, 5], shortcut=[fm.Dropout(0.2), fm.Residual([5], shortcut="linear")]),
        fm.Residual([fm.Activation("tanh")], shortcut=[fm.Activation("sin")]),
    ],
    "residual": [
        fm.Residual([fm.Dropout(0.1)]),
        fm.Dense(20, "silu"),
        fm.Residual([fm.LayerNorm(), 33, fm.Residual([fm.Dense(33, "tanh")]), 20]),
    ],
}

NUMBER_EMBEDDINGS = [
    fm.PiecewiseEmbedding(3, size=2, features=21, rate_factor=0.5),
    fm.PeriodicEmbedding(4, size=5, features=7, frequency=0.3),
    fm.Scale(3.0),
    fm.Dense(9, "tanh"),
]
EMBEDDINGS = [fm.CategoryEmbedding([3, 40, 1], size=19, rate_factor=2), *NUMBER_EMBEDDINGS]
GRIDS = [
    fm.Scale(),
    fm.GridEmbedding(3, size=7, pieces=(1, 5, 32), std=(1, 0.3, 0.05), rate_factor=(2, 1, 0.5)),
    fm.GridEmbedding(2),
    fm.Dense(9, "tanh"),
]

OUTPUTS = {
    "categorical": fm.Categorical(5),
    "one_class": fm.Categorical(1),
    "many_classes": fm.Categorical(67, label_smoothing=0.1),
    "class_weight": fm.Categorical(3, class_weight=[0.5, 0, 3]),
    "bernoulli": fm.Bernoulli(),
    "multilabel": fm.Bernoulli(35),
    "gaussian": fm.Gaussian(),
    "many_gaussians": fm.Gaussian(37),
    "learned_scale": fm.Gaussian(3, learn_scale=True, min_scale=0.3),
    "laplace": fm.Laplace(2),
    "huber": fm.Huber(2, delta=0.7),
    "poisson": fm.Poisson(2),
    "tweedie": fm.Tweedie(2, power=1.3),
    "gamma": fm.Tweedie(power=2),
    "mixture": fm.Mixture(3, 2, min_scale=0.3),
    "quantile": fm.Quantile([0.1, 0.5, 0.8], 2),
    "bounded": fm.Bounded(2),
    "no_bias": fm.Gaussian(2, bias=False),
    "custom": fm.CustomCost(quartic, 2),
}
MORE_OUTPUTS = {
    "one_scale": fm.Gaussian(learn_scale=True),
    "one_component": fm.Mixture(1),
    "one_level": fm.Quantile(0.5),
    "one_level_of_two": fm.Quantile(0.5, 2),
    "three_levels": fm.Quantile(),
    "stretched": fm.Bounded(2, "sigmoid", (-3, 0), (40, 5)),
}
HEADS = {
    "classes": fm.Categorical(3, class_weight=[0.5, 0, 3], weight=2),
    "soft": fm.Categorical(19, label_smoothing=0.1),
    "laplace": fm.Laplace(2, weight=0.5, shared_scaling=True),
    "stretched": MORE_OUTPUTS["stretched"],
    **{x: OUTPUTS[x] for x in ("bernoulli", "gaussian", "learned_scale", "huber", "poisson")},
    **{x: OUTPUTS[x] for x in ("gamma", "mixture", "quantile", "bounded")},
}


def targets_for(output, rows, rng):
    if isinstance(output, fm.Categorical):
        return (rng.permutation(rows) + 2) % output.width
    shape = (rows, output.outputs)
    if isinstance(output, fm.Bernoulli):
        return rng.integers(2, size=shape)
    if isinstance(output, fm.Bounded):
        return rng.uniform(output.low, output.high, shape)
    if isinstance(output, fm.Poisson):
        return rng.poisson(2, shape) * rng.integers(1, 4, shape)
    if isinstance(output, fm.Tweedie):
        return rng.gamma(2, size=shape) * (rng.random(shape) < output.power / 2)
    return rng.normal(size=shape)


def problem(hidden=(9,), output=None, rows=37, inputs=11, density=1.0, seed=0, **settings):
    """A network whose every parameter is away from its special initial value, with data."""
    rng = np.random.default_rng(seed)
    net = fm.MLP(inputs, hidden, output or fm.Categorical(5), seed=seed, **settings)
    for values in net.parameters.values():
        values += rng.normal(0, 0.1 / np.sqrt(len(values)), values.shape)
    X = rng.normal(size=(rows, inputs)) * (rng.random((rows, inputs)) < density)
    return net, X.astype(np.float32), targets_for(net.output, rows, rng)


def with_unit_inputs(net):
    """Marks a network with edited weights as `fit` would, so that `quantize` may use 8 bits."""
    net._model.scaler = net._model.scaler.replace(has_unit_inputs=True)
    return net


def assert_close(found, wanted, dtype, slack=1):
    """Allows an error of a few hundred roundings of the largest entry."""
    tolerance = slack * {"float32": 2e-5, "float64": 1e-11}[str(dtype)]
    scale = max(np.abs(wanted).max(), 1e-2)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_all_close(found, wanted, dtype, slack=1):
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_close(found[name], wanted[name], dtype, slack)


SECOND_ORDER = {
    "soap_float64": fm.SOAP(0.01, epsilon=1e-4),
    "bfgs_float64": fm.BFGS(),
    "lbfgs_float64": fm.LBFGS(),
    "marquardt_float64": fm.LevenbergMarquardt(bayesian=True),
}


def stored_training(name):
    """Returns the settings with which the fixture of that name was trained and is resumed."""
    if name in SECOND_ORDER:
        return {"batch_size": 5, "optimizer": SECOND_ORDER[name]}
    if name.startswith("momentum"):
        rate = fm.OnPlateau(0.05, patience=1, min_delta=9)
        return {"batch_size": 5, "optimizer": fm.SGD(rate, 0.8), "average": 0.7}
    return {
        "batch_size": 5,
        "optimizer": fm.Adam(0.01),
        "average": 0.7 if name == "mid_epoch" else None,
    }


def bits(net):
    return {name: values.tobytes() for name, values in net.parameters.items()}


def onnx_session(path):
    """Skips the test without ONNX Runtime, which has no wheel for some systems."""
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def answers(net, X):
    return net.predict_proba(X) if net.output.is_classifier else net.predict(X)


def statistics_of(net):
    return [x for x in net.parameters if x.endswith((".mean", ".variance"))]


def assert_imported(net, X, outputs):
    """Checks that an import matches its source, or exp of a log-softmax source, and can train."""
    found, X = answers(net, X.reshape(len(X), -1)), X.reshape(len(X), -1)
    is_logarithm = net.output.is_classifier and outputs.max() <= 0
    assert_close(
        found, (np.exp(outputs) if is_logarithm else outputs).reshape(found.shape), net.dtype
    )
    y = np.roll(net.predict(X), 1, axis=0)
    y[0] = y[1]
    before = net.loss(X, y)
    # BatchNorm's statistics are frozen, since they are not those of these rows.
    net.fit(X, y, epochs=20, optimizer=fm.Adam(1e-4), dropout_factor=0, freeze=statistics_of(net))
    assert net.loss(X, y) < before
