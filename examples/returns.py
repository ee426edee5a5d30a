"""Evaluates a policy on a gymnasium environment, for the examples of PPO and SAC."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def mean_return(env: gym.Env, policy: Callable[[np.ndarray], Any], episodes: int = 20) -> float:
    """Returns the mean of the episodes' total rewards. Every call has the same first states."""
    total = 0.0
    for seed in range(episodes):
        (state, _), has_ended = env.reset(seed=seed), False
        while not has_ended:
            state, reward, terminated, truncated, _ = env.step(policy(state))
            total, has_ended = total + float(reward), terminated or truncated
    return total / episodes
