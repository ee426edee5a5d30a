"""Solves differential equations whose solutions are known, and measures the relative L2 error.

smooth     gives each smooth problem 10 seconds
hard       records the error over time on each hard problem
deepxde    races DeepXDE on the hard problems, to the error that its run ends with, or to its
           best if it is stopped at the cap
"""

from __future__ import annotations

import argparse
import math
import time
import warnings
from typing import Any

from equations_deepxde import SETTINGS, errors_over_time
from equations_problems import HARD, TUNED, UNTUNED, Case, relative_error
from fusemlp import pde
from report import publish
from timing import CORES, own_process

Trace = list[tuple[float, float]]
REPORTED_SECONDS = 1, 3, 10


def solved(case: Case, seconds: float, seed: int, goal: float = 0) -> tuple[pde.Solution, Trace]:
    """Returns the solution, and the seconds and the error after each round. It ends at the goal."""
    (X, exact), trace, start = case.test_points, [], time.perf_counter()

    def measure(solution: pde.Solution) -> bool:
        nonlocal start
        now = time.perf_counter()
        error = relative_error(solution.net.predict(X).reshape(exact.shape), exact)
        trace.append((now - start, error))
        start += time.perf_counter() - now
        return error <= goal

    problem = case.equations, case.domain, case.conditions
    with warnings.catch_warnings(action="ignore", category=pde.ConvergenceWarning):
        solution = pde.solve(
            *problem, **case.options, time_limit=seconds, seed=seed, progress=measure
        )
    measure(solution)
    return solution, trace


def outcome(solution: pde.Solution, trace: Trace) -> dict[str, Any]:
    seconds, error = trace[-1]
    verdict = {"estimate": solution.error, "converged": solution.converged}
    return {"seconds": seconds, "error": error, **verdict}


def seconds_to(goal: float, trace: Trace) -> float | None:
    return next((seconds for seconds, error in trace if error <= goal), None)


def smooth(name: str, args: argparse.Namespace) -> dict[str, Any]:
    return outcome(*solved((TUNED | UNTUNED)[name](), args.seconds or 10, args.seed))


def hard(name: str, args: argparse.Namespace) -> dict[str, Any]:
    limit = args.seconds or (60 if name == "Burgers" else 20)
    solution, trace = solved(HARD[name](), limit, args.seed)
    errors = {f"{x} s": [None, *(e for s, e in trace if s <= x)][-1] for x in REPORTED_SECONDS}
    return errors | outcome(solution, trace)


def deepxde(name: str, args: argparse.Namespace) -> dict[str, Any]:
    case = HARD[name]()
    with own_process(CORES) as call:
        theirs, is_capped = call(errors_over_time, name, case.test_points, args.cap)
    goal = min(error for _, error in theirs) if is_capped else theirs[-1][1]
    ours = solved(case, args.seconds or 10, args.seed, goal)[1]
    return {
        "error": goal,
        "whole_run": theirs[-1][0],
        "theirs": seconds_to(goal, theirs),
        "ours": seconds_to(goal, ours),
        "is_capped": is_capped,
        "is_own_example": SETTINGS[name].is_own_example,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["smooth", "hard", "deepxde"])
    parser.add_argument("--tuned", action="store_true", help="the smooth problems of the tuning")
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of problems' names")
    parser.add_argument("--seconds", type=float, help="our time limit for each problem")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cap", type=float, default=math.inf, help="DeepXDE's seconds for each")
    args = parser.parse_args()
    problems = HARD if args.part != "smooth" else TUNED if args.tuned else UNTUNED
    run = {"smooth": smooth, "hard": hard, "deepxde": deepxde}[args.part]
    solved(TUNED["Poisson"](), 0.3, 0)  # so that no problem is charged for the imports
    names = [x for x in problems if x.startswith(tuple(args.only))]
    publish(f"equations_{args.part}", [{"problem": x, **run(x, args)} for x in names])


if __name__ == "__main__":
    main()
