"""This module opens Parquet and Arrow with polars, or with pyarrow for a type that polars lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.table.arrow import in_common_type, is_rare


def open_parquet(path: Path) -> pl.DataFrame | pl.LazyFrame:
    with path.open("rb") as file:
        if _has_rare_types(lambda: pq.read_schema(file)):
            return _converted(pq.ParquetFile(file).read)
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def open_arrow(path: Path) -> pl.DataFrame | pl.LazyFrame:
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"

        def reader() -> Any:
            file.seek(0)
            return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)

        if _has_rare_types(lambda: reader().schema):
            return _converted(reader().read_all)
    if is_stream:
        return pl.read_ipc_stream(path.read_bytes())
    return pl.scan_ipc(path, glob=False, hive_partitioning=False)


def from_stream(data: Any) -> pl.DataFrame:
    """Read an object that has `__arrow_c_stream__`, as a table of pyarrow or DuckDB does."""
    if not isinstance(data, pa.Table):
        data = pa.table(data)
    if _has_rare_types(lambda: data.schema):
        return _converted(lambda: data)
    return pl.DataFrame(data, strict=False)


def _has_rare_types(schema: Callable[[], Any]) -> bool:
    try:
        return any(map(is_rare, schema().types))
    except (pa.ArrowException, OSError, TypeError):
        # polars tells of damage. It also reads its own Int128, and the categories of `pd.cut`, at
        # which pandas' hook in pyarrow raises TypeError.
        return False


def _converted(read: Callable[[], Any]) -> pl.DataFrame:
    try:
        table = read()
    except pa.ArrowException as error:
        raise OSError(str(error)) from error
    names = table.column_names
    return pl.DataFrame(pa.table(list(map(in_common_type, names, table.columns)), names))
