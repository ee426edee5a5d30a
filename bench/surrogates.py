"""SurrogateRegressor against a Gaussian process, on small designs of computer experiments.

python bench/surrogates.py             on the functions that it was not tuned to
python bench/surrogates.py --tuning    on those that it was
python bench/surrogates.py --parts accuracy gradients --contenders SurrogateRegressor
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import fusemlp as fm
from designs import REPORTED, TUNING, Design, Process
from fusemlp.sklearn import SurrogateRegressor, TabularRegressor
from report import publish
from responses import FUNCTIONS
from simulators import Array
from timing import time_calls

Row = dict[str, Any]
# A central interval of this many deviations on each side holds 90% of a normal distribution.
DEVIATIONS = 1.6449
GRADIENT_ROWS = 60
TIMED = [Design("piston", rows) for rows in (100, 300, 600)]
# This design trains with SOAP. The process gets as many of its rows as it can take in seconds.
LARGE, PROCESS_ROWS = Design("arm", 10_000), 1500


def small_network(X: Array, y: Array) -> fm.MLP:
    net = fm.MLP(X.shape[1], [fm.Dense(16, "tanh")] * 2, fm.Gaussian(), seed=0)
    net.fit(X, y, progress=False)
    return net


CONTENDERS: dict[str, Callable[[Array, Array], Any]] = {
    "SurrogateRegressor": lambda X, y: SurrogateRegressor(random_state=0).fit(X, y),
    "TabularRegressor": lambda X, y: TabularRegressor(random_state=0, progress=False).fit(X, y),
    "MLP.fit": small_network,
}


def timed(fit: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return fit(*arguments), time.perf_counter() - start


def measured(name: str, fit: Callable[[Array, Array], Any], design: Design) -> Row:
    """The error is the RMSE from the exact function, over that function's deviation."""
    X, y, test, exact, noisy = design.data()
    model, seconds = timed(fit, X, y)
    row: Row = {"design": str(design), "contender": name, "seconds": seconds}
    if isinstance(model, Process | SurrogateRegressor):
        mean, std = model.predict(test, return_std=True)
        row["coverage"] = float(np.mean(abs(mean - noisy) <= DEVIATIONS * std))
        # These rows lie beyond the design's box, by half its width in some input.
        centre, reach = (X.max(axis=0) + X.min(axis=0)) / 2, np.ptp(X, axis=0)
        far = centre + (test - centre) / abs((test - centre) / reach).max(axis=1, keepdims=True)
        row["widening"] = float(np.median(model.predict(far, return_std=True)[1]) / np.median(std))
    else:
        mean = model.predict(test)
    return row | {"error": float(np.sqrt(np.mean((mean - exact) ** 2)) / exact.std())}


def accuracy(designs: list[Design], names: list[str]) -> Iterator[Row]:
    for design in designs:
        yield measured("process", Process, design)
        yield from (measured(name, CONTENDERS[name], design) for name in names)


def gradient_of(name: str, X: Array) -> Array:
    """Returns central differences, whose error is far below that of any fit."""
    function, ranges = FUNCTIONS[name]
    steps = np.diag(1e-6 * np.ptp(ranges, axis=1))
    return np.transpose([(function((X + x).T) - function((X - x).T)) / 2 / x.sum() for x in steps])


def gradients(designs: list[Design], names: list[str]) -> Iterator[Row]:
    """The process has only the values."""
    for function in dict.fromkeys(x.function for x in designs):

        def fit(X: Array, y: Array, function: str = function) -> SurrogateRegressor:
            return SurrogateRegressor(random_state=0).fit(X, y, gradient_of(function, X))

        yield measured("process", Process, Design(function, GRADIENT_ROWS))
        yield measured("SurrogateRegressor", fit, Design(function, GRADIENT_ROWS))


def large(designs: list[Design], names: list[str]) -> Iterator[Row]:
    yield measured("process", lambda X, y: Process(X[:PROCESS_ROWS], y[:PROCESS_ROWS]), LARGE)
    yield measured("SurrogateRegressor", CONTENDERS["SurrogateRegressor"], LARGE)


def stock_process(X: Array, y: Array) -> GaussianProcessRegressor:
    """scikit-learn's own search, from one start for each of the two kernels."""
    lengths = np.full(X.shape[1], X.shape[1] ** 0.5), (1e-2, 1e5)
    models = [
        GaussianProcessRegressor(
            kernels.ConstantKernel() * x + kernels.WhiteKernel(1e-3, (1e-10, 10)), normalize_y=True
        ).fit(X, y)
        for x in (kernels.RBF(*lengths), kernels.Matern(*lengths, nu=2.5))
    ]
    return max(models, key=lambda x: x.log_marginal_likelihood_value_)


def speed(designs: list[Design], names: list[str]) -> Iterator[Row]:
    """Both get scaled inputs, so that the process needs no pipeline."""
    for design in TIMED:
        X, y, *_ = design.data()
        X = (X - X.mean(axis=0)) / X.std(axis=0)
        fits = {"process": stock_process, "SurrogateRegressor": CONTENDERS["SurrogateRegressor"]}
        for name, fit in fits.items():
            model, seconds = timed(fit, X, y)
            one_row = time_calls(lambda model=model, row=X[:1]: model.predict(row))  # type: ignore[misc]
            yield {"design": str(design), "contender": name, "seconds": seconds, "one_row": one_row}


def main() -> None:
    parts = {x.__name__: x for x in (accuracy, gradients, large, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--most-rows", type=int, default=LARGE.rows, help="leaves out larger designs"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # The process warns of each length that reaches its limit.
    designs = [x for x in (TUNING if args.tuning else REPORTED) if x.rows <= args.most_rows]
    given = designs, list(dict.fromkeys(["SurrogateRegressor", *args.contenders]))
    publish("surrogates", [row | {"part": x} for x in args.parts for row in parts[x](*given)])


if __name__ == "__main__":
    main()
