"""What an encoded table holds: all that a model needs to know about its columns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from feedline.table import Table

MISSING_CODE = 0
UNSEEN_CODE = 1
FIRST_CLASS_CODE = 2

Form = Literal["number", "vector", "category", "sequence"]
OPTIONAL = {"optional": True}
"""A field with this metadata is left out of `encoders.json` while it has its default."""


@dataclass(frozen=True)
class Input:
    """One input column. The table holds it under `name`, in a way that depends on `form`:

    - `number`: float32 `[N]`.
    - `vector`: float32 `[N, *shape]`, or uint8 that the model gets as float32 from 0 to 1.
    - `category`: int32 `[N]`, with `classes[i]` as `FIRST_CLASS_CODE + i`.
    - `sequence`: uint8, with `alphabet[i]` as `i + 1` and an unknown letter as 0. It is
      `[N, length]` if every row has that length, and ragged otherwise.
    """

    name: str
    type: str
    """The encoder's name in the experiment file, such as `rank` or `file.py:Encoder`."""
    form: Form
    shape: tuple[int, ...]
    """One row's shape as the model gets it by name: `(length, len(alphabet))` for a sequence."""
    missing: str
    """The table's bool column that marks the rows without a value."""
    flagged: bool = False
    """Whether that mark is a column of the input matrix: some training row had no value."""
    classes: tuple[str, ...] = ()
    alphabet: str = ""
    integer: bool = field(default=False, metadata=OPTIONAL)
    """If set, a number or a vector is stored as any integers, and the model gets them as int64."""
    ragged: bool = field(default=False, metadata=OPTIONAL)
    """If set, a vector's rows may be shorter than `shape[0]`."""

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
        """The number of codes of a category, for `nn.Embedding`; otherwise a row's values."""
        if self.form == "category":
            return FIRST_CLASS_CODE + len(self.classes)
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The columns that it takes in the input matrix."""
        return self.size + self.flagged


@dataclass(frozen=True)
class Label:
    """One label column. The table holds it under `name`, as 0 in rows that have no value:

    - `number`: float32 `[N]`, as `(value - mean) / scale`.
    - `category`: int64 `[N]`, with `classes[i]` as `i`. The classes are the same in every fold.
    """

    name: str
    form: Literal["number", "category"]
    missing: str
    """The table's bool column that marks the rows without a value."""
    complete: bool = True
    """Whether every row of the file that is used has a value."""
    classes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    """The training rows of each class."""
    positive: int | None = None
    """For two classes, the index of the one that binary metrics count as positive."""
    mean: float = 0.0
    scale: float = 1.0

    @property
    def size(self) -> int:
        """The outputs that the model gives for it."""
        return len(self.classes) if self.form == "category" else 1


@dataclass(frozen=True)
class Schema:
    """The inputs and labels by name, in the order of the input matrix and of the outputs."""

    inputs: Mapping[str, Input]
    labels: Mapping[str, Label]

    def __getitem__(self, name: str) -> Input | Label:
        return self.inputs[name] if name in self.inputs else self.labels[name]

    @property
    def in_features(self) -> int:
        return sum(column.width for column in self.inputs.values())

    @property
    def out_features(self) -> int:
        return sum(label.size for label in self.labels.values())


@dataclass(frozen=True)
class Fold:
    """One split of the rows, encoded by encoders that saw only its `train` rows.

    `test` holds the same rows, in the same order, in every fold. It may be empty.
    """

    schema: Schema
    train: "Table"
    validation: "Table"
    test: "Table"
