"""Proximal policy optimisation (Schulman and others, 2017) balances the pole of CartPole-v1.

The settings are the defaults of stable-baselines3. Advantages are generalised advantage estimates
(Schulman and others, 2016).
"""

import argparse
import time
from collections.abc import Iterator

import gymnasium as gym
import numpy as np

import fusemlp as fm
from returns import mean_return

ENVIRONMENT, ACTIONS, STEPS = "CartPole-v1", 2, 51_200
ROLLOUT, EPOCHS, BATCH = 2048, 10, 64
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
# A product with this puts each row's sum in all its columns, in less time than `sum` takes.
ROW_SUM = np.ones((ACTIONS, ACTIONS), np.float32)


def environment() -> gym.Env:
    return gym.make(ENVIRONMENT)


def rollouts(env: gym.Env, actor: fm.MLP, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
    """Yields states, actions, rewards, next states and two flags, for ROLLOUT steps at a time."""
    state, _ = env.reset(seed=int(rng.integers(2**31)))
    while True:
        steps = []
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        for noise in rng.gumbel(size=(ROLLOUT, 1, ACTIONS)).astype(np.float32):
            action = (actor.linear_outputs(state[None]) + noise).argmax()
            following, reward, terminated, truncated, _ = env.step(action)
            steps.append((state, action, reward, following, terminated, terminated or truncated))
            state = env.reset()[0] if terminated or truncated else following
        yield [np.array(column) for column in zip(*steps, strict=True)]


def advantages_of(errors: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Returns the discounted sums of the temporal-difference errors, to each episode's end."""
    sums, total = [], 0.0
    for error, is_last in zip(errors[::-1].tolist(), ended[::-1].tolist(), strict=True):
        total = error if is_last else error + DISCOUNT * GAE_LAMBDA * total
        sums.append(total)
    return np.array(sums[::-1], np.float32)


def surrogate_terms(
    taken: np.ndarray, old_chances: np.ndarray, advantages: np.ndarray
) -> list[np.ndarray]:
    """Returns the arguments of `policy_gradient` that stay the same while the actor learns.

    `taken` has the actions as one-hot rows. Each result has that shape too, since NumPy is slow to
    broadcast along short rows.
    """
    limits = advantages + CLIP * abs(advantages)
    return [taken, taken / old_chances * advantages, limits.repeat(ACTIONS, axis=-1)]


def policy_gradient(
    logits: np.ndarray, taken: np.ndarray, factors: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Returns the gradient of -min(ratio * advantage, clip(ratio) * advantage) by the logits."""
    chances = np.exp(logits)
    chances /= chances.dot(ROW_SUM)
    gains = (chances * factors).dot(ROW_SUM)  # ratio * advantage
    gains[gains > limits] = 0
    return (chances - taken) * gains


def network(inputs: int, output: fm.Categorical | fm.Gaussian, seed: int) -> fm.MLP:
    layer = fm.Dense(64, "tanh", init=fm.Orthogonal(2**0.5))
    return fm.MLP(inputs, [layer, layer], output, seed=seed)


def train(env: gym.Env, steps: int, seed: int) -> fm.MLP:
    """Returns the actor, after at least that many steps of the environment."""
    rng, (inputs,) = np.random.default_rng(seed), env.observation_space.shape
    actor = network(inputs, fm.Categorical(ACTIONS, init=fm.Orthogonal(0.01)), 2 * seed)
    critic = network(inputs, fm.Gaussian(init=fm.Orthogonal()), 2 * seed + 1)
    trainer = fm.Trainer([actor, critic], fm.Adam(3e-4, epsilon=1e-5), clip_norm=0.5)
    experience = rollouts(env, actor, rng)
    for _ in range(0, steps, ROLLOUT):
        states, actions, rewards, following, terminated, ended = next(experience)
        # An episode that only ran out of time keeps the value of its last state.
        values, future = critic.predict(states), critic.predict(following) * ~terminated
        advantages = advantages_of(rewards + DISCOUNT * future - values, ended)
        returns = (values + advantages)[:, None]
        taken = np.eye(ACTIONS, dtype=np.float32)[actions]
        chances = (actor.predict_proba(states) * taken).dot(ROW_SUM)

        # These arrays hold every batch of every epoch. Each batch standardises its own advantages.
        rows = np.reshape([rng.permutation(ROLLOUT) for _ in range(EPOCHS)], (-1, BATCH))
        states, returns, taken, chances, advantages = (
            x.take(rows, axis=0) for x in (states, returns, taken, chances, advantages)
        )
        advantages -= advantages.mean(axis=1, keepdims=True)
        advantages /= advantages.std(axis=1, ddof=1, keepdims=True) + 1e-8
        terms = surrogate_terms(taken, chances, advantages[..., None] / BATCH)
        for X, targets, *batch in zip(states, returns, *terms, strict=True):
            trainer.backward(policy_gradient(trainer.forward(X, actor), *batch), actor)
            trainer.backward((trainer.forward(X, critic) - targets) / BATCH, critic)
            trainer.update()
    return actor


def best_action(actor: fm.MLP, _: gym.Env, state: np.ndarray) -> int:
    return int(actor.predict(state[None])[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    env, began = environment(), time.perf_counter()
    actor = train(env, args.steps, args.seed)
    print(f"seconds of training: {time.perf_counter() - began:.2f}")
    print(f"mean return: {mean_return(env, lambda state: best_action(actor, env, state)):.0f}")


if __name__ == "__main__":
    main()
