"""Columns of numbers are parsed together, since one may prove the decimal mark of another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from feedline.tabular.encoding.cells.categories import (
    CATEGORIES_UNASKED,
    count_spellings,
    whole_numbers,
)
from feedline.tabular.encoding.cells.numbers import Mark, finite, parse_numbers, without_codes
from feedline.tabular.encoding.cells.spelling import NO_NUMBER, TRUTH, Floats, without
from feedline.tabular.encoding.schema import OPTIONAL
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.staging.column import StagedColumn, text_of
from feedline.tabular.encoding.staging.spool import Piece


@dataclass(frozen=True)
class ParseHints:
    """These record how a file writes its columns, and decide what a later file leaves open."""

    marks: dict[str, Mark] = field(default_factory=dict)
    day_first: dict[str, bool] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    separator: str = ""
    """The marks are those of the file, or of its first part, which has this separator."""
    numbered: int = field(default=0, metadata=OPTIONAL)
    """A file without a header has this many columns."""
    truths: tuple[str, ...] = field(default=(), metadata=OPTIONAL)
    """These columns of numbers are written as words, such as yes and no."""
    features: dict[str, tuple[str, ...]] = field(default_factory=dict, metadata=OPTIONAL)
    """These vectors have a name for each value, by which those of new rows are matched."""


def spells_truths(column: StagedColumn) -> bool:
    """Return whether a column of numbers, not yet parsed, has text such as yes or false."""
    if column.ready or pl.Boolean() in column.dtypes:
        return False
    return column.sample().str.to_lowercase().is_in(list(TRUTH)).any()


def parse_number_columns(
    columns: list[StagedColumn], separators: Sequence[str], known: ParseHints, found: ParseHints
) -> None:
    """Leave each column as finite numbers, with NaN where a value is missing."""
    for column in columns:
        if not column.ready:
            _gather_evidence(column, separators)
    # Typed numbers have no spelling to inspect, and mostly need no conversion.
    columns = [c for c in columns if c.evidence or not c.ready or c.read.missing]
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
    """Return the mark in the parts with this separator, where other columns have the `proven` ones.

    A file with another separator was saved in another way. It may show that `1,234` has a decimal
    comma, but never makes a thousand of `1.234`.
    """
    evidence, given = column.evidence[separator], column.read.decimal
    foreign = {mark for other in column.evidence.values() for mark in other.proof}
    if hint := known.marks.get(column.name):
        foreign.add(hint)
        if len(proven) == 1:
            given = next(iter(proven))
        elif separator == known.separator:
            given = given or hint
    if not given and set(evidence.open) == {","} == foreign and "." not in proven:
        given = ","
    with column.blamed():
        return evidence.decimal_mark(given, proven)


def _numbers(piece: Piece, mark: Mark | None, read: ReadSpec) -> Floats:
    numbers = parse_numbers(text_of(piece), mark) if isinstance(piece, pl.Series) else piece
    return finite(without_codes(numbers, read.missing), read.infinity)


def parse_class_codes(column: StagedColumn) -> None:
    """Among the labels 0 and 1, or True and False, None is no third class."""
    spellings = set(count_spellings(column, CATEGORIES_UNASKED) or ())
    missing = set(NO_NUMBER).difference(column.read.not_missing)
    codes = spellings - missing
    truths = {code.lower() for code in codes} == {"true", "false"}
    if len(spellings) > len(codes) > 1 and (truths or whole_numbers(codes)):
        column.convert(lambda piece: without(text_of(piece), missing))
