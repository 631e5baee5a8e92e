"""The steps that run a user's function: `map` and `filter`."""

import sys
from abc import abstractmethod
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import torch

from feedline.common.generators import watched_generators
from feedline.common.identity import digest_of
from feedline.common.reach import are_same_objects
from feedline.common.reads import Stamp
from feedline.data.corpus.steps.base import ORIGIN, BlockContext, BlockStep
from feedline.data.corpus.steps.conversion import UNCONVERTIBLE, to_arrow
from feedline.data.corpus.steps.purity import (
    FunctionIdentity,
    content_digest,
    has_random_hashes,
    is_transient,
)
from feedline.data.corpus.values import MIXED, mixed_array
from feedline.data.order.permutation import Rows
from feedline.errors import ArgumentError, DataError

_CHECKED_BLOCKS, _CHECKED_ROWS = 4, 16
"""So many rows of a process's first blocks are run twice. A batched step repeats one block."""


class _Run(NamedTuple):
    """The function's results for the rows that were `kept`: one each, or one for all if batched.

    `given` has the values that it was called with, by column.
    """

    given: dict[str, list[Any]]
    kept: list[int]
    results: list[Any]
    skipped: list[int]


class _FunctionStep(BlockStep):
    _kind: str
    _if_random: str

    def __init__(self, function: Callable[[Any], Any], batched: bool, on_error: str) -> None:
        if not callable(function):
            raise ArgumentError(f"{self._kind} takes a function, not {function!r:.80}.")
        if not isinstance(batched, bool):
            raise ArgumentError(f"batched must be True or False, not {batched!r:.80}.")
        if on_error not in ("raise", "skip"):
            raise ArgumentError(f'on_error must be "raise" or "skip", not {on_error!r:.80}.')
        if has_random_hashes(function):
            raise ArgumentError(
                f"The function for {self._kind} calls hash(), whose value for a text differs in "
                "each process. Use zlib.crc32(text.encode()), or split(by=...) to hold rows out."
            )
        self.function, self.batched, self.on_error = function, batched, on_error
        self._identity = FunctionIdentity(function)
        self._checks_left = 1 if batched else _CHECKED_BLOCKS

    @abstractmethod
    def _result(self, returned: Any) -> Any:
        """Return what counts of the function's result. An error here is the function's own."""

    @abstractmethod
    def _output(self, rows: pa.Table, run: _Run, block: BlockContext) -> pa.Table:
        """Return the step's rows, from a run that has kept at least one."""

    @property
    def _name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{self._kind}({name})"

    def identity(self) -> str:
        return digest_of([self.describe(), self._identity.digest()])

    def files(self) -> Mapping[str, Stamp]:
        return self._identity.files

    def identity_without_files(self) -> str:
        return digest_of([self.describe(), self._identity.without_files])

    def forget(self) -> None:
        self._identity = FunctionIdentity(self.function)

    def stands_for(self) -> object:
        return self.function

    def describe(self) -> str:
        return f"{self._kind}(batched={self.batched}, on_error={self.on_error!r})"

    def apply(self, rows: pa.Table, block: BlockContext) -> pa.Table:
        with self._identity.in_use() as moved_own_generator:
            run = self._watched(rows, block)
            output = self._output(rows, run, block) if run.kept else rows.select([ORIGIN])[:0]
            if (is_suspect := moved_own_generator()) or self._checks_left:
                self._repeat(rows, block, run, is_whole=is_suspect or self.batched)
                self._checks_left = max(self._checks_left - 1, 0)
        block.skipped += (rows[ORIGIN][row].as_py() for row in run.skipped)
        return output

    def _watched(self, rows: pa.Table, block: BlockContext) -> _Run:
        """Run the function, and refuse it if it draws from a global generator."""
        while True:
            modules = len(sys.modules)
            with watched_generators() as drew:
                run = self._run_batch(rows, block) if self.batched else self._run_rows(rows, block)
                if not drew():
                    return run
            if len(sys.modules) == modules:  # Otherwise an import may have drawn, only this once.
                raise DataError(
                    f"{self._name} draws from the global generator of random, NumPy or torch, so "
                    f"its output would differ between machines. {self._if_random}"
                )

    def _repeat(self, rows: pa.Table, block: BlockContext, run: _Run, is_whole: bool) -> None:
        """Run all or a few of the rows again, and refuse the function if its results differ."""
        chosen = range(0, len(rows), 1 if is_whole else -(-len(rows) // _CHECKED_ROWS))
        before = [(row, run.results[n]) for n, row in enumerate(run.kept[: len(run.results)])]
        expected = content_digest([pair for pair in before if pair[0] in chosen])
        again = self._watched(rows if is_whole else _take(rows, chosen), block)
        after = [(chosen[row], new) for row, new in zip(again.kept, again.results, strict=False)]
        if content_digest(after) != expected:
            raise DataError(
                f"{self._name} gave other results when it was run again on the rows from "
                f"{_place(rows, 0, block)}. It must depend on nothing but its argument, and not on "
                f"chance, the time or earlier calls. {self._if_random}"
            )

    def _run_rows(self, rows: pa.Table, block: BlockContext) -> _Run:
        run = _Run(_values(rows), [], [], [])
        for row, (*values, _) in enumerate(zip(*run.given.values(), range(len(rows)), strict=True)):
            try:
                result = self._result(self.function(dict(zip(run.given, values, strict=True))))
            except Exception as error:
                self._fail(error, rows, row, block)
                run.skipped.append(row)
            else:
                run.kept.append(row)
                run.results.append(result)
        return run

    def _run_batch(self, rows: pa.Table, block: BlockContext) -> _Run:
        run = _Run(_values(rows), list(range(len(rows))), [], [])
        if isinstance(outcome := self._attempt(run.given), Exception):
            for row, error in self._culprits(rows, range(len(rows)), outcome):
                self._fail(error, rows, row, block)
                run.skipped.append(row)
                run.kept.remove(row)
            if not run.kept:
                return run
            if run.skipped:
                outcome = self._attempt(_values(_take(rows, run.kept)))
        if isinstance(outcome, Exception):
            self._raise(outcome, f"the batch from {_place(rows, 0, block)}")
        run.results.append(outcome[0])
        return run

    def _attempt(self, batch: dict[str, list[Any]]) -> Any:
        """Return a list of the one result for a batch, or else the function's error."""
        try:
            return [self._result(self.function({name: list(v) for name, v in batch.items()}))]
        except Exception as error:
            return error

    def _culprits(
        self, rows: pa.Table, span: range, error: Exception
    ) -> Iterator[tuple[int, Exception]]:
        """Yield each row that fails on its own, with its error, by halving a span that failed."""
        if len(span) == 1:
            yield span[0], error
        elif not is_transient(error):
            for half in (span[: len(span) // 2], span[len(span) // 2 :]):
                outcome = self._attempt(_values(rows.slice(half[0], len(half))))
                if isinstance(outcome, Exception):
                    yield from self._culprits(rows, half, outcome)

    def _fail(self, error: Exception, rows: pa.Table, row: int, block: BlockContext) -> None:
        """Raise, unless the row is to be skipped. Only then is its place needed, which is slow."""
        if self.on_error != "skip" or is_transient(error):
            self._raise(error, _place(rows, row, block))

    def _raise(self, error: Exception, place: str) -> NoReturn:
        if is_transient(error):
            error.add_note(f"This happened in {self._name}, at {place}.")
            raise error
        raise DataError(
            f"{self._name} failed at {place}, with {type(error).__name__}: {error}"
        ) from error


class Map(_FunctionStep):
    """Replaces each row by what `function` returns for it."""

    _kind = "map"
    _if_random = "Pass cache=False, which runs it for each row as it is loaded, under a seed."

    def __init__(
        self, function: Callable[[Any], Any], batched: bool = False, on_error: str = "raise"
    ) -> None:
        super().__init__(function, batched, on_error)
        self.keeps_origins = not batched

    def inputs(self, rows: pa.Table, block: BlockContext) -> Sequence[Sequence[int]]:
        """A batch's new rows are recognised among those that each of its rows gives alone."""
        if not self.batched:
            return super().inputs(rows, block)
        with self._identity.in_use(), watched_generators():
            run, values = self._run_batch(rows, block), _values(rows)
            alone = [self._attempt({n: [v[row]] for n, v in values.items()}) for row in run.kept]
        origins = rows[ORIGIN].to_numpy()[run.kept].tolist()
        made = _row_digests(run.results[0]) if run.kept else []
        makers = defaultdict[str, deque[int]](deque)
        for origin, outcome in zip(origins, alone, strict=True):
            for digest in () if isinstance(outcome, Exception) else _row_digests(outcome[0]):
                makers[digest].append(origin)
        with suppress(IndexError):
            return [[makers[digest].popleft()] for digest in made]
        # The rows depend on each other, as when they are padded alike, or joined and cut anew.
        return (
            [[origin] for origin in origins] if len(made) == len(origins) else [origins] * len(made)
        )

    def count(self, rows: Rows, keys: Rows) -> Rows | None:
        return None if self.batched or self.on_error == "skip" else rows

    def _result(self, returned: Any) -> Any:
        return dict(returned) if isinstance(returned, Mapping) else returned

    def _output(self, rows: pa.Table, run: _Run, block: BlockContext) -> pa.Table:
        for row, result in zip(run.kept, run.results, strict=False):
            if not isinstance(result, dict):
                wanted = "a dict of lists" if self.batched else "the new row as a dict"
                raise DataError(
                    f"{self._name} returned {_kind_of(result)} at {_place(rows, row, block)}. "
                    f"It must return {wanted}. To leave rows out, use filter."
                )
        if len(run.kept) < len(rows):
            rows = _take(rows, run.kept)
            run = run._replace(given={n: [v[k] for k in run.kept] for n, v in run.given.items()})
        origins = rows[ORIGIN]
        if self.batched:
            columns = self._lists(run.results[0], lambda: _place(rows, 0, block))
            if (count := len(next(iter(columns.values()), ()))) != len(rows):
                origins = pa.repeat(origins[0], count)
        else:
            names = dict.fromkeys(chain.from_iterable(run.results))
            columns = {name: [result.get(name) for result in run.results] for name in names}
        arrays = {}
        for name, values in columns.items():
            if not isinstance(name, str):
                raise DataError(f"{self._name} returned the key {name!r:.80}. Use str as keys.")
            try:
                arrays[name] = _column(name, values, rows, run.given)
            except UNCONVERTIBLE as error:
                row = bisect_left(range(len(values) - 1), True, key=_is_refused_by(values))
                raise DataError(
                    f"{self._name} returned {_kind_of(values[row])} as {name!r} at "
                    f"{block.where(origins[row].as_py())}, which cannot be cached "
                    f"({error!s:.200}). Return numbers, text, bytes, arrays, lists or dicts, or "
                    "pass cache=False."
                ) from error
        return pa.table({**arrays, ORIGIN: origins})

    def _lists(self, batch: dict[str, Any], place: Callable[[], str]) -> dict[str, list[Any]]:
        columns = {name: _as_list(values) for name, values in batch.items()}
        found = {n: _kind_of(batch[n]) if v is None else len(v) for n, v in columns.items()}
        if None in columns.values() or len(set(found.values())) > 1:
            shown = ", ".join(f"{size} for {name!r}" for name, size in found.items())
            raise DataError(
                f"{self._name} must return lists of one length, but for the batch from {place()} "
                f"it returned {shown}."
            )
        return {name: values or [] for name, values in columns.items()}


class Filter(_FunctionStep):
    """Keeps the rows for which `function` is true."""

    keeps_columns = True
    _kind = "filter"
    _if_random = (
        "To take a random sample, use split. Only map(..., cache=False) may be random, and it "
        "keeps every row."
    )

    def __init__(self, function: Callable[[Any], Any], batched: bool = False) -> None:
        super().__init__(function, batched, "raise")

    def _result(self, returned: Any) -> Any:
        if not self.batched:
            return bool(returned)
        return returned if (flags := _as_list(returned)) is None else list(map(bool, flags))

    def _output(self, rows: pa.Table, run: _Run, block: BlockContext) -> pa.Table:
        flags = run.results[0] if self.batched else run.results
        if not isinstance(flags, list) or len(flags) != len(rows):
            found = f"{len(flags):,} values" if isinstance(flags, list) else _kind_of(flags)
            raise DataError(
                f"{self._name} returned {found} for the {len(rows):,} rows from "
                f"{_place(rows, 0, block)}. It must return a list with True or False for each row."
            )
        return rows.filter(pa.array(flags, pa.bool_()))


def _column(name: str, values: list[Any], rows: pa.Table, given: dict[str, list[Any]]) -> Any:
    """Convert a returned column. One that was passed through, under any name, keeps its type."""
    for source in [name] if name in given and are_same_objects(values, given[name]) else given:
        if are_same_objects(values, given[source]):
            kind = rows[source].type
            # The function may have changed a list or a dict in place.
            if kind == MIXED:
                with suppress(*UNCONVERTIBLE):
                    return mixed_array(values)
                return to_arrow(values)
            is_mutable = pa.types.is_nested(getattr(kind, "storage_type", kind))
            return to_arrow(values, kind) if is_mutable else rows[source]
    old = rows[name].type if name in given else None
    # New integers that fit a narrow type in this block may not in a later one.
    is_narrow = old is not None and pa.types.is_integer(old) and old.bit_width < 64
    return to_arrow(values, None if is_narrow else old)


def _row_digests(batch: Any) -> list[str]:
    columns = [_as_list(v) or [] for v in batch.values()] if isinstance(batch, dict) else []
    return list(map(content_digest, zip(*columns, strict=False)))


def _is_refused_by(values: list[Any]) -> Callable[[int], bool]:
    """Return a test of whether the values up to and including a row cannot be converted."""

    def is_refused(row: int) -> bool:
        try:
            to_arrow(values[: row + 1])
        except UNCONVERTIBLE:
            return True
        return False

    return is_refused


def _as_list(values: Any) -> list[Any] | None:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return list(values.to_pylist())
    if isinstance(values, np.ndarray | torch.Tensor) or hasattr(values, "to_list"):
        return list(values) if getattr(values, "ndim", 1) else None
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    return list(values) if is_list else None


def _values(rows: pa.Table) -> dict[str, list[Any]]:
    return {name: rows[name].to_pylist() for name in rows.column_names if name != ORIGIN}


def _take(rows: pa.Table, chosen: Sequence[int]) -> pa.Table:
    return rows.take(np.asarray(chosen, np.int64))


def _place(rows: pa.Table, row: int, block: BlockContext) -> str:
    return block.where(rows[ORIGIN][row].as_py())


def _kind_of(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
