"""Times examples/ppo.py and examples/sac.py beside stable-baselines3, and compares their returns.

python bench/reinforcement.py
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from report import ROOT, publish
from timing import CORE_COUNTS, CORES, own_process

sys.path.append(os.fspath(ROOT / "examples"))

PEER = "stable-baselines3"
# The steps of the short runs that warm a process up, and choose the peer's number of cores.
TRIAL_STEPS = {"ppo": 4096, "sac": 300}
Policy = Callable[[Any], Any]


def train_ours(name: str, env: gym.Env, steps: int, seed: int) -> Policy:
    example = importlib.import_module(name)
    return functools.partial(example.best_action, example.train(env, steps, seed), env)


def train_peer(name: str, env: gym.Env, steps: int, seed: int) -> Policy:
    import stable_baselines3
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    # PPO's own epsilon applies only if it is given no optimizer settings.
    adam = {"fused": True} | ({"eps": 1e-5} if name == "ppo" else {})
    algorithm = getattr(stable_baselines3, name.upper())
    model = algorithm("MlpPolicy", env, policy_kwargs={"optimizer_kwargs": adam}, seed=seed)
    model.learn(steps)
    return lambda state: model.predict(state, deterministic=True)[0]


def measure(contender: str, name: str, steps: int, seed: int, evaluates: bool) -> dict[str, float]:
    """Returns the time to make and train an agent and, if it `evaluates`, the agent's return."""
    example = importlib.import_module(name)
    env, train = example.environment(), train_peer if contender == PEER else train_ours
    wall, processor = time.perf_counter(), time.process_time()
    policy = train(name, env, steps, seed)
    row = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - processor}
    return row | {"mean_return": example.mean_return(env, policy)} if evaluates else row


def race(name: str, seeds: int) -> list[dict[str, Any]]:
    """The two libraries take turns, so that a slow spell of the machine meets both."""
    example, trial = importlib.import_module(name), (name, TRIAL_STEPS[name], 0, False)
    seconds = {}
    for cores in CORE_COUNTS:
        with own_process(cores) as call:
            seconds[cores] = min(call(measure, PEER, *trial)["seconds"] for _ in range(2))
    counts = {"fusemlp": CORES, PEER: min(seconds, key=seconds.get)}
    task, rows = f"{name.upper()}, {example.ENVIRONMENT}, {example.STEPS:,}", []
    with own_process(CORES) as ours, own_process(counts[PEER]) as theirs:
        calls = {"fusemlp": ours, PEER: theirs}
        for contender, call in calls.items():
            call(measure, contender, *trial)
        for seed in range(seeds):
            for contender, call in calls.items():
                row = {"task": task, "contender": contender, "cores": counts[contender]}
                found = call(measure, contender, name, example.STEPS, seed, True)
                rows.append(row | {"seed": seed} | found)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    count = parser.parse_args().seeds
    publish("reinforcement", [row for name in TRIAL_STEPS for row in race(name, count)])
