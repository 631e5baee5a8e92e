"""This module parses dates and times to seconds since 1970. Zones are converted to UTC."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import polars as pl

from feedline.tabular.encoding.cells.spelling import BadCell, Floats, refuse, without

_NOT_A_DATE = (
    "is not a date. Correct it, list it under data.read.missing if it stands for a missing "
    "value, or give the column's spelling, as in {type: date, format: '%d/%m/%Y'}."
)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
_NUMBERS = {
    "year": {f"{year % 100:02}": str(year) for year in range(1969, 2069)},
    "month": {spelling: str(number) for spelling, number in MONTHS.items()},
    "half": {"am": "1", "pm": "2"},
    "sign": {"+": "1", "-": "-1"},
}
"""These spellings of a date's fields stand for other numbers."""
_NAMED = "|".join(spelling for spelling in MONTHS if spelling.isalpha())
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-6][0-9](?:[.,][0-9]+)?))?\s?(?P<half>[ap]m)?"
    r"\s?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<east>[0-9]{2}):?(?P<east_minute>[0-9]{2})?)?)?"
)
_DAY, _YEAR = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?", r"(?P<year>[0-9]{4}|[0-9]{2})"
# Read as day first; which it is depends on the whole column.
_OPEN = rf"(?P<day>[0-9]{{1,2}})[-/.] ?(?P<month>[0-9]{{1,2}})[-/.] ?{_YEAR}"
FORMS = [
    rf"^{_WEEKDAY}{form}{_TIME}$"
    for form in (
        rf"(?P<year>[0-9]{{4}})[-/.](?P<month>[0-9]{{1,2}}|{_NAMED})[-/.]{_DAY}",
        _OPEN,
        rf"{_DAY}\.?[- /]?(?P<month>{_NAMED})\.?,?[- /]?{_YEAR}",
        rf"(?P<month>{_NAMED})\.?[- /]{_DAY},?[- /]{_YEAR}",
    )
]
_OPEN_FORM = FORMS[1]
COMPACT = "%Y%m%d"
SERIALS = 25_569, 73_051
"""A spreadsheet counts days, and gives these numbers to the starts of 1970 and 2100."""
_SERIAL = r"^([1-9][0-9]{4}(?:[.,][0-9]+)?)$"
_MONTH_FIRST = {"day": "month", "month": "day"}
_VERSION = r"^([0-9]\.[0-9]+|[0-9]+\.[0-9])\.[0-9]{2}$"
_CLOCK = r"^([01]?[0-9]|2[0-4])\.([0-5][0-9])\.[0-5][0-9]$"


def are_dates(cells: pl.Series) -> pl.Series:
    """Return which text cells look like a date; null where missing. `1.2.10` does not."""
    cells = without(cells).str.to_lowercase()
    found = ~cells.str.contains(_VERSION) & (not _are_times_of_day(cells))
    return found & pl.select(pl.any_horizontal(map(cells.str.contains, FORMS))).to_series()


def _are_times_of_day(cells: pl.Series) -> bool:
    """Whether all cells are like 18.00.00, and several can be no date. One may mean missing."""
    if not cells.str.contains(_CLOCK).all():
        return False
    hour, minute = cells.unique().str.extract_groups(_CLOCK).struct.unnest().cast(pl.Int8)
    is_no_date = (hour == 0) | (minute == 0) | (minute > 31) | ((hour > 12) & (minute > 12))
    return bool(is_no_date.sum() > 1)


def is_day_first(pieces: Iterable[tuple[int, pl.Series]], given: bool | None) -> bool | None:
    """Return whether a column puts the day first, or None if that makes no difference."""
    rows: dict[str, int] = {}  # The first row that puts the day or month first, or leaves it open.
    for start, cells in pieces:
        fields = cells.str.extract_groups(r"^\D*([0-9]{1,2})[-/.] ?([0-9]{1,2})[-/.] ?[0-9]{2}")
        first, second = fields.struct.unnest().cast(pl.Int8)
        signs = {"day": first > 12, "month": second > 12, "open": first != second}
        for name, sign in signs.items():
            if len(found := sign.arg_true()):
                rows.setdefault(name, start + found[0])
    if "day" in rows and "month" in rows:
        raise BadCell(
            max(rows["day"], rows["month"]),
            "has its day and month in another order than an earlier row, or is no date. "
            "Write all of the column's dates in one way.",
        )
    if "day" in rows or "month" in rows:
        return "day" in rows
    if "open" in rows and given is None:
        raise BadCell(
            rows["open"],
            "is ambiguous: the day or the month may come first, and no value of the column "
            "settles which. Set data.read.day_first to true or false.",
        )
    return given


def parse_dates(cells: pl.Series, day_first: bool | None) -> Floats:
    """Return seconds, with NaN where missing. A two-digit year is from 1969 to 2068."""
    cells = without(cells)
    distinct = cells.drop_nulls().unique()
    lowered = distinct.str.to_lowercase()
    seconds = np.full(len(distinct), np.nan)
    for form in FORMS:
        if len(rows := lowered.str.contains(form).arg_true()):
            fields = lowered.gather(rows).str.extract_groups(form).struct.unnest()
            if form == _OPEN_FORM and day_first is False:
                fields = fields.rename(_MONTH_FIRST)
            seconds[rows.to_numpy()] = _seconds(partial(_field_of_frame, fields))
    if not len(distinct):
        return np.full(len(cells), np.nan)
    serials = distinct.str.extract(_SERIAL).str.replace(",", ".").cast(pl.Float64).to_numpy()
    seconds = np.where(serials < SERIALS[1], np.round((serials - SERIALS[0]) * 86400), seconds)
    parsed = cells.replace_strict(distinct, pl.Series(seconds), default=None)
    refuse(parsed.is_nan(), _NOT_A_DATE)
    return parsed.to_numpy()


def parse_few_dates(texts: Sequence[str], day_first: bool | None) -> Floats:
    """Parse texts without the fixed cost of polars. NaN marks one that needs `parse_dates`.

    >>> parse_few_dates(["2 Jan 1970", "1/2/70 0:01", "13/1/70"], day_first=False).tolist()
    [86400.0, 86460.0, nan]
    """

    def fields_of(text: str) -> dict[str, str]:
        if text.isascii() and text.isprintable():  # Elsewhere, the two regex engines differ.
            for form in FORMS:
                if not (match := re.match(form, text.lower())):
                    continue
                if form != _OPEN_FORM or day_first:
                    return match.groupdict()
                if day_first is False:
                    return {_MONTH_FIRST.get(k, k): v for k, v in match.groupdict().items()}
        return {}

    return _seconds(partial(_field_of_rows, list(map(fields_of, texts))))


def parse_formatted(cells: pl.Series, spelling: str) -> Floats:
    """Parse text cells in a strftime format to seconds."""
    cells, problem = without(cells), f"does not have the column's date format {spelling!r}."
    try:
        parsed = cells.str.to_datetime(spelling, time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise BadCell(0, f"{problem} ({str(error).splitlines()[0]})") from error
    refuse(parsed.is_null() & cells.is_not_null(), f"{problem} Correct one of the two.")
    return typed_seconds(parsed)


def typed_seconds(cells: pl.Series) -> Floats:
    """Convert a column of polars dates or times to seconds."""
    whole, rest = (cells.dt.epoch("us").cast(pl.Int64) // 10**6, cells.dt.epoch("us") % 10**6)
    return (whole.cast(pl.Float64) + rest / 1e6).to_numpy()


def _field_of_frame(fields: pl.DataFrame, name: str) -> Floats:
    texts = fields[name].replace(_NUMBERS[name]) if name in _NUMBERS else fields[name]
    return texts.str.replace(",", ".").cast(pl.Float64).fill_null(0).to_numpy()


def _field_of_rows(rows: Sequence[dict[str, str]], name: str) -> Floats:
    numbers, texts = _NUMBERS.get(name, {}), (row.get(name) or "0" for row in rows)
    return np.array([float(numbers.get(text, text).replace(",", ".")) for text in texts])


def _seconds(field: Callable[[str], Floats]) -> Floats:
    """Return seconds, or NaN for no date. `field` gives one field of all dates, or 0 if absent."""
    month, day, hour, half = map(field, ("month", "day", "hour", "half"))
    months = ((field("year") - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = (m.astype("datetime64[D]").astype(np.int64) for m in (months, months + 1))
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first) & (hour <= 24)

    hour = np.where(half, hour % 12 + 12 * (half - 1), hour)
    east = field("sign") * (field("east") * 60 + field("east_minute"))
    minutes = hour * 60 + field("minute") - east
    return np.where(valid, (first + day - 1) * 86400 + minutes * 60 + field("second"), np.nan)
