"""A schema says what an encoded table holds: all that a model needs to know about its columns."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from feedline.data.table import Table

MISSING_CODE = 0
UNSEEN_CODE = 1
FIRST_CLASS_CODE = 2
NO_VALUE = -1
"""Beside 0 and 1, this marks a multilabel's missing value, in arrays that have no mask."""

FINAL = "final"
"""The final fit's tables and encoders are in a folder of this name, beside those of the folds."""

Form = Literal["number", "vector", "category", "sequence"]
TaskSource = Literal["columns", "matrix", "tags", "lists"]
OPTIONAL = {"optional": True}
"""A field with this metadata is left out of `encoders.json` while it has its default."""
UNSAVED = {"saved": False}
"""A field with this metadata is always left out."""


@dataclass(frozen=True)
class Input:
    """The table holds an input under `name`, in a way that depends on `form`:

    - `number`: float32 `[N]`.
    - `vector`: float32 `[N, *shape]`, or uint8 that the model gets as float32 from 0 to 1,
      as for an image. The token ids of a text are an `integer` and `ragged` vector.
    - `category`: int32 `[N]`, with `classes[i]` as `FIRST_CLASS_CODE + i`.
    - `sequence`: uint8, with `alphabet[i]` as `i + 1` and an unknown letter as 0. It is
      `[N, length]` if every row has that length, and ragged otherwise.
    """

    name: str
    type: str
    """The experiment file names the type so, such as `rank` or `file.py:Encoder`."""
    form: Form
    shape: tuple[int, ...]
    """The model gets one row by name in this shape: `(length, len(alphabet))` for a sequence."""
    missing: str
    """This bool column of the table marks the rows without a value."""
    flagged: bool = False
    """If set, some training row had no value, so that mark is a column of the input matrix."""
    classes: tuple[str, ...] = ()
    alphabet: str = ""
    integer: bool = field(default=False, metadata=OPTIONAL)
    """If set, a number or a vector is stored as any integers, and the model gets them as int64."""
    ragged: bool = field(default=False, metadata=OPTIONAL)
    """If set, a vector's rows may be shorter than `shape[0]`."""
    vocab_size: int = field(default=0, metadata=OPTIONAL)
    """A text's token ids are below this number."""
    option_of: str = field(default="", metadata=OPTIONAL)
    """If set, this is one of several encodings of that searched column. No model sees it so."""

    @property
    def source(self) -> str:
        """The user knows the input by this name."""
        return self.option_of or self.name

    def plain(self) -> "Input":
        """Return an option as the trials that have chosen it see it."""
        missing = self.source + self.missing.removeprefix(self.name)
        return replace(self, name=self.source, missing=missing, option_of="")

    @property
    def dtype(self) -> str:
        """The model gets the column by name with this dtype."""
        return "int64" if self.integer or self.form == "category" else "float32"

    @property
    def has_lengths(self) -> bool:
        """If so, batches pad the rows with zeros, and hold `<name>_lengths` beside them."""
        return self.ragged or self.form == "sequence"

    @property
    def size(self) -> int:
        """The size is a category's number of codes, for `nn.Embedding`, or else a row's values."""
        if self.form == "category":
            return FIRST_CLASS_CODE + len(self.classes)
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The input takes this many columns of the input matrix."""
        return self.size + self.flagged


@dataclass(frozen=True)
class Label:
    """The table holds a label under `name`, as 0 in rows that have no value:

    - `number`: float32 `[N]`, as `(value - mean) / scale`.
    - `category`: int64 `[N]`, with `classes[i]` as `i`. The classes are the same in every fold.
    - `multilabel`: float32 `[N, tasks]` of 0 and 1. `classes` names the tasks.
    """

    name: str
    form: Literal["number", "category", "multilabel"]
    missing: str
    """This bool column of the table has the label's shape, and marks where it has no value."""
    complete: bool = True
    """If set, every row of the file that is used has a value."""
    classes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    """Each class has this many training rows, and each task this many with a 1."""
    positive: int | None = None
    """Of two classes, binary metrics count the one with this index as positive."""
    aliases: tuple[str, ...] = field(default=(), metadata=OPTIONAL)
    """These other spellings of the classes were merged with them."""
    mean: float = 0.0
    scale: float = 1.0
    zeros: tuple[int, ...] = field(default=(), metadata=OPTIONAL)
    """Each task has this many training rows with a 0."""
    source: TaskSource | None = field(default=None, metadata=OPTIONAL)
    """The data holds a multilabel in this way. `lists` are tags in brackets."""
    separator: str = field(default="", metadata=OPTIONAL)
    missing_value: int | None = field(default=None, metadata=OPTIONAL)
    """In the data, this number marks a task's missing value."""

    @property
    def size(self) -> int:
        """The model gives this many outputs for the label."""
        return 1 if self.form == "number" else len(self.classes)


def have_both_classes(values: "NDArray[Any]") -> "NDArray[Any]":
    """Mark the tasks of a multilabel's `[rows, tasks]` that have both a 0 and a 1."""
    both: NDArray[Any] = (values == 0).any(axis=0) & (values == 1).any(axis=0)
    return both


def decide(
    probabilities: "NDArray[Any]", positive: int | None, threshold: float | None
) -> "NDArray[Any]":
    """Return each row's class: the positive of two from `threshold` on, or else the likeliest."""
    if positive is None or threshold is None:
        chosen: NDArray[Any] = probabilities.argmax(axis=1)
    else:
        chosen = (probabilities[:, positive] >= threshold) == bool(positive)
    return chosen.astype("int64", copy=False)


@dataclass(frozen=True)
class Schema:
    """A schema names the inputs and labels, in the order of the input matrix and of the outputs."""

    inputs: Mapping[str, Input]
    labels: Mapping[str, Label]

    def __getitem__(self, name: str) -> Input | Label:
        return self.inputs[name] if name in self.inputs else self.labels[name]

    @cached_property
    def in_features(self) -> int:
        return sum(column.width for column in self.inputs.values())

    @property
    def row_cost(self) -> float:
        """The work to learn from a row, as a multiple of that for an ordinary table's."""
        by_width = sorted(self.inputs.values(), key=lambda column: column.width)
        widest = {column.source: column.width for column in by_width}
        return max(sum(widest.values()) / 256, 1)

    @property
    def sources(self) -> list[str]:
        """The inputs' names, with each searched column once."""
        return list(dict.fromkeys(column.source for column in self.inputs.values()))

    def of_variant(self, variant: Mapping[str, str], kept: Container[str] = ()) -> "Schema":
        """Give the `variant`'s options their plain names, and drop the others unless `kept`."""
        if not variant and not kept:
            return self
        inputs = [
            column.plain() if variant.get(column.option_of) == name else column
            for name, column in self.inputs.items()
            if variant.get(column.option_of, name) == name
            if not column.option_of or column.option_of in variant or name in kept
        ]
        return replace(self, inputs={column.name: column for column in inputs})

    @property
    def out_features(self) -> int:
        return sum(label.size for label in self.labels.values())


@dataclass(frozen=True)
class Fold:
    """A fold is one split of the rows, encoded by encoders that saw only its `train` rows.

    `test` holds the same rows, in the same order, in every fold. It may be empty.
    """

    schema: Schema
    train: "Table"
    validation: "Table"
    test: "Table"
    test_clusters: "NDArray[Any] | None" = field(default=None, compare=False, kw_only=True)
    """In the first fold, this numbers each test row's group, stretch of time or set of copies."""
    test_rows: "NDArray[Any] | None" = field(default=None, compare=False, kw_only=True)
    """In the first fold, this is each test row's number among the rows that have any label."""
