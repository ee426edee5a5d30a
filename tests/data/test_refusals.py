"""Bad input gets an error that names the cause, and leaves the model as it was."""

import numpy as np
import pytest
from scipy import sparse

import fusemlp as fm
from cases import problem
from fusemlp._data import matrix as _matrix
from isolation import memory_of

_, X, Y = problem()
ONES = np.ones(len(X))


def spoiled(array, value, dtype=np.float64):
    array = np.array(array, dtype)
    array[(30, 4)[: array.ndim]] = value
    return array


def with_index(kind, name, value):
    matrix = kind(X)
    getattr(matrix, name)[3] = value
    return matrix


def assert_refused(match, error=(ValueError, TypeError), output=None, **arguments):
    """On a model with optimizer state and an average, and by a call that would replace both."""
    net, inputs, y = problem([9, fm.Dropout(0.1)], output)
    net.fit(inputs, y, epochs=1, average=0.9)
    before = memory_of(net)
    call = {
        "X": inputs,
        "y": y,
        "epochs": 10,
        "batch_size": 4,
        "optimizer": fm.SGD(0.01, 0.5),
        **arguments,
    }
    with pytest.raises(error, match=match):
        net.fit(**call)
    assert memory_of(net) == before
    net.fit(inputs, y, epochs=1)


BAD_INPUTS = {
    "has 10 columns, but the network takes 11": X[:, 1:],
    r"X.reshape\(1, -1\)": X[0],
    r"must have shape \(rows, 11\)": X[..., None],
    "X has no rows": X[:0],
    "X has a NaN at row 30, column 4": spoiled(X, np.nan, np.float32),
    "a NaN at row 30, column 4": sparse.csc_array(spoiled(X, np.nan)),
    "NaN at row 30, column 4": spoiled(X, None, object),
    "X has an infinite value at row 30, column 4": spoiled(X, -np.inf, np.float16),
    "1e.300 at row 30, column 4, too large for float32": spoiled(X, 1e300),
    "real numbers, not values of type complex": X * 1j,
    "not values of type complex": sparse.csr_array(X * 1j),
    "real numbers, not values of type <U": X.astype(str),
    "real numbers, not NoneType": None,
    "rectangular": [[1.0] * 11, [1.0]],
    "masked": np.ma.masked_greater(X, 1),
    "not a valid sparse matrix.*< 11": with_index(sparse.csr_array, "indices", 11),
    "not a valid sparse matrix.*>= 0": with_index(sparse.csr_array, "indices", -1),
    "not a valid sparse matrix.*< 37": with_index(sparse.csc_array, "indices", 10**9),
    "not a valid sparse matrix.*(indptr|index pointer)": with_index(
        sparse.csr_array, "indptr", 10**9
    ),
    "not a valid sparse matrix.*exceeds": with_index(sparse.coo_array, "row", 10**9),
    "valid sparse matrix.*< 11": with_index(sparse.lil_array, "rows", [*range(10), 10**9]),
    "valid sparse matrix.*same lengths": with_index(sparse.lil_array, "rows", [0]),
}


@pytest.mark.parametrize("block_bytes", [2**22, 200])
@pytest.mark.parametrize("match", BAD_INPUTS)
def test_every_method_refuses_bad_inputs(match, block_bytes, monkeypatch):
    monkeypatch.setattr(_matrix, "BLOCK_BYTES", block_bytes)
    bad, (net, _, _) = BAD_INPUTS[match], problem()
    assert_refused(match, X=bad)
    assert_refused(match, X=bad, validation=0.2)
    assert_refused(match, validation=(bad, Y))
    if "no rows" not in match:
        assert_refused(match, X=[(X, Y), (bad, Y)], y=None)
    for method in (net.predict, net.predict_proba, net.predict_distribution, net.activations):
        with pytest.raises((ValueError, TypeError), match=match):
            method(bad)
    for method in (net.loss, net.score, net.gradients, net.input_gradients):
        with pytest.raises((ValueError, TypeError), match=match):
            method(bad, Y)


def test_a_nan_is_found_even_where_it_would_have_no_effect():
    assert_refused("NaN at row 30", X=spoiled(X, np.nan), sample_weight=spoiled(ONES, 0))
    net = fm.MLP(11, [fm.Dropout(0.99), fm.Dense(3, init="zeros")], fm.Categorical(5), seed=0)
    with pytest.raises(ValueError, match="NaN at row 30"):
        net.fit(spoiled(X, np.nan), Y, epochs=1)


@pytest.mark.parametrize(
    ("output", "y", "match"),
    [
        (None, None, "y is missing"),
        (None, Y[1:], r"37 rows, but y has shape \(36,\)"),
        (None, spoiled(Y, 5, int), "label 5 at row 30.*0 to 4"),
        (None, spoiled(Y, -1, int), "label -1 at row 30"),
        (None, spoiled(Y, 1.5), "label 1.5 at row 30"),
        (None, spoiled(Y, np.nan), "y has a NaN at row 30"),
        (None, Y.astype(str), "y must hold real numbers"),
        (None, np.ones((37, 4)) / 4, r"shape \(rows, 5\)"),
        (None, np.ones((37, 5)), "sum of y is 5 at row 0"),
        (None, np.tile([2, -1, 0, 0, 0], (37, 1)), "cannot be negative"),
        (fm.Bernoulli(), spoiled(ONES, -1), "-1 at row 30, but Bernoulli"),
        (fm.Poisson(), spoiled(ONES, -1), "-1 at row 30, but Poisson"),
        (fm.Gaussian(), spoiled(ONES, np.inf), "infinite value at row 30"),
        (fm.Gaussian(), spoiled(ONES, 1e60), "too large for float32"),
        (fm.Gaussian(), np.ones((37, 2)), r"\(rows,\) or \(rows, 1\)"),
        (fm.Mixture(2, 3), ONES, r"\(rows, 3\)"),
    ],
)
def test_bad_targets_are_refused(output, y, match):
    assert_refused(match, output=output, y=y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epochs", x) for x in (0, 2.5, True, "3")],
        *[("batch_size", x) for x in (0, 1.5)],
        *[("optimizer", x) for x in ("adam", fm.Adam)],
        *[(name, x) for name in ("l1", "l2", "weight_decay") for x in (-1, np.nan, "0")],
        *[(name, x) for name in ("clip_norm", "max_norm", "time_limit") for x in (0, np.inf)],
        *[("average", x) for x in (1, True)],
        *[("validation", x) for x in (0, 1, 0.001, True, X, (X,), (X, Y[1:]))],
        *[("sample_weight", x) for x in (-ONES, 0 * ONES, ONES[1:], spoiled(ONES, np.nan), 2)],
        *[("early_stopping", x) for x in (True, 5)],
        ("shuffle", "no"),
        ("progress", 1),
        ("metrics", 3),
        ("callbacks", [fm.EarlyStopping()]),
    ],
)
def test_a_senseless_setting_is_refused_by_name(name, value):
    assert_refused(name, **{name: value})


@pytest.mark.parametrize(
    ("match", "arguments"),
    [
        ("'r2' is not one for a Categorical", {"metrics": ["r2"]}),
        ("'f1' is not one", {"early_stopping": fm.EarlyStopping("f1"), "validation": 0.2}),
        ("Two metrics", {"metrics": [lambda y, p: 0, lambda y, p: 1]}),
        ("callback must be a function", {"callbacks": [3]}),
        ("schedule of lr", {"optimizer": fm.SGD(lambda step: 0.1 - step / 200)}),
        ("schedule of lr", {"optimizer": fm.SGD(lambda step: None)}),
        ("schedule of momentum", {"optimizer": fm.SGD(0.1, fm.Ramp(0.5, 1, 2))}),
        ("read only once", {"X": iter([(X, Y)]), "y": None}),
        ("y is missing", {"X": X.tolist(), "y": None}),
        ("name it 'loss'", {"early_stopping": fm.EarlyStopping("val_loss"), "validation": 0.2}),
        ("no rows", {"X": [], "y": None}),
        ("Chunk 1's y has the label", {"X": [(X, Y), (X, Y + 1)], "y": None}),
        ("Chunk 0's sample_weight is too large", {"X": [(X, Y, ONES * 1e60)], "y": None}),
        ("cannot be split", {"X": [(X, Y)], "y": None, "validation": 0.2}),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(match, arguments):
    assert_refused(match, **arguments)


def test_a_metric_that_a_custom_cost_cannot_have_is_refused_before_training():
    net = fm.MLP(11, [], fm.CustomCost(lambda z, y: (z[:, 0], z), outputs=2, targets=1), seed=0)
    with pytest.raises(ValueError, match="as many outputs"):
        net.fit(X, Y, metrics=["mse"])
    assert net.steps_trained == 0


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda z, y: (z**2).mean(), "must return a pair"),
        (lambda z, y: ((z**2).mean(), z), "each row's cost, of shape"),
        (lambda z, y: (z[:, 0], z.T), "gradient of shape"),
        (lambda z, y: (z[:, 0], None), "must hold real numbers"),
        (lambda z, y: (z[:, 0], z * np.nan), "diverged"),
        (lambda z, y: (z[:, 0], np.full(z.shape, 1e300)), "diverged"),
    ],
)
def test_a_malformed_custom_cost_is_explained(function, match):
    net, inputs, y = problem(output=fm.CustomCost(function, 2))
    before = memory_of(net)
    with pytest.raises((ValueError, TypeError, fm.DivergenceError), match=match):
        net.fit(inputs, y, epochs=1)
    assert memory_of(net) == before


def test_divergence_names_the_epoch_and_the_cure():
    rate = fm.SGD(lambda step: 0.01 if step < 20 else 1e9)
    match = "epoch 3.*Lower the learning rate.*as it was"
    assert_refused(match, fm.DivergenceError, fm.Gaussian(), optimizer=rate)


@pytest.mark.parametrize("extra", [{}, {"clip_norm": 1e30}, {"max_norm": 1}, {"average": 0.5}])
def test_divergence_in_the_very_last_step_is_caught(extra):
    settings = {"epochs": 1, "batch_size": 99, "optimizer": fm.SGD(1e38), "y": ONES * 1e6}
    assert_refused("epoch 1", fm.DivergenceError, fm.Gaussian(), **settings, **extra)


@pytest.mark.parametrize("output", [fm.Categorical(5), fm.Bernoulli()])
def test_nan_weights_never_pass_for_labels(output):
    net, inputs, y = problem(output=output)
    net.weights[0][0, 0] = np.nan
    for call in (lambda: net.predict(inputs), lambda: net.score(inputs, y)):
        with pytest.raises(FloatingPointError, match="NaN"):
            call()


def build(inputs=3, hidden=(4,), output=None, **settings):
    return fm.MLP(inputs, hidden, output or fm.Gaussian(), **settings)


@pytest.mark.parametrize(
    ("match", "make"),
    [
        ("inputs", lambda: build(0)),
        ("must be a list", lambda: build(hidden=100)),
        ("hidden layer", lambda: build(hidden=[2.5])),
        ("output must be", lambda: build(output=10)),
        ("output must be", lambda: build(output=fm.Gaussian)),
        ("dtype", lambda: build(dtype="float16")),
        ("seed", lambda: build(seed=-1)),
        ("threads", lambda: build(threads=0)),
        ("units must be at most", lambda: fm.Dense(10**12)),
        ("too large", lambda: build(hidden=[10**6, 10**6])),
        ("too deep", lambda: build(hidden=[1] * 10_001)),
        ("Unknown activation 'ReLU'.*relu", lambda: fm.Dense(3, "ReLU")),
        ("Unknown init", lambda: build(hidden=[fm.Dense(3, init="xavier")])),
        (r"needs \(3, 4\)", lambda: build(hidden=[fm.Dense(4, init=np.ones((4, 3)))])),
        ("NaN", lambda: build(hidden=[fm.Dense(4, bias=np.nan)])),
        ("End it with a layer of 3", lambda: build(hidden=[fm.Residual([4])])),
        ("dropout rate", lambda: fm.Dropout(1)),
        ("pieces", lambda: fm.Maxout(3, 0)),
        ("label_smoothing", lambda: fm.Categorical(3, 1.0)),
        ("class_weight", lambda: fm.Categorical(3, class_weight="balanced")),
        ("class_weight", lambda: fm.Categorical(3, class_weight={3: 1})),
        ("class_weight", lambda: fm.Categorical(2, class_weight=[0, 0])),
        ("ascending", lambda: fm.Quantile([0.9, 0.1])),
        ("quantile level", lambda: fm.Quantile([5, 95])),
        ("learning rate", lambda: fm.SGD(0)),
        (r"Cosine\(...\)", lambda: fm.Adam(fm.Cosine)),
        ("nesterov", lambda: fm.SGD(0.1, nesterov=True)),
        ("beta2", lambda: fm.Adam(beta2=1)),
        ("warmup", lambda: fm.Cosine(0.1, warmup=5)),
        ("monitor", lambda: fm.OnPlateau(0.1, monitor=len)),
        ("higher_is_better", lambda: fm.EarlyStopping(lambda y, p: 0)),
        ("predict_proba is for", lambda: build().predict_proba([[1, 2, 3]])),
    ],
)
def test_a_senseless_model_is_refused_by_name(match, make):
    with pytest.raises((ValueError, TypeError), match=match):
        make()
