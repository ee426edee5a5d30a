"""The value that each spelling of a number or a date is read as."""

import datetime as dt
import os
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fusemlp.sklearn import TabularRegressor
from fusemlp.sklearn.tabular._cells import read_column
from fusemlp.sklearn.tabular._kinds import fit_column
from fusemlp.sklearn.tabular._signals import Signals
from fusemlp.sklearn.tabular._text import _counts

TITLE = "X's column 'x'"
RNG = np.random.default_rng(0)
TIMES = pd.Series(pd.Timestamp("2019-01-01") + pd.to_timedelta(RNG.integers(2e6, size=80), "min"))
AMOUNTS = (RNG.normal(size=80) * 10.0 ** RNG.integers(1, 8, 80)).round(2)


def learn(cells, kind=None):
    """The column's reading, and the values that it finds."""
    signals = Signals.of(np.arange(len(cells)), None, None)
    reading, encoded = fit_column(TITLE, read_column(TITLE, cells), kind, signals)
    return reading, encoded.values


def read(reading, cells):
    return reading.encode(TITLE, read_column(TITLE, cells)).values


def seconds(times):
    return (times - pd.Timestamp(0)).dt.total_seconds().to_numpy()


def european(x, gap="."):
    return f"{x:,.2f}".translate(str.maketrans(",.", f"{gap},"))


NUMBERS = {
    "plain": str,
    "spaces": lambda x: f"  {x}\t",
    "power": lambda x: f"{x:.12E}",
    "dollars": lambda x: f"${x:,.2f}",
    "sign_first": lambda x: "-" * int(x < 0) + f"£{abs(x):,.2f}",
    "brackets": lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}",
    "excel": lambda x: f" $ ({-x:,.2f})" if x < 0 else f" $ {x:,.2f} ",
    "sign_last": lambda x: f"{abs(x)}" + "-" * int(x < 0),
    "true_minus": lambda x: str(x).replace("-", "\N{MINUS SIGN}"),
    "euros": lambda x: f"{european(x)} €",
    "french": lambda x: european(x, "\N{NARROW NO-BREAK SPACE}") + "\N{NO-BREAK SPACE}€",
    "swiss": lambda x: f"CHF {x:,.2f}".replace(",", "'"),
    "real": lambda x: f"R$ {european(x)}",
    "code": lambda x: f"{x:,.2f} USD",
    "percent": lambda x: f"{x}%",
    "unit": lambda x: f"{x} km/h",
    "area": lambda x: f"{x} m²",
    "degrees": lambda x: f"{x}°C",
    "decimal": lambda x: Decimal(str(x)),
    "bytes": lambda x: str(x).encode(),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers(name):
    cells = [NUMBERS[name](x) for x in AMOUNTS.tolist()]
    reading, values = learn([*cells, None, "N/A"])
    np.testing.assert_array_equal(values, [*AMOUNTS, np.nan, np.nan])
    for cell, wanted in zip(cells[:20], AMOUNTS, strict=False):
        assert read(reading, [cell]) == [wanted]
    np.testing.assert_array_equal(read(reading, AMOUNTS), AMOUNTS)


@pytest.mark.parametrize(
    ("cells", "kind", "wanted"),
    [
        (["1,250", "1,234,567"], None, [1250, 1234567]),
        (["1,250", "0,5"], None, [1.25, 0.5]),
        (["1,250", "987"], None, [1250, 987]),
        (["1.250", "12.000.000"], None, [1250, 12e6]),
        (["12,34,567", "1,000"], None, [1234567, 1000]),
        (["$1,251", "$2,003"], None, [1251, 2003]),
        (["1,251", "2,003"], "1,234.5", [1251, 2003]),
        (["1,251", "2,003"], "1.234,5", [1.251, 2.003]),
        (["36 months", "1 month"], None, [36, 1]),
        (["1:30:00", "0:00:05"], None, [5400, 5]),
        (["2 days 01:00:00", "0 days 00:01:00"], None, [176_400, 60]),
        (["1:30 PM", "12:15 am"], None, [48_600, 900]),
        (["TRUE", "false"], None, [1, 0]),
    ],
)
def test_a_column_settles_what_its_cells_mean(cells, kind, wanted):
    assert learn(cells, kind)[1].tolist() == wanted


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,251", "2,003"], "'x' is ambiguous.*'1,251'.*column_types={'x': '1,234.5'}"),
        (["1.5", "2,25"], "mixes decimal points and decimal commas"),
        ([f"{x} {'kg' if x % 2 else 'lb'}" for x in range(50)], "mixes units.*'0 lb'.*'1 kg'"),
        ([f"{'$' if x % 2 else '€'}{x}" for x in range(50)], "mixes units"),
        ([f"{x}k" if x % 2 else str(x) for x in range(50)], "mixes units"),
        (["01/02/2020", "03/04/2021"], "'x' is ambiguous.*column_types={'x': '%d/%m/%Y'}"),
        (["21-03-27", "21-04-05", "21-05-30"], "%d-%m-%y and %y-%m-%d"),
        (["13/02/2020", "14/02/2020", "02/15/2020"], "'02/15/2020' at row 2"),
        (["2020-01-01 10:00Z", "2020-01-02 11:00"], "Give all of its times a zone, or none"),
    ],
)
def test_an_ambiguous_column_is_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        learn(cells)


@pytest.mark.parametrize(
    ("cells", "later", "message"),
    [
        (["$1.50", "$2.25"], ["€3.00"], "written as \\$ 1,234.5, but has '€3.00'"),
        (["1 kg", "2 kg"], ["3 lb"], "but has '3 lb'"),
        (["1.5", "2.25"], ["3,5"], "but has '3,5'"),
        (np.arange(3.0), ["1,250"], "ambiguous"),
        (np.arange(3.0), ["refused"], "held numbers in training, but now has 'refused'"),
        (["13/02/2020", "14/03/2020"], ["02/13/2020"], "written as %d/%m/%Y"),
        (TIMES, ["01/02/2020"], "ambiguous"),
        (TIMES, TIMES.dt.tz_localize("UTC"), "no time zone"),
        (TIMES.dt.tz_localize("UTC"), TIMES, "a time zone \\(UTC\\)"),
        (TIMES.dt.tz_localize("UTC"), ["2020-01-01 10:00 CST"], "CST, whose offset"),
    ],
)
def test_a_column_keeps_the_spelling_of_training(cells, later, message):
    with pytest.raises(ValueError, match=message):
        read(learn(cells)[0], later)


@pytest.mark.parametrize(
    ("layout", "unit"),
    [
        ("%Y-%m-%dT%H:%M:%S.%f", "min"),
        ("%Y%m%dT%H%M%S", "min"),
        ("%Y/%m/%d %H:%M", "min"),
        ("%m/%d/%Y %I:%M %p", "min"),
        ("%-m/%-d/%y %-H:%M", "min"),
        ("%d.%m.%Y %H:%M:%S", "min"),
        ("%d/%b/%Y:%H:%M:%S", "min"),
        ("%a %b %d %H:%M:%S %Y", "min"),
        ("%a, %d %b %Y %H:%M:%S GMT", "min"),
        ("%A, %B %-d, %Y at %-I:%M%P", "min"),
        ("%Y-%m-%d %H:%M:%S EST", "min"),
        ("%Y-%m-%d %H:%M -0700", "min"),
        ("%Y-%m-%d %H:%M Europe/Paris", "min"),
        ("%b %d %Y %I %p", "h"),
        ("%d/%m/%Y", "D"),
        ("%d/%m/%y", "D"),
        ("%d.%m.%y", "D"),
        ("%m-%d-%Y", "D"),
        ("%d-%b-%y", "D"),
        ("%d%b%Y", "D"),
        ("%-d %B %Y", "D"),
        ("%B %-dth, %Y", "D"),
        ("%b. %d, %Y", "D"),
        ("%Y年%-m月%-d日", "D"),
        ("%Y-%m", "M"),
        ("%m/%Y", "M"),
        ("%B %Y", "M"),
        ("%b-%y", "M"),
    ],
)
def test_dates(layout, unit):
    if os.name == "nt":
        layout = layout.replace("%-", "%#").replace("%P", "%p")
    cells = [time.strftime(layout) for time in TIMES]
    wanted = seconds(TIMES.dt.to_period(unit).dt.start_time)
    reading, values = learn([*cells, None])
    np.testing.assert_array_equal(values, [*wanted, np.nan])
    # Alone, many of these could be read two ways.
    assert [read(reading, [cell])[0] for cell in cells[:20]] == wanted[:20].tolist()
    if layout.isascii() and "Europe" not in layout and "T%H%M" not in layout:
        np.testing.assert_array_equal(learn([x.upper() for x in cells])[1], wanted)


@pytest.mark.parametrize("unit", ["h", "D", "M", "Q"])
def test_periods_are_their_starts(unit):
    periods = TIMES.dt.to_period(unit)
    for cells in (periods, periods.astype(str)):
        np.testing.assert_array_equal(learn(cells)[1], seconds(periods.dt.start_time))


@pytest.mark.parametrize(
    ("kind", "first"), [("%d/%m/%Y %H:%M", "2020-02-01"), ("%m/%d/%Y", "2020-01-02")]
)
def test_a_layout_can_be_given(kind, first):
    assert (
        learn(["01/02/2020 00:00", "03/04/2021 00:00"], kind)[1][0]
        == pd.Timestamp(first).timestamp()
    )


def test_the_time_of_day_is_local_in_any_form():
    zoned = TIMES.dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    wanted = seconds(zoned.dt.tz_localize(None))
    reading, values = learn(zoned)
    np.testing.assert_array_equal(values, wanted)
    np.testing.assert_array_equal(learn(zoned.astype(str))[1], wanted)
    for cells in (
        zoned.dt.tz_convert("UTC"),
        zoned.dt.tz_convert(dt.timezone(dt.timedelta(hours=5.5))),
        zoned.astype(str),
        zoned.astype(object),
        zoned.dt.strftime("%Y-%m-%d %H:%M %Z"),
        zoned.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(zoned).to_list(),
    ):
        np.testing.assert_array_equal(read(reading, cells), wanted)


@pytest.mark.parametrize(
    "values",
    [
        ["02134", "10001", "94103"],
        ["4A", "4B", "12C"],
        ["1.2.10", "1.3.1", "2.0.4"],
        ["10-12", "13-15", "16-18"],
        ["10.0.0.1", "10.0.0.2", "192.168.1.1"],
        ["May", "June", "July"],
        ["1", "2", "three"],
    ],
)
def test_codes_are_neither_numbers_nor_dates(values):
    assert learn(values * 5)[0].kind == "category"


def test_limits_and_words_among_numbers_stay_distinct():
    words = ["<10", "10", "≥10", "refused", "Not asked", None, "NOT ASKED "]
    reading = learn([*map(str, range(100)), *words])[0]
    values, _, codes = reading.encode(TITLE, read_column(TITLE, words))
    np.testing.assert_array_equal(values, [10, 10, 10, *[np.nan] * 4])
    assert len(set(codes[:6])) == 6
    assert codes[6] == codes[4]
    with pytest.warns(UserWarning, match="'moved' at row 1, which training never showed"):
        read(reading, ["1", "moved"])


def test_a_target_is_read_like_a_column():
    X = AMOUNTS[:, None]
    found, wanted = (
        TabularRegressor(2, epochs=2, random_state=0).fit(X, y).predict(X)
        for y in ([NUMBERS["brackets"](x) for x in AMOUNTS], AMOUNTS)
    )
    np.testing.assert_array_equal(found, wanted)
    with pytest.raises(ValueError, match="y is ambiguous"):
        TabularRegressor().fit(X[:2], ["1,251", "2,003"])


@pytest.mark.parametrize("piece", ["1", " ", "1 ", "1,", "jan ", "1 jan", "1:", "(", "a"])
def test_a_long_cell_is_just_a_word(piece):
    long = "1" + piece * 100_000 + "!"
    reading = learn([*map(str, range(50)), long])[0]
    assert np.isnan(read(reading, [long]))
    assert learn([long, long + "?", "1" * 70 + "x!"] * 3)[0].kind == "category"


def test_the_hashes_that_saved_models_depend_on_stay_the_same():
    assert np.flatnonzero(_counts([" café "]).toarray()).tolist() == [
        7733, 12511, 14160, 17320, 19647, 19761, 23999
    ]  # fmt: skip
