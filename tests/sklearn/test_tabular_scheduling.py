"""A tabular fit trains networks early on idle cores, and its model does not depend on that."""

import threading

import numpy as np
import pytest

from fusemlp._train import Progress
from fusemlp.sklearn import TabularClassifier, TabularRegressor
from fusemlp.sklearn.tabular._ensemble.jobs import scheduler

QUICK = {"epochs": 6, "random_state": 0}


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    """Pretends that there are many cores. Lists (status, was it needed at once) for each job."""
    started, train = [], scheduler.train_network

    def watched(job, status, time_share, _threads):
        started.append((status, status.is_needed))
        return train(job, status, time_share, 1)

    monkeypatch.setattr(scheduler, "default_threads", lambda: 16)
    monkeypatch.setattr(scheduler, "train_network", watched)
    return started


def table(rows, columns=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return X, X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(0, 0.3, rows)


@pytest.mark.parametrize("case", ["cross-fitted", "large", "screened", "validated"])
@pytest.mark.parametrize("kind", [TabularClassifier, TabularRegressor])
def test_speculation_changes_no_bit(kind, case, jobs):
    X, y = table(2500 if case == "large" else 300, 40 if case == "screened" else 4)
    y = y > 0 if kind is TabularClassifier else y
    data = {"X": X, "y": y}
    if case == "validated":
        data = {"X": X[:200], "y": y[:200], "X_val": X[200:], "y_val": y[200:]}
    found = []
    for n_jobs in (1, 3, 16):
        model = kind(**QUICK, n_jobs=n_jobs).fit(**data)
        answers = model.predict_proba if kind is TabularClassifier else model.predict_interval
        parts = answers(X), model.held_out_predictions_, model.feature_importances_
        found.append(np.concatenate([x.ravel() for x in parts]))
    assert any(not was_needed for _, was_needed in jobs)
    np.testing.assert_array_equal(found[0], found[1])
    np.testing.assert_array_equal(found[0], found[2])


def test_the_progress_bar_counts_only_the_networks_that_are_needed(monkeypatch, jobs):
    X, y = table(300)
    shown = []
    monkeypatch.setattr(Progress, "show", lambda _, done, **__: shown.append(done))
    TabularClassifier(**QUICK, n_jobs=16).fit(X, y > 0)
    assert sum(status.reported for status, _ in jobs) == pytest.approx(32)
    assert max(shown) == pytest.approx(32)


def test_a_time_limit_is_not_spent_on_speculation(jobs):
    TabularRegressor(**QUICK, n_jobs=16, time_limit=0.3).fit(*table(300))
    assert {was_needed for _, was_needed in jobs} == {True}


def test_an_interruption_ends_every_job_and_leaves_no_model(monkeypatch, jobs):
    def interrupted(*_):
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    monkeypatch.setattr(scheduler, "wait", interrupted)
    model = TabularRegressor(epochs=10**6, n_jobs=8)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*table(7000))
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon:
            thread.join(60)
            assert not thread.is_alive()
    assert not hasattr(model, "members_")
