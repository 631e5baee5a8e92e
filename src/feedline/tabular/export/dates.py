"""This module parses dates in the graph, as `encoding/cells/dates.py` does for a file."""

import numpy as np

from feedline.tabular.encoding.cells.dates import COMPACT, FORMS, MONTHS
from feedline.tabular.export.graph import Value, op, pick, where
from feedline.tabular.export.text import as_numbers, find, find_all, in_any_case, look_up, matches

_YEAR_FIRST, _OPEN, _DAY_FIRST, _MONTH_FIRST = (f"(?i){form}" for form in FORMS)
_NAMES = [spelling for spelling in MONTHS if spelling.isalpha() and len(spelling) == 3]
_DAYS_FROM_MARCH_OF_0_TO_1970 = 719_468


def seconds_of(cells: Value, day_first: bool | None, spelling: str | None, problem: str) -> Value:
    """Return seconds since 1970 for cleaned cells, with NaN where missing.

    If the column has a `spelling`, the year must come first. `day_first` decides for a date like
    01/02/2024, which is refused if that is None. `problem` is the error for what is no date.
    """
    year_first, month_first = matches(cells, _YEAR_FIRST), matches(cells, _MONTH_FIRST)
    valid, any_form = year_first, spelling is None
    if any_form:
        valid = valid | month_first | matches(cells, _DAY_FIRST)
    if any_form and day_first is not None:
        valid = valid | (is_open := matches(cells, _OPEN))
        month_first = month_first if day_first else month_first | is_open

    fields = find_all(cells, f"(?i)[0-9]+|{'|'.join(_NAMES)}", 3)
    first, second, third = (fields.take(index) for index in range(3))
    year = _year(where(year_first, first, third))
    month = _month(where(month_first, first, second))
    day = _whole(where(year_first, third, where(month_first, second, first)))
    if spelling == COMPACT:
        valid = valid | (is_compact := matches(cells, "[0-9]{8}"))
        number = where(is_compact, cells, "0").cast("int64")
        year = where(is_compact, number / 10_000, year)
        month = where(is_compact, op("Mod", number / 100, 100), month)
        day = where(is_compact, op("Mod", number, 100), day)
        valid = valid & (month < 13)
    start, following = (_first_day(year * 12 + month + ahead) for ahead in (-1, 0))
    time, hour = _time_of_day(cells)
    valid = valid & (month > 0) & (day > 0) & ~(day > following - start) & ~(hour > 24)

    missing = cells.equals("")
    seconds = where(missing, np.nan, ((start + day - 1) * 86_400).cast("float64") + time)
    return seconds.refusing(~(valid | missing), problem)


def _whole(cells: Value) -> Value:
    return where(matches(cells, "[+-]?[0-9]{1,4}"), cells, "0").cast("int64")


def _year(cells: Value) -> Value:
    year = _whole(cells)
    return where(matches(cells, ".."), year + where(year < 69, 2000, 1900), year)


def _month(cells: Value) -> Value:
    numbers = {spelling: number for spelling, number in MONTHS.items() if spelling.isdecimal()}
    names = {spelling: MONTHS[name] for name in _NAMES for spelling in in_any_case(name)}
    return look_up(cells, numbers | names, 0)


def _first_day(months: Value) -> Value:
    """Return the days from 1970 to the start of a month, which counts from January of 0."""
    # Years that begin in March end with their leap day.
    year, month = (months - 2) / 12, op("Mod", months - 2, 12)
    lengths = [0, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31]
    leap_days = year / 4 - year / 100 + year / 400
    return year * 365 + leap_days + pick(np.cumsum(lengths), month) - _DAYS_FROM_MARCH_OF_0_TO_1970


def _time_of_day(cells: Value) -> tuple[Value, Value]:
    """Return the seconds since midnight in UTC, and the hour as it is written."""
    time = find(cells, "[0-9]{1,2}:.*")
    clock = find_all(find(time, "^[0-9:.,]+"), "[^:]+", 3)
    written, minute = _whole(clock.take(0)), _whole(clock.take(1))
    of_half = op("Mod", written, 12) + where(matches(time, "(?i).*pm.*"), 12, 0)
    hour = where(matches(time, "(?i).*[ap]m.*"), of_half, written)
    zone = find(time, "[+-].*")
    east = find_all(zone, "[0-9]{2}", 2)
    offset = (_whole(east.take(0)) * 60 + _whole(east.take(1))) * where(matches(zone, "-.*"), -1, 1)
    minutes = hour * 60 + minute - offset
    return (minutes * 60).cast("float64") + as_numbers(clock.take(2), 0.0), written
