"""`ColumnType` is all that the rest of feedline knows of a type of input column."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense, Ragged, Sparse
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.pretrained import Pretrained
from feedline.tabular.encoding.schema import Form, Input
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import Keep, StagedColumn
from feedline.tabular.encoding.staging.parsing import ParseHints


class InputLayout(NamedTuple):
    """These are the fields of `Input` that a column's encoder decides."""

    form: Form
    shape: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    alphabet: str = ""
    integer: bool = False
    ragged: bool = False
    vocab_size: int = 0


class Encoded(NamedTuple):
    values: Dense | Ragged | Sparse
    missing: Mask
    unknown: int = 0
    """This counts the categories or letters that the encoder does not know, or wild values."""


class ColumnType(ABC):
    """A subclass is one type of column, and an instance is one column's fitted encoder.

    The subclass is a frozen dataclass, listed in `spec.INPUT_TYPES`. Its fields are all
    that it learns, and are saved as JSON. Any step may raise `BadCell`.
    """

    keep: ClassVar[Keep] = Keep.TEXT
    """The column's pieces are staged in this form."""
    chunk_rows: ClassVar[int | None] = None
    """A piece has at most this many rows, if they are large or slow to encode."""

    @classmethod
    def reads_files(cls, spec: InputSpec, code: Code) -> bool:
        """Return whether the cells are paths of files, whose content the cache must then cover."""
        return False

    @classmethod
    def locate(cls, spec: InputSpec, code: Code) -> Pretrained | None:
        """Return the pretrained model that the settings name, which the cache must cover too."""
        return None

    @classmethod
    def complete(cls, column: StagedColumn, spec: InputSpec) -> InputSpec:
        """Infer the settings that the user left open."""
        return spec

    @classmethod
    def parse(
        cls, column: StagedColumn, spec: InputSpec, known: ParseHints, found: ParseHints
    ) -> None:
        """Convert the staged pieces, in place, to what `fit` and `transform` take.

        `known` is how the training file wrote its columns, and `found` records how this one does.
        """
        return

    @classmethod
    @abstractmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        """Learn from the `training` rows."""

    @classmethod
    def fit_each(
        cls, columns: Sequence[StagedColumn], specs: Sequence[InputSpec], training: Mask, code: Code
    ) -> Iterator[Self]:
        """Yield what `fit` gives for each column. A type may share the work between them."""
        for column, spec in zip(columns, specs, strict=True):
            yield cls.fit(column, spec, training, code)

    def bind(self, code: Code) -> Self:
        """Return the encoder with what it needs and does not save, such as the user's class."""
        return self

    def needs(self) -> list[Pretrained]:
        """Return the models that must be copied to wherever the encoder is saved."""
        return []

    def with_copies(self, folders: Sequence[Path]) -> Self:
        """Return a loaded encoder with the copies of those models that these folders hold."""
        return self

    @property
    @abstractmethod
    def layout(self) -> InputLayout: ...

    @abstractmethod
    def transform(self, piece: Any) -> Encoded:
        """Encode one parsed piece."""

    def transform_for(self, column: StagedColumn) -> Callable[[Any], Encoded]:
        """Return the transform for this column's pieces, which may store them more compactly."""
        return self.transform

    @classmethod
    def describe(cls, column: Input, low: float, high: float) -> dict[str, Any]:
        """Return JSON for the data's summary, given the extreme numbers or lengths of text."""
        return {} if cls.keep is Keep.TEXT else {"range": [low, high]}

    def describe_unknown(self) -> str:
        """Return the words for what `Encoded.unknown` counts."""
        return "value(s) that are unseen in training"
