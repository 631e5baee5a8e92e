"""This module gives each row its time, and finds the columns by whose time the rows are ordered."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.cells.dates import (
    MONTHS,
    are_dates,
    is_day_first,
    parse_dates,
    typed_seconds,
)
from feedline.tabular.encoding.cells.spelling import (
    NO_NUMBER,
    Floats,
    Mask,
    missing_spellings,
    refuse,
    without,
)
from feedline.tabular.encoding.splits.names import vocabulary, words_of
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.staging.column import StagedColumn, is_date, text_of
from feedline.tabular.encoding.staging.spool import Piece

_UNITS = {
    word: unit
    for unit, words in {
        "year": "year yr yyyy jahr año année annee",
        "quarter": "quarter qtr quartal trimestre",
        "month": "month mnth mon mo mm monat mes mois",
        "week": "week wk weekofyear woche semana semaine",
        "day": "day dy dd dayofmonth dayofyear doy tag dia día jour",
        "hour": "hour hr hh stunde hora heure",
        "minute": "minute min",
    }.items()
    for word in words.split()
}
_CALENDARS = (
    ("year", "month", "day", "hour", "minute"),
    ("year", "day", "hour", "minute"),
    ("year", "week", "day"),
    ("year", "quarter"),
    ("month", "day", "hour", "minute"),
    ("day", "hour", "minute"),
)
"""A time may be spread over the first two or more units of one of these."""
_CLOCKS = vocabulary("date datetime timestamp timestep yyyymmdd yyyymm yearmonth unixtime")
_CLOCKS_ALONE = vocabulary("time ts day week month period step")
_CLOCKS_IF_LARGE = vocabulary("time ts at on dt epoch created utc")
"""Under such a name, small numbers may be durations, as in `delivery_time`."""
_ANY_CLOCK = _CLOCKS | _CLOCKS_ALONE | _CLOCKS_IF_LARGE
_LARGE = 10_000_000
_BIRTH = vocabulary("birth born dob birthday birthdate")
_YEAR, _MONTH = "(?P<year>(?:19|20)[0-9]{2})", f"(?P<part>{'|'.join(MONTHS)})"
_SHORT_YEAR = f"(?i)^(?P<part>{'|'.join(filter(str.isalpha, MONTHS))})[-/ ']+(?P<year>[0-9]{{2}})$"
_PERIODS = (
    f"(?i)^{_YEAR}(?:[-/ ]?[qwm]|[-/])(?P<part>[0-9]{{1,2}})$",
    f"(?i)^{_YEAR}[-/ ]{_MONTH}$",
    f"(?i)^[qwm](?P<part>[0-9]{{1,2}})[-/ ]{_YEAR}$",
    f"(?i)^{_MONTH}[-/, ]+{_YEAR}$",
    _SHORT_YEAR,
)
_FIRST_SHORT_YEAR = 1940
_PARTS = MONTHS | {f"q{quarter}": quarter for quarter in range(1, 5)}
_TIME_OF_DAY = r"^([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?$"

_FEWEST_ROWS, _FEWEST_DATES, _FEWEST_NUMBERS = 20, 5, 25
_MOST, _NEARLY_ALL = 0.7, 0.9
_IN_STEP, _ROWS_COMPARED = 0.95, 10_000


@dataclass(frozen=True)
class Times:
    columns: tuple[str, ...]
    values: Floats
    """These numbers are in the order of time. They are NaN where a row has none."""

    @classmethod
    def of(cls, columns: Sequence[StagedColumn]) -> "Times":
        """The columns hold a time's parts, from the largest unit on."""
        values = _joined([_values(column, column.read.day_first) for column in columns])
        largest = _unit(words_of(columns[0].name))
        if len(columns) > 1 and largest and largest[1] != "year" and _is_ordered(values, 1):
            values = _unwrapped(values)
        return cls(tuple(column.name for column in columns), values)._filled()

    def stretches(self, count: int, rows: Mask | slice = slice(None)) -> Codes:
        """Number the rows by that many stretches of time, which have about as many rows each."""
        values = self.values[rows]
        return np.sort(values).searchsorted(values) * count // max(len(values), 1)

    def _filled(self) -> "Times":
        """In an ordered table, a row without a time has that of the row above it."""
        if not np.isnan(self.values).any() or not _is_ordered(self.values, 1):
            return self
        values = pl.Series(self.values).fill_nan(None).forward_fill().backward_fill()
        return Times(self.columns, values.to_numpy())


def may_name_times(name: str) -> bool:
    words = words_of(name)
    return bool(_unit(words) or _ANY_CLOCK.intersection(words))


def find_times(columns: Mapping[str, StagedColumn], dates: Collection[str]) -> Times | None:
    """Return the time in whose order the rows are, if any. The columns `dates` are parsed dates."""
    rough, named = None, dict.fromkeys(filter(may_name_times, columns))
    for name, column in columns.items():
        if name in dates or not column.ready or name in named:
            with suppress(DataError):
                if (values := _times_in(column, name in dates)) is None:
                    continue
                if _is_ordered(values, _FEWEST_DATES):
                    return Times((name,), values)._filled()
                if not rough and _is_roughly_ordered(values):
                    rough = Times((name,), values)
    for parts in _calendars(named):
        with suppress(DataError):
            times = Times.of([columns[name] for name in parts])
            if _is_ordered(times.values, _FEWEST_DATES):
                return times
    return rough


def _times_in(column: StagedColumn, is_parsed_date: bool) -> Floats | None:
    """Return the column's times, if it holds any. Small numbers are times only if they rise."""
    words, first = words_of(column.name), column[0][:100]
    if _BIRTH & set(words):
        return None
    if is_parsed_date or holds_dates(first):
        # If no date says whether the day comes first, either reading has the same order.
        return _values(column, column.read.day_first is not False)
    if not may_name_times(column.name):
        return None
    values = _values(column, None)
    if np.fmin.reduce(values) >= _LARGE and (_CLOCKS | _CLOCKS_IF_LARGE) & set(words):
        return values
    is_clock = _CLOCKS & set(words) or " ".join(words) in _CLOCKS_ALONE
    if is_clock and _are_compact_periods(values):
        return values
    is_year = 1900 <= np.fmin.reduce(values) <= np.fmax.reduce(values) <= 2100
    if is_year and (values % 1 > 0).any():  # As in 1958.21
        is_clock, is_year = is_clock or "year" in words, False
    steps = np.diff(values[~np.isnan(values)])
    # Small numbers that start again may count from the start of each run or day.
    is_sorted = (steps >= 0).all() and _is_ordered(values, _FEWEST_NUMBERS)
    return values if is_clock and is_sorted and not is_year else None


def _are_compact_periods(values: Floats) -> bool:
    """Whether all numbers are a year with a month or a week, as 202403 is."""
    year, part = np.divmod(values[~np.isnan(values)], 100)
    return bool(((year >= 1900) & (year <= 2100) & (part >= 1) & (part <= 53)).all())


def _is_ordered(values: Floats, fewest: int) -> bool:
    """Whether nearly all steps go one way. The dates may start again, as for each of some shops."""
    known = values[~np.isnan(values)]
    if len(known) < max(_FEWEST_ROWS, _NEARLY_ALL * len(values)):
        return False
    steps = np.diff(known)
    forward, back = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    if max(forward, back) < _MOST * (forward + back):
        return False
    distinct = np.unique(known)
    if max(forward, back) >= _NEARLY_ALL * (forward + back):
        return len(distinct) >= fewest
    # Short series start again often. Their other steps go to the very next time.
    steps = np.diff(distinct.searchsorted(known))
    to_next = np.count_nonzero(steps == (1 if forward > back else -1)) / (forward + back)
    return len(distinct) >= max(fewest, _FEWEST_DATES) and bool(to_next >= _MOST)


def _is_roughly_ordered(values: Floats) -> bool:
    """Whether the times follow the rows though neighbours do not, as when ids set the order."""
    sample = values[:: len(values) // _ROWS_COMPARED + 1]
    known = sample[~np.isnan(sample)]
    if len(known) < max(_FEWEST_ROWS, _NEARLY_ALL * len(sample)):
        return False
    if len(np.unique(known)) < _FEWEST_DATES:
        return False
    ranks = pl.Series(known).rank().to_numpy()
    return bool(abs(np.corrcoef(ranks, np.arange(len(known)))[0, 1]) >= _IN_STEP)


def _unwrapped(values: Floats) -> Floats:
    """Without a year, a long step against the order is taken to begin the next one."""
    steps = np.diff(pl.Series(values).fill_nan(None).forward_fill().to_numpy(), prepend=np.nan)
    way = 1 if np.count_nonzero(steps > 0) > np.count_nonzero(steps < 0) else -1
    span = np.nanmax(values) - np.nanmin(values) + 1
    return np.asarray(values + way * span * np.cumsum(way * steps < -span / 2))


def _calendars(names: Collection[str]) -> Iterator[list[str]]:
    """Yield columns that may hold one time together, with the most parts first."""
    by_prefix: defaultdict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if (found := _unit(words := words_of(name))) and not _BIRTH & set(words):
            by_prefix[found[0]].setdefault(found[1], name)
    for parts in by_prefix.values():
        for units in _CALENDARS:
            if units[0] == "year" or not parts.keys() & {"year", "month"} - {units[0]}:
                for count in range(len(units), 1, -1):
                    if parts.keys() >= set(units[:count]):
                        yield [parts[unit] for unit in units[:count]]


def _unit(words: list[str]) -> tuple[tuple[str, ...], str] | None:
    """Return a name's other words and its unit.

    >>> _unit(["arrival", "day", "of", "month"]), _unit(["day", "of", "week"])
    ((('arrival',), 'day'), None)
    """
    for start in range(max(len(words) - 3, 0), len(words)):
        if unit := _UNITS.get("".join(words[start:])):
            return None if "of" in words[:start] else (tuple(words[:start]), unit)
    return None


def _joined(parts: Sequence[Floats]) -> Floats:
    """Return numbers that are in the order of the first part, then of the second, and so on."""
    values = parts[0]
    for part in parts[1:]:
        low, high = np.fmin.reduce(part), np.fmax.reduce(part)
        values = values * (high - low + 1) + (part - low)
    return values


def holds_dates(piece: Piece) -> bool:
    if isinstance(piece, np.ndarray):
        return False
    if piece.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return is_date(piece.dtype)
    cells = text_of(piece).drop_nulls()
    if not cells.str.contains("[0-9]").any():
        return False
    return bool((are_dates(cells) | _periods(cells).is_not_null()).sum() > len(cells) / 2)


def _periods(cells: pl.Series) -> pl.Series:
    """Return 202403 for 2024-03, Mar 2024 or Q3 2024, and null for what is no period."""
    found = pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
    for form in _PERIODS:
        if not cells.str.contains(form).any():
            continue
        fields = cells.str.extract_groups(form).struct.unnest()
        year = fields["year"].cast(pl.Float64)
        part = fields["part"].cast(pl.Float64, strict=False).fill_null(_named_parts(fields["part"]))
        if form == _SHORT_YEAR:
            # Where the number changes more often than the month, Jan 24 is a day.
            if (year.diff() != 0).sum() > (part.diff() != 0).sum():
                continue
            year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
        found = found.fill_null(100 * year + part)
    return found


def _named_parts(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().replace_strict(_PARTS, default=None, return_dtype=pl.Float64)


def _seconds_of_day(cells: pl.Series) -> pl.Series:
    hour, minute, second = cells.str.extract_groups(_TIME_OF_DAY).struct.unnest().cast(pl.Float64)
    return 3600 * hour + 60 * minute + second.fill_null(0)


def _values(column: StagedColumn, day_first: bool | None) -> Floats:
    """Parse dates, periods such as 2024-Q1, names of months, times of day, or numbers."""
    missing = [*missing_spellings(column.read), *NO_NUMBER]
    parts, checked = [], False
    for start, piece in column.placed():
        if isinstance(piece, np.ndarray) and piece.ndim == 1:
            parts.append(piece)
            continue
        if isinstance(piece, pl.Series) and is_date(piece.dtype):
            parts.append(typed_seconds(piece))
            continue
        cells = without(text_of(piece), missing)
        if are_dates(cells.drop_nulls().head(100)).any():
            if not checked:
                with column.blamed():
                    texts = ((first, text_of(each)) for first, each in column.placed())
                    day_first, checked = is_day_first(texts, day_first), True
            with column.blamed(start):
                parts.append(parse_dates(cells, day_first))
            continue
        numbers = cells.cast(pl.Float64, strict=False)
        for parse in (_periods, _named_parts, _seconds_of_day):
            if numbers.null_count() > cells.null_count():
                numbers = numbers.fill_null(parse(cells))
        with column.blamed(start):
            refuse(
                numbers.is_null() & cells.is_not_null(),
                "is neither a date nor a number, so data.split.time cannot order it. Correct it, "
                "or give the column the type date and its format under data.inputs.",
            )
        parts.append(numbers.to_numpy())
    return np.concatenate(parts)
