"""From cells to numbers, for the types that are numbers underneath. The whole column decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from feedline.encoding.cells.categories import CATEGORIES_UNASKED, count_spellings, whole_numbers
from feedline.encoding.cells.dates import DayOrder, parse_dates, parse_formatted, typed_seconds
from feedline.encoding.cells.numbers import Mark, finite, parse_numbers
from feedline.encoding.cells.spelling import NO_NUMBER, Floats, without
from feedline.encoding.cells.vectors import as_lists, as_matrix, holds_vectors
from feedline.encoding.spec import InputSpec, LabelSpec, ReadSpec
from feedline.encoding.staging.column import Keep, StagedColumn, is_date, text_of
from feedline.encoding.staging.spool import Piece
from feedline.encoding.staging.stage import Stage
from feedline.errors import DataError

_NUMERIC = ("number", "rank", "date", "vector")


@dataclass(frozen=True)
class ParseHints:
    """How a file writes its columns. The training file's habits settle what a later one doesn't."""

    marks: dict[str, Mark] = field(default_factory=dict)
    day_first: dict[str, bool] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    separator: str = ""
    """Of the file, or the first of its parts, that has these decimal marks."""


def keep_for(spec: InputSpec | LabelSpec) -> Keep:
    """What `settle` needs of such a column. A date such as 20240131 is no number."""
    if spec.type == "date":
        return Keep.DATE
    return Keep.VALUE if spec.type is None or spec.type in _NUMERIC else Keep.TEXT


def settle(
    stage: Stage, specs: Mapping[str, InputSpec | LabelSpec], known: ParseHints | None = None
) -> ParseHints:
    """Leave each numeric column as finite numbers or NaN, and each other one as text."""
    found, known = ParseHints(separator=stage.locations.separators[0]), known or ParseHints()
    stage.spell(name for name, spec in specs.items() if spec.type not in _NUMERIC)
    numbers = [stage[name] for name, spec in specs.items() if spec.type in ("number", "rank")]
    _settle_numbers(numbers, stage.locations.separators, known, found)
    for name, spec in specs.items():
        if spec.type == "date" and isinstance(spec, InputSpec):
            _settle_dates(stage[name], spec.format, known, found)
        elif spec.type == "vector":
            _settle_vectors(stage[name], known, found)
        elif spec.type == "category" and isinstance(spec, LabelSpec):
            _settle_class_codes(stage[name])
    return found


def _settle_numbers(
    columns: list[StagedColumn], separators: Sequence[str], known: ParseHints, found: ParseHints
) -> None:
    for column in columns:
        if not column.ready:
            _gather_evidence(column, separators)
    for separator in dict.fromkeys(separators):
        proven = {mark for column in columns for mark in column.evidence[separator].proof}
        for column in columns:
            mark = _decimal_mark(column, separator, proven, known)
            if not column.ready or column.read.missing:
                column.convert(partial(_numbers, mark=mark, read=column.read), separator)
            if mark and separator == found.separator:
                found.marks[column.name] = mark


def _gather_evidence(column: StagedColumn, separators: Sequence[str]) -> None:
    currency = None
    for (start, piece), separator in zip(column.placed(), separators, strict=True):
        if isinstance(piece, pl.Series):
            evidence = column.evidence[separator]
            evidence.currency = currency
            with column.blamed():
                evidence.add(text_of(piece), start)
            currency = evidence.currency


def _decimal_mark(
    column: StagedColumn, separator: str, proven: set[Mark], known: ParseHints
) -> Mark | None:
    """The mark in the parts with this separator, where other columns have the `proven` ones.

    A file with another separator was saved in another way. It may show that `1,234` has a decimal
    comma, but never makes a thousand of `1.234`.
    """
    evidence, given = column.evidence[separator], column.read.decimal
    foreign = {mark for other in column.evidence.values() for mark in other.proof}
    if habit := known.marks.get(column.name):
        foreign.add(habit)
        if len(proven) == 1:
            given = next(iter(proven))
        elif separator == known.separator:
            given = given or habit
    if not given and set(evidence.open) == {","} == foreign and "." not in proven:
        given = ","
    with column.blamed():
        return evidence.decimal_mark(given, proven)


def _numbers(piece: Piece, mark: Mark | None, read: ReadSpec) -> Floats:
    numbers = parse_numbers(text_of(piece), mark) if isinstance(piece, pl.Series) else piece
    if read.missing:
        # -999 stands for -999.0 too, and for the number in a typed file.
        codes = pl.Series(read.missing).cast(pl.Float64, strict=False).drop_nulls().to_numpy()
        numbers = np.where(np.isin(numbers, codes), np.nan, numbers)
    return finite(numbers, read.infinity)


def _settle_class_codes(column: StagedColumn) -> None:
    """Among the labels 0 and 1, or True and False, None is no third class."""
    spellings = set(count_spellings(column, CATEGORIES_UNASKED) or ())
    missing = set(NO_NUMBER).difference(column.read.not_missing)
    codes = spellings - missing
    truths = {code.lower() for code in codes} == {"true", "false"}
    if len(spellings) > len(codes) > 1 and (truths or whole_numbers(codes)):
        column.convert(lambda piece: without(text_of(piece), missing))


def _settle_dates(
    column: StagedColumn, spelling: str | None, known: ParseHints, found: ParseHints
) -> None:
    def typed(piece: Piece) -> bool:
        return isinstance(piece, pl.Series) and is_date(piece.dtype)

    def seconds(piece: Piece) -> Floats:
        if typed(piece):
            return typed_seconds(pl.Series(piece))
        cells = text_of(piece)
        return parse_formatted(cells, spelling) if spelling else parse_dates(cells, day_first)

    day_first = known.day_first.get(column.name, column.read.day_first)
    if not spelling:
        order = DayOrder.of((start, text_of(p)) for start, p in column.placed() if not typed(p))
        with column.blamed():
            day_first = order.settle(day_first)
    column.convert(seconds)
    if day_first is not None:
        found.day_first[column.name] = day_first


def _settle_vectors(column: StagedColumn, known: ParseHints, found: ParseHints) -> None:
    def lists(piece: Piece) -> pl.Series:
        typed = isinstance(piece, pl.Series) and holds_vectors(piece.dtype)
        return as_lists(pl.Series(piece) if typed else text_of(piece))

    width = known.widths.get(column.name)
    for start, piece in column.placed() if width is None else ():
        with column.blamed(start):
            if len(lengths := lists(piece).list.len().drop_nulls()):
                width = int(lengths[0])
                break
    if width is None:
        raise DataError(f"The column {column.name!r} holds no vector. Leave it out of data.inputs.")
    found.widths[column.name] = size = width
    column.convert(lambda piece: finite(as_matrix(lists(piece), size), column.read.infinity))
