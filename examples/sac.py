"""Soft actor-critic (Haarnoja and others, 2018) swings up the pendulum of Pendulum-v1.

It has twin critics and a learned temperature. The settings are the defaults of stable-baselines3,
and the observations are scaled to lie between -1 and 1.
"""

import argparse
import copy
import functools
import time

import gymnasium as gym
import numpy as np

import fusemlp as fm
from returns import mean_return

ENVIRONMENT, STEPS = "Pendulum-v1", 7500
RANDOM_STEPS, BATCH, DISCOUNT, TARGET_SHARE = 100, 256, 0.99, 0.005
LEAST_LOG_STD, MOST_LOG_STD = -20, 2
ONE = np.ones((1, 1), np.float32)


def environment() -> gym.Env:
    """With the raw speeds, of up to 8, the return often falls back after it has settled."""
    return gym.wrappers.RescaleObservation(gym.make(ENVIRONMENT), np.float32(-1), np.float32(1))


class Draw:
    """Actions tanh(mean + std * noise), and their log densities, from an actor's outputs."""

    def __init__(self, outputs: np.ndarray, noise: np.ndarray) -> None:
        mean, unbounded = outputs[:, : noise.shape[1]], outputs[:, noise.shape[1] :]
        log_std = unbounded.clip(LEAST_LOG_STD, MOST_LOG_STD)
        self.is_unclipped, self.offsets = log_std == unbounded, np.exp(log_std) * noise
        self.actions = np.tanh(mean + self.offsets)
        self.slopes = 1 - self.actions**2
        terms = (noise**2 + float(np.log(2 * np.pi))) / 2 + log_std + np.log(self.slopes + 1e-6)
        self.log_densities = -terms.sum(axis=1, keepdims=True)

    def gradient(self, by_action: np.ndarray, by_log_density: float) -> np.ndarray:
        """Returns a loss's gradient by the outputs, from those by the actions and log densities."""
        squashing = 2 * self.actions / (self.slopes + 1e-6)
        by_mean = (by_action + by_log_density * squashing) * self.slopes
        return np.hstack([by_mean, (by_mean * self.offsets - by_log_density) * self.is_unclipped])


class Agent:
    def __init__(self, inputs: int, actions: int, seed: int, units: int, rate: float) -> None:
        self.actions, self.rng, hidden = actions, np.random.default_rng(seed), [units, units]
        self.actor = fm.MLP(inputs, hidden, fm.Gaussian(2 * actions), seed=3 * seed)
        self.critics = [
            fm.MLP(inputs + actions, hidden, fm.Gaussian(), seed=3 * seed + i) for i in (1, 2)
        ]
        self.targets = copy.deepcopy(self.critics)
        # The temperature's logarithm is the one weight of a network whose input is 1.
        log_temperature = fm.MLP(1, [], fm.Gaussian(init="zeros", bias=False), seed=0)
        trainer = functools.partial(fm.Trainer, optimizer=fm.Adam(rate), precision="int16")
        self.actor_trainer = trainer([self.actor, log_temperature])
        self.critic_trainers = [trainer(critic) for critic in self.critics]
        # With every layer frozen, a trainer only runs its networks and passes gradients back.
        frozen = functools.partial(trainer, freeze=["hidden", "output"])
        self.frozen_actor = frozen(self.actor)
        self.frozen_critics, self.frozen_targets = frozen(self.critics), frozen(self.targets)

    def draw(self, outputs: np.ndarray) -> Draw:
        return Draw(outputs, self.rng.standard_normal((len(outputs), self.actions), np.float32))

    def actor_gradient(self, states: np.ndarray, draw: Draw, temperature: float) -> np.ndarray:
        """Returns the gradient of mean(temperature * log density - lesser value) by the outputs."""
        first, second = self.frozen_critics.forward(np.hstack([states, draw.actions]))
        share, is_first = np.float32(-1 / len(states)), first <= second
        by_input = sum(self.frozen_critics.backward([share * is_first, share * ~is_first]))
        return draw.gradient(by_input[:, -self.actions :], temperature / len(states))

    def learn(self, batch: list[np.ndarray]) -> None:
        states, actions, rewards, following, discounts = batch
        outputs, log_temperature = self.actor_trainer.forward([states, ONE])
        temperature = np.exp(log_temperature).item()

        later = self.draw(self.frozen_actor.forward(following))
        future = np.minimum(*self.frozen_targets.forward(np.hstack([following, later.actions])))
        values = rewards + discounts * (future - temperature * later.log_densities)
        pairs = np.hstack([states, actions])
        for trainer in self.critic_trainers:
            trainer.step(pairs, values)

        # The temperature rises while the entropy is under its target, of -1 for each action.
        draw = self.draw(outputs)
        by_temperature = ONE * (self.actions - draw.log_densities.mean())
        by_outputs = self.actor_gradient(states, draw, temperature)
        self.actor_trainer.backward([by_outputs, by_temperature])
        self.actor_trainer.update()

        for target, critic in zip(self.targets, self.critics, strict=True):
            target.copy_from(critic, share=TARGET_SHARE)


def train(env: gym.Env, steps: int, seed: int, units: int = 256, rate: float = 3e-4) -> fm.MLP:
    """Returns the actor. Its actions lie between -1 and 1, in units of the environment's limit."""
    (inputs,), (actions,) = env.observation_space.shape, env.action_space.shape
    agent, (state, _) = Agent(inputs, actions, seed, units, rate), env.reset(seed=seed)
    memory = [np.empty((steps, width), np.float32) for width in (inputs, actions, 1, inputs, 1)]
    for step in range(steps):
        if step < RANDOM_STEPS:
            action = agent.rng.uniform(-1, 1, actions)
        else:
            action = agent.draw(agent.actor.linear_outputs(state[None])).actions[0]
        following, reward, terminated, truncated, _ = env.step(action * env.action_space.high)
        transition = state, action, reward, following, 0 if terminated else DISCOUNT
        for column, value in zip(memory, transition, strict=True):
            column[step] = value
        state = env.reset()[0] if terminated or truncated else following
        if step >= RANDOM_STEPS:
            rows = agent.rng.integers(step + 1, size=BATCH)
            agent.learn([column.take(rows, axis=0) for column in memory])
    return agent.actor


def best_action(actor: fm.MLP, env: gym.Env, state: np.ndarray) -> np.ndarray:
    mean, _ = np.split(actor.linear_outputs(state[None])[0], 2)
    return np.tanh(mean) * env.action_space.high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--units", type=int, default=256, help="of each hidden layer")
    parser.add_argument("--rate", type=float, default=3e-4, help="the learning rate")
    args = parser.parse_args()
    env, began = environment(), time.perf_counter()
    actor = train(env, args.steps, args.seed, args.units, args.rate)
    print(f"seconds of training: {time.perf_counter() - began:.2f}")
    print(f"mean return: {mean_return(env, lambda state: best_action(actor, env, state)):.0f}")


if __name__ == "__main__":
    main()
