"""This module reads a multilabel's tasks from several columns, a matrix or sets of tags.

Whichever it is, the stage gets one column of text with a letter for each task, or with null in a
row that has no value for any task. So the stage and the checks of rows treat it as any label.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import filterfalse, islice, product
from statistics import fmean, mode
from typing import TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.errors import DataError, abridged
from feedline.tabular.encoding.cells.categories import CATEGORIES_UNASKED, lookalikes
from feedline.tabular.encoding.cells.sparse import densified, is_sparse
from feedline.tabular.encoding.cells.spelling import (
    NO_NUMBER,
    TRUTH,
    BadCell,
    as_text,
    missing_spellings,
    refuse,
    without,
)
from feedline.tabular.encoding.cells.tags import (
    SEPARATORS,
    count_tags,
    is_list,
    most_frequent,
    multi_hot,
    separator_of,
    split_tags,
)
from feedline.tabular.encoding.cells.vectors import as_lists, holds_vectors
from feedline.tabular.encoding.reading.chunk import Chunk
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.reading.source import SourceReader
from feedline.tabular.encoding.schema import NO_VALUE, TaskSource
from feedline.tabular.encoding.spec import DataSpec, LabelSpec, ReadSpec
from feedline.tabular.encoding.staging.column import StagedColumn, nameless, text_of
from feedline.tabular.encoding.staging.stage import require_columns

TaskValues: TypeAlias = NDArray[np.int8]
"""The shape is `[rows, tasks]`, and each value is 0, 1 or `NO_VALUE`."""

_LETTERS = np.frombuffer(b"NYU", np.uint8)
_BAD, _MINUS_ONE = 2, 3
_ITEM = r"[^\s,;|\[\]()]+"
_VALUES_AT_ONCE = 1 << 23
_GLANCE, _FEW = 1000, 16


class TaskColumn:
    """This is the `Derived` column of one multilabel."""

    def __init__(
        self,
        name: str,
        tasks: Sequence[str],
        source: TaskSource,
        read: ReadSpec,
        separator: str = "",
        missing_value: int | None = None,
    ) -> None:
        self.name, self.tasks, self.source, self.separator = name, tuple(tasks), source, separator
        self.needs = list(tasks) if source == "columns" else [tidy_name(name)]
        self.chunk_rows = max(_VALUES_AT_ONCE // len(tasks), 1)
        self.notices: dict[str, None] = {}
        self._read, self._missing = read, missing_spellings(read)
        self._meanings = {0: 0, _MINUS_ONE: 0}
        if missing_value is not None:
            self._meanings[_MINUS_ONE if missing_value else 0] = NO_VALUE
        self._seen: set[int] = set()

    def __call__(self, chunk: Chunk) -> pl.Series:
        parts = []
        for name in self.needs:
            cells = _dense(chunk.frame.get_column(name))
            try:
                parts.append(self._values(cells))
            except BadCell as bad:
                cell = str(as_text(cells[bad.row : bad.row + 1])[0])
                raise bad.located(chunk.location.of(bad.row), name, cell) from None
        values = np.column_stack(parts)
        letters = pl.Series(_LETTERS[values].view(f"S{len(self.tasks)}")[:, 0].tolist())
        return letters.cast(pl.String).set(pl.Series((values == NO_VALUE).all(axis=1)), None)

    def _values(self, cells: pl.Series) -> TaskValues:
        if self.source in ("tags", "lists"):
            return self._of_tags(as_text(cells))
        values = self._answers(cells)[:, None] if self.source == "columns" else self._matrix(cells)
        refuse(
            (values == _BAD).any(axis=1),
            f"is not yes or no, as each task of the multilabel {self.name!r} must be. Write 1 or "
            "0, or leave it empty. Give a label of another kind its own entry under data.labels.",
        )
        return values

    def _of_tags(self, cells: pl.Series) -> TaskValues:
        values = multi_hot(cells, self.tasks, self.separator)[0].astype(np.int8)
        missing = without(cells, self._missing).is_null().to_numpy()
        empty = (cells.fill_null("") == "").to_numpy()
        if self.source == "tags" and "" not in self._read.missing and empty.any():
            missing = missing & ~empty
            notice = (
                f"An empty cell of {self.name!r} counts as a row that has none of the tags. If "
                "such rows have not been labelled, list '' under data.read.missing."
            )
            self.notices[notice] = None
        values[missing] = NO_VALUE
        return values

    def _matrix(self, cells: pl.Series) -> TaskValues:
        if holds_vectors(cells.dtype):
            lists = as_lists(cells)
        else:
            lists = without(as_text(cells), self._missing).str.extract_all(_ITEM)
        lengths, width = lists.list.len().fill_null(0).to_numpy(), len(self.tasks)
        refuse(
            (lengths != width) & (lengths > 0),
            f"does not have {width} values, as the other rows do. Give one for each task.",
        )
        values = np.full((len(cells), width), NO_VALUE, np.int8)
        if (full := lengths > 0).any():
            values[full] = self._answers(lists.filter(full).explode()).reshape(-1, width)
        return values

    def _answers(self, cells: pl.Series) -> TaskValues:
        if not (cells.dtype.is_integer() or cells.dtype.is_float() or cells.dtype == pl.String):
            cells = as_text(cells)
        if not len(distinct := cells.unique().drop_nulls()):
            return np.full(len(cells), NO_VALUE, np.int8)
        spellings = without(as_text(distinct), self._missing).to_list()
        answers = [NO_VALUE if cell is None else _answer(cell) for cell in spellings]
        self._seen.update(answer for answer in answers if self._meanings.get(answer) == 0)
        if len(self._seen) > 1:
            raise DataError(
                f"The multilabel {self.name!r} has both -1 and 0, and either may mean no. Say "
                "which marks a missing or uncertain value, as in {type: multilabel, missing: -1} "
                "under data.labels. If both mean no, write 0 for both."
            )
        answers = [self._meanings.get(answer, answer) for answer in answers]
        found = cells.replace_strict(distinct, answers, default=NO_VALUE, return_dtype=pl.Int8)
        return found.to_numpy()


def _dense(cells: pl.Series) -> pl.Series:
    return nameless(densified(cells) if is_sparse(cells) else cells)


def _answer(cell: str) -> int:
    if cell in NO_NUMBER or cell.lower() in ("nan", "null", "na"):
        return NO_VALUE
    try:
        return {0.0: 0, 1.0: 1, -1.0: _MINUS_ONE}.get(float(cell.replace(",", ".")), _BAD)
    except ValueError:
        return int(TRUTH.get(cell.lower(), _BAD))


def task_values(piece: pl.Series, tasks: int) -> TaskValues:
    """Return the values of a staged piece of a `TaskColumn`."""
    text = "".join(text_of(piece).fill_null("U" * tasks).to_list())
    letters = np.frombuffer(text.encode(), np.uint8).reshape(-1, tasks)
    return np.asarray((letters == _LETTERS[1]).astype(np.int8) - (letters == _LETTERS[NO_VALUE]))


def zeros_and_ones(values: TaskValues) -> NDArray[np.int64]:
    """Count each task's rows with a 0 and with a 1, as `[2, tasks]`."""
    return np.array([(values == value).sum(axis=0) for value in (0, 1)])


def single_tasks(column: StagedColumn) -> list[StagedColumn]:
    """Return the tasks whose classes are most even, each as a column of numbers."""
    if not len(sample := column.sample()):
        return []
    tasks = len(sample[0])
    sizes = sum(zeros_and_ones(task_values(piece, tasks)) for piece in column)

    def single(task: int) -> StagedColumn:
        numbers = {"N": 0.0, "Y": 1.0}
        return column.mapped(
            lambda piece: (
                text_of(piece).str.slice(task, 1).replace_strict(numbers, default=np.nan).to_numpy()
            )
        )

    return list(map(single, np.argsort(-np.min(sizes, axis=0), kind="stable")[:_FEW].tolist()))


def matrix_rows(cells: Collection[str]) -> list[list[int]]:
    """Return the values of cells that mostly spell rows of yes and no of one length, or nothing."""
    rows = [list(map(_answer, re.findall(_ITEM, cell))) for cell in cells]
    return rows if rows and fmean(_BAD not in row for row in rows) > 0.9 and _are_even(rows) else []


def _are_even(rows: Sequence[Sequence[object]]) -> bool:
    width = mode(map(len, rows))
    return fmean(len(row) in (0, width) for row in rows) > 0.8


def derive_tasks(
    reader: SourceReader, spec: DataSpec, named: Collection[str]
) -> dict[str, TaskColumn]:
    """Add each multilabel to the reader. A pattern matches none of the `named` columns."""
    taken = set(map(tidy_name, named))
    free, found = [name for name in reader.columns if name not in taken], {}
    for name, label in spec.labels.items():
        is_stored = tidy_name(name) in reader.columns
        if label.columns or (not is_stored and "*" in name and label.type in (None, "multilabel")):
            if is_stored:
                raise DataError(
                    f"{reader.name} has a column {name!r}, which the multilabel of that name would "
                    "hide. Give the multilabel another name under data.labels."
                )
            columns = _matching(reader, name, label.columns or [name], free)
            free = list(filterfalse(set(columns).__contains__, free))
            found[name] = TaskColumn(name, columns, "columns", spec.read, "", label.missing)
        elif label.type == "multilabel" and is_stored:
            found[name] = _of_one_column(reader, name, label, spec.read)
    for name, column in found.items():
        reader.derive(tidy_name(name), column)
    return found


def _matching(
    reader: SourceReader, label: str, patterns: Sequence[str], free: Sequence[str]
) -> list[str]:
    columns = []
    for pattern in map(tidy_name, patterns):
        parts = [pattern] if pattern in reader.columns else pattern.split("*")
        if len(parts) == 1:
            require_columns(reader, {pattern: f"data.labels.{label} names"})
        wildcard = re.compile(".*".join(map(re.escape, parts)))
        if not (matched := list(filter(wildcard.fullmatch, free))):
            raise DataError(
                f"No column of {reader.name} that has no other role matches {pattern!r}, which "
                f"data.labels names. Those are: {abridged(list(map(repr, free))) or 'none'}."
            )
        columns += matched
    return list(dict.fromkeys(columns))


def _of_one_column(reader: SourceReader, name: str, label: LabelSpec, read: ReadSpec) -> TaskColumn:
    def spelled() -> Iterator[str]:
        for chunk in reader.chunks([tidy_name(name)], lambda _: {}):
            for piece in chunk.frame.drop_nulls().iter_slices(_GLANCE):
                cells = as_text(_dense(piece.to_series()))
                yield from without(cells, missing_spellings(read)).drop_nulls().to_list()

    first = list(islice(filter(re.compile(_ITEM).search, spelled()), _GLANCE))
    rows = [re.findall(_ITEM, cell) for cell in first]
    # Numbers that are no tags are a faulty matrix, whose first bad cell is then named.
    is_faulty = any(
        re.search(r"[0-9]\.[0-9]", cell) or len(set(row)) < len(row)
        for cell, row in zip(first, rows, strict=True)
        if re.fullmatch(r"\[[^'\"]*\]", cell)
    )
    is_matrix = not label.separator and (matrix_rows(first) or (is_faulty and _are_even(rows)))
    if is_matrix and (width := mode(map(len, rows))) > 1:
        return TaskColumn(name, list(map(str, range(width))), "matrix", read, "", label.missing)

    cells = Counter(spelled())
    # Only all rows can tell one task from the tags 0 and 1 at the start of a sorted table.
    if is_matrix and all(len(re.findall(_ITEM, cell)) < 2 for cell in cells):
        if is_list(first[0]):
            return TaskColumn(name, ["0"], "matrix", read, "", label.missing)
        return TaskColumn(name, [tidy_name(name)], "columns", read, "", label.missing)
    separator = label.separator or separator_of(cells)
    if not (counts := count_tags(cells, separator)):
        raise DataError(f"The label {name!r} has no values. Leave it out of data.labels.")
    if len(counts) > CATEGORIES_UNASKED and not label.max_categories:
        raise DataError(
            f"The label {name!r} has {len(counts):,} tags, and each would be a task. Say how many "
            "of the most frequent to learn, as in {type: multilabel, max_categories: 100}."
        )
    tags = most_frequent(counts, label.max_categories or len(counts))
    if not label.separator:
        _refuse_uneven_spelling(name, tags, separator)
    source: TaskSource = "lists" if fmean(map(is_list, cells)) > 0.5 else "tags"
    return TaskColumn(name, tags, source, read, separator)


def _refuse_uneven_spelling(name: str, tags: Sequence[str], separator: str) -> None:
    """Refuse tags that differ only in case, or that are other tags with another mark between."""
    known = set(tags)
    joined = (
        (tag, parts[0])
        for tag, mark in product(tags, SEPARATORS)
        if mark in tag and len(parts := split_tags(tag, mark)) > 1 and known.issuperset(parts)
    )
    if pair := lookalikes(tags) or next(joined, None):
        raise DataError(
            f"The label {name!r} has both the tags {pair[0][:60]!r} and {pair[1][:60]!r}. Spell "
            f"each tag in one way, with {separator!r} between tags. To take them as they are, set "
            f"data.labels.{name} to {{type: multilabel, separator: {separator!r}}}."
        )
