"""polars lacks some of Arrow's types, and panics at them. This module finds and converts them."""

from decimal import Decimal
from typing import Any

import pyarrow as pa

from feedline.errors import DataError

_DAY = 86_400
_MONTH = 2_629_746
"""A month of the Gregorian calendar has this many seconds on average."""


def is_rare(dtype: Any) -> bool:
    """Return whether polars lacks this type, or one within it."""
    types = pa.types
    if types.is_floating(dtype) or types.is_integer(dtype):
        return False
    if isinstance(dtype, pa.BaseExtensionType):
        return is_rare(dtype.storage_type)
    if types.is_dictionary(dtype):
        return is_rare(dtype.value_type)
    if types.is_decimal(dtype):
        return bool(types.is_decimal256(dtype) or dtype.scale < 0)
    if types.is_timestamp(dtype):
        offset = dtype.tz or ""
        return offset.startswith(("+", "-")) and offset[3:] not in ("", "00", ":00")
    lacking = types.is_interval, types.is_run_end_encoded, types.is_union, _is_list_view
    inner = (dtype.field(index).type for index in range(dtype.num_fields))
    return any(check(dtype) for check in lacking) or any(map(is_rare, inner))


def in_common_type(name: str, cells: Any) -> Any:
    """Return an array in a type that polars has. Where none is like it, the cells become text."""
    dtype = cells.type
    if not is_rare(dtype):
        return cells
    try:
        if pa.types.is_run_end_encoded(dtype):
            import pyarrow.compute as pc

            return in_common_type(name, pc.run_end_decode(cells))
        if pa.types.is_timestamp(dtype):
            return cells.cast(pa.timestamp(dtype.unit, "UTC"))
        values = cells.to_pylist()
        if pa.types.is_interval(dtype):
            return pa.array(map(_microseconds, values), pa.duration("us"))
        return pa.array(map(_spelled, values), pa.string())
    except (pa.ArrowException, KeyError, OverflowError) as error:
        raise DataError(
            f"The column {name!r} has the Arrow type {dtype}, which cannot be read. "
            "Cast it to numbers or text, or drop it."
        ) from error


def _is_list_view(dtype: Any) -> bool:
    return bool(pa.types.is_list_view(dtype) or pa.types.is_large_list_view(dtype))


def _microseconds(interval: Any) -> int | None:
    if interval is None:
        return None
    months, days, nanoseconds = map(int, interval)
    return (months * _MONTH + days * _DAY) * 1_000_000 + nanoseconds // 1000


def _spelled(cell: Any) -> str | None:
    """A decimal keeps every digit, and a list of numbers is spelled as a vector."""
    if isinstance(cell, list):
        return f"[{', '.join(_spelled(item) or 'NaN' for item in cell)}]"
    if isinstance(cell, Decimal):
        whole, _, fraction = f"{cell:f}".partition(".")
        return f"{whole}.{fraction.rstrip('0')}".removesuffix(".")
    return None if cell is None else str(cell)
