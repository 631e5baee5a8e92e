"""Splitting a corpus into parts. Held-out rows must stay held out, so no rule here may change."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa

from feedline.common.identity import digest_of
from feedline.data.corpus.steps.base import ORIGIN, BlockContext, BlockStep
from feedline.data.corpus.values import flattened
from feedline.data.order.counter import bits_at, derive_seed
from feedline.data.order.inputs import whole
from feedline.data.order.permutation import Permutation, Rows
from feedline.errors import ArgumentError, DataError, suggest

_LEAST_UNITS = 10
_PIECE = 1 << 16
_BITS = 32
"""A part's bounds are whole multiples of 2 ** -_BITS."""


class Units(NamedTuple):
    """The units from `start` to `stop`, once all the `total` are shuffled by `key`."""

    total: int
    key: int
    start: int
    stop: int

    def pieces(self) -> Iterator[Rows]:
        """Yield the units in ascending order. This takes only a byte for each of the total."""
        order, is_own = Permutation(self.total, self.key), np.zeros(self.total, bool)
        for first in range(self.start, self.stop, _PIECE):
            is_own[order.between(first, min(first + _PIECE, self.stop))] = True
        for first in range(0, self.total, _PIECE):
            yield first + np.flatnonzero(is_own[first : first + _PIECE])


class Part(NamedTuple):
    """A part is some whole `units`, or else what `step` keeps of every block."""

    units: Units | None
    step: BlockStep | None
    description: str


def split(
    shares: Sequence[float], by: str | None, seed: int, units: int, after: Iterable[BlockStep] = ()
) -> list[Part]:
    """Return disjoint parts in the ratio of `shares`, which together hold every row.

    `after` are the steps that the corpus already has. If one is a split with the same `by` and
    `seed`, this one draws anew, or else it would put all rows of that part on the same side again.
    """
    fractions, seed = _fractions(shares), whole("seed", seed)
    if not isinstance(by, str | None):
        raise ArgumentError(f"by must be the name of a column, not {by!r:.80}.")
    depth = sum(isinstance(s, _Pick) and (s.by, s.seed) == (by, seed) for s in after)
    key = derive_seed("split", seed, depth)
    bounds = [Fraction(0), *accumulate(fractions)]
    settings = f"split([{', '.join(map(str, fractions))}], by={by!r}, seed={seed})"
    spans = list(pairwise(round(bound * units) for bound in bounds))
    if by is None and all(stop - start >= _LEAST_UNITS for start, stop in spans):
        chosen = [Units(units, key, *span) for span in spans]
        return [Part(own, None, f"{settings}[{n}] of units") for n, own in enumerate(chosen)]
    parts = []
    for n, (start, stop) in enumerate(pairwise(round(bound * 2**_BITS) for bound in bounds)):
        step = _Pick(by, seed, key, start, stop, f"{settings}[{n}] of rows")
        parts.append(Part(None, step, step.description))
    return parts


@dataclass(frozen=True)
class _Pick(BlockStep):
    """Keeps the rows that fall between `start` and `stop`, of 2 ** _BITS in all."""

    by: str | None
    seed: int
    key: int
    start: int
    stop: int
    description: str

    is_costly, keeps_columns = False, True

    def identity(self) -> str:
        return digest_of([self.description, self.key])

    def describe(self) -> str:
        return self.description

    def count(self, rows: Rows, keys: Rows) -> Rows | None:
        if self.by is not None:
            return None
        starts, stops = self._spans(rows, keys)
        return stops - starts

    def apply(self, rows: pa.Table, block: BlockContext) -> pa.Table:
        if self.by is not None:
            hashes = self._hashes(self.by, rows, block)
            return rows.filter((self.start <= hashes) & (hashes < self.stop))
        keys = np.array([block.key % 2**64], np.uint64)
        (start,), (stop,) = self._spans(np.array([len(rows)]), keys)
        order = Permutation(len(rows), derive_seed(self.key, int(keys[0])))
        return rows.take(np.sort(order.between(start, stop)))

    def _spans(self, rows: Rows, keys: Any) -> tuple[Rows, Rows]:
        """Return where the part begins and ends among each block's shuffled rows.

        Each block rounds at a random point, so even blocks of one row give each part its share.
        """
        rounding = (bits_at(self.key, keys) >> np.uint64(64 - _BITS)).view(np.int64)
        rows = rows.astype(np.int64, copy=False)
        return (rows * self.start + rounding) >> _BITS, (rows * self.stop + rounding) >> _BITS

    def _hashes(self, column: str, rows: pa.Table, block: BlockContext) -> Rows:
        names = [name for name in rows.column_names if name != ORIGIN]
        found = dict(flattened(names, rows.select(names).columns, [column]))
        if column not in found:
            raise ArgumentError(
                f"There is no column {column!r} to split by. {suggest(column, list(found))}"
            )
        hashes = np.empty(len(rows), np.int64)
        for row, value in enumerate(found[column].to_pylist()):
            if (name := _canonical(value)) is None:
                raise DataError(
                    f"The column {column!r} holds {value!r:.80} in "
                    f"{block.where(rows[ORIGIN][row].as_py())}. To split by it, each row needs a "
                    "number, a text or a date there. Fill it in with map, or filter such rows out."
                )
            hashes[row] = derive_seed(self.key, name) >> (63 - _BITS)
        return hashes


def _canonical(value: Any) -> int | str | None:
    """Return one spelling for a value, whatever type a file stores it in."""
    if isinstance(value, int | str):
        return value
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return int(value) if value == int(value) else float(value).hex()
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    return str(value) if isinstance(value, date | UUID) else None


def _fractions(shares: Any) -> list[Fraction]:
    is_list = isinstance(shares, Sequence | np.ndarray) and not isinstance(shares, str | bytes)
    if not (is_list and len(shares) > 1 and all(map(_is_share, shares))):
        raise ArgumentError(
            f"shares must be a list of two or more positive numbers, such as [0.9, 0.1], not "
            f"{shares!r:.80}."
        )
    exact = [Fraction(str(share)) for share in shares]
    return [share / sum(exact) for share in exact]


def _is_share(share: Any) -> bool:
    return isinstance(share, Real) and not isinstance(share, bool) and 0 < float(share) < math.inf
