"""Checking what an order is given: whole numbers, sizes, and one value for each row."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from feedline.data.order.permutation import Rows
from feedline.errors import ArgumentError

PerRow = str | ArrayLike
"""One value for each row, or the name of the column that holds them."""


@dataclass(frozen=True)
class DatasetView:
    """A dataset as an order sees it: its size, and each column's values or their lengths."""

    size: int
    values: Callable[[str], ArrayLike]
    lengths: Callable[[str], ArrayLike]

    def resolve(self, given: str | NDArray[Any], what: str) -> NDArray[Any]:
        values = vector(self.values(given), what) if isinstance(given, str) else given
        if len(values) != self.size:
            raise ArgumentError(
                f"There are {len(values)} {what} for a dataset of {self.size} rows. "
                "Give one for each row."
            )
        return values


def whole(name: str, value: Any, least: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number and not below `least`."""
    try:
        number = index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (least is not None and number < least):
        limit = "" if least is None else f" of {least} or more"
        raise ArgumentError(f"{name} must be a whole number{limit}, not {value!r}.")
    return number


def parse_size(name: str, size: int | str) -> int:
    """Return a size such as "20GB" in bytes."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        if not isinstance(size, bool):
            return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        pass
    raise ArgumentError(
        f'{name} must be a number of bytes or a size like "20GB", not {size!r:.80}.'
    )


def vector(values: ArrayLike, what: str) -> NDArray[Any]:
    """Return a private copy of `values`, which must have one dimension."""
    try:
        array = np.asarray(values).copy()
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"The {what} must be one value for each row: {error}") from None
    if array.ndim != 1:
        raise ArgumentError(
            f"The {what} have the shape {array.shape}. Give one value for each row."
        )
    return array


def capture(given: PerRow, what: str) -> str | NDArray[Any]:
    return given if isinstance(given, str) else vector(given, what)


def amounts(values: NDArray[Any], what: str) -> NDArray[np.float64]:
    """Return `values` as floats, if each is a finite number of 0 or more."""
    if values.dtype.kind not in "biuf":
        raise ArgumentError(f"The {what} must be numbers, but they begin {values[:3].tolist()}.")
    numbers = values.astype(np.float64)
    if len(bad := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))):
        raise ArgumentError(
            f"The {what} must be finite and not negative, but row {bad[0]} has {values[bad[0]]}"
            + (f", and {len(bad) - 1} more rows are as bad." if len(bad) > 1 else ".")
        )
    return numbers


def codes(values: NDArray[Any], what: str) -> Rows:
    """Number the distinct values as they first appear, so that their spelling does not matter."""
    if len(missing := np.flatnonzero(values != values)):
        raise ArgumentError(
            f"The {what} hold {values[missing[0]]} at row {missing[0]}. "
            "Give such rows a value of their own, or leave them out."
        )
    if values.dtype.kind == "O":
        seen: dict[object, int] = {}
        return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse].astype(np.int64, copy=False)


def digest(values: NDArray[Any]) -> str:
    """Hash 8-byte numbers to a short name, by which a saved state recognises its order."""
    little = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return xxhash.xxh3_64_hexdigest(little.data)
