"""This module opens Parquet and Arrow with polars, or with pyarrow for a type that polars lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.data.table.arrow import in_common_type, is_rare
from feedline.tabular.encoding.rules import Rules

Frame: TypeAlias = pl.DataFrame | pl.LazyFrame


def open_parquet(path: Path, rules: Rules) -> Frame:
    frame: Frame
    with path.open("rb") as file:
        schema = _schema(lambda: pq.read_schema(file))
        if _has_rare_types(schema):
            frame = _converted(pq.ParquetFile(file).read)
        else:
            frame = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    return _with_categories(frame, schema, rules)


def open_arrow(path: Path, rules: Rules) -> Frame:
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"

        def reader() -> Any:
            file.seek(0)
            return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)

        schema = _schema(lambda: reader().schema)
        frame = None if _has_rare_types(schema) else _open_with_polars(path, schema, is_stream)
        if frame is None:
            frame = _converted(reader().read_all)
    return _with_categories(frame, schema, rules)


def _open_with_polars(path: Path, schema: Any, is_stream: bool) -> Frame | None:
    """Return None if polars refuses a dictionary, as it does pandas' code of -1 under a null."""
    coded = [index for index, dtype in enumerate(schema.types) if pa.types.is_dictionary(dtype)]
    try:
        if is_stream:
            return pl.read_ipc_stream(path.read_bytes())
        frame = pl.scan_ipc(path, glob=False, hive_partitioning=False)
        if coded:
            frame.select(pl.nth(coded).null_count()).collect(engine="streaming")
        return frame
    except pl.exceptions.ComputeError:
        if not coded:
            raise
        return None


def from_stream(data: Any) -> pl.DataFrame:
    """Read an object that has `__arrow_c_stream__`, as a table of pyarrow or DuckDB does."""
    if not isinstance(data, pa.Table):
        data = pa.table(data)
    if _has_rare_types(_schema(lambda: data.schema)):
        return _converted(lambda: data)
    return pl.DataFrame(data, strict=False)


def _schema(read: Callable[[], Any]) -> Any:
    """Return the schema, or an empty one if pyarrow cannot read it."""
    try:
        return read()
    except (pa.ArrowException, OSError, TypeError):
        # polars tells of damage. It also reads its own Int128, and the categories of `pd.cut`, at
        # which pandas' hook in pyarrow raises TypeError.
        return pa.schema([])


def _has_rare_types(schema: Any) -> bool:
    return any(map(is_rare, schema.types))


def _with_categories(frame: Frame, schema: Any, rules: Rules) -> Frame:
    """Restore pandas' categories of whole numbers, which polars reads as plain numbers."""
    if not rules.reads_pandas_categories:
        return frame
    described = (schema.pandas_metadata or {}).get("columns", ())
    names = {each.get("field_name") for each in described if each["pandas_type"] == "categorical"}
    if not names:
        return frame
    return frame.with_columns(
        pl.nth(index).cast(pl.String).cast(pl.Categorical)
        for index, (name, dtype) in enumerate(frame.collect_schema().items())
        if name in names and dtype.is_integer()
    )


def _converted(read: Callable[[], Any]) -> pl.DataFrame:
    try:
        table = read()
    except pa.ArrowException as error:
        raise OSError(str(error)) from error
    columns = list(map(in_common_type, table.column_names, table.columns))
    # A field's metadata names its extension type, such as pandas' interval.
    fields = [f.with_type(c.type) for f, c in zip(table.schema, columns, strict=True)]
    return pl.DataFrame(pa.table(columns, schema=pa.schema(fields)))
