"""Turns raw results into tables, for the terminal and for the manual.

python bench/report.py    writes the tables of results.json into docs/performance.md
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "bench" / "results.json"
PAGE = ROOT / "docs" / "performance.md"
# record.py sets this to the file that a benchmark adds its results to.
OUTPUT_VARIABLE = "BENCH_OUTPUT"
# An error ratio under this counts as this, so that one easy table cannot carry the mean.
FLOOR = 0.85
MEAN = "**Geometric mean**"

Frame = pd.DataFrame


def number(x: float) -> str:
    """To three digits, or to the unit."""
    return f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}"


def times(x: float) -> str:
    return f"{x:.2f}x" if x < 9.995 else f"{x:.1f}x"


def markdown(title: str, *columns: tuple[str, pd.Series, Callable[[Any], str] | str]) -> str:
    """Each column is its heading, its values and their format. Text is set to the left."""
    rows = dict.fromkeys(x for _, values, _ in columns for x in values.index)
    lines = [
        [title, *(heading for heading, _, _ in columns)],
        ["---", *("---" if form is str else "--:" for _, _, form in columns)],
    ]
    for row in rows:
        cells = [(values.get(row), form) for _, values, form in columns]
        shown = ["" if pd.isna(x) else f(x) if callable(f) else format(x, f) for x, f in cells]
        lines.append([str(row), *shown])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fastest(raw: Frame, *index: str) -> Frame:
    """A column for each contender, at its best if it was timed in several ways."""
    return raw.pivot_table("seconds", list(index), "contender", "min", sort=False)


def with_mean(ratios: pd.Series) -> pd.Series:
    return pd.concat([ratios, pd.Series({MEAN: geometric_mean(ratios.dropna())})])


def lead(table: Frame, peers: Iterable[str], ours: str = "fusemlp") -> pd.Series:
    return table[[x for x in peers if x in table]].min(axis=1) / table[ours]


def best_peer(table: Frame, peers: Iterable[str]) -> pd.Series:
    return table[[x for x in peers if x in table]].idxmin(axis=1)


LIBRARIES = ("scikit-learn", "PyTorch", "JAX")
PEERS = (
    *LIBRARIES,
    *("PyTorch compiled", "PyTorch bfloat16", "PyTorch bfloat16 compiled", "JAX bfloat16"),
)
INT16, INT8 = "fusemlp int16", "fusemlp int8"
# The contender that trains at each of fusemlp's precisions.
OURS = {"float32": "fusemlp", "int16": INT16}


def at_defaults(raw: Frame, index: str) -> Frame:
    """Peers count at their better number of cores, and fusemlp at its default: all of them."""
    return fastest(raw[raw.contender.isin(PEERS) | (raw.cores == raw.cores.max())], index)


def training_leads(table: Frame) -> dict[str, pd.Series]:
    """Returns the speed of each precision over the fastest peer's, and int16's over float32's."""
    leads = {f"{x} over the peer": lead(table, PEERS, y) for x, y in OURS.items() if y in table}
    if INT16 in table:
        leads["int16 over float32"] = table.fusemlp / table[INT16]
    return leads


def race(raw: Frame) -> str:
    table = at_defaults(raw, "workload")
    facts = raw.groupby("workload", sort=False).first()
    libraries = {x: table.filter(like=x).min(axis=1) for x in LIBRARIES}
    steps = markdown(
        "Workload",
        ("Network, optimizer, batch", facts["shape"], str),
        *((x, seconds * 1e6, number) for x, seconds in libraries.items() if seconds.any()),
        *((f"fusemlp {x}", table[y] * 1e6, number) for x, y in OURS.items() if y in table),
        ("float32, of the dense limit", facts.flops / table.fusemlp / facts.limit, ".0%"),
        ("float64's speed", table.fusemlp / table.fusemlp64, times),
    )
    ratios = markdown(
        "Workload",
        ("Fastest peer", best_peer(table, PEERS), str),
        *((title, with_mean(x), times) for title, x in training_leads(table).items()),
    )
    return f"{steps}\n\n{ratios}"


def wide(raw: Frame) -> str:
    table = fastest(raw, "shape")
    is_relu = raw.groupby("shape", sort=False).activation.first() == "relu"
    groups = {"**ReLU, geometric mean**": is_relu, "**Smooth, geometric mean**": ~is_relu}

    def with_means(ratios: pd.Series) -> pd.Series:
        means = {name: geometric_mean(ratios[x]) for name, x in groups.items() if x.any()}
        return pd.concat([ratios, pd.Series(means | {MEAN: geometric_mean(ratios)})])

    return markdown(
        "Network, optimizer, batch",
        ("Fastest peer", best_peer(table, PEERS), str),
        *((title, with_means(x), times) for title, x in training_leads(table).items()),
    )


def spread(title: str, ratios: Mapping[str, pd.Series]) -> str:
    """A row for each list of ratios, named by the cases that they are of."""
    table = Frame(
        {
            name: x.dropna().agg(["count", geometric_mean, "min", "max", "idxmin"])
            for name, x in ratios.items()
        }
    ).T
    return markdown(
        title,
        ("Cases", table["count"], "d"),
        ("Geometric mean", table.geometric_mean, times),
        ("Most", table["max"], times),
        ("Least", table["min"], times),
        ("Where it is least", table["idxmin"], str),
    )


def sweep(raw: Frame) -> str:
    table = at_defaults(raw, "shape")
    ratios = training_leads(table) | {"float64 over float32": table.fusemlp / table.fusemlp64}
    return spread("Speed", ratios)


def int16_sweep(raw: Frame) -> str:
    raw = raw.set_index("shape")
    least = raw.nsmallest(5, "ratio")
    slowest = markdown(
        "The slowest cases",
        ("int16 over float32", least.ratio, times),
        ("95% interval, from", least.low, times),
        ("To", least.high, times),
    )
    return f"{spread('Speed', {'int16 over float32': raw.ratio})}\n\n{slowest}"


def precision(raw: Frame) -> str:
    """The spread is the standard deviation of the logarithm of float32's error, over the seeds."""
    logarithms = np.log(raw.set_index(["problem", "optimizer"])[["float32", "int16"]])
    groups = logarithms.groupby(["problem", "optimizer"], sort=False)
    ratios, spreads = np.exp(groups.int16.mean() - groups.float32.mean()), groups.float32.std()
    is_worse = ratios > 1 + spreads.clip(lower=0.02)
    cells = ratios.map("{:.3f}".format) + spreads.map(" ({:.1%})".format)
    cells = cells.mask(is_worse, "**" + cells + "**")
    means = ratios.groupby("optimizer", sort=False).agg(geometric_mean)
    return markdown(
        "int16's test error over float32's (spread between seeds)",
        *(
            (x, pd.concat([cells.xs(x, level=1), pd.Series({MEAN: f"{mean:.3f}"})]), "")
            for x, mean in means.items()
        ),
    )


def instructions(raw: Frame) -> str:
    table = raw.pivot_table("ratio", "instructions", "task", geometric_mean, sort=False)
    return markdown("Speed over float32's", *((x, table[x], times) for x in table))


def quantized_accuracy(raw: Frame) -> str:
    """The rise is in points of error for a classifier, and in percent of the RMSE otherwise."""
    units = raw.is_class.map({True: ", points of error", False: ", percent of RMSE"})
    groups = raw.assign(problems=raw.kind.str.capitalize() + units).groupby("scaling", sort=False)
    return markdown(
        "Rise after `quantize()`: the mean, and the worst",
        *((x, y.groupby("problems", sort=False).rise.agg(mean_and_worst), "") for x, y in groups),
    )


def mean_and_worst(values: pd.Series) -> str:
    return f"{values.mean():z.2f}, {values.max():z.2f}"


def microcontrollers(raw: Frame) -> str:
    """Takes the optimisation level that is best for each figure."""
    best = raw.groupby(["contender", "network"], sort=False).min(numeric_only=True)
    floats, integers = best.loc["float"], best.loc["quantized"]
    work = floats.multiply_adds
    return markdown(
        "Network, on Cortex-M4",
        ("Flash in floats, bytes", floats.flash_bytes, ","),
        ("Quantized", integers.flash_bytes, ","),
        ("Share", integers.flash_bytes / floats.flash_bytes, ".2f"),
        ("Instructions a multiply-add in floats", floats.instructions / work, ".2f"),
        ("Quantized", integers.instructions / work, ".2f"),
    )


def cores(raw: Frame) -> str:
    places = raw.is_far.map({False: "near", True: "far"})
    barriers, crowded = raw.groupby(places).barrier.median(), raw.groupby("network").crowded.first()
    costs = " and ".join(f"{x * 1e9:.0f} ns between {place} cores" for place, x in barriers.items())
    worst = f"{times(crowded.min())} to {times(crowded.max())}"
    notes = f"A barrier took {costs}. Beside a busy process, the speed was {worst}."
    raw = raw.assign(network=raw.network + ", " + places)
    columns = [
        (f"{count} cores, {kind}", rows.set_index("network")[kind], times)
        for count, rows in raw.groupby("cores")
        for kind in ("measured", "simulated")
        if kind in rows and rows[kind].notna().any()
    ]
    return f"{markdown('Speed over one core', *columns)}\n\n{notes}"


def builds(raw: Frame) -> str:
    table = raw.pivot_table("seconds", "workload", "contender", "median", sort=False)
    first, *others = table
    return markdown(
        "Workload",
        (f"{first}, microseconds", table[first] * 1e6, number),
        *((f"Time of {x}", with_mean(table[x] / table[first]), times) for x in others),
    )


def leads_by_group(title: str, raw: Frame) -> str:
    groups = raw.groupby("group", sort=False)
    return spread(title, {name: lead(fastest(x, "case"), PEERS) for name, x in groups})


def features(raw: Frame) -> str:
    return leads_by_group("Training speed", raw)


def modern_layers(raw: Frame) -> str:
    """Makes a table for each size. The losses are compared with fusemlp's in float32."""
    tables = []
    for size, rows in raw.groupby("size", sort=False):
        table = at_defaults(rows, "case")
        ours = rows[rows.contender == "fusemlp"].groupby("case").loss.first()
        gaps = abs(rows.loss / rows.case.map(ours) - 1).groupby(rows.case, sort=False).max()
        tables.append(
            markdown(
                str(size),
                ("fusemlp float32, microseconds", table.fusemlp * 1e6, number),
                ("Fastest peer", best_peer(table, PEERS), str),
                *((title, with_mean(x), times) for title, x in training_leads(table).items()),
                ("Largest difference in loss", gaps, ".1%"),
            )
        )
    return "\n\n".join(tables)


def derivatives(raw: Frame) -> str:
    table = fastest(raw, "case")
    forms = [x for x in table if x.startswith("JAX")]
    ours = raw[raw.contender == "fusemlp"].set_index("case").loss
    gaps = abs(raw.loss / raw.case.map(ours) - 1).groupby(raw.case, sort=False).max()
    return markdown(
        "Network, rows, type",
        ("fusemlp, microseconds", table.fusemlp * 1e6, number),
        ("JAX's best form", best_peer(table, forms).str.removeprefix("JAX "), str),
        ("Speed over it", with_mean(lead(table, forms)), times),
        ("Speed over PyTorch's", with_mean(lead(table, ["PyTorch"])), times),
        ("Largest difference in loss", gaps, ".2%"),
    )


def marquardt_steps(raw: Frame) -> str:
    doubles, singles = (fastest(raw[raw.dtype == x], "case") for x in ("float64", "float32"))
    return markdown(
        "Simulator, network, rows",
        ("fusemlp, milliseconds", doubles.fusemlp * 1e3, number),
        *((f"Speed over {x}'s", with_mean(lead(doubles, [x])), times) for x in ("JAX", "PyTorch")),
        ("Over the faster, all in float32", with_mean(lead(singles, PEERS)), times),
    )


def marquardt_accuracy(raw: Frame) -> str:
    """A run that never gets there counts with the whole of its time."""
    columns = []
    for part, rows in raw.assign(reached=raw.error <= raw.target).groupby("part", sort=False):
        own = rows.groupby("case", sort=False)
        means = own[["target", "seconds", "limit"]].agg(geometric_mean)
        columns += [
            (f"BFGS's {part} error", means.target, ".1e"),
            ("Runs that reach it", own.reached.agg(lambda x: f"{x.sum()} of {len(x)}"), ""),
            ("Sooner", with_mean(means.limit / means.seconds), times),
        ]
    return markdown("Simulator, network, rows", *columns)


def sparse_steps(raw: Frame) -> str:
    table = fastest(raw, "case", "columns") * 1e6
    pairs = (
        table.map(number, "ignore")
        .groupby("case", sort=False)
        .agg(lambda x: " and ".join(x.dropna()))
    )
    return markdown("First layer, optimizer", *((x, pairs[x], "") for x in pairs))


def accuracy(raw: Frame) -> str:
    """A peer that never gets there counts with the seconds after which it gave up."""
    table, ours = fastest(raw, "simulator"), "fusemlp's SOAP"
    reached = fastest(raw.assign(seconds=raw.seconds.where(raw.reached, np.inf)), "simulator")
    others = [x for x in table if x not in ("JAX's Adam", ours)]
    return markdown(
        "Simulator, network",
        *((x, reached[x], lambda x: number(x) if x < np.inf else "not reached") for x in table),
        ("Sooner than Adam", with_mean(lead(table, ["JAX's Adam"], ours)), times),
        ("Than the others", with_mean(lead(table, others, ours)), times),
    )


def steps(raw: Frame) -> str:
    table = fastest(raw, "case")
    ours = {"fit": "In `fit`", "step": "`step`", "parts": "In parts"}
    return markdown(
        "Network, batch",
        *((title, table[x] * 1e6, number) for x, title in ours.items()),
        *((f"Speed over {x}'s", table[x] / table.step, times) for x in ("JAX", "PyTorch")),
    )


def reinforcement(raw: Frame) -> str:
    """Times and returns are means over the seeds, and the returns' range is in brackets."""
    groups = raw.groupby(["contender", "task"], sort=False)
    seconds = groups.seconds.mean()
    returns = groups.mean_return.agg(lambda x: f"{x.mean():.0f} ({x.min():.0f} to {x.max():.0f})")
    ours, peer = "fusemlp", "stable-baselines3"
    return markdown(
        "Algorithm, environment, steps",
        *((f"{x}, seconds", seconds[x], number) for x in (peer, ours)),
        ("Speed over it", seconds[peer] / seconds[ours], times),
        *((f"{x}, return", returns[x], "") for x in (peer, ours)),
    )


def defaults(raw: Frame) -> str:
    groups = {f"{len(x)} {kind}": x for kind, x in raw.groupby("kind", sort=False)} | {
        "**All**": raw
    }
    errors = {name: x.error / x.best_error for name, x in groups.items()}
    shares = {name: geometric_mean(x.seconds / x.all_seconds) for name, x in groups.items()}
    return markdown(
        "Problems",
        ("Error over the best of nine's", pd.Series(errors).map(geometric_mean), ".2f"),
        ("The worst", pd.Series(errors).map(max), ".2f"),
        ("Time over all nine's", pd.Series(shares), ".1%"),
    )


def initial_weights(raw: Frame) -> str:
    groups = dict(iter(raw.groupby("network", sort=False).ratio)) | {"**All**": raw.ratio}
    return markdown(
        "Hidden layers",
        ("Error over PyTorch's", pd.Series(groups).map(geometric_mean), ".2f"),
        ("The best", pd.Series(groups).map(min), ".2f"),
        ("The worst", pd.Series(groups).map(max), ".2f"),
    )


def quantized_serving(tables: Mapping[str, Frame]) -> str:
    """Compares `quantize()` with the fastest peer at any precision, for each size of batch."""
    columns: list[Any] = []
    for title, table in tables.items():
        peers = [x for x in table if not x.startswith("fusemlp")]
        columns += [
            (f"{title}: fastest peer", best_peer(table, peers), str),
            ("8 bits over it", with_mean(lead(table, peers, INT8)), times),
            ("16 bits", with_mean(lead(table, peers, INT16)), times),
        ]
    return markdown("Network", *columns)


def serve(raw: Frame) -> str:
    tables = {
        f"{rows:,} row{'s' * (rows > 1)}": fastest(x, "network") for rows, x in raw.groupby("rows")
    }
    one, *_, most = tables.values()
    ratios = [(title, lead(x, ["ONNX Runtime"])) for title, x in tables.items()]
    ratios.append(("The same over OpenVINO", lead(most, ["OpenVINO"])))
    floats = markdown(
        "Network",
        ("One row, microseconds", one.fusemlp * 1e6, number),
        *((title, with_mean(x), times) for title, x in ratios),
    )
    return f"{floats}\n\n{quantized_serving(tables)}" if INT8 in one else floats


def c_code(raw: Frame) -> str:
    tables = {name: fastest(x, "network") for name, x in raw.groupby("compiler", sort=False)}
    peers = {"emlearn": "emlearn's C", "predict": "`predict`"}
    return spread(
        "Speed of generated C",
        {
            f"Over {y}, with {name}": lead(table, [x], "to_c")
            for x, y in peers.items()
            for name, table in tables.items()
        },
    )


def entry_points(raw: Frame) -> str:
    tables = {size: fastest(x, "call") for size, x in raw.groupby("size", sort=False)}
    peers = [x for x in raw.contender.unique() if x != "fusemlp"]
    names = raw[raw.contender != "fusemlp"].groupby("call", sort=False).contender.unique()
    return markdown(
        "Call",
        ("Peer", names.map(" or ".join).reindex(raw.call.unique()), str),
        *((size.title(), lead(x, peers), times) for size, x in tables.items()),
    )


def estimators(raw: Frame) -> str:
    return leads_by_group("Speed over scikit-learn's", raw)


def _by_table(raw: Frame) -> dict[str, Frame]:
    """Every average is a geometric mean: over a table's splits, and then over the tables."""
    logarithms = np.log(raw.set_index(["contender", "table"]).drop(columns="split").astype(float))
    means = np.exp(logarithms.groupby(["contender", "table"]).mean())
    return {x: means.loc[x] for x in raw.contender.unique()}


def tabular(raw: Frame) -> str:
    found = _by_table(raw)
    ours, theirs = found["fusemlp"], found.pop("CatBoost")
    ratios = {name: x / theirs for name, x in found.items()}
    each = markdown(
        "Table",
        ("Error over CatBoost's", ratios["fusemlp"].error.sort_values(), ".2f"),
        ("LightGBM's over CatBoost's", ratios["LightGBM"].error, ".2f"),
        ("90% intervals cover", ours.get("coverage", pd.Series()), ".0%"),
        ("Seconds", ours.seconds, ".1f"),
        ("CatBoost's", theirs.seconds, ".1f"),
    )
    floored = {name: x.assign(error=x.error.clip(FLOOR)) for name, x in ratios.items()}
    means = np.exp(Frame({name: np.log(x).mean() for name, x in floored.items()}).T)
    whole = markdown(
        "Over CatBoost's",
        ("Error", means.error, ".3f"),
        ("Time to fit", means.seconds, ".2f"),
        ("To predict one DataFrame row", means.one_row, ".2f"),
        ("50,000 rows", means.many_rows, ".2f"),
    )
    return f"{each}\n\n{whole}"


def tabular_large(raw: Frame) -> str:
    return tabular(raw)


def tabular_limit(raw: Frame) -> str:
    errors, seconds = (
        raw.pivot(index="table", columns="contender")[x] for x in ("error", "seconds")
    )
    ratios = errors.drop(columns="CatBoost").div(errors.CatBoost, axis=0)
    return markdown(
        "Over CatBoost's",
        ("Error", ratios.clip(FLOOR).agg(geometric_mean), ".3f"),
        ("The worst", ratios.max(), ".2f"),
        ("Seconds", seconds[ratios.columns].agg(geometric_mean), ".1f"),
    )


def forecasts(raw: Frame) -> str:
    by = ["series", "contender"]
    found = raw.groupby(by)[["error", "seconds"]].agg(geometric_mean).unstack()
    peers = found.error.drop(columns="fusemlp")
    coverage = raw[raw.contender == "fusemlp"].groupby("series").coverage.mean()
    return markdown(
        "Series",
        (
            "Error over the better peer's",
            with_mean((found.error.fusemlp / peers.min(axis=1)).sort_values()),
            ".2f",
        ),
        ("That peer", peers.idxmin(axis=1), str),
        ("90% intervals cover", with_mean(coverage), ".0%"),
        ("Time over CatBoost's", with_mean(found.seconds.fusemlp / found.seconds.CatBoost), ".2f"),
    )


def monotone(raw: Frame) -> str:
    free, constrained = (
        x.groupby("problem", sort=False)[["error", "seconds"]].agg(geometric_mean)
        for _, x in raw.groupby("is_constrained")
    )
    ratios = constrained / free
    return markdown(
        "With over without",
        ("Error", with_mean(ratios.error), ".3f"),
        ("Time to fit", with_mean(ratios.seconds), ".2f"),
    )


def surrogates(raw: Frame) -> str:
    ours, tables = "SurrogateRegressor", []
    for part, rows in raw.groupby("part", sort=False):
        found = {name: x.set_index("design") for name, x in rows.groupby("contender", sort=False)}
        theirs, own = found.pop("process"), found[ours]
        seconds = ("Seconds", own.seconds, ".1f"), ("The process's", theirs.seconds, ".1f")
        if part == "speed":
            ratios = theirs.one_row / own.one_row
            one_row = ("One row, µs", 1e6 * own.one_row, ".1f"), ("Faster by", ratios, times)
            tables.append(markdown("Against scikit-learn's search", *seconds, *one_row))
            continue
        errors = [(f"`{x}`", with_mean(y.error / theirs.error), ".2g") for x, y in found.items()]
        intervals = [
            (heading, pd.concat([x, pd.Series({"**Median**": x.median()})]), form)
            for heading, x, form in (
                ("90% intervals cover", own.coverage, ".0%"),
                ("The process's", theirs.coverage, ".0%"),
                ("Wider outside by", own.widening, "{:,.1f}x".format),
            )
        ]
        ending = {"gradients": ", with gradients", "large": ", with SOAP"}.get(str(part), "")
        tables.append(markdown(f"Error over the process's{ending}", *errors, *intervals, *seconds))
    return "\n\n".join(tables)


def tabular_sizes(raw: Frame) -> str:
    raw = raw.set_index(raw.rows.map("{:,}".format))
    return markdown(
        "Rows", ("Seconds", raw.seconds, ".1f"), ("Added megabytes", raw.megabytes, ".0f")
    )


def tabular_cores(raw: Frame) -> str:
    raw = raw.set_index("table")
    counts, real_cores = [x for x in raw if x.isdigit() and x != "1"], raw.real_cores.iloc[0]
    return markdown(
        "Table",
        ("Seconds on one core", raw["1"], ".1f"),
        ("Holding the GIL", raw.python, ".0%"),
        *((f"{x} cores, simulated", with_mean(raw["1"] / raw[x]), times) for x in counts),
        (f"{real_cores} cores, measured", with_mean(raw["1"] / raw.real), times),
        ("Simulated time over measured", with_mean(raw[str(real_cores)] / raw.real), ".2f"),
    )


def _verdicts(raw: Frame) -> list[tuple[str, pd.Series, Callable[[Any], str] | str]]:
    return [
        ("Its own estimate", raw.estimate, ".1e"),
        ("Converged", raw.converged.map({True: "yes", False: "no"}), str),
        ("Seconds", raw.seconds, ".1f"),
    ]


def equations_smooth(raw: Frame) -> str:
    raw = raw.set_index("problem")
    return markdown("Problem", ("Error", with_mean(raw.error), ".1e"), *_verdicts(raw))


def equations_hard(raw: Frame) -> str:
    raw = raw.set_index("problem")
    early = ((f"Error at {x}", raw[x], ".1e") for x in raw if x.endswith(" s"))
    return markdown("Problem", *early, ("At the end", raw.error, ".1e"), *_verdicts(raw))


def equations_deepxde(raw: Frame) -> str:
    raw = raw.set_index("problem").astype({"ours": float})
    remarks = {
        "stopped at the cap": raw.is_capped,
        "no example of its own": ~raw.is_own_example,
        "fusemlp did not reach that error": raw.ours.isna(),
    }
    notes = Frame(remarks).apply(lambda row: "; ".join(row.index[row]), axis=1)
    return markdown(
        "Problem",
        ("DeepXDE's error", raw.error, ".1e"),
        ("Seconds of its run", raw.whole_run, number),
        ("Until it first had that error", raw.theirs, number),
        ("fusemlp's seconds", raw.ours, number),
        ("Ratio to its run", raw.whole_run / raw.ours, times),
        ("Ratio to its first time", raw.theirs / raw.ours, times),
        ("Remarks", notes, str),
    )


TABLES = {
    x.__name__: x
    for x in (
        *(race, sweep, builds, features, sparse_steps, accuracy, steps, defaults, serve, c_code),
        *(initial_weights, entry_points, estimators, tabular, tabular_sizes, tabular_cores),
        *(wide, int16_sweep, precision, instructions, quantized_accuracy, microcontrollers, cores),
        *(tabular_large, tabular_limit),
        *(derivatives, marquardt_steps, marquardt_accuracy),
        surrogates,
        *(modern_layers, reinforcement, forecasts, monotone),
        *(equations_smooth, equations_hard, equations_deepxde),
    )
}


def publish(name: str, rows: list[dict[str, Any]]) -> None:
    """Prints a benchmark's table, and hands its raw rows to record.py if that is running it."""
    if path := os.environ.get(OUTPUT_VARIABLE):
        Path(path).write_text(json.dumps(rows))
    print(TABLES[name](Frame(rows)))


def up_to_date(text: str, results: Mapping[str, Any]) -> str:
    """With each table between its marks made anew."""

    def table(found: re.Match[str]) -> str:
        if (run := results.get(found[2])) is None:
            return found[0]
        caption = f"`{run['command']}`, on {run['machine']}."
        return f"{found[1]}\n{TABLES[found[2]](Frame(run['rows']))}\n\n{caption}\n{found[3]}"

    return re.sub(r"(<!-- table (\w+) -->).*?(<!-- end -->)", table, text, flags=re.DOTALL)


def write_page() -> None:
    results = json.loads(RESULTS.read_text())
    PAGE.write_text(up_to_date(PAGE.read_text("utf-8"), results), "utf-8")


if __name__ == "__main__":
    write_page()
