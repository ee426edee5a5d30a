"""`fit` is right on data as people have it: with copies, outliers and columns that never vary."""

import copy
import functools
import pickle
import time
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fusemlp as fm
from cases import bits
from fusemlp._data import as_inputs, row_hashes

ROWS = 600


def table(rows=ROWS, seed=0):
    """Its noise has a deviation of 5."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 6))
    return 40 + 12 * X, 50 + 10 * X[:, 0] + 5 * X[:, 1] * X[:, 2] + 5 * rng.normal(size=rows)


def planted(values, place, value):
    values = values.copy()
    values[place] = value
    return values


def with_column(X, column):
    return np.column_stack([X, np.broadcast_to(column, len(X))])


def same(X):
    return X


def by_rows(choose):
    return lambda X, y: (X[choose(np.random.default_rng(0))], y[choose(np.random.default_rng(0))])


# Each changes the training rows, or the columns of all rows.
ROW_CHANGES = {
    "twice": by_rows(lambda _: np.arange(ROWS).repeat(2)),
    "oversampled": by_rows(lambda _: np.r_[:ROWS, np.arange(100).repeat(3)]),
    "joined": by_rows(lambda rng: np.arange(ROWS).repeat(rng.integers(1, 5, ROWS))),
    "replicates": lambda X, y: (X.repeat(4, 0), y.repeat(4) + np.tile([-1, 0, 0.5, 1], ROWS)),
    "many_sentinels": lambda X, y: (X, planted(y, np.s_[:10], -9999)),
    "shuffled": by_rows(lambda rng: rng.permutation(ROWS)),
    "sorted": lambda X, y: (X[y.argsort()], np.sort(y)),
    "outlying_input": lambda X, y: (planted(X, (7, 0), 1e30), y),
    "input_sentinel": lambda X, y: (planted(X, (7, 1), -999), y),
    "outlying_target": lambda X, y: (X, planted(y, 7, 99_999_999)),
    "target_sentinel": lambda X, y: (X, planted(y, [7, 8], -9999)),
    "totals": lambda X, y: (np.vstack([X, X.sum(axis=0)]), np.append(y, y.sum())),
}
COLUMN_CHANGES = {
    "constant": lambda X: with_column(X, 3.0),
    "copied": lambda X: with_column(X, X[:, 0]),
    "units": lambda X: X * np.logspace(-12, 12, 6),
    "offsets": lambda X: X + 1.7e9,
    "frame": pd.DataFrame,
    "sparse": sparse.csr_array,
    "float32": np.float32,
}


@functools.cache
def error_and_coverage(change, seed):
    (X, y), (X_new, y_new) = table(seed=seed), table(3000, 100 + seed)
    X, y = ROW_CHANGES[change](X, y) if change in ROW_CHANGES else (X, y)
    X, X_new = map(COLUMN_CHANGES.get(change, same), (X, X_new))
    net = fm.MLP(X.shape[1], [64, 64], fm.Gaussian(), seed=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        net.fit(X, y)
    low, high = net.predict_distribution(X_new).quantile([0.05, 0.95]).T
    return (2 * net.loss(X_new, y_new)) ** 0.5, np.mean((low < y_new) & (y_new < high))


@pytest.mark.parametrize("change", ROW_CHANGES | COLUMN_CHANGES)
def test_the_error_and_the_coverage_stay_where_they_were(change):
    (error, coverage), (plain, _) = (
        np.mean([error_and_coverage(x, seed) for seed in range(4)], axis=0) for x in (change, "")
    )
    assert error < 1.1 * plain < 7
    assert 0.83 < coverage < 0.96


def held_rows(net, X, y, **settings):
    """The targets of the rows that a fit validates on."""
    seen = []

    def spy(y, predictions):
        seen.append(y)
        return 0.0

    net.fit(X, y, metrics=[spy], callbacks=[lambda *_: True], **settings)
    return set(seen[-1].ravel().tolist())


@pytest.mark.parametrize("settings", [{}, {"epochs": 1, "validation": 0.25}], ids=["own", "share"])
def test_no_held_out_row_was_trained_on_in_this_fit_or_an_earlier_one(settings):
    X, y = table(3000)
    net, trained, rng = fm.MLP(6, [8], fm.Gaussian(), seed=0), set(), np.random.default_rng(0)
    for rows in (1000, 3000, 400, 1500):
        order = rng.permutation(np.arange(rows).repeat(rng.integers(1, 3, rows)))
        held = held_rows(net, X[order].astype(np.float32), y[order], **settings)
        assert len(held) > 0.05 * rows and not held & trained
        trained |= set(y[:rows]) - held
        net = pickle.loads(pickle.dumps(net))


def test_a_fraction_is_exact_in_each_class_and_does_not_depend_on_the_order():
    X, labels = table(1000)[0], np.arange(1000) % 10 // 7
    found = []
    for order in (slice(None), slice(None, None, -1)):
        net = fm.MLP(6, [], fm.Categorical(2), seed=0)
        share = lambda y, predictions: y.mean()  # noqa: E731
        history = net.fit(X[order], labels[order], epochs=1, validation=0.2, metrics=[share])
        assert (history.settings["validation_rows"], history.latest("<lambda>")) == (200, 0.3)
        found.append(net.state_dict()["scaling.input_shift"])
    np.testing.assert_array_equal(*found)


def test_rows_that_an_earlier_fit_trained_on_give_no_validation_loss_or_interval():
    X, y = table()
    net = fm.MLP(6, [64, 64], fm.Gaussian(), seed=0)
    net.fit(X[:500], y[:500], epochs=20)
    assert net.fit(X, y).validation_loss == []
    with pytest.raises(ValueError, match="validation"):
        net.predict_distribution(X).quantile(0.9)
    with pytest.warns(UserWarning, match="earlier fit"):
        net.fit(X, y, epochs=1, validation=0.2)
    assert net.fit(*table(seed=1)).validation_loss
    assert net.predict_distribution(X).std().min() > 4


@pytest.mark.parametrize("kind", ["noisy", "truth_table", "codes"])
def test_a_table_with_few_distinct_rows_is_learned_whole(kind):
    rng = np.random.default_rng(0)
    cells = rng.integers(32, size=4000) if kind == "noisy" else np.arange(32).repeat(5)
    chances = rng.permutation(32) % 2 * (0.6 if kind == "noisy" else 1) + 0.2 * (kind == "noisy")
    rows = np.arange(32)[:, None] >> np.arange(5) & 1
    hidden = [64, 64]
    if kind == "codes":
        rows, hidden = np.arange(32)[:, None], [fm.CategoryEmbedding([32]), 64]
    net = fm.MLP(rows.shape[1], hidden, fm.Bernoulli(), seed=0)
    net.fit(rows[cells], rng.random(len(cells)) < chances[cells])
    assert (net.predict(rows) == chances.round()).all()


@pytest.mark.parametrize(("levels", "columns"), [(4, 3), (2, 6)])
def test_a_few_rows_in_each_cell_of_one_hot_columns_are_learned(levels, columns):
    rng = np.random.default_rng(0)
    cells, means = rng.integers(64, size=200), rng.normal(size=64)
    X = np.hstack([np.eye(levels)[x] for x in np.unravel_index(cells, (levels,) * columns)])
    net = fm.MLP(X.shape[1], [64, 64], fm.Gaussian(), seed=0)
    net.fit(X, means[cells] + 0.3 * rng.normal(size=200))
    assert (net.predict(X) - means[cells]).std() < 0.6


def test_many_planned_replicates_are_held_out_together():
    X, y = table(60)
    noise, net = np.random.default_rng(0).normal(size=1500), fm.MLP(6, [8], fm.Gaussian(), seed=0)
    targets = y.repeat(25) + noise
    is_held = np.isin(targets, list(held_rows(net, X.repeat(25, axis=0), targets)))
    assert set(is_held.reshape(60, 25).sum(axis=1)) == {0, 25}


def test_rows_of_weight_zero_can_validate():
    (X, y), is_held = table(), np.arange(ROWS) < 100
    net = fm.MLP(6, [64, 64], fm.Gaussian(), seed=0)
    for _ in range(2):
        net.fit(X, y, sample_weight=~is_held, validation=(X[is_held], y[is_held]))
        assert net.predict_distribution(X).std().min() > 4


def test_a_rare_year_is_learned():
    (X, y), flag = table(), np.arange(ROWS) < 8
    net = fm.MLP(7, [32], fm.Gaussian(), seed=0)
    net.fit(with_column(X, 2020 + flag), y + 40 * flag, epochs=100, optimizer=fm.Adam(0.01))
    change = net.predict(with_column(X, 2021)) - net.predict(with_column(X, 2020))
    assert 28 < change[flag].mean() < 52


@pytest.mark.parametrize("levels", [(0.5, 0.9), (0.1, 0.5)])
def test_widening_keeps_the_median_of_levels_on_one_side(levels):
    net, (X, y) = fm.MLP(6, [64, 64], fm.Quantile(levels), seed=0), table(3000, 2)
    net.fit(*table(150), epochs=300, optimizer=fm.Adam(0.003), validation=table(1000, 1))
    quantiles, median = net.predict_distribution(X).quantile(levels), levels.index(0.5)
    np.testing.assert_allclose(quantiles[:, median], net.predict(X)[:, median])
    assert abs(np.mean(y < quantiles[:, 1 - median]) - levels[1 - median]) < 0.05


def test_equal_rows_have_equal_hashes_in_every_form():
    X = np.random.default_rng(0).integers(-1, 2, (500, 40))
    X[3] = 0
    forms = [X, -(-1.0 * X), np.asfortranarray(X, np.float32), sparse.csc_array(X), X.tolist()]
    hashes = [row_hashes(as_inputs(x, 40, np.dtype("float32")), 7) for x in forms]
    assert len(set(hashes[0])) == 500
    assert all((x == hashes[0]).all() for x in hashes)


@pytest.mark.parametrize(
    "output", [fm.Gaussian(), fm.Laplace(), fm.Gaussian(learn_scale=True), fm.Mixture(2)], ids=str
)
@pytest.mark.parametrize(
    "settings",
    [{}, {"epochs": 30}, {"epochs": 30, "validation": table(40)}],
    ids=["tiny", "epochs", "validated_on_copies"],
)
def test_an_interval_from_memorised_rows_is_refused_with_the_cure(settings, output):
    X, y = table(40)
    net = fm.MLP(6, [32], output, seed=0)
    net.fit(X, y, **settings)
    twin = fm.MLP(6, [32], output)
    twin.load_state_dict(net.state_dict())
    for each in (net, twin, pickle.loads(pickle.dumps(net))):
        np.testing.assert_allclose(each.predict_distribution(X).mean(), net.predict(X))
        with pytest.raises(ValueError, match=r"validation=\(X, y\) of new rows"):
            each.predict_distribution(X).quantile(0.9)
    net.fit(X, y, epochs=1, validation=table(200, seed=1))
    assert np.isfinite(net.predict_distribution(X).quantile(0.9)).all()


@pytest.mark.parametrize(
    "output", [fm.Gaussian(learn_scale=True), fm.Mixture(2), fm.Quantile()], ids=str
)
def test_validation_rows_widen_the_quantiles_of_a_spread_that_was_overfitted(output):
    net, (X, y) = fm.MLP(6, [64, 64], output, seed=0), table(3000, 2)
    net.fit(*table(150), epochs=300, optimizer=fm.Adam(0.003), validation=table(1000, 1))
    twin = fm.MLP(6, [64, 64], output)
    twin.load_state_dict(net.state_dict())
    assert net.state_dict()["scaling.stretch"] > 1.5
    for each in (net, twin, pickle.loads(pickle.dumps(net))):
        low, high = each.predict_distribution(X).quantile([0.05, 0.95]).T
        assert 0.85 < np.mean((low < y) & (y < high)) < 0.95


def test_a_few_epochs_on_many_copies_give_no_interval():
    X, y = table(100)
    net = fm.MLP(6, [64, 64], fm.Gaussian(), seed=0)
    net.fit(X.repeat(60, axis=0), y.repeat(60), epochs=3)
    with pytest.raises(ValueError, match="validation"):
        net.predict_distribution(X).quantile(0.9)


def test_copies_among_given_validation_rows_do_not_decide_when_a_fit_ends():
    (X, y), new = table(), table(100, 1)
    net, twin = (fm.MLP(6, [32], fm.Gaussian(), seed=0) for _ in range(2))
    with pytest.warns(UserWarning, match="300 of the 400 validation rows are copies"):
        history = net.fit(X, y, validation=(np.r_[X[:300], new[0]], np.r_[y[:300], new[1]]))
    expected = twin.fit(X, y, validation=new)
    np.testing.assert_allclose(history.validation_loss[:5], expected.validation_loss[:5], rtol=1e-4)


def test_given_validation_rows_that_an_earlier_fit_trained_on_give_no_interval():
    X, y = table()
    net = fm.MLP(6, [64, 64], fm.Gaussian(), seed=0)
    net.fit(X[:500], y[:500], epochs=20)
    net.fit(X[500:], y[500:], epochs=1, validation=(X[:100], y[:100]))
    with pytest.raises(ValueError, match="validation"):
        net.predict_distribution(X).quantile(0.9)


def test_a_small_model_on_many_rows_needs_no_validation_for_its_intervals():
    (X, y), (X_new, y_new) = table(3000), table(3000, 1)
    net = fm.MLP(6, [32], fm.Gaussian(), seed=0)
    net.fit(X, y, epochs=60)
    low, high = net.predict_distribution(X_new).quantile([0.05, 0.95]).T
    assert 0.86 < np.mean((low < y_new) & (y_new < high)) < 0.95
    net = fm.MLP(6, [32], fm.Gaussian(), seed=0)
    net.fit(X[:150].repeat(20, axis=0), y[:150].repeat(20), epochs=60)
    with pytest.raises(ValueError, match="validation"):
        net.predict_distribution(X_new).std()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, np.asfortranarray])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("density", [1, 0.03])
def test_a_fit_with_an_outlier_is_the_fit_without_its_row(density, is_first, form):
    X, y = table(2000)
    X *= np.random.default_rng(0).random(X.shape) < density
    net = fm.MLP(6, [8], fm.Gaussian(), seed=0)
    if not is_first:
        net.fit(form(X), y, epochs=1)
    twin = copy.copy(net)
    with pytest.warns(UserWarning, match=r"leaves out these rows of X.*\[1234\]"):
        history = net.fit(form(planted(X, (1234, 2), 1e9)), y, epochs=2)
    twin.fit(form(np.delete(X, 1234, axis=0)), np.delete(y, 1234), epochs=2)
    assert history.settings["outliers"] == [1234]
    assert bits(net) == bits(twin)


def test_an_outlier_in_a_chunk_or_among_the_validation_rows_is_left_out():
    (X, y), (X_held, y_held) = table(2000), table(200, 1)
    chunks = zip(np.split(planted(X, (1900, 0), 1e12), 4), np.split(y, 4), strict=True)
    net = fm.MLP(6, [32], fm.Gaussian(), seed=0)
    with pytest.warns(UserWarning, match="leaves out"):
        history = net.fit(list(chunks), validation=(X_held, planted(y_held, 0, 1e9)))
    assert min(history.validation_loss) < 20


@pytest.mark.parametrize("seed", range(5))
def test_long_tails_and_rare_signals_are_not_outliers(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack(
        [
            rng.lognormal(0, 1.5, 3000),
            rng.standard_t(3, 3000),
            rng.poisson(0.02, 3000) * rng.integers(1, 200, 3000),
            np.arange(3000) == 5,
            np.where(np.arange(3000) < 8, 1e6, rng.normal(size=3000)),
        ]
    )
    history = fm.MLP(5, [], fm.Bernoulli(), seed=0).fit(X, np.arange(3000) < 10, epochs=1)
    assert history.settings["outliers"] == []


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("is_marked", [True, False])
def test_outlying_targets_are_kept_if_an_input_marks_their_rows(is_marked, form):
    (X, y), flag = table(), np.arange(ROWS) < 5
    X, net = with_column(X, flag if is_marked else flag[::-1]), fm.MLP(7, [], fm.Gaussian(), seed=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        history = net.fit(form(X), y + 5000 * flag, epochs=1)
    assert history.settings["outliers"] == ([] if is_marked else [0, 1, 2, 3, 4])


@pytest.mark.parametrize(("usual", "rare", "new"), [(2023, 2024, 2026), (20, 20.001, 20.1)])
def test_a_column_that_varied_in_a_few_rows_has_little_effect(usual, rare, new):
    X, y = table()
    net = fm.MLP(7, [32], fm.Gaussian(), seed=0)
    net.fit(with_column(X, np.where(np.arange(ROWS) < 3, rare, usual)), y, epochs=20)
    change = net.predict(with_column(X, new)) - net.predict(with_column(X, usual))
    assert abs(change).mean() < 0.5 * y.std()


@pytest.mark.parametrize("is_raw", [True, False])
def test_a_later_fit_scales_a_column_that_was_zero_and_is_now_large(is_raw):
    (X, y), column = table(), np.random.default_rng(1).uniform(0, 1e5, ROWS)
    X, net = X if is_raw else (X - 40) / 12, fm.MLP(7, [32], fm.Gaussian(), seed=0)
    net.fit(with_column(X, 0), y, epochs=5)
    X, y = with_column(X, column), y + column / 3000
    net.fit(X, y, epochs=100, optimizer=fm.Adam(0.01))
    assert (net.predict(X) - y).std() < 6


def rounded(value, dtype):
    """That value in each row, but for rounding."""
    other = np.random.default_rng(0).uniform(1, 9, ROWS).astype(dtype)
    return (other + dtype(value)) * other / other - other if value == 0 else other * value / other


@pytest.mark.parametrize(
    "column",
    [0.0, 1.0, 2021.0, *(rounded(x, y) for x in (0, 0.3, 7e5) for y in (np.float32, np.float64))],
    ids=lambda x: f"{np.mean(x):.1g}-{np.asarray(x).dtype}",
)
@pytest.mark.parametrize("is_raw", [True, False])
@pytest.mark.parametrize("first", [[], [fm.LayerNorm()], [fm.PeriodicEmbedding(7)]], ids=str)
def test_a_column_that_never_varied_has_no_effect(first, is_raw, column):
    X, y = table()
    X = with_column(X if is_raw else (X - 40) / 12, column)
    net = fm.MLP(7, [*first, 16], fm.Gaussian(), seed=0)
    net.fit(X, y, epochs=20, optimizer=fm.Adam(0.01))
    moved = planted(X, np.s_[:, 6], 2 * X[0, 6] + 20)
    assert abs(net.predict(moved) - net.predict(X)).max() < 0.01 * y.std()


@pytest.mark.parametrize("first", [[], [fm.Residual([7])]], ids=str)
def test_a_later_fit_learns_a_column_that_has_begun_to_vary(first):
    X, y = table()
    net, flag = fm.MLP(7, [*first, 32], fm.Gaussian(), seed=0), np.arange(ROWS) % 2
    net.fit(with_column(X, 0), y, epochs=5)
    net.fit(with_column(X, flag), y + 30 * flag, epochs=100, optimizer=fm.Adam(0.01))
    assert 25 < np.mean(net.predict(with_column(X, 1)) - net.predict(with_column(X, 0))) < 35


@pytest.mark.parametrize("targets", [1, 3])
def test_named_epochs_learn_targets_between_0_and_1(targets):
    X = np.random.default_rng(0).normal(size=(2000, 8))
    y = np.sin(X[:, :targets]) + 0.5 * X[:, 3:4] * X[:, 4:5]
    y = (y - y.min(axis=0)) / np.ptp(y, axis=0)
    net = fm.MLP(8, [64, 64], fm.Gaussian(targets), seed=0)
    net.fit(X[:1000], y[:1000], epochs=100)
    assert net.score(X[1000:], y[1000:]) > 0.9


def test_a_signal_passes_through_a_very_deep_network():
    X = np.random.default_rng(0).normal(size=(1000, 4))
    net = fm.MLP(4, [32] * 30, fm.Gaussian(), seed=0)
    net.fit(X, X[:, 0], epochs=30, batch_size=32)
    assert net.score(X, X[:, 0]) > 0.8


@pytest.mark.parametrize("settings", [{}, {"epochs": 50}], ids=["own", "epochs"])
@pytest.mark.parametrize("kind", ["number", "count", "class"])
def test_a_time_limit_leaves_a_model_no_worse_than_a_constant(kind, settings):
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(3000, 20)), rng.normal(size=3000)
    output, y, outputs = {
        "number": (fm.Gaussian(), 1.5 + noise, [1.5]),
        "count": (fm.Poisson(), rng.poisson(0.1, 3000), [np.log(0.1)]),
        "class": (fm.Categorical(2), rng.random(3000) < 0.05, np.log([0.95, 0.05])),
    }[kind]
    net, constant = (fm.MLP(20, [64], output, seed=0) for _ in range(2))
    constant.weights[-1], constant.biases[-1] = np.zeros((64, output.width)), outputs
    assert net.fit(X, y, time_limit=1e-9, **settings).stopped_by == "time_limit"
    assert net.loss(X, y) < constant.loss(X, y) + 0.01


def test_a_time_limit_counts_from_before_the_data_is_read(monkeypatch):
    class Slow:
        def __array__(self, dtype=None, copy=None):
            monkeypatch.setattr(time, "monotonic", lambda: 100.0)
            return X

    X, y = table()
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    history = fm.MLP(6, [8], fm.Gaussian()).fit(Slow(), y, epochs=9, time_limit=50)
    assert (history.stopped_by, history.epochs) == ("time_limit", 1)


def test_a_large_constant_target_is_predicted_exactly():
    X, y = table()
    net = fm.MLP(6, [16], fm.Gaussian(2), seed=0)
    net.fit(X, with_column(y, 1.7e12 + 1))
    assert abs(net.predict(X)[:, 1] - (1.7e12 + 1)).max() < 0.5


def test_a_fit_without_epochs_keeps_given_weights_that_it_cannot_better():
    X = np.random.default_rng(0).normal(size=(300, 2))
    net = fm.MLP(2, [], fm.Gaussian(init=[[1.0], [2.0]]), seed=0)
    before = bits(net)
    assert net.fit(X, X @ [1, 2]).best_epoch is None
    assert bits(net) == before
