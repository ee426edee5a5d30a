"""The training loop: resuming, weights, validation, stopping, callbacks and schedules."""

import copy
import pickle
import time

import numpy as np
import pytest
from scipy import stats

import fusemlp as fm
from cases import assert_all_close, bits, problem, quartic
from isolation import memory_of

RESUMABLE = {
    "adam": {},
    "sgd": {"optimizer": fm.SGD(0.1)},
    "nesterov": {"optimizer": fm.SGD(fm.StepDecay(0.1, 0.5, 3), fm.Ramp(0.5, 0.9, 3), True)},
    "average": {"average": 0.9, "clip_norm": 0.5, "max_norm": 1.2, "weight_decay": 0.1},
    "exponential": {"optimizer": fm.Adam(fm.Exponential(0.01, 0.9)), "validation": 0.2},
    "plateau": {"optimizer": fm.Adam(fm.OnPlateau(0.01, patience=2, min_delta=9))},
}


def through_a_file(net, folder):
    net.save(folder / "net.safetensors")
    return fm.load(folder / "net.safetensors")


@pytest.mark.parametrize(
    "carry",
    [
        lambda net, _: net,
        lambda net, _: copy.deepcopy(net),
        lambda net, _: pickle.loads(pickle.dumps(net)),
        through_a_file,
    ],
    ids=["same", "deepcopy", "pickle", "file"],
)
@pytest.mark.parametrize("name", RESUMABLE)
def test_two_and_two_epochs_equal_four(name, carry, dtype, tmp_path):
    net, X, y = problem([9, fm.Dropout(0.3), fm.Dense(6, "prelu")], dtype=dtype)
    whole = copy.deepcopy(net)
    settings = {"batch_size": 8, **RESUMABLE[name]}
    losses = net.fit(X, y, epochs=2, **settings).loss
    net = carry(net, tmp_path)
    net.predict(X), net.loss(X, y), net.gradients(X, y)
    losses += net.fit(X, y, epochs=2, **settings).loss
    assert whole.fit(X, y, epochs=4, **settings).loss == losses
    assert memory_of(net) == memory_of(whole)


def test_another_kind_of_optimizer_starts_afresh():
    net, X, y = problem()
    net.fit(X, y)
    net.fit(X, y, optimizer=fm.SGD(0.1, 0.9))
    fresh, _, _ = problem()
    fresh.weights, fresh.biases = net.weights, net.biases
    for model in (net, fresh):
        model.fit(X, y, shuffle=False)
    assert bits(net) == bits(fresh)


def test_a_whole_weight_acts_as_repeated_rows_at_any_scale():
    (net, X, y), (twin, _, _) = problem(dtype="float64"), problem(dtype="float64")
    counts = np.arange(len(X)) % 4
    repeated = np.repeat(X, counts, axis=0), np.repeat(y, counts)
    assert net.score(X, y, counts) == pytest.approx(net.score(*repeated))
    found = net.fit(X, y, epochs=10, optimizer=fm.SGD(0.1), sample_weight=counts * 1e200).loss
    assert found == pytest.approx(twin.fit(*repeated, epochs=10, optimizer=fm.SGD(0.1)).loss)
    assert_all_close(dict(net.parameters), dict(twin.parameters), "float64")


@pytest.mark.parametrize("output", [fm.Gaussian(), fm.Mixture(2), fm.CustomCost(quartic)])
def test_batches_of_weight_zero_are_harmless(output):
    (net, X, y), (twin, _, _) = problem(output=output), problem(output=output)
    weights = np.arange(len(X)) >= 16
    settings = {"batch_size": 8, "shuffle": False, "sample_weight": weights, "clip_norm": 1}
    net.fit(X, y, **settings)
    twin.fit(X, np.where(weights[:, None], y, 1e6), **settings)
    assert bits(net) == bits(twin)


def test_history_holds_the_loss_and_metrics_of_each_epoch():
    net, X, y = problem()
    held, seen = (X[:9], y[:9], np.arange(9)), []

    def zeros(y, predictions):
        return np.mean(predictions == 0)

    def note(net, history):
        seen.append([net.loss(*held), net.score(*held), net.score(X, y), zeros(y, net.predict(X))])

    history = net.fit(
        X, y, epochs=10, validation=held, metrics=["accuracy", zeros], callbacks=[note]
    )
    curves = [history.validation_loss, history.validation_metrics["accuracy"]]
    np.testing.assert_allclose([*curves, *history.metrics.values()], np.transpose(seen))
    assert (history.epochs, history.stopped_by, history.best_epoch) == (10, "epochs", None)


def test_regression_metrics_follow_their_formulas():
    net, X, y = problem(output=fm.Gaussian(2))
    found = net.fit(X, y, epochs=1, metrics=["mse", "rmse", "mae", "r2", "log_loss"]).metrics
    errors = net.predict(X) - y
    wanted = {
        "mse": (errors**2).mean(),
        "rmse": np.sqrt((errors**2).mean()),
        "mae": abs(errors).mean(),
        "r2": np.mean(1 - (errors**2).mean(axis=0) / y.var(axis=0)),
        "log_loss": -stats.norm.logpdf(errors, scale=net.predict_distribution(X).std())
        .sum(axis=1)
        .mean(),
    }
    assert {name: curve[0] for name, curve in found.items()} == pytest.approx(wanted)
    assert net.score(X, np.full(y.shape, 0.1)) == 0


def test_a_validation_fraction_is_stratified_and_never_trained_on():
    X, y, met = np.eye(100), np.arange(100) % 10 == 0, []

    def note(y, predictions):
        met.append((len(y), y.sum()))
        return 0

    net = fm.MLP(100, [], fm.Bernoulli(init="zeros"), seed=0)
    for _ in range(2):
        net.fit(X, y, epochs=1, validation=0.2, metrics=[note])
    assert met == [(80, 8), (20, 2)] * 2
    assert (net.weights[0] == 0).sum() == 20


class Script:
    """A metric with given values, and a callback that notes the weights and may end the fit."""

    def __init__(self, values, ending=lambda: None):
        self.values, self.ending, self.weights = values, ending, []

    def metric(self, y, predictions):
        return self.values[len(self.weights)]

    def __call__(self, net, history):
        self.weights.append(bits(net))
        return self.ending() if history.epochs == len(self.values) else None


@pytest.mark.parametrize(
    ("values", "rule", "epochs", "best"),
    [
        ([3, 1, 2, 1, 0], {"higher_is_better": False}, 4, 1),
        ([1, 0, 2, 1, 1, 9], {"higher_is_better": True}, 5, 2),
        ([3, 2.9, 2.8, 0], {"higher_is_better": False, "min_delta": 0.5}, 3, 2),
        ([np.nan, 1, np.nan, 2, 0], {"higher_is_better": False}, 4, 1),
    ],
)
def test_early_stopping_waits_out_its_patience_and_keeps_the_best(values, rule, epochs, best):
    (net, X, y), script = problem(), Script(values)
    stopping = fm.EarlyStopping(script.metric, patience=2, **rule)
    history = net.fit(X, y, validation=0.2, early_stopping=stopping, callbacks=[script])
    assert history.stopped_by == "early_stopping"
    assert (history.epochs, history.best_epoch) == (epochs, best)
    assert bits(net) == script.weights[best]


@pytest.mark.parametrize(("monitor", "pick"), [("loss", min), ("accuracy", max), ("error", min)])
def test_early_stopping_knows_which_way_each_metric_improves(monitor, pick):
    net, X, y = problem()
    settings = {"validation": (X, y), "early_stopping": fm.EarlyStopping(monitor)}
    history = net.fit(X, y, optimizer=fm.Adam(0.05), **settings)
    curve = history.curves(monitor)[1]
    assert curve[history.best_epoch] == pick(curve) != curve[0]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("ending", ["epochs", "callback", "interrupt", "divergence"])
def test_the_best_weights_come_back_however_training_ends(ending):
    net, X, y = problem(output=fm.Gaussian())
    script = Script([2, 1, 3], interrupt if ending == "interrupt" else lambda: ending == "callback")
    try:
        net.fit(
            X,
            y,
            epochs=3 if ending == "epochs" else 9,
            optimizer=fm.SGD(lambda step: 0.01 if step < 3 else 1e300),
            validation=0.2,
            early_stopping=fm.EarlyStopping(script.metric, higher_is_better=False),
            callbacks=[script],
        )
    except KeyboardInterrupt:
        assert ending == "interrupt"
    except fm.DivergenceError as error:
        assert "best epoch's weights" in str(error)
    assert bits(net) == script.weights[1]


def test_averaged_training_goes_on_from_the_best_epoch():
    (net, X, y), (twin, _, _), script = problem(), problem(), Script([2, 1, 3, 4])
    settings = {"optimizer": fm.SGD(0.1), "average": 0.9, "validation": (X, y), "shuffle": False}
    stopping = fm.EarlyStopping(script.metric, higher_is_better=False)
    net.fit(X, y, epochs=4, early_stopping=stopping, callbacks=[script], **settings)
    twin.fit(X, y, epochs=2, **settings)
    assert memory_of(net)[1] == memory_of(twin)[1]


def test_a_callback_stops_training_only_by_returning_true():
    net, X, y = problem()
    history = net.fit(X, y, callbacks=[lambda *_: 1.5, lambda _, seen: seen.epochs == 3])
    assert (history.epochs, history.stopped_by) == (3, "callback")


def test_a_time_limit_ends_an_epoch_midway():
    def slow(z, y):
        time.sleep(0.01)
        return quartic(z, y)

    net, X, y = problem(output=fm.CustomCost(slow), rows=1000)
    history = net.fit(X, y, batch_size=1, time_limit=0.03)
    assert (history.epochs, history.stopped_by) == (1, "time_limit")
    assert 0 < net.steps_trained < 1000
    assert np.isfinite(history.loss).all()


def rates(schedule, epochs, rows):
    """The rate of each step, read from a bias whose gradient is always 1."""
    biases = []

    def rising(z, y):
        biases.append(z[0, 0])
        return z[:, 0], np.ones_like(z)

    net = fm.MLP(1, [], fm.CustomCost(rising), dtype="float64", seed=0)
    zeros = np.zeros((rows, 1))
    history = net.fit(zeros, zeros, epochs=epochs, batch_size=1, optimizer=fm.SGD(schedule))
    found = -np.diff([*biases, net.biases[0][0]])
    np.testing.assert_allclose(history.learning_rate, found[rows - 1 :: rows])
    return found


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        (fm.Cosine(2), 1 + np.cos(np.pi * np.arange(8) / 8)),
        (fm.Cosine(3, 0.25, 1), [1.5, 3, *(2 + np.cos(np.pi * np.arange(6) / 6))]),
        (fm.StepDecay(1, 0.5, 3), [1] * 6 + [0.5] * 2),
        (fm.Exponential(1, 0.25, 2), 0.5 ** np.arange(8)),
        (fm.Ramp(1, 2, 2), [1, 1, 1.5, 1.5, 2, 2, 2, 2]),
        (fm.OnPlateau(1, 0.5, 1, min_delta=99, least=0.3), [1, 1, 1, 1, 0.5, 0.5, 0.3, 0.3]),
        (fm.OnPlateau(1, 0.5, 1), [1] * 8),
        (lambda step: step + 1, np.arange(1, 9)),
    ],
)
def test_schedules_follow_their_formulas(schedule, wanted):
    np.testing.assert_allclose(rates(schedule, epochs=4, rows=2), wanted)


@pytest.mark.parametrize("schedule", [0.25, fm.Exponential(0.25, 1)])
def test_an_epoch_of_many_steps_meets_each_row_once(schedule):
    rows = 2**15 + 5
    net = fm.MLP(1, [], fm.Laplace(init="zeros"), seed=0, standardize=False)
    X, y = np.arange(rows)[:, None] % 3, np.full(rows, 1e9)
    net.fit(X, y, epochs=2, batch_size=1, optimizer=fm.SGD(schedule))
    assert (net.steps_trained, net.weights[0].item()) == (2 * rows, X.sum() / 2)
