"""An actor and a critic learn to swing a pendulum up with a weak motor, and to balance it.

The method is the deep deterministic policy gradient (Lillicrap and others, 2016). The critic learns
what an action is worth, and the actor climbs the gradient that the critic passes back to it.
"""

import copy
import time

import matplotlib.pyplot as plt
import numpy as np

import fusemlp as fm
import pictures

GRAVITY, MOTOR, TOP_SPEED, TICK = 15.0, 6.0, 8.0, 0.05  # in radians and seconds
EPISODE, PENDULUMS, BATCH, DISCOUNT = 200, 16, 128, 0.98


def start(count: int, rng: np.random.Generator) -> np.ndarray:
    """A state is an angle from upright, and a speed."""
    return rng.uniform([-np.pi, -1], [np.pi, 1], (count, 2))


def advance(states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The next states, and the rewards. An action lies between -1 and 1."""
    angle, speed = states.T
    rewards = -(angle**2 + 0.1 * speed**2 + 0.004 * actions[:, 0] ** 2) / 10
    push = GRAVITY * np.sin(angle) + MOTOR * actions[:, 0]
    speed = np.clip(speed + TICK * push, -TOP_SPEED, TOP_SPEED)
    angle = (angle + TICK * speed + np.pi) % (2 * np.pi) - np.pi
    return np.column_stack([angle, speed]), rewards


def observe(states: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1] / 4])


def act(actor: fm.MLP, seen: np.ndarray) -> np.ndarray:
    return np.tanh(actor.linear_outputs(seen))


class Learner:
    def __init__(self) -> None:
        self.actor = fm.MLP(3, [64, 64], fm.Gaussian(init="zeros"), seed=0)
        self.critic = fm.MLP(4, [64, 64], fm.Gaussian(), seed=1)
        # Slow copies of the two give the critic steady targets.
        self.slow_actor, self.slow_critic = copy.deepcopy((self.actor, self.critic))
        self.actor_trainer = fm.Trainer(self.actor, fm.Adam(1e-3))
        self.critic_trainer = fm.Trainer(self.critic, fm.Adam(2e-3))
        # With every layer frozen, a trainer only passes gradients back.
        self.judge = fm.Trainer(self.critic, freeze=["hidden", "output"])

    def learn(self, batch: np.ndarray) -> None:
        """A row holds what was seen (3), the action, the reward, and what was seen next (3)."""
        seen, seen_and_done, rewards, later = batch[:, :3], batch[:, :4], batch[:, 4], batch[:, 5:]
        future = self.slow_critic.predict(np.hstack([later, act(self.slow_actor, later)]))
        self.critic_trainer.step(seen_and_done, rewards + DISCOUNT * future)

        # The actor's cost is minus the mean value, and a little for an output that saturates tanh.
        outputs = self.actor_trainer.forward(seen)
        actions = np.tanh(outputs)
        self.judge.forward(np.hstack([seen, actions]))
        by_action = self.judge.backward(np.full((BATCH, 1), -1 / BATCH))[:, 3:]
        self.actor_trainer.backward(by_action * (1 - actions**2) + 1e-3 * outputs / BATCH)
        self.actor_trainer.update()

        self.slow_actor.copy_from(self.actor, share=0.01)
        self.slow_critic.copy_from(self.critic, share=0.01)


def rehearse(actor: fm.MLP) -> np.ndarray:
    """The angles, (steps, pendulums), from the same 100 starts each time."""
    states, angles = start(100, np.random.default_rng(1)), []
    for _ in range(EPISODE):
        states, _ = advance(states, act(actor, observe(states)))
        angles.append(states[:, 0])
    return np.array(angles)


def upright(angles: np.ndarray) -> float:
    """The percentage that stay within 15 degrees of the top for the last two seconds."""
    return 100 * float((abs(angles[-40:]) < np.radians(15)).all(axis=0).mean())


def main() -> None:
    args = pictures.arguments(__doc__, "actor_critic.png")
    episodes, rng, learner = 25 if args.quick else 50, np.random.default_rng(0), Learner()
    memory = np.empty((episodes * EPISODE * PENDULUMS, 8), np.float32)
    progress, stored, began = [upright(rehearse(learner.actor))], 0, time.perf_counter()
    for _ in range(episodes):
        states = start(PENDULUMS, rng)
        for _ in range(EPISODE):
            seen = observe(states)
            actions = np.clip(act(learner.actor, seen) + rng.normal(0, 0.4, (PENDULUMS, 1)), -1, 1)
            states, rewards = advance(states, actions)
            memory[stored : stored + PENDULUMS] = np.column_stack(
                [seen, actions, rewards, observe(states)]
            )
            stored += PENDULUMS
            learner.learn(memory[rng.integers(stored, size=BATCH)])
        progress.append(upright(rehearse(learner.actor)))
    print(f"trained {episodes * EPISODE:,} steps in {time.perf_counter() - began:.1f} s")
    print(f"upright before and after: {progress[0]:.0f}%, {progress[-1]:.0f}%")

    figure, (curve, swings, policy) = plt.subplots(1, 3, figsize=(11.5, 3.5))
    curve.plot(np.arange(episodes + 1) * EPISODE, progress)
    curve.set(title="Pendulums that end upright", xlabel="training steps", ylabel="%")
    heights = np.cos(rehearse(learner.actor)[:100, :12])
    swings.plot(np.arange(100) * TICK, heights, color=pictures.BLUE, linewidth=1)
    swings.set(title="Twelve swings", xlabel="seconds", ylabel="height of the tip")
    angles, speeds = np.meshgrid(np.linspace(-np.pi, np.pi, 120), np.linspace(-8, 8, 120))
    torques = act(learner.actor, observe(np.column_stack([angles.ravel(), speeds.ravel()])))
    shades = policy.pcolormesh(
        np.degrees(angles), speeds, torques.reshape(120, 120), cmap=plt.get_cmap("RdBu_r", 15)
    )
    policy.set(title="The actor's torque", xlabel="degrees from upright", ylabel="radians a second")
    figure.colorbar(shades)
    pictures.save(figure, args.out)


if __name__ == "__main__":
    main()
