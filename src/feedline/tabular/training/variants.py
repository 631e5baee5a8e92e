"""A trial's view of the encoded tables, which hold every option of each searched input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from feedline.data.table import Table
from feedline.data.table.table import renamed
from feedline.tabular.encoding.schema import Fold, Schema

# Trials of one variant share a view, and with it the copies that are made for a GPU or for speed.
# Only the last view is kept, so that those copies do not pile up.
_views: WeakKeyDictionary[Table, tuple[Mapping[str, str], Table]] = WeakKeyDictionary()


def table_of(variant: Mapping[str, str], table: Table, schema: Schema) -> Table:
    """Return the table with the variant's options under their plain names. Nothing is copied."""
    if not variant:
        return table
    if table not in _views or _views[table][0] != variant:
        names: dict[str, str | None] = {}
        for column in schema.inputs.values():
            if column.option_of:
                plain, is_used = column.plain(), variant[column.option_of] == column.name
                names[column.name] = plain.name if is_used else None
                names[column.missing] = plain.missing if is_used else None
        _views[table] = variant, renamed(table, names)
    return _views[table][1]


def folds_of(variant: Mapping[str, str], folds: Sequence[Fold]) -> list[Fold]:
    return [
        replace(
            fold,
            schema=fold.schema.of_variant(variant),
            train=table_of(variant, fold.train, fold.schema),
            validation=table_of(variant, fold.validation, fold.schema),
            test=table_of(variant, fold.test, fold.schema),
        )
        for fold in folds
    ]
