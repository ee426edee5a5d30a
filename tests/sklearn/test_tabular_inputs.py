"""The inputs that a table gives the networks: in any container, with outliers, and in time."""

import itertools
import tracemalloc
import types

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fusemlp.sklearn.tabular._encoder import Encoder
from fusemlp.sklearn.tabular._reading import deadlines as _deadlines
from fusemlp.sklearn.tabular._reading import text as _text
from fusemlp.sklearn.tabular._reading.table import read_table
from fusemlp.sklearn.tabular._reading.target_columns import TargetColumns

DAY = 86_400
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def encode(X, y=None, deadline=None, **kinds):
    table = read_table(X)
    targets = TargetColumns.of(np.arange(table.rows) if y is None else y, None, None)
    return Encoder.fit_transform(table, kinds, targets, deadline)


def cycles(times):
    return [round(x.period / DAY) for x in encode({"t": times})[0].columns[0].features if x.period]


CONTAINERS = {
    **{
        orient: lambda X, orient=orient: X.to_dict(orient)
        for orient in ("dict", "list", "series", "split", "tight", "records", "index")
    },
    "split_without_index": lambda X: X.to_dict("split", index=False),
    "polars": pl.from_pandas,
    "polars_dict": lambda X: pl.from_pandas(X).to_dict(),
    "arrow": lambda X: pa.Table.from_pandas(X, preserve_index=False),
    "arrow_batch": lambda X: pa.RecordBatch.from_pandas(X, preserve_index=False),
    "arrow_arrays": lambda X: {name: pa.array(X[name]) for name in X},
    "arrow_dtypes": lambda X: pa.Table.from_pandas(X).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas_arrays": lambda X: {name: X[name].array for name in X},
    "objects": lambda X: X.to_numpy(object),
}


@pytest.mark.parametrize("index", [int, "row {}".format])
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_inputs(name, index, rng):
    moments = pd.to_datetime(rng.integers(15 * 10**17, 16 * 10**17, 40), utc=True)
    X = pd.DataFrame(
        {
            "ratio": np.append(rng.normal(size=39), np.inf),
            "count": pd.array(rng.integers(5, size=40), "Int64"),
            "town": rng.choice(["Ely", "NA", "Rye"], 40),
            "naive": moments.tz_localize(None),
            "zoned": moments.tz_convert("CET"),
            "wait": pd.to_timedelta(rng.integers(10**13, size=40)),
            "day": moments.date,
        },
        index=[index(x) for x in rng.permutation(40)],
    )
    X.iloc[3] = None
    encoder, wanted = encode(X)
    np.testing.assert_allclose(encode(CONTAINERS[name](X))[1], wanted, atol=1e-5)
    wanted = encoder.transform(X, "model")
    for rows in (slice(1), slice(3, 4), slice(7), slice(None)):
        found = encoder.transform(CONTAINERS[name](X[rows]), "model")
        np.testing.assert_allclose(found, wanted[rows], atol=1e-5)


def test_a_dict_of_dicts_is_aligned_by_its_keys():
    found = encode({"a": {0: 1, 1: 2, 2: 5}, "b": {2: 7, 0: 9}})[1]
    np.testing.assert_array_equal(found, encode({"a": [1, 2, 5], "b": [9, None, 7]})[1])


@pytest.mark.parametrize(
    ("categories", "is_missing"),
    [
        (["NA", "EU", "APAC"], False),
        (["None", "Mild", "Severe"], False),
        (["Na", "K", "Cl"], False),
        (["-", "+", "0 or so"], False),
        (["NA", "red", "blue"], True),
        (["N/A", "EU", "APAC"], True),
        (["?", "Mild", "Severe"], True),
    ],
)
def test_a_missing_value_matches_only_a_word_that_means_missing(categories, is_missing):
    encoder, inputs = encode({"x": categories * 9})
    for X in ({"x": None}, {"x": [np.nan, None]}):
        assert (encoder.transform(X, "model")[0] == inputs[0]).all() == is_missing


@pytest.mark.parametrize("name", ["polars", "arrow", "arrow_batch", "arrow_dtypes"])
def test_periods_and_bins_keep_their_meaning_in_arrow(name, rng):
    n = rng.integers(1, 30, 60)
    months = pd.period_range("2000-01", periods=30, freq="M")[n]
    X = pd.DataFrame({"month": months, "bin": pd.cut(n, 4), "band": pd.cut(n, [0, 5, 20])})
    X.loc[::7] = np.nan
    encoder, inputs = encode(X)
    np.testing.assert_array_equal(encoder.transform(CONTAINERS[name](X), "model"), inputs)
    np.testing.assert_array_equal(encode(CONTAINERS[name](X))[1], inputs)
    np.testing.assert_array_equal(encoder.transform(X[1:7], "model"), inputs[1:7])


def test_a_fraction_is_the_same_category_in_float32():
    sizes = np.tile([0.1, 1.1, 2.7], 9)
    for first, second in itertools.permutations([sizes, sizes.astype(np.float32)]):
        encoder, inputs = encode({"x": first}, x="category")
        np.testing.assert_array_equal(encoder.transform({"x": second}, "model"), inputs)


COLUMNS = {
    "normal": lambda rng: rng.normal(50, 10, 500),
    "flag": lambda rng: (rng.random(500) < 0.1).astype(float),
    "mostly_zero": lambda rng: rng.exponential(size=500) * (rng.random(500) < 0.1),
    "grades": lambda rng: rng.integers(1, 6, 500).astype(float),
}


@pytest.mark.parametrize("outlying", [[1e30], [-999], [np.inf], [-np.inf, 1e300], [99_999] * 600])
@pytest.mark.parametrize("name", COLUMNS)
def test_outlying_values_leave_the_scaling_of_the_others(name, outlying, rng):
    x = COLUMNS[name](rng)
    clean, (encoder, inputs) = encode({"x": x})[1], encode({"x": np.append(x, outlying)})
    np.testing.assert_allclose(inputs[:500, 1], clean[:, 1], atol=1e-6)
    assert np.ptp(inputs[:500, 0]) > 0.8
    assert np.isfinite(inputs).all()
    excess = encoder.columns[0].features[0].excess(np.array([x.max() + np.ptp(x), *outlying]))
    np.testing.assert_allclose(excess, [1] + [0] * len(outlying))


@pytest.mark.parametrize("outlying", [1e30, np.inf])
def test_a_lone_outlier_stays_extreme_in_training_only_if_its_target_is(outlying, rng):
    x = np.append(rng.normal(size=200), outlying)
    for target, wanted in ((0, 0), (4, 3)):
        encoder, inputs = encode({"x": x}, np.append(x[:-1], target))
        assert inputs[-1, 1] == pytest.approx(wanted, abs=1e-6)
        assert encoder.transform({"x": outlying}, "model")[0, 1] == pytest.approx(3)


@pytest.mark.parametrize(
    "outlying", ["1900-01-01", "9999-12-31T23:59:59", "0001-01-01", "2020-08-01"]
)
@pytest.mark.parametrize("days", [3, 10, 180])
def test_an_outlying_date_neither_fakes_a_cycle_nor_spoils_the_scaling(days, outlying):
    times = np.datetime64("2021-07-31", "s") + np.arange(300) * np.timedelta64(days * 288, "s")
    spoilt = np.append(times, np.datetime64(outlying, "s"))
    assert cycles(spoilt) == cycles(times)
    np.testing.assert_allclose(encode({"t": spoilt})[1][:-1], encode({"t": times})[1], atol=0.1)
    zoned = pd.Series(spoilt).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    assert np.isfinite(encode({"t": zoned})[1]).all()


@pytest.mark.parametrize(
    ("times", "wanted"),
    [
        (pd.date_range("2021-03-01 12:00", periods=24, freq="h"), []),
        (pd.date_range("2021-03-03", periods=7 * 24, freq="h"), [1]),
        (pd.date_range("2021-03-03", periods=14), [7]),
        (pd.date_range("2021-03-03", periods=366), [7]),
        (pd.date_range("2021-03-03", periods=730 * 4, freq="6h"), [1, 7, 365]),
        (pd.to_datetime([f"{x}-07-{y:02}" for x in (2019, 2021) for y in range(1, 31)]), [7, 365]),
        (pd.to_datetime(["1900-01-01", "2021-01-09"]), []),
        (pd.date_range("1990", periods=3, freq="YS"), []),
    ],
)
def test_a_cycle_is_used_only_if_training_saw_it_repeat(times, wanted):
    assert cycles(times) == wanted


@pytest.mark.parametrize("freq", ["h", "D"])
def test_a_cycle_that_was_seen_twice_does_not_start_again_where_training_ends(freq):
    times = pd.date_range(end="2021-12-31 23:00", periods={"h": 48, "D": 730}[freq], freq=freq)
    encoder = encode({"t": times})[0]
    later = encoder.transform({"t": pd.date_range(times[-1], periods=10, freq=freq)}, "model")
    longest = np.argmax([feature.period for feature in encoder.columns[0].features])
    assert (np.diff(later[:, encoder.feature_count + longest]) > 0).all()


def rounded_constants(x):
    single = x.astype(np.float32)
    return {
        "ratio": x * 0.3 / x,
        "whole": x * 0.1 * 70 / x,
        "large": x * 0.3 / x * 1e21,
        "difference": (x + 0.1) - x,
        "zero": x * 0.3 / 0.3 - x,
        "float32": single * np.float32(0.3) / single,
        "float32_as_text": (single * np.float32(0.3) / single).astype(str),
        "float32_zero": single / 100 * np.float32(0.3) / np.float32(0.3) - single / 100,
    }


def test_a_column_that_varies_only_by_rounding_is_left_out(rng):
    X = rounded_constants(rng.normal(100, 20, 500))
    assert all(len(set(x)) > 1 for x in X.values())
    encoder = encode(X)[0]
    assert [encoder.names[x] for x in encoder.used] == []


def test_rounding_does_not_split_a_value_of_a_column_that_varies(rng):
    x, levels = rng.normal(100, 20, 500), rng.choice([0.3, 0.7], 500, p=[0.8, 0.2])
    encoder, found = encode({"x": x * levels / x})
    np.testing.assert_allclose(found, encode({"x": levels})[1], atol=1e-5)
    served = encoder.transform({"x": levels.astype(np.float32)}, "model")
    np.testing.assert_allclose(served, found, atol=1e-5)


@pytest.mark.parametrize(
    ("factor", "offset"),
    [(1e-200, 0), (2.0**-40, 0), (1e200, 0), (1, 1e7), (0.5, 1e6), (1, 1e12), (1e-3, 1e6)],
)
@pytest.mark.parametrize("name", COLUMNS)
def test_units_and_offsets_change_nothing(name, factor, offset, rng):
    x = COLUMNS[name](rng).round(2)
    found, wanted = encode({"x": x * factor + offset})[1], encode({"x": x})[1]
    np.testing.assert_allclose(found, wanted, atol=0.01)


@pytest.fixture
def clock(monkeypatch):
    """Replaces time by a count of the calls that ask for it."""
    ticks = itertools.count()
    names = "monotonic", "perf_counter", "thread_time"
    fake = types.SimpleNamespace(**dict.fromkeys(names, ticks.__next__))
    monkeypatch.setattr(_deadlines, "time", fake)
    monkeypatch.setattr(_text, "time", fake)


@pytest.mark.usefixtures("clock")
def test_columns_that_a_deadline_leaves_no_time_for_are_left_out(rng):
    with pytest.warns(UserWarning, match="time_limit left no time.*more"):
        assert 90 < len(encode(rng.normal(size=(20, 400)), deadline=0)[0].used) < 110
    times = pd.date_range("2021", periods=30_000, freq="min").astype(str)
    X = {"t": times, "town": ["Ely", "Rye"] * 15_000, "x": np.arange(30_000)}
    with pytest.warns(UserWarning, match="'t' is left out, because time_limit"):
        assert encode(X, deadline=0)[0].used == [1, 2]
    np.testing.assert_array_equal(encode(X, deadline=10**6)[1], encode(X)[1])


def documents(rng, rows, length):
    words = np.array(["".join(x) for x in rng.choice(list("abcdefghijklmnop"), (300, 6))])
    y = np.arange(rows) % 2
    return [" ".join(rng.choice(words[100 * x :][:200], length)) for x in y], y


@pytest.mark.usefixtures("clock")
def test_free_text_is_read_by_excerpts_under_a_deadline(rng):
    texts, y = documents(rng, 600, 300)
    encoder, inputs = encode({"x": texts[:400]}, y[:400], deadline=20)
    assert 100 < encoder.columns[0].longest < 1000
    np.testing.assert_allclose(
        encoder.transform({"x": texts[:400]}, "")[:, :24], inputs[:, :24], atol=1e-5
    )
    assert np.corrcoef(encoder.transform({"x": texts[400:]}, "")[:, -2], y[400:])[0, 1] > 0.9


def test_long_documents_take_bounded_memory(rng, monkeypatch):
    monkeypatch.setattr(_text, "_SAMPLE_CHARACTERS", 2**16)
    monkeypatch.setattr(_text, "_BLOCK_CHARACTERS", 2**15)
    texts, y = documents(rng, 100, 3000)
    texts[0] *= 50
    tracemalloc.start()
    inputs = encode({"x": texts}, y)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    assert np.corrcoef(inputs[:, -2], y)[0, 1] > 0.9
