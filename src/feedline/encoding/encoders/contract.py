"""What every encoder of an input does."""

from typing import Any, Literal, NamedTuple, Protocol

from feedline.encoding.cells.spelling import Mask
from feedline.table.columns import Dense, Ragged


class InputLayout(NamedTuple):
    """An encoder's part of its column's `schema.Input`."""

    form: Literal["number", "vector", "category", "sequence"]
    shape: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    alphabet: str = ""


class Encoded(NamedTuple):
    values: Dense | Ragged
    missing: Mask
    unknown: int = 0
    """How many categories or letters the encoder does not know."""


class Encoder(Protocol):
    """A frozen dataclass whose fields are all that it has learned."""

    @property
    def layout(self) -> InputLayout: ...

    def transform(self, piece: Any) -> Encoded:
        """Encode one piece of a settled column. It may raise `BadCell`."""
