"""This module takes a few rows straight to the input matrices of all folds.

Staging costs about half a millisecond for each column, however short. This shortcut takes only
cells that can mean one thing. It leaves the rest to the stage, and so raises no error of its own.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.data.table.columns import Ragged
from feedline.tabular.encoding.cells.categories import ABSENT, UNKNOWN, Vocabulary
from feedline.tabular.encoding.cells.dates import parse_few_dates, parse_formatted, typed_seconds
from feedline.tabular.encoding.cells.numbers import finite, without_codes
from feedline.tabular.encoding.cells.sparse import is_sparse
from feedline.tabular.encoding.cells.spelling import (
    NO_NUMBER,
    TRUTH,
    BadCell,
    Floats,
    as_text,
    missing_spellings,
)
from feedline.tabular.encoding.cells.vectors import holds_vectors
from feedline.tabular.encoding.column_types.number import count_alarming, scaled
from feedline.tabular.encoding.encoders.saved import Saved
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.schema import FIRST_CLASS_CODE
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.staging.column import MAX_CELL_LENGTH, is_date

_TYPES = {"number", "category", "rank", "date", "vector", "sequence"}
_WORDS = pl.String, pl.Boolean, pl.Categorical, pl.Enum, pl.Null
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_UNBOUNDED = -np.inf, np.inf


class EncodedRows(NamedTuple):
    matrices: NDArray[np.float32]
    """The shape is `[folds, rows, features]`. A narrower fold has zeros on the right."""
    meta: dict[str, pl.Series]
    unknown: list[Counter[str]]
    """Each fold has the counts that `Encoders.chunks` makes."""
    missing: dict[str, int]
    """This counts the rows without a value, for each input that has any."""


class _NotPlain(Exception):
    """A cell needs the stage, which reads it or says what is wrong with it."""


class DirectEncoder:
    """Encodes with each of the `folds`. Their numbers are scaled in one operation."""

    def __init__(self, folds: Sequence[Saved]) -> None:
        self._folds, self._saved = folds, folds[0]
        self._read = ReadSpec.model_validate(self._saved.read)
        self._missing = set(missing_spellings(self._read))
        self._names, inputs = list(self._saved.inputs), self._saved.inputs.values()
        self._usable = {column.type for column in inputs} <= _TYPES
        self._usable &= not self._saved.hints.features

        # A row has all folds side by side, and a spare last column for the marks that none takes.
        widths = [[column.width for column in fold.inputs.values()] for fold in folds]
        self._width = width = max(map(sum, widths))
        self._starts = np.array(
            [list(accumulate(own, initial=fold * width))[:-1] for fold, own in enumerate(widths)]
        )
        flagged = [[column.flagged for column in fold.inputs.values()] for fold in folds]
        self._marks = np.where(flagged, self._starts + widths - 1, -1)

        self._numbers = [i for i, column in enumerate(inputs) if column.type == "number"]
        self._categories = [i for i, column in enumerate(inputs) if column.type == "category"]
        self._others = sorted({*range(len(inputs))} - {*self._numbers, *self._categories})
        scaling = [
            [
                (*(each.low + each.high or _UNBOUNDED), each.mean, each.scale, each.fill)
                for each in fold
            ]
            for fold in self._encoders(self._numbers)
        ]
        self._scaling = np.reshape(scaling, (len(folds), -1, 5)).transpose(2, 0, 1)
        self._vocabularies = [
            [each.vocabulary for each in fold] for fold in self._encoders(self._categories)
        ]

    def encode(self, frame: pl.DataFrame) -> EncodedRows | None:
        """Return what staging and `Encoders.chunks` would lead to, or None if they are needed."""
        columns = dict(zip(frame.columns, frame.get_columns(), strict=True))
        if not (self._usable and frame.height and self._fits(columns)):
            return None
        try:
            meta = {name: _carried(columns[name]) for name in self._saved.meta if name in columns}
            matrices, counts, missing = self._encode([columns[name] for name in self._names])
        except (_NotPlain, BadCell):
            return None
        unknown: list[Counter[str]] = [Counter() for _ in self._folds]
        for fold, index in np.argwhere(counts).tolist():
            unknown[fold][self._names[index]] = int(counts[fold, index])
        gaps = {self._names[index]: int(missing[index]) for index in np.flatnonzero(missing)}
        return EncodedRows(matrices, meta, unknown, gaps)

    def _fits(self, columns: dict[str, pl.Series]) -> bool:
        """Return whether all inputs are there, under names that need no tidying."""
        saved = self._saved
        return (
            columns.keys() >= saved.inputs.keys()
            and all(name and name == tidy_name(name) for name in (*columns, *saved.meta))
            and not saved.is_shifted(columns)
        )

    def _encode(self, columns: list[pl.Series]) -> tuple[NDArray[Any], ...]:
        rows, folds = len(columns[0]), len(self._folds)
        joined = np.zeros((rows, folds * self._width + 1), np.float32)
        missing = np.zeros((rows, 1, len(columns)), bool)
        counts = np.zeros((folds, len(columns)), int)

        if places := self._numbers:
            numbers = self._finite([self._values(columns[i]) for i in places]).T[:, None]
            low, high, *scaling = self._scaling
            joined[:, self._starts[:, places]] = scaled(numbers.clip(low, high), *scaling).values
            missing[..., places] = np.isnan(numbers)
            counts[:, places] = count_alarming(numbers, low, high, scaling[-1])

        if places := self._categories:
            texts = zip(*(self._texts(columns[i]) for i in places), strict=True)
            indices = np.array(
                [[list(map(_index, v, row)) for v in self._vocabularies] for row in texts]
            )
            hot = self._starts[:, places] + indices + FIRST_CLASS_CODE
            joined[np.arange(rows)[:, None, None], hot] = 1
            missing[..., places] = indices[:, :1] == ABSENT
            counts[:, places] = (indices == UNKNOWN).sum(axis=0)

        for index in self._others:
            name, previous = self._names[index], None
            piece = self._piece(columns[index])
            for fold, saved in enumerate(self._folds):
                if (encoder := saved.encoders[name]) != previous:
                    encoded, previous = encoder.transform(piece), encoder
                    values = _features(encoded.values, saved.inputs[name].alphabet)
                start = self._starts[fold, index]
                joined[:, start : start + values.shape[1]] = values
                missing[:, 0, index], counts[fold, index] = encoded.missing, encoded.unknown

        joined[:, self._marks] = missing
        return joined[:, :-1].reshape(rows, folds, -1).swapaxes(0, 1), counts, missing.sum((0, 1))

    def _encoders(self, places: Sequence[int]) -> list[list[Any]]:
        return [[fold.encoders[self._names[index]] for index in places] for fold in self._folds]

    def _piece(self, cells: pl.Series) -> Floats | pl.Series:
        """Return the cells as the column's type parses them."""
        column = self._saved.inputs[cells.name]
        if column.type == "rank":
            return self._finite(self._values(cells))
        if column.type == "vector":
            encoder: Any = self._saved.encoders[cells.name]
            if isinstance(cells.dtype, pl.Array) and not encoder.accepts(cells.dtype.shape):
                raise _NotPlain
            return finite(_vectors(cells, column.size), self._read.infinity)
        if column.type == "sequence":
            return pl.Series(self._texts(cells), dtype=pl.String)
        if is_date(cells.dtype):
            return typed_seconds(cells.alias("cells"))
        texts = self._texts(cells)
        if spelling := self._saved.date_formats.get(column.name):
            return parse_formatted(pl.Series(texts, dtype=pl.String), spelling)
        day_first = self._saved.hints.day_first.get(column.name, self._read.day_first)
        seconds = parse_few_dates([text or "" for text in texts], day_first)
        if np.isnan(seconds).sum() > texts.count(None):
            raise _NotPlain
        return seconds

    def _finite(self, values: list[Any]) -> Floats:
        numbers = without_codes(np.array(values, np.float64), self._read.missing)
        return finite(numbers, self._read.infinity)

    def _values(self, cells: pl.Series) -> list[Any]:
        """Return a number, a truth or None for each cell."""
        if (dtype := cells.dtype).is_numeric():
            return (cells.cast(pl.Float64) if dtype.is_decimal() else cells).to_list()
        texts = [None if text in NO_NUMBER else text for text in self._texts(cells)]
        present = list(filter(None, texts))
        if all(text.lower() in TRUTH for text in present):
            return [text and TRUTH[text.lower()] for text in texts]
        comma = "," in (self._read.decimal, self._saved.hints.marks.get(cells.name))
        if not all(_NUMBER.fullmatch(text) and not (comma and "." in text) for text in present):
            raise _NotPlain
        return [text and float(text) for text in texts]

    def _texts(self, cells: pl.Series) -> list[Any]:
        """Return what `cleaned` does."""
        if not (isinstance(dtype := cells.dtype, _WORDS) or dtype.is_numeric()):
            raise _NotPlain
        texts = (cells if isinstance(dtype, pl.String) else cells.cast(pl.String)).to_list()
        if dtype.is_float() or any(text != text.strip() for text in texts if text):
            texts = as_text(cells.alias("cells")).to_list()
        if any(4 * len(text) > MAX_CELL_LENGTH for text in texts if text):
            raise _NotPlain
        return [None if text in self._missing else text for text in texts]


def _carried(cells: pl.Series) -> pl.Series:
    if isinstance(cells.dtype, pl.Object | pl.BaseExtension):
        raise _NotPlain
    return as_text(cells.alias("cells")) if cells.dtype == pl.String else cells


def _index(vocabulary: Vocabulary, text: str | None) -> int:
    return ABSENT if text is None else vocabulary.find(text)


def _vectors(cells: pl.Series, width: int) -> Floats:
    if is_sparse(cells) or not (holds_vectors(cells.dtype) or cells.null_count() == len(cells)):
        raise _NotPlain
    try:
        rows = [np.array(row or [None] * width, np.float64) for row in cells.to_list()]
        return np.array([row.reshape(width) for row in rows])
    except ValueError:
        raise _NotPlain from None


def _features(encoded: Any, alphabet: str) -> NDArray[Any]:
    """Return an encoded column as its part of the input matrix."""
    if isinstance(encoded, Ragged):
        codes = encoded.padded(np.arange(len(encoded)))[0]
        values = np.eye(len(alphabet) + 1, len(alphabet), -1)[codes]
    else:
        values = encoded.values
    return np.asarray(values.reshape(len(values), values[0].size))
