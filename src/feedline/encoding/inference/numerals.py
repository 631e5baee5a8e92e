"""This module decides whether a column holds numbers, though some of its cells may not."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from feedline.encoding.cells.numbers import NOT_A_NUMBER, are_numbers
from feedline.encoding.cells.spelling import BadCell, are_truths
from feedline.encoding.staging import StagedColumn, is_text, text_of

_MANY_NUMBERS = 30
_FEW_WORDS = 5
_ENOUGH = 64
"""Distinct spellings beyond this many change no decision."""


@dataclass
class _Census:
    numbers: int = 0
    words: int = 0
    distinct_numbers: set[str] = field(default_factory=set)
    distinct_words: set[str] = field(default_factory=set)
    first_word: tuple[int, str] = 0, ""

    def add(self, cells: pl.Series, start: int) -> None:
        distinct, counts = cells.alias("cell").value_counts()
        distinct = text_of(distinct)
        numeric = are_numbers(distinct)
        words = distinct.filter(~numeric)
        if len(words) and not self.words:
            row = text_of(cells).is_in(words.implode()).arg_true()[0]
            self.first_word = start + row, cells[row]
        self.words += int(counts.filter(~numeric).sum())
        self.numbers += int(counts.filter(numeric).sum())
        self.distinct_numbers.update(distinct.filter(numeric).head(_ENOUGH))
        self.distinct_words.update(words.head(_ENOUGH))

    def strays(self) -> bool:
        """Return whether the words are mistakes among numbers, and not values like 3+ or X."""
        cells = self.numbers + self.words
        if self.words >= self.numbers:
            return False
        if self.words <= max(1, cells // 50):
            return True
        varied = len(self.distinct_numbers) > min(_MANY_NUMBERS, self.numbers // 2)
        return varied and (self.words <= cells // 10 or len(self.distinct_words) <= _FEW_WORDS)


def holds_numbers(column: StagedColumn, notice: Callable[[str], None], *, truths: bool) -> bool:
    """Stray text among numbers is refused. With `truths`, true and false count as 1 and 0."""
    if column.ready:
        return True
    census = _Census()
    for start, piece in column.placed():
        if isinstance(piece, np.ndarray):
            present = piece[~np.isnan(piece)]
            census.numbers += len(present)
            if len(census.distinct_numbers) <= _MANY_NUMBERS:
                census.distinct_numbers.update(map("{:g}".format, np.unique(present)[:_ENOUGH]))
        else:
            census.add(piece if is_text(piece) else text_of(piece), start)
        if census.words > len(column) / 2 and not are_truths(census.distinct_words):
            break
    if not census.words:
        return census.numbers > 0
    if are_truths(census.distinct_words) and census.distinct_numbers <= {"0", "1"}:
        return truths
    row, word = census.first_word
    if census.strays():
        with column.blamed():
            raise BadCell(row, NOT_A_NUMBER)
    if census.numbers > census.words:
        notice(f"{column.name!r} is read as text: it has numbers, but also {word[:60]!r}.")
    return False
