"""This module encodes labels for a loss, and turns a model's answers back into the file's terms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.data.table.columns import Dense
from feedline.errors import DataError, abridged, suggest
from feedline.tabular.encoding.cells.categories import (
    CATEGORIES_UNASKED,
    MAX_CATEGORIES,
    UNKNOWN,
    Vocabulary,
    count_spellings,
    lookalikes,
    whole_numbers,
)
from feedline.tabular.encoding.cells.spelling import Mask, are_truths
from feedline.tabular.encoding.column_types import Encoded
from feedline.tabular.encoding.column_types.number import NumberColumn
from feedline.tabular.encoding.schema import NO_VALUE, Label, decide, have_both_classes
from feedline.tabular.encoding.spec import LabelSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent
from feedline.tabular.encoding.tasks import TaskColumn, TaskValues, task_values, zeros_and_ones

_MANY_ONES = 20
"""So many 1s without a 0 are no chance: the 0s were left empty."""
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_CAMEL, _WORD = re.compile(r"(?<=[a-z])(?=[A-Z])"), re.compile(r"[^\W_]+|[+-]$")
_AFFIRMED = {
    "negative": "positive",
    "neg": "pos",
    "-": "+",
    "absent": "present",
    "absence": "presence",
    "false": "true",
    "no": "yes",
    "not": "",
    "non": "",
    "without": "with",
}
_CONTROL = re.compile(
    r"((healthy|normal|negative|neg|vehicle)?(control|ctrl|ctl)|healthy(donor)?|normal|wt|wildtype"
    r"|untreated|unaffected|vehicle|placebo|mock|sham|benign)s?"
)
_CODES_LIKE = {"NA": "[A-Z]{2}", "na": "[a-z]{2}"}
_REGIONS = frozenset({"eu", "emea", "apac", "latam", "europe", "asia"})
_vocabulary = lru_cache(maxsize=64)(Vocabulary)


@dataclass(frozen=True)
class LabelValues:
    """This describes a label over the whole file, and so is the same in every fold."""

    column: StagedColumn
    spec: LabelSpec
    present: Mask
    classes: tuple[str, ...] = ()
    indices: NDArray[np.int32] | None = None
    """Each row has its class here, or a negative code if it has none."""
    aliases: tuple[str, ...] = ()

    @classmethod
    def of(cls, column: StagedColumn, spec: LabelSpec, advice: str) -> "LabelValues":
        """`advice` ends the error for a label of one class."""
        present = ~np.concatenate([absent(piece) for piece in column])
        if not present.any():
            raise DataError(
                f"The label {column.name!r} has no values. Leave it out of data.labels."
            )
        if spec.type == "number":
            _require_variety(column)
            return cls(column, spec, present)
        vocabulary = _classes(column, spec, advice)
        _refuse_dropped_class(column, vocabulary.classes)
        _refuse_lookalikes(column, spec, vocabulary.classes)
        indices = np.concatenate([vocabulary.indices(piece) for piece in column])
        return cls(column, spec, present, vocabulary.classes, indices, vocabulary.aliases)

    def fit(self, training: Mask, used: Mask, missing: str) -> Label:
        name, complete = self.column.name, bool(self.present[used].all())
        if not (rows := training & self.present).any():
            raise DataError(f"No training row has the label {name!r}. Change data.split.")
        if self.indices is None:
            number = NumberColumn.of(self.column.among(rows), self.spec.standardize)
            return Label(name, "number", missing, complete, mean=number.mean, scale=number.scale)
        counts = np.bincount(self.indices[rows], minlength=len(self.classes))
        if np.count_nonzero(counts) < 2:
            raise DataError(
                f"All training rows have one class of {name!r}, {self.classes[counts.argmax()]!r}. "
                "Change data.split, or add rows of the other classes."
            )
        sizes = tuple(counts.tolist())
        label = Label(name, "category", missing, complete, self.classes, sizes, self._positive())
        return replace(label, aliases=self.aliases)

    def strata(self) -> NDArray[np.int32] | None:
        """Number the rows that each split should get its share of, from 0."""
        return None if self.indices is None else self.indices.clip(min=-1) + 1

    def _positive(self) -> int | None:
        name, wanted = self.column.name, self.spec.positive
        if len(self.classes) != 2:
            if wanted is not None:
                raise DataError(
                    f"data.labels.{name}.positive is for two classes, but the label has "
                    f"{len(self.classes)}. Remove it: the metrics are means over the classes."
                )
            return None
        if wanted is None:
            is_conventional = self.column.read.rules.prefers_true_as_positive
            if is_conventional and (meant := _conventional_positive(self.classes)) is not None:
                return meant
            first, second = (np.count_nonzero(self.indices == index) for index in (0, 1))
            return int(second <= first)
        if (index := _vocabulary(self.classes, self.aliases).find(wanted)) == UNKNOWN:
            raise DataError(
                f"data.labels.{name}.positive is {wanted!r}, which is no class of the label. "
                f"{suggest(wanted, self.classes)}"
            )
        return index


@dataclass(frozen=True, kw_only=True)
class MultilabelValues(LabelValues):
    tasks: TaskColumn
    values: TaskValues

    @classmethod
    def read(cls, column: StagedColumn, spec: LabelSpec, tasks: TaskColumn) -> "MultilabelValues":
        values = np.concatenate([task_values(piece, len(tasks.tasks)) for piece in column])
        present = (values != NO_VALUE).any(axis=1)
        zeros, ones = zeros_and_ones(values)
        ticked = (zeros == 0) & (ones >= _MANY_ONES) & (ones < present.sum())
        if lacking := [repr(tasks.tasks[task][:60]) for task in np.flatnonzero(ticked)]:
            raise DataError(
                f"The task(s) {abridged(lacking)} of {column.name!r} have only 1 and missing "
                "values, so a model would always predict 1. If a missing value means no there, "
                "write 0 in its place. Otherwise, list such a column under data.meta."
            )
        if not have_both_classes(values).any():
            raise DataError(
                f"No task of the multilabel {column.name!r} has both 0 and 1, so there is nothing "
                "to learn. If an empty cell means no, write 0 in its place."
            )
        return cls(column, spec, present, tasks.tasks, tasks=tasks, values=values)

    @property
    def gapped(self) -> Mask:
        """The marked rows lack the value of a task."""
        return np.asarray((self.values == NO_VALUE).any(axis=1))

    def fit(self, training: Mask, used: Mask, missing: str) -> Label:
        name, values = self.column.name, self.values[training]
        if not have_both_classes(values).any():
            raise DataError(
                f"No task of {name!r} has both 0 and 1 among the training rows. Change data.split."
            )
        zeros, ones = map(tuple, zeros_and_ones(values).tolist())
        complete = not self.gapped[used].any()
        label = Label(name, "multilabel", missing, complete, self.classes, ones, zeros=zeros)
        label = replace(label, source=self.tasks.source, separator=self.tasks.separator)
        return replace(label, missing_value=self.spec.missing)

    def strata(self) -> NDArray[np.int32]:
        """A row's stratum is the rarest class that it has in any task, which is mostly a 1."""
        sizes = zeros_and_ones(self.values)
        strata = np.zeros(len(self.values), np.int32)
        for task in np.argsort(-sizes.min(axis=0), kind="stable"):
            strata[self.values[:, task] == int(sizes[1, task] <= sizes[0, task])] = task + 1
        return strata


def encode_label(label: Label, piece: Any) -> Encoded:
    """A class that the label does not have counts as missing."""
    if label.form == "multilabel":
        values = task_values(piece, label.size)
        return Encoded(Dense((values == 1).astype(np.float32)), values == NO_VALUE)
    if label.form == "number":
        return NumberColumn(label.mean, label.scale, fill=label.mean).transform(piece)
    indices = _vocabulary(label.classes, label.aliases).indices(piece)
    unknown = int(np.count_nonzero(indices == UNKNOWN))
    return Encoded(Dense(indices.clip(min=0).astype(np.int64)), indices < 0, unknown)


def spell_answers(
    label: Label, answers: NDArray[Any], threshold: float | None = None
) -> Mapping[str, pl.Series]:
    """Return the columns for a number in its own units, or for probabilities `[N, classes]`."""
    if label.form == "number":
        return {label.name: pl.Series(answers.reshape(-1))}
    if label.form == "multilabel":
        prefix = "" if label.source == "columns" else f"{label.name}_"
        return {prefix + task: pl.Series(answers[:, i]) for i, task in enumerate(label.classes)}
    classes = pl.Series(label.classes)
    if all(map(_INTEGER.fullmatch, label.classes)):
        classes = classes.cast(pl.Int64)
    elif label.classes == ("false", "true"):
        classes = pl.Series([False, True])
    shares = {
        f"{label.name}_{name}": pl.Series(answers[:, i]) for i, name in enumerate(label.classes)
    }
    return {label.name: classes[decide(answers, label.positive, threshold)], **shares}


def _conventional_positive(classes: tuple[str, ...]) -> int | None:
    """Return which of two classes is positive by its name, if one is.

    >>> [_conventional_positive(pair) for pair in [("0.0", "1.0"), ("N", "Y"), ("1", "2")]]
    [1, 1, None]
    """
    numbers = set((whole_numbers(classes) or {}).values())
    if are_truths(classes) or numbers in ({0, 1}, {-1, 1}):
        return 1  # A vocabulary has them in this order.
    first, second = (_WORD.findall(_CAMEL.sub(" ", name).lower()) for name in classes)
    if _denies(first, second) or _denies(second, first):
        return int(_denies(first, second))
    controls = [bool(_CONTROL.fullmatch("".join(words))) for words in (first, second)]
    return controls.index(False) if sum(controls) == 1 else None


def _denies(words: list[str], other: list[str]) -> bool:
    """Return whether `words` say no to `other`, as "not churned" or "tested negative" do."""
    affirmed = "".join(_AFFIRMED.get(word, word) for word in words)
    said = "".join(other)
    if affirmed != "".join(words) and affirmed == said:
        return True
    return any("".join(words) == negation + said for negation in ("no", "not", "non"))


def _refuse_dropped_class(column: StagedColumn, classes: Sequence[str]) -> None:
    """Refuse NA among codes such as EU, unless a setting says whether it is a class."""
    blanks = column.blanks
    if not column.read.rules.refuses_doubtful_labels or are_truths(classes):
        return
    for word, like in _CODES_LIKE.items():
        is_open = blanks[word] and word not in column.read.missing
        if is_open and _are_codes(classes, like):
            raise DataError(
                f"The label {column.name!r} is {word!r} in {blanks[word]:,} row(s), beside classes "
                f"such as {classes[0][:60]!r}. If that is a class, set data.read.not_missing to "
                f"[{word}]. If it stands for a missing value, set data.read.missing to [{word}]."
            )


def _refuse_lookalikes(column: StagedColumn, spec: LabelSpec, classes: Sequence[str]) -> None:
    is_open = spec.merge_spellings is None and column.read.rules.refuses_doubtful_labels
    if is_open and (pair := lookalikes(classes)):
        raise DataError(
            f"The label {column.name!r} has both {pair[0][:60]!r} and {pair[1][:60]!r}. If they "
            f"are one class, set data.labels.{column.name} to {{type: category, merge_spellings: "
            "true}. If they are two, set merge_spellings to false."
        )


def _are_codes(classes: Sequence[str], pattern: str) -> bool:
    """Return whether most classes have two letters like the pattern's, or one is a world region."""
    codes = sum(bool(re.fullmatch(pattern, name)) for name in classes)
    return 2 * codes >= len(classes) or not _REGIONS.isdisjoint(map(str.lower, classes))


def _require_variety(column: StagedColumn) -> None:
    ends = [end.reduce(piece) for piece in column for end in (np.fmin, np.fmax)]
    if np.nanmin(ends) == np.nanmax(ends):
        raise DataError(
            f"The label {column.name!r} has only one value, {np.nanmin(ends):g}, so there is "
            "nothing to learn. Name another label, or add rows with other values."
        )


def _classes(column: StagedColumn, spec: LabelSpec, advice: str) -> Vocabulary:
    name, most = column.name, min(spec.max_categories or CATEGORIES_UNASKED, MAX_CATEGORIES)
    counts = count_spellings(column, MAX_CATEGORIES if spec.max_categories else 2 * most)
    make = Vocabulary.merged if spec.merge_spellings else Vocabulary.of
    vocabulary = make(counts) if counts else None
    if vocabulary is None or len(vocabulary.classes) > most:
        raise DataError(
            f"The label {name!r} has over {most:,} classes. If it is a quantity, give it the type "
            f"number. If they are all meant, raise its max_categories, up to {MAX_CATEGORIES:,}."
        )
    if len(vocabulary.classes) == 1:
        raise DataError(
            f"The label {name!r} has only one class, {vocabulary.classes[0][:60]!r}, so there is "
            f"nothing to learn. Name another label, or add rows of other classes.{advice}"
        )
    if counts and len(vocabulary.classes) == counts.total() > 2:
        raise DataError(
            f"The label {name!r} has another class in every row, as an id or free text has. "
            "Name another label, or give it the type number if it is a quantity."
        )
    return vocabulary
