"""The value that each spelling of a number or a date is read as."""

import datetime as dt
import os
from decimal import Decimal

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest

from fusemlp.sklearn import TabularRegressor
from fusemlp.sklearn.tabular._encoder import Encoder
from fusemlp.sklearn.tabular._reading.categories import CategoryReading
from fusemlp.sklearn.tabular._reading.cells import read_column
from fusemlp.sklearn.tabular._reading.dates import DateReading
from fusemlp.sklearn.tabular._reading.features import Feature
from fusemlp.sklearn.tabular._reading.kinds import fit_column
from fusemlp.sklearn.tabular._reading.numbers import NumberReading
from fusemlp.sklearn.tabular._reading.target_columns import TargetColumns
from fusemlp.sklearn.tabular._reading.text import _counts

TITLE = "X's column 'x'"
RNG = np.random.default_rng(0)
TIMES = pd.Series(pd.Timestamp("2019-01-01") + pd.to_timedelta(RNG.integers(2e6, size=80), "min"))
AMOUNTS = (RNG.normal(size=80) * 10.0 ** RNG.integers(1, 8, 80)).round(2)


def learn(cells, kind=None):
    """Returns the reading that is fitted to the cells, and their values."""
    targets = TargetColumns.of(np.arange(len(cells)), None, None)
    reading, encoded = fit_column(TITLE, read_column(TITLE, cells), kind, targets)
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
def test_a_column_decides_what_its_cells_mean(cells, kind, wanted):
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
    # Without the other cells, many of these could be read two ways.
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
        ["10²", "10³", "10⁴"],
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


@pytest.mark.parametrize(
    "form",
    [
        "{}*",
        "{} **",
        "{}†",
        "{} [u]",
        "{}[1][note 2]",
        "{}¹",
        "{} (p)",
        "{} (est.)",
        "~{}",
        "c. {}",
    ],
)
def test_marks_of_footnotes_and_estimates_keep_their_numbers(form):
    wanted = list(range(900, 1100, 3))
    reading, values = learn([(form if x % 2 else "{}").format(f"{x:,}") for x in wanted])
    assert values.tolist() == wanted
    assert read(reading, [form.format(7)]) == [7]


@pytest.mark.parametrize(
    ("form", "odd"),
    [
        ("{}", ["90Sq. Meter", "120Sq. Yards", "2Acres", "15Cents", "3Guntha"]),
        ("{} kg", ["3 lb"]),
        ("${}", ["€5"]),
        ("{}", ["5k", "12%"]),
        ("{}k", ["800"]),
        ("{}.0", ["3,5"]),
        ("{:,}", ["3,5"]),
    ],
)
def test_a_few_cells_in_other_units_count_as_missing(form, odd):
    wanted = [*range(900, 1200, 5)] * 5
    cells = [*map(form.format, wanted), *odd]
    reading, values = learn(cells)
    np.testing.assert_array_equal(values, wanted + [np.nan] * len(odd))
    np.testing.assert_array_equal(read(reading, cells), values)
    with pytest.warns(UserWarning, match="'x' has a few cells.*at row 300"):
        TabularRegressor(2, epochs=1).fit({"x": cells}, range(len(cells)))
    with pytest.raises(ValueError, match="y mixes units.*at row 300"):
        TabularRegressor().fit({"x": range(len(cells))}, cells)


@pytest.mark.parametrize("odd", [["three"], ["007"], [f"note {x}" for x in "abcdefghijklmno"]])
def test_a_few_odd_cells_leave_small_counts_numbers(odd):
    assert learn(["1", "2", "3", "10"] * 200 + odd)[1][:4].tolist() == [1, 2, 3, 10]


@pytest.mark.parametrize("odd", [[*map(str, range(25))], TIMES[:25].astype(str).tolist()])
def test_a_few_numbers_or_dates_leave_categories_categories(odd):
    assert learn(["a", "b", "c"] * 400 + odd)[0].kind == "category"


def test_a_few_zeros_in_front_make_codes_only_of_long_numbers():
    assert learn([*map(str, range(20, 90))] * 5 + ["05"])[0].kind == "number"
    assert learn([*map(str, range(10_001, 10_070))] * 5 + ["02134"])[0].kind == "category"


def test_many_cells_in_other_units_are_refused():
    cells = [*map(str, range(100))] * 5 + ["2 acres", "3 yards", "4 cents", "5 perches"] * 20
    with pytest.raises(ValueError, match="mixes units"):
        learn(cells)
    reading = learn([*(f"{x} kg" for x in range(100)), "3 lb"])[0]
    with pytest.raises(ValueError, match="but has '10 lb'"):
        read(reading, [f"{x} lb" for x in range(10, 30)])


@pytest.mark.parametrize("distinct", [3, 80])
@pytest.mark.parametrize("layout", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M"])
def test_a_few_odd_cells_leave_dates_dates(layout, distinct):
    times = TIMES[TIMES.dt.day > 12][:distinct]
    times = times.repeat(300 // len(times) + 1)
    odd = ["2021-02-30", "99/99/9999", "spring 2020", "44197", "tbd", "2020-01-01 10:00Z"]
    cells = [*times.dt.strftime(layout), times.iloc[0].strftime(layout + " [1]"), *odd]
    reading, values = learn(cells)
    np.testing.assert_array_equal(values, [*seconds(times), seconds(times)[0], *[np.nan] * 6])
    with pytest.warns(UserWarning, match="counts as missing"):
        assert np.isnan(read(reading, ["02/15/2020"]))


@pytest.mark.parametrize(
    ("cells", "kind", "wanted"),
    [
        (["59:30", "1:02:10", "45:00"], None, [3570, 3730, 2700]),
        (["3:45", "4:10", "1:02:10"], None, [225, 250, 3730]),
        (["45:10", "52:00"], None, [2710, 3120]),
        (["1:23.5", "59:30.25"], None, [83.5, 3570.25]),
        (["14:30", "09:15:20", "23:00"], None, [52_200, 33_320, 82_800]),
        (["37:30", "40:00:10", "100:30:00"], None, [135_000, 144_010, 361_800]),
        (["3:45", "4:10"], "%M:%S", [225, 250]),
        (["37:30", "40:00"], "%H:%M", [135_000, 144_000]),
        (["-0:05:00", "0:01:00"], None, [-300, 60]),
        (["PT1H30M", "P1DT2H", "PT0.5S", "-PT90M"], None, [5400, 93_600, 0.5, -5400]),
        (["P2W", "P0D", "PT1095M", "PT86400S"], None, [1_209_600, 0, 65_700, 86_400]),
        (["10:00:01", "30:00:00"], "%H:%M:%S", [36_001, 108_000]),
        (["PT1.5H", "P0,5D", "PT1.5M", "P1DT1.5H"], None, [5400, 43_200, 90, 91_800]),
        (["P1M", "PT1M", "P1Y", "P1MT1M"], None, [2_629_746, 60, 31_556_952, 2_629_806]),
        (["1h 30m", "45m", "2h", "1 hr 5 mins"], None, [5400, 2700, 7200, 3900]),
        (["2 days", "2 days 01:00:00"], None, [172_800, 176_400]),
    ],
)  # fmt: skip
def test_durations_are_seconds(cells, kind, wanted):
    reading, values = learn(cells, kind)
    assert values.tolist() == wanted
    assert [read(reading, [cell])[0] for cell in cells] == wanted
    assert read(reading, pd.Series(pd.to_timedelta(wanted, "s"))).tolist() == wanted


def test_a_duration_is_read_in_the_unit_of_training():
    races = learn(pd.Series(pd.to_timedelta([50, 70], "min")))[0]
    assert read(races, ["59:30", "1:05", "PT1H", "55 min"]).tolist() == [3570, 3900, 3600, 3300]
    days = learn(["2 days", "5 days"])[0]
    for cells in (["P3D"], [dt.timedelta(3)], np.array([3], "timedelta64[D]")):
        assert read(days, cells) == [3]
    with pytest.raises(ValueError, match="ambiguous.*'0:20:00'.*column_types"):
        read(learn(["16:10", "23:40"])[0], ["0:20:00"])


@pytest.mark.parametrize("kind", [None, "%m/%d/%y"])
@pytest.mark.parametrize(
    ("first", "last"), [(1940, 2005), (1945, 1965), (2015, 2045), (1915, 1990)]
)
def test_years_of_two_digits_stay_in_order(first, last, kind):
    times = pd.Series(pd.date_range(str(first), str(last), freq="97D"))
    reading, values = learn(times.dt.strftime("%m/%d/%y"), kind)
    np.testing.assert_array_equal(values, seconds(times))
    np.testing.assert_array_equal(read(reading, times), values)


def test_a_whole_year_matches_its_two_digits_whichever_century_was_guessed():
    times = pd.Series(pd.date_range("1920", "1940", freq="97D"))
    reading, values = learn(times.dt.strftime("%m/%d/%y"))
    for cells in (times, times.astype(str)):
        np.testing.assert_array_equal(read(reading, cells), values)
    assert read(learn(times)[0], ["06/15/30"]) == pd.Timestamp("1930-06-15").timestamp()
    with pytest.raises(ValueError, match="every year from 00 to 99"):
        learn([f"06/15/{year:02}" for year in range(100)])


@pytest.mark.parametrize(
    ("layout", "unit"),
    [
        ("%Y-%m-%d %H:%M:%S %z %Z", "min"),
        ("%H.%M %z, %d-%m-%Y", "min"),
        ("%Y%m%d%H%M", "min"),
        ("%d%m%Y", "D"),
        ("%Y-%d-%m %Hh%M", "min"),
        ("%Y_%m_%d-%H_%M_%S %Z", "min"),
        ("%Y-%m-%dT%H:%M:%SZ", "min"),
        ("day %j of %Y", "D"),
        ("%G-W%V-%u", "D"),
        ("%G-W%V", "W"),
        ("%Y", "Y"),
    ],
)
def test_any_declared_layout_is_read(layout, unit):
    cells = TIMES.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    wanted = seconds(cells.dt.tz_localize(None).dt.to_period(unit).dt.start_time)
    cells = [time.strftime(layout) for time in cells]
    reading, values = learn([*cells, None], layout)
    np.testing.assert_array_equal(values, [*wanted, np.nan])
    assert [read(reading, [cell])[0] for cell in cells[:5]] == wanted[:5].tolist()
    if cells[0].isdecimal():
        np.testing.assert_array_equal(read(reading, np.array(cells, np.int64)), wanted)
    with pytest.raises(ValueError, match="has '12 34' at row 0"):
        read(reading, ["12 34"])


@pytest.mark.parametrize(
    ("cell", "kind", "wanted"),
    [
        ("2021-02-04 13:28:59 +0000 UTC", "date", "2021-02-04 13:28:59"),
        ("2021-02-04 13:28:59.5 -0700 MST m=+0.001", "date", "2021-02-04 13:28:59.5"),
        ("2021-02-04 13:28:59 +0300 +03", "date", "2021-02-04 13:28:59"),
        ("2021-02-04 13:28:59", "%F %T", "2021-02-04 13:28:59"),
        ("4/2/2021", "%-d/%-m/%Y %H:%M", "2021-02-04"),
        (1_612_445_339, "%s", "2021-02-04 13:28:59"),
        ("29.02.", "%d.%m.", "2000-02-29"),
        (dt.time(9, 30), "%H%M", "2000-01-01 09:30"),
        ("2021-05", "%Y-%W", "2021-02-01"),
        (930, "%H%M", "2000-01-01 09:30"),
    ],
)
def test_timestamps_of_other_programs(cell, kind, wanted):
    values = learn([cell, None], kind)[1]
    assert values[0] == pd.Timestamp(wanted).timestamp()


@pytest.mark.parametrize("layout", ["%Q", "%d %d", "%"])
def test_a_malformed_layout_is_refused(layout):
    with pytest.raises(ValueError, match="'x'.*which is no layout"):
        TabularRegressor(column_types={"x": layout}).fit({"x": ["a", "b"]}, [1, 2])


@pytest.mark.parametrize("zone", ["CET", "EST", "US/Eastern", "Japan", "Etc/GMT+5", "EST5EDT"])
def test_a_named_zone_means_the_same_in_every_container(zone):
    zoned = TIMES.dt.tz_localize("UTC").dt.tz_convert(zone)
    wanted = seconds(zoned.dt.tz_localize(None))
    forms = zoned, zoned.tolist(), nw.from_native(pl.from_pandas(zoned), series_only=True)
    for trained_on in forms:
        reading, values = learn(trained_on)
        np.testing.assert_array_equal(values, wanted)
        for cells in (*forms, zoned.dt.tz_convert("UTC"), zoned.astype(str)):
            np.testing.assert_array_equal(read(reading, cells), wanted)


@pytest.mark.parametrize("layout", ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ"])
def test_many_timestamps_are_read_as_one_is(layout):
    times = pd.Series(pd.date_range("1969-12-30", periods=300, freq="1234s"))
    cells = times.dt.strftime(layout).tolist()
    cells[5] = times[5].strftime("%Y-%m-%d %H:%M:%S" + (" UTC" if "Z" in layout else ".0"))
    reading, values = learn([*cells, "?"])
    np.testing.assert_array_equal(values, [*seconds(times), np.nan])
    assert reading.zones == (["UTC"] if "Z" in layout else [])


def test_a_reading_from_before_the_rules_changed_reads_as_it_did():
    """A file or a pickle of such a reading lacks the newer fields, and so has their defaults."""
    numbers = NumberReading(words=["12*"], has_flag=True)
    np.testing.assert_array_equal(read(numbers, ["12*", "59:30"]), [np.nan, 214_200])
    assert (
        read(DateReading(pattern="%m/%d/%y"), ["06/15/50"])
        == pd.Timestamp("2050-06-15").timestamp()
    )
    categories = CategoryReading(categories=["EU", "NA"], means=np.zeros((3, 0), np.float32))
    assert categories.index_of(None) == 1
    zoned = TIMES.dt.tz_localize("UTC").dt.tz_convert("CET")
    encoder = Encoder(["x"], [DateReading(zones=["CET"], features=[Feature(0, 0, 1)])])
    for X, wanted in ((pd.DataFrame, zoned.dt.tz_localize(None)), (pl.DataFrame, TIMES)):
        seen = []
        encoder.transform(X({"x": zoned}), "model", lambda *x, seen=seen: seen.append(x[2]))
        np.testing.assert_array_equal(seen[0], seconds(wanted))
