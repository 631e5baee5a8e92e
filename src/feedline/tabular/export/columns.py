"""This module puts the encoders into the graph, and says what to feed for each column."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from feedline.tabular.encoding.cells.dates import COMPACT
from feedline.tabular.encoding.cells.numbers import LARGEST
from feedline.tabular.encoding.cells.spelling import NO_NUMBER, missing_spellings
from feedline.tabular.encoding.column_types.date import PERIODS
from feedline.tabular.encoding.encoders.saved import Saved
from feedline.tabular.encoding.reading.derived import margins_of
from feedline.tabular.encoding.schema import FIRST_CLASS_CODE, Input
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.export.dates import seconds_of
from feedline.tabular.export.graph import Port, Value, concat, op, pick, where
from feedline.tabular.export.text import (
    as_truths,
    class_indices,
    cleaned,
    letters,
    look_up,
    multi_hot,
)

_PADDING = -1
_FED_ALIKE = ({"number", "rank"}, {"category"}, {"tags"}, {"vector"}, {"sequence"})
"""The options of a searched column share one input if their types are all in one of these."""
_ASCII = list(map(chr, range(128)))


class Encoded(NamedTuple):
    """This is a column as a batch holds it, which `Input` describes."""

    values: Value
    missing: Value
    lengths: Value | None = None


class FoldColumns:
    """This encodes the file's inputs as the encoders of one of the `folds` do."""

    def __init__(self, folds: Sequence[Saved], fold: int) -> None:
        self._folds, self._fold, self._saved = folds, fold, folds[fold]
        self._read = ReadSpec.model_validate(self._saved.read)
        self._encoded: dict[str, Encoded] = {}
        self._margins = margins_of(self._saved.windows, self._saved.options)
        self.raw_ports: dict[str, Port] = {}
        numbers = [name for name, column in self._saved.inputs.items() if column.type == "number"]
        self.number_places = {name: place for place, name in enumerate(numbers)}
        """Each column of the type `number` has this place in `numbers`."""
        for name, column in self._saved.inputs.items():
            encode = self._methods.get(column.type, self._prepared)
            self._encoded[name] = encode(column, self._saved.encoders[name])

    def __getitem__(self, name: str) -> Encoded:
        return self._encoded[name]

    def of_variant(self, variant: Mapping[str, str]) -> "FoldColumns":
        """Return a view in which the variant's options have their plain names."""
        view, plain = copy.copy(self), {option: name for name, option in variant.items()}
        view._encoded = {plain.get(name, name): each for name, each in self._encoded.items()}
        view.number_places = {plain.get(n, n): place for n, place in self.number_places.items()}
        return view

    @cached_property
    def numbers(self) -> Encoded:
        """The number columns are encoded side by side, since a table may have thousands."""
        names = list(self.number_places)
        encoders = [self._saved.encoders[name] for name in names]
        values = concat(self._number_input(name).unsqueeze() for name in names)
        return _scaled(self._parsed_numbers(values, "A number column"), encoders)

    @cached_property
    def _methods(self) -> dict[str, Callable[[Input, Any], Encoded]]:
        return {
            "number": self._number,
            "rank": self._rank,
            "vector": self._vector,
            "category": self._category,
            "tags": self._tags,
            "date": self._date,
            "sequence": self._sequence,
            "interval": self._sequence,
            "image": self._image,
            "text": self._text,
        }

    def _number(self, column: Input, encoder: Any) -> Encoded:
        place = self.number_places[column.name]
        return Encoded(self.numbers.values.take(place), self.numbers.missing.take(place))

    def _rank(self, column: Input, encoder: Any) -> Encoded:
        values = self._parsed_numbers(self._number_input(column.name), repr(column.name))
        missing = op("IsNaN", values)
        ranks = _interpolated(values, np.array(encoder.values), np.array(encoder.ranks))
        return Encoded(where(missing, 0.5, ranks).cast("float32"), missing)

    def _vector(self, column: Input, encoder: Any, source: str = "") -> Encoded:
        """With a `source`, the vectors are not the column's cells but come from there."""
        what = f"{source or 'The numbers of each vector'}, with NaN where missing."
        values = self._input(column.name, "float64", (column.size,), what, raw=not source)
        scaled, gaps, _ = _scaled(self._finite(values, repr(column.name)), [encoder])
        return Encoded(scaled.reshape_rows(*column.shape), gaps.count().equals(column.size))

    def _category(self, column: Input, encoder: Any) -> Encoded:
        # onnxruntime gives the graph Python's None as text.
        is_class = any("None" in fold.inputs[column.name].classes for fold in self._folds)
        cells = self._cells(column.name, "The category as text", () if is_class else ("None",))
        indices = class_indices(cells, encoder.vocabulary)
        return Encoded(indices + FIRST_CLASS_CODE, cells.equals(""))

    def _tags(self, column: Input, encoder: Any) -> Encoded:
        what = f"The tags as text, with {encoder.separator!r} between them or as a list in JSON"
        is_tag = any("None" in fold.inputs[column.name].classes for fold in self._folds)
        cells = self._cells(column.name, what, () if is_tag else ("None",))
        return Encoded(multi_hot(cells, encoder.tags, encoder.separator), cells.equals(""))

    def _date(self, column: Input, encoder: Any) -> Encoded:
        spelling = self._saved.date_formats.get(column.name)
        day_first = self._saved.hints.day_first.get(column.name, self._read.day_first)
        forms = "2024-03-31 or 2024-03-31T14:30:00+02:00"
        if spelling == COMPACT:
            forms = f"20240331, {forms}"
        elif spelling is None and day_first is not None:
            forms = f"{'31/03/2024' if day_first else '03/31/2024'}, {forms}"
        cells = self._cells(column.name, f"The date as text, such as {forms}", NO_NUMBER)
        problem = f"{column.name!r} has a value that is not a date such as {forms}"
        seconds = seconds_of(cells, day_first, spelling, problem)
        missing = op("IsNaN", seconds)
        time = where(missing, 0.0, seconds).unsqueeze()
        phases = op("Mod", time, PERIODS, fmod=1)
        angles = where(phases < 0.0, phases + PERIODS, phases) / PERIODS * math.tau
        features = [(time - encoder.mean) / encoder.scale, op("Sin", angles), op("Cos", angles)]
        return Encoded(where(missing.unsqueeze(), 0.0, concat(features)).cast("float32"), missing)

    def _sequence(self, column: Input, encoder: Any) -> Encoded:
        margin, what = self._margins.get(column.name), "The letters as text"
        if margin is not None:
            what = f"The {encoder.length + 2 * margin:,} letters of the longest window as text"
        elif column.type == "interval" and encoder.windows.length:
            what = f"The {encoder.length:,} letters of the window as text"
        cells = self._cells(column.name, what, ("None",))
        coded = zip(
            _ASCII, encoder.transform(pl.Series(_ASCII)).values.values.tolist(), strict=True
        )
        known = {letter: code for letter, code in coded if code}
        codes = look_up(letters(cells), known | {"": _PADDING}, 0)
        if margin:
            given, longest = (codes > _PADDING).count(), encoder.length + 2 * margin
            problem = f"{column.source!r} has a window of fewer than {longest:,} letters"
            codes = codes.refusing((given > 0) & (given < longest), problem)
            codes = codes.fit(end := margin + encoder.length, _PADDING).slice(margin, end)
        lengths = (codes > _PADDING).count()
        if not encoder.truncate:
            problem = f"{column.name!r} has a sequence of more than {encoder.length:,} letters"
            codes = codes.refusing(lengths > encoder.length, problem)
        fitted = op("Max", codes, 0).fit(encoder.length, 0)
        return Encoded(fitted, cells.equals(""), op("Min", lengths, encoder.length))

    def _image(self, column: Input, encoder: Any) -> Encoded:
        if encoder.vector:
            return self._embedded(column, encoder)
        what = (
            "The RGB pixels of each image, scaled to cover this size and cut at the centre, "
            "with zeros where missing."
        )
        pixels = self._input(column.name, "uint8", column.shape, what, raw=False)
        return Encoded(pixels.cast("float32") / np.float32(255), self._missing_input(column))

    def _text(self, column: Input, encoder: Any) -> Encoded:
        if encoder.vector:
            return self._embedded(column, encoder)
        source = (
            f"The token ids that the tokenizer of {encoder.pretrained.name} gives with "
            f"truncation=True and max_length={encoder.length}, taking a missing text as empty"
        )
        return self._ready(column, column.name, source)

    def _embedded(self, column: Input, encoder: Any) -> Encoded:
        source = f"The vector that {encoder.pretrained.name} gives for each {column.type}"
        return self._vector(column, encoder.vector, source)

    def _prepared(self, column: Input, encoder: Any) -> Encoded:
        """An encoder that is Python code stays outside. If its folds differ, each has an input."""
        name = column.name
        source = f"What the encoder {column.type} gives for each cell, or zeros for a missing one"
        if any(fold.encoders[name] != encoder for fold in self._folds):
            name += f"_fold{self._fold}"
            source += f", in the state that encoders/{self._fold}/encoders.json of the run holds"
        return self._ready(column, name, source)

    def _ready(self, column: Input, name: str, source: str) -> Encoded:
        """Take a column that the caller has encoded."""
        missing = self._missing_input(column)
        if not column.ragged:
            port = Port(name, column.source, column.dtype, column.shape, f"{source}.", raw=False)
            return Encoded(Value(port), missing)
        longest, *others = column.shape
        what = f"{source}. Pad the rows with zeros to the longest."
        shape: tuple[int | str, ...] = (f"{name}_length", *others)
        values = Port(name, column.source, column.dtype, shape, what, raw=False)
        what = f"The length of each row of {name}, without its padding."
        lengths = Port(f"{name}_lengths", column.source, "int64", (), what, raw=False)
        return Encoded(Value(values).slice(0, longest), missing, op("Min", Value(lengths), longest))

    def _input(
        self, name: str, dtype: str, shape: tuple[int, ...], description: str, *, raw: bool = True
    ) -> Value:
        column, inputs = self._saved.inputs[name].source, self._saved.inputs
        types = {inputs[n].type for n, of in self._saved.options.items() if of == column}
        port = Port(column, column, dtype, shape, description, raw)
        is_shared = name in self._margins or any(types <= alike for alike in _FED_ALIKE)
        if not is_shared or self.raw_ports.get(column, port) != port:
            port = Port(name, column, dtype, shape, description, raw)
        if raw:
            self.raw_ports[port.name] = port
        return Value(port)

    def _missing_input(self, column: Input) -> Value:
        what = f"Whether the row has no value in {column.name}."
        return Value(Port(column.missing, column.source, "bool", (), what, raw=False))

    def _number_input(self, name: str) -> Value:
        if name not in self._saved.hints.truths:
            return self._input(name, "float64", (), "The number, or NaN if it is missing.")
        cells = self._cells(name, "Yes or no as text, such as true, N or 1", NO_NUMBER)
        values = as_truths(cells)
        unread = op("IsNaN", values) & ~cells.equals("")
        return values.refusing(unread, f"{name!r} has a value that is neither yes nor no")

    def _cells(self, name: str, what: str, also_missing: Sequence[str]) -> Value:
        cells = self._input(name, "str", (), f'{what}, or "" if it is missing.')
        return cleaned(cells, [*missing_spellings(self._read), *also_missing])

    def _parsed_numbers(self, values: Value, subject: str) -> Value:
        for code in pl.Series(self._read.missing, dtype=pl.String).cast(pl.Float64, strict=False):
            if code is not None:
                values = where(values.equals(code), np.nan, values)
        return self._finite(values, subject)

    def _finite(self, values: Value, subject: str) -> Value:
        if self._read.infinity != "error":
            values = where(op("IsInf", values), np.nan, values)
        problem = f"{subject} has a value that is infinite, or too large for a 32-bit float"
        return values.refusing(op("Abs", values) > LARGEST, problem)


def _scaled(values: Value, encoders: Sequence[Any]) -> Encoded:
    """Do what `Bounded.encode` does, to a matrix that has these encoders' columns side by side."""

    def joined(field: str) -> np.ndarray:
        return np.hstack([getattr(encoder, field) for encoder in encoders], dtype=np.float64)

    missing = op("IsNaN", values)
    if encoders[0].low:
        values = values.clip(joined("low"), joined("high"))
    scaled = (where(missing, joined("fill"), values) - joined("mean")) / joined("scale")
    return Encoded(scaled.clip(-LARGEST, LARGEST).cast("float32"), missing)


def _interpolated(values: Value, knots: np.ndarray, heights: np.ndarray) -> Value:
    """Do what `np.interp` does, by a binary search for the last knot that is not above a value."""
    values = values.clip(knots[0], knots[-1])
    index = op("Expand", 0, op("Shape", values))
    for bit in reversed(range((len(knots) - 1).bit_length())):
        ahead = op("Min", index + (1 << bit), len(knots) - 1)
        index = where(pick(knots, ahead) > values, index, ahead)
    slopes = np.append(np.diff(heights) / np.diff(knots), 0.0)
    return pick(slopes, index) * (values - pick(knots, index)) + pick(heights, index)
