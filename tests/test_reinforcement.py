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


@pytest.mark.parametrize(("log_std", "direction"), [(-0.5, -1), (-5, 1)])
def test_the_temperature_rises_only_if_the_entropy_is_under_its_target(sac, log_std, direction):
    agent = sac.Agent(3, 1, seed=0, units=16, rate=1e-3)
    agent.actor.biases[-1][1] = log_std
    agent.learn([np.zeros((256, x), np.float32) for x in (3, 1, 1, 3, 1)])
    _, log_temperature = agent.actor_trainer.net
    assert log_temperature.weights[0].item() == pytest.approx(direction * 1e-3, rel=1e-3)


def test_sac_takes_the_steps_that_stable_baselines3_takes(sac, monkeypatch):
    library, torch = pytest.importorskip("stable_baselines3"), pytest.importorskip("torch")
    rng, agent = np.random.default_rng(0), sac.Agent(3, 1, seed=0, units=16, rate=3e-4)
    peer = library.SAC("MlpPolicy", sac.ENVIRONMENT, policy_kwargs={"net_arch": [16, 16]}, seed=0)
    peer.learn(100)  # These steps only fill its memory.
    batch, noise = peer.replay_buffer.sample(256), rng.standard_normal((256, 1), np.float32)
    monkeypatch.setattr(peer.replay_buffer, "sample", lambda *_, **__: batch)
    monkeypatch.setattr(
        torch.distributions.normal, "_standard_normal", lambda *_, **__: torch.tensor(noise)
    )
    monkeypatch.setattr(agent, "draw", lambda outputs: sac.Draw(outputs, noise))

    def peer_parameters():
        """Yields each of the agent's networks, with the peer's weights and biases in turn."""
        for net, module in zip(
            [agent.actor, *agent.critics, *agent.targets],
            [peer.actor, *peer.critic.q_networks, *peer.critic_target.q_networks],
            strict=True,
        ):
            arrays = [x.detach().numpy().T for x in module.parameters()]
            if net is agent.actor:  # The peer has a layer for the means and one for the scales.
                arrays[4:] = np.hstack(arrays[4::2]), np.hstack(arrays[5::2])
            yield net, arrays

    for net, arrays in peer_parameters():
        net.weights, net.biases = arrays[::2], arrays[1::2]
    columns = batch.observations, batch.actions, batch.rewards, batch.next_observations
    for _ in range(30):
        agent.learn([x.numpy() for x in (*columns, 0.99 * (1 - batch.dones))])
    peer.train(30, 256)
    for net, arrays in peer_parameters():
        for ours, theirs in zip(
            [*net.weights, *net.biases], arrays[::2] + arrays[1::2], strict=True
        ):
            assert ours == pytest.approx(theirs, abs=1e-4)
    log_temperature = agent.actor_trainer.net[1].weights[0].item()
    assert log_temperature == pytest.approx(peer.log_ent_coef.item(), abs=1e-5)


def test_ppo_balances_the_pole(ppo, monkeypatch, capsys):
    # Random actions get about 22, and the most is 500.
    assert printed_return(ppo, monkeypatch, capsys, "") > 300


def test_sac_swings_the_pendulum_up(sac, monkeypatch, capsys):
    # Random actions get about -1,200.
    assert printed_return(sac, monkeypatch, capsys, "--units 64 --rate 2e-3 --steps 7000") > -600
