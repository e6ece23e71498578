from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.transforms.parse.samples import NOON, moment
from transforms.parse.problems import Unusable
from transforms.parse.times import EARLIEST, END, parse_time


@pytest.mark.parametrize(
    "value",
    [
        "2024-03-01T12:00:00Z",
        "2024-03-01 12:00",
        " 2024-03-01T13:00:00.000+0100 ",
        "2024-03-01 12:00:00 UTC",
        "2024-03-01 13:00:00 CET",
        "2024-03-01 07:00:00 -05",
        "2024-03-01 12.00.00",
        "2024/03/01 12:00:00",
        "2024-03-01T13:00+01:00[Europe/Paris]",
        "20240301T120000Z",
        "20240301120000",
        "Fri Mar 01 12:00:00 +0000 2024",
        "Fri Mar 01 04:00:00 PST 2024",
        "Fri, 01 Mar 2024 12:00:00 GMT",
        "Fri Mar 01 2024 13:00:00 GMT+0100 (Central European Standard Time)",
        "March 1, 2024 at 12:00PM",
        "Mar 1, 2024 · 12:00 PM UTC",
        "12:00 PM - 1 Mar 2024",
        "1-Mar-24 12:00",
        1709294400,
        "1709294400.0",
        1709294400000,
        "1709294400000000000",
        45352.5,
        "45352,5",
        datetime(2024, 3, 1, 12),
    ],
)
def test_spellings_of_one_moment(value):
    assert parse_time(value) == NOON


def test_order_and_zone_apply_only_where_the_text_is_silent():
    paris = ZoneInfo("Europe/Paris")
    assert parse_time("01-03-2024 13.00", "dmy", paris) == NOON
    assert parse_time("3/1/24 12:00 PM", "mdy") == NOON
    assert parse_time("24-03-01 12:00", "ymd") == NOON
    assert parse_time("2024-03-01T12:00Z", "dmy", paris) == parse_time(1709294400, "dmy", paris) == NOON
    assert parse_time("2024-03-01 20:00:00 CST", None, ZoneInfo("Asia/Shanghai")) == NOON
    assert parse_time(date(2024, 3, 1)) == NOON - 12 * 3600 * 10**6


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("01/03/2024", "--date-order"),
        ("01 03 2024 12:00", "not a date"),
        ("2024-03-01 20:00:00 CST", "--timezone"),
        ("1970-01-01T00:00:00Z", "outside"),
        ("2101-01-01T00:00:00Z", "outside"),
        (0, "outside"),
        (10**400, "not a date"),
        ("1.70929E+12", "rounded"),
        ("March 1", "not a date"),
        ("12:00", "not a date"),
        ("2024-02-30", "not a date"),
        (True, "not a time"),
        (None, "no time"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nothing_is_guessed(value, reason):
    with pytest.raises(Unusable, match=reason):
        parse_time(value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(EARLIEST // 10**6, END // 10**6 - 1), st.sampled_from([UTC, ZoneInfo("Asia/Kolkata")]))
def test_any_second_survives_every_spelling(seconds, zone):
    time = moment(seconds * 10**6).astimezone(zone)
    patterns = ["%a %b %d %H:%M:%S %z %Y", "%d.%m.%Y %H:%M:%S", "%d %B %Y, %I:%M:%S %p"]
    for value in [seconds, seconds * 10**3, seconds * 10**9, time.isoformat(), *map(time.strftime, patterns)]:
        assert parse_time(value, "dmy", zone) == seconds * 10**6
