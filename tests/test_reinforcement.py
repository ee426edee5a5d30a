"""The examples of PPO and SAC: their gradients against finite differences, and their learning."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import fusemlp as fm

gym = pytest.importorskip("gymnasium")


@pytest.fixture
def ppo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("ppo")


@pytest.fixture
def sac(ppo):
    return importlib.import_module("sac")


def differences(row_losses, outputs, step=1e-6):
    """Returns each row's central differences by each of its outputs."""
    moves = step * np.eye(outputs.shape[1])
    return (
        np.transpose([row_losses(outputs + x) - row_losses(outputs - x) for x in moves]) / step / 2
    )


def printed_return(example, monkeypatch, capsys, arguments):
    monkeypatch.setattr("sys.argv", [example.__name__, *arguments.split()])
    example.main()
    return float(capsys.readouterr().out.rpartition("mean return: ")[2])


def test_the_policy_gradient_is_that_of_the_clipped_objective(ppo):
    rng = np.random.default_rng(0)
    logits, advantages = rng.normal(size=(200, 2)), rng.normal(size=(200, 1))
    taken = np.eye(2)[rng.integers(2, size=200)]

    def chances(logits):
        return (special.softmax(logits, axis=1) * taken).sum(axis=1, keepdims=True)

    def losses(logits):
        ratios = chances(logits) / old
        return -np.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)[:, 0]

    old = chances(logits) * rng.uniform(0.6, 1.6, (200, 1))
    expected = differences(losses, logits)
    assert 20 < expected.any(axis=1).sum() < 180  # Some rows are clipped, and some are not.
    found = ppo.policy_gradient(logits, *ppo.surrogate_terms(taken, old, advantages))
    assert found == pytest.approx(expected, abs=1e-7)


def test_advantages_are_summed_to_the_end_of_each_episode(ppo):
    decay, ended = 0.99 * 0.95, np.array([False, False, True, False, False])
    expected = [1 + 2 * decay + 3 * decay**2, 2 + 3 * decay, 3, 4 + 5 * decay, 5]
    assert ppo.advantages_of(np.arange(1.0, 6), ended) == pytest.approx(expected)


def test_a_draw_has_the_density_of_a_squashed_gaussian(sac):
    rng = np.random.default_rng(0)
    outputs = rng.uniform(-1, 0, (50, 4))
    draw = sac.Draw(outputs, rng.normal(size=(50, 2)))
    normal = stats.norm(outputs[:, :2], np.exp(outputs[:, 2:]))
    above, below = (normal.cdf(np.arctanh(draw.actions + x)) for x in (1e-7, -1e-7))
    expected = np.log((above - below) / 2e-7).sum(axis=1)
    assert draw.log_densities[:, 0] == pytest.approx(expected, abs=1e-3)


def test_the_actors_gradient_passes_through_the_lesser_critic(sac):
    rng, agent = np.random.default_rng(0), sac.Agent(3, 2, seed=0, units=16, rate=1e-3)
    states, outputs, noise = (rng.normal(0, 0.5, (40, x)) for x in (3, 4, 2))
    outputs[:5, 2], noise[:5, 0] = 3, 0.1  # These scales are clipped.
    critics = [fm.MLP(5, x.hidden, x.output, dtype="float64") for x in agent.critics]

    def values(outputs):
        pairs = np.hstack([states, sac.Draw(outputs, noise).actions])
        return np.array([x.predict(pairs) for x in critics])

    def losses(outputs):
        log_densities = sac.Draw(outputs, noise).log_densities[:, 0]
        return (0.3 * log_densities - values(outputs).min(axis=0)) / 40

    for exact, critic in zip(critics, agent.critics, strict=True):
        exact.copy_from(critic)
    # Each critic is the lesser on half of the rows.
    shift = np.median(np.subtract(*values(outputs)))
    for second in (critics[1], agent.critics[1]):
        second.biases[-1][:] += shift
    found = agent.actor_gradient(states, sac.Draw(outputs, noise), 0.3)
    assert found == pytest.approx(differences(losses, outputs), abs=1e-7)


def test_ppo_balances_the_pole(ppo, monkeypatch, capsys):
    # Random actions get about 22, and the most is 500.
    assert printed_return(ppo, monkeypatch, capsys, "") > 400


def test_sac_swings_the_pendulum_up(sac, monkeypatch, capsys):
    # Random actions get about -1,200.
    assert printed_return(sac, monkeypatch, capsys, "--units 64 --rate 2e-3 --steps 7000") > -400
