"""The columns of a set of shards: choosing some, unifying types, and finding them in paths."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from feedline.data.corpus.base import Types
from feedline.data.corpus.shards.files import Shard
from feedline.data.corpus.values import VALUES, decoded_type, has_fields, stored_type
from feedline.data.table.content import StoredType

_PATH_KEY = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)(?=/)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def leaves(fields: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and the Arrow type of each column that a batch has of these fields."""
    for field in fields:
        if has_fields(field.type):
            yield from leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def choose(present: Iterable[str], wanted: Sequence[str] | None) -> list[str]:
    """Return the wanted columns that are present. A struct's name stands for all its fields.

    >>> choose(["id", "image.bytes", "image.path"], ["image", "label"])
    ['image.bytes', 'image.path']
    """
    names = dict.fromkeys(present)
    if wanted is None:
        return list(names)
    chosen: list[str] = []
    for name in wanted:
        chosen += [name] if name in names else [n for n in names if n.startswith(f"{name}.")]
    return list(dict.fromkeys(chosen))


def project(table: Any, wanted: Sequence[str] | None) -> Any:
    """Keep the wanted columns of a table, and of its structs the wanted fields."""
    if wanted is None:
        return table
    chosen = choose(dict(leaves(table.schema)), wanted)
    places = {name: place for place, name in enumerate(chosen)}
    result = table.select([])
    for name, array in _pruned(table.column_names, table.columns, "", places).items():
        result = result.append_column(name, array)
    return result


def _pruned(
    names: Iterable[str], arrays: Iterable[Any], prefix: str, places: Mapping[str, int]
) -> dict[str, Any]:
    kept = []
    for name, array in zip(names, arrays, strict=True):
        inner = [leaf for leaf, _ in leaves([pa.field(name, array.type)], prefix)]
        if not (found := [places[leaf] for leaf in inner if leaf in places]):
            continue
        if len(found) < len(inner):
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            own = [field.name for field in array.type]
            fields = _pruned(own, array.flatten(), f"{prefix}{name}.", places)
            array = pa.StructArray.from_arrays(fields.values(), list(fields), mask=array.is_null())
        kept.append((min(found), name, array))
    return {name: array for _, name, array in sorted(kept, key=lambda each: each[0])}


def common_schema(schemas: Sequence[Any]) -> Any:
    """Return the fields that pyarrow can unify, or None if the schemas are all the same."""
    if all(schema == schemas[0] for schema in schemas):
        return None
    fields = []
    for name in dict.fromkeys(name for schema in schemas for name in schema.names):
        with suppress(pa.ArrowException):
            fields.append((name, _unified(s.field(name).type for s in schemas if name in s.names)))
    return pa.schema(fields)


def promoted(table: Any, schema: Any) -> Any:
    """Give a table the types of a `common_schema`, unless that would change a value."""
    with suppress(pa.ArrowException):
        empty = pa.Table.from_batches([], schema)
        return pa.concat_tables([empty, table], promote_options="permissive")
    return table


def common_types(
    described: Sequence[tuple[Shard, Types, Any]],
) -> tuple[dict[str, StoredType], dict[str, str]]:
    """Return types that hold the rows of all these shards, each given with its types and schema.

    Also return a message for each column whose types conflict. It is an error only if it is used.
    """
    kinds = [dict(leaves(schema)) for _, _, schema in described]
    common, conflicts = {}, {}
    for name in dict.fromkeys(name for _, types, _ in described for name in types):
        found = [types.get(name) for _, types, _ in described]
        if found[0] and len(set(found)) == 1:
            common[name] = found[0]
            continue
        (first, kind), *others = [
            (shard, decoded_type(own[name]))
            for (shard, _, _), own in zip(described, kinds, strict=True)
            if name in own
        ]
        # A shard's own type is VALUES if it has nulls, which may be all that it has.
        has_nulls = None in found or VALUES in found
        for shard, other in others:
            try:
                kind = _unified([kind, other])
            except pa.ArrowException:
                conflicts[name] = (
                    f"The shards' columns differ: {first} has the column {name!r} as {kind}, but "
                    f"{shard} has the column {name!r} as {other}. Write them alike, or choose "
                    "other columns with columns=."
                )
        common[name] = VALUES if name in conflicts else stored_type(kind, has_nulls=has_nulls)
    for name in list(common):
        # A struct that has only nulls in one shard has its fields in another.
        is_null = all(own.get(name, pa.null()) == pa.null() for own in kinds)
        if is_null and any(other.startswith(f"{name}.") for other in common):
            del common[name]
    return common, conflicts


def _unified(kinds: Iterable[Any]) -> Any:
    schemas = [pa.schema([("column", kind)]) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def path_values(shard: Shard) -> dict[str, str | None]:
    """Return the value of each folder that is named like `lang=en`."""
    found = _PATH_KEY.findall(shard.path)
    return {unquote(key): None if text == _NO_VALUE else unquote(text) for key, text in found}


def path_types(shards: Sequence[Shard], wanted: Sequence[str] | None) -> dict[str, StoredType]:
    """Return the type of each column that the shards' paths give.

    A folder that the location itself names, and that holds all shards, gives one only if that is
    wanted. So a copy of the data in a folder such as `seed=1` has the same columns.
    """
    found = [path_values(shard) for shard in shards]
    named = {unquote(key) for key, _ in _PATH_KEY.findall(f"{shards[0].url}/")}
    types = {}
    for key in dict.fromkeys(key for values in found for key in values):
        texts = {values.get(key) for values in found}
        is_fixed = len(texts) == 1 and key in named and f"{key}=*" not in shards[0].url
        if not is_fixed if wanted is None else key in wanted:
            are_numbers = all(re.fullmatch("-?[0-9]{1,18}", t) for t in texts if t is not None)
            kind = pa.int64() if are_numbers else pa.string()
            types[key] = stored_type(kind, has_nulls=None in texts)
    return types


def with_path_columns(table: Any, shard: Shard, types: Types) -> Any:
    """Add the columns of `path_types`. A column that the file has itself stays as it is."""
    values = path_values(shard)
    for key, kind in types.items():
        text = values.get(key)
        if kind.kind == "text":
            value = pa.scalar(text, pa.string())
        else:
            value = pa.scalar(None if text is None else int(text), pa.int64())
        if key not in table.column_names:
            table = table.append_column(key, pa.repeat(value, len(table)))
    return table
