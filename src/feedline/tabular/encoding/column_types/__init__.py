"""Each module holds one type of input column. This one finds them by name, and parses with them."""

import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache

import polars as pl

from feedline.common.usercode import is_reference
from feedline.errors import DataError
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.spec import InputSpec, LabelSpec, registered_type
from feedline.tabular.encoding.staging.column import Keep
from feedline.tabular.encoding.staging.parsing import (
    ParseHints,
    parse_class_codes,
    parse_number_columns,
    spells_truths,
)
from feedline.tabular.encoding.staging.stage import Stage

__all__ = [
    "ColumnType",
    "Encoded",
    "InputLayout",
    "chunk_rows",
    "column_type",
    "keep_for",
    "parse_columns",
    "refuse_objects",
]


@cache
def column_type(name: str | None) -> type[ColumnType]:
    """Import a type's class on first use, so that a type may depend on a heavy extra."""
    assert name is not None
    found: type[ColumnType] = pkgutil.resolve_name(registered_type(name).path)
    return found


def keep_for(spec: InputSpec | LabelSpec) -> Keep:
    """Return what must be staged of a column. One without a type may turn out to be numbers."""
    return column_type(spec.type).keep if spec.type else Keep.VALUE


def chunk_rows(specs: Iterable[InputSpec | LabelSpec]) -> int | None:
    """Return the most rows that these columns can take in a chunk, if any has such a limit."""
    limits = (column_type(spec.type).chunk_rows for spec in specs if spec.type)
    return min(filter(None, limits), default=None)


def refuse_objects(stage: Stage, specs: Mapping[str, InputSpec | LabelSpec]) -> None:
    """Only an encoder of the user's own gets the text of a dict or of another object."""
    for name, spec in specs.items():
        column = stage[name]
        if column.ready or not stage.read.rules.refuses_objects or is_reference(spec.type):
            continue
        column.refuse_objects()
        if spec.type and any(isinstance(dtype, pl.Struct) for dtype in column.dtypes):
            raise DataError(
                f"The column {name!r} holds dicts, which are no supported kind of cell. Give each "
                "key a column of its own, or give the column an encoder of your own."
            )


def parse_columns(
    stage: Stage, specs: Mapping[str, InputSpec | LabelSpec], known: ParseHints | None = None
) -> ParseHints:
    """Parse each column as its type, and return how the source writes them."""
    refuse_objects(stage, specs)
    stage.spell(name for name, spec in specs.items() if keep_for(spec) is Keep.TEXT)
    numbers = [stage[name] for name, spec in specs.items() if keep_for(spec) is Keep.NUMBER]
    truths = tuple(column.name for column in numbers if spells_truths(column))
    found = ParseHints(separator=stage.locations.separators[0], truths=truths)
    known = known or ParseHints()
    parse_number_columns(numbers, stage.locations.separators, known, found)
    for name, spec in specs.items():
        if isinstance(spec, InputSpec):
            column_type(spec.type).parse(stage[name], spec, known, found)
        elif spec.type == "category":
            parse_class_codes(stage[name])
    return found
