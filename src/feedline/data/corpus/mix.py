"""Mix: several datasets in one endless stream, and reading its rows from them."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from feedline.common.identity import Identified
from feedline.data.corpus.base import (
    Columns,
    Corpus,
    Part,
    Types,
    by_value,
    difference,
    identity_of,
    is_corpus,
    is_uncounted,
    steps_of,
    types_of,
)
from feedline.data.corpus.irregular import merge_all
from feedline.data.order.inputs import whole
from feedline.data.order.interleave import SMALLEST_SHARE
from feedline.data.order.mixture import Phase, merged
from feedline.data.order.permutation import Rows
from feedline.data.rows import (
    RowSeeds,
    SeededDataset,
    read_concatenated,
    reads_like,
    wants_seeds,
)
from feedline.data.table import Table
from feedline.data.table.columns import offsets_of
from feedline.data.table.table import storage
from feedline.errors import ArgumentError, DataError, suggest

Weights = Mapping[str, float]


class Mix(Identified):
    """Named datasets that take turns in proportion to their `weights`, for `Loader(repeat=True)`.

    Any stretch of the stream holds each source's share to within two rows, and each source runs
    through its own epochs without replacement. A resume may change the weights. So may a schedule
    such as `[(0, {...}), (1_000_000, {...})]`, which has the weights from that many rows on.

    >>> import feedline as fl
    >>> mix = Mix({"a": Table({"x": [1, 2]}), "b": Table({"x": [7, 8, 9]})}, {"a": 2, "b": 1})
    >>> loader = fl.Loader(mix, 6, repeat=True)
    >>> next(iter(loader))["x"].tolist(), loader.current.sources
    ([1, 2, 7, 1, 2, 8], ['a', 'a', 'b', 'a', 'a', 'b'])
    """

    _later: Sequence[tuple[int, Weights]] = ()
    """The entries of a schedule that follow the first `_weights`."""

    def __init__(
        self, sources: Mapping[str, Any], weights: Weights | Sequence[tuple[int, Weights]]
    ) -> None:
        _check_names("sources", sources)
        # In the order of their names, so that the order in which they are written changes nothing.
        self._sources = {name: _as_source(name, sources[name]) for name in sorted(sources)}
        (_, self._weights), *later = _schedule(list(self._sources), weights)
        if later:
            self._later = later
        self._parts = self._phases()[0].parts
        self._rows = None if any(map(is_uncounted, self._sources.values())) else self._joined()
        """The sources' rows, one source after another, if all their lengths are known."""

    @property
    def sources(self) -> Mapping[str, Any]:
        return MappingProxyType(self._sources)

    @property
    def weights(self) -> Weights | list[tuple[int, Weights]]:
        """The weights by name, or their schedule."""
        schedule = [(0, self._weights), *self._later]
        shown: list[tuple[int, Weights]] = [(n, MappingProxyType(each)) for n, each in schedule]
        return shown if self._later else shown[0][1]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name!r}: {weight}" for name, weight in self._weights.items())
        rest = f", until row {self._later[0][0]}" if self._later else ""
        return f"Mix({shown}{rest})"

    def _phases(self) -> tuple[Phase, ...]:
        return merged(
            Phase(start, tuple(float(weights[name]) for name in self._sources))
            for start, weights in [(0, self._weights), *self._later]
        )

    def _refresh(self) -> list[tuple[str, ...]]:
        """Return the steps' identities, and join the sources anew after a change."""
        steps = list(map(steps_of, self._sources.values()))
        if any(steps) and steps != vars(self).get("_steps"):
            self._steps = steps
            vars(self).pop("_types", None)
            self._rows = None if self._rows is None else self._joined()
        return steps

    def _joined(self) -> Any:
        return self._by_row({}) if self._types is None else self._by_column({})

    def _by_column(self, located: Mapping[int, Any]) -> "_JoinedColumns":
        assert self._types is not None
        return _JoinedColumns(list(self._with(located).values()), self._types)

    def _by_row(self, located: Mapping[int, Any]) -> "_JoinedRows":
        is_seeded = any(map(wants_seeds, self._sources.values()))
        return (_JoinedSeededRows if is_seeded else _JoinedRows)(self._with(located))

    def _with(self, located: Mapping[int, Any]) -> dict[str, Any]:
        """Return the sources, with the `located` rows in place of each that has no length."""
        return {
            name: located.get(number, ()) if is_uncounted(source) else source
            for number, (name, source) in enumerate(self._sources.items())
        }

    @cached_property
    def _types(self) -> Types | None:
        """The sources' columns, if all of them have columns."""
        types = {name: _types(source) for name, source in self._sources.items()}
        common = _common_types({name: kinds for name, kinds in types.items() if kinds})
        return common if all(types.values()) else None

    def _identity(self) -> object:
        return self._sources, self._parts, *((p.start, p.parts) for p in self._phases()[1:])


class _JoinedColumns(Corpus):
    """Tables, Shards and Packs, end to end."""

    def __init__(self, sources: Sequence[Table | Corpus], types: Types) -> None:
        self._sources, self._types = sources, types
        self._starts = offsets_of(list(map(len, sources)))

    @property
    def starts(self) -> Rows:
        return self._starts

    @property
    def size(self) -> int:
        return int(self._starts[-1])

    @property
    def types(self) -> Types:
        return self._types

    def _fingerprint(self) -> str:
        return str(list(map(identity_of, self._sources)))

    def take(self, rows: Rows) -> Columns:
        parts = []
        for number, places in by_value(self._starts.searchsorted(rows, "right") - 1).items():
            source, own = self._sources[number], rows[places] - self._starts[number]
            if isinstance(source, Corpus):
                parts.append(Part(source.take(own), np.arange(len(own)), places))
            else:
                columns, selection = storage(source)
                parts.append(Part(columns, own if selection is None else selection[own], places))
        return merge_all(parts, self._types)


class _JoinedRows:
    """Any datasets, end to end. The forms of their samples are compared as those are read."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        self._names = list(sources)
        self._joined: ConcatDataset[Any] = ConcatDataset(list(sources.values()))
        self._forms: dict[int, str] = {}

    @property
    def starts(self) -> Rows:
        return np.array([0, *self._joined.cumulative_sizes])

    def __len__(self) -> int:
        return len(self._joined)

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return self.read_seeded(rows, None)

    def read_seeded(self, rows: Sequence[int], seeds: RowSeeds | None) -> list[Any]:
        samples = read_concatenated(self._joined, rows, seeds)
        if len(self._forms) < len(self._names):
            for row, sample in zip(rows, samples, strict=True):
                if (source := bisect_right(self._joined.cumulative_sizes, row)) not in self._forms:
                    self._note(source, _form(sample))
        return samples

    def _note(self, source: int, form: str) -> None:
        for other, known in self._forms.items():
            if known != form:
                raise _unlike(self._names[other], known, self._names[source], form)
        self._forms[source] = form


class _JoinedSeededRows(_JoinedRows, SeededDataset):
    """The same, where a source is cached by its rows' seeds."""


def _form(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"the columns {sorted(sample, key=repr)}"
    return f"tuples of {len(sample)}" if isinstance(sample, tuple) else "single values"


def _as_source(name: str, source: Any) -> Any:
    if isinstance(source, Mapping) and all(isinstance(key, str) for key in source):
        source = Table(source, copy=False)
    has_rows = isinstance(source, Sized) and hasattr(source, "__getitem__")
    is_frame = hasattr(source, "__arrow_c_stream__")
    if not has_rows or is_frame or isinstance(source, IterableDataset | str | bytes):
        raise ArgumentError(
            f"The source {name!r} is a {type(source).__name__}. A Mix takes Tables, Shards, Packs "
            "and other datasets that have __len__ and give a row from __getitem__."
        )
    if not (is_uncounted(source) or len(source)):
        raise DataError(f"The source {name!r} has no rows. Leave it out.")
    return source


def _check_names(argument: str, given: Any) -> None:
    if not (isinstance(given, Mapping) and given and all(type(key) is str for key in given)):
        raise ArgumentError(
            f"{argument} must be a dict with an entry for each source's name, since a saved "
            f"state knows them by name. This {type(given).__name__} is not."
        )


def _schedule(names: list[str], given: Any) -> list[tuple[int, Weights]]:
    """Return the checked weights, each with the number of rows from which they hold."""
    if isinstance(given, Mapping) and any(isinstance(each, Mapping) for each in given.values()):
        raise ArgumentError(
            "A schedule of weights is a list of pairs, as in [(0, {...}), (1000, {...})], and not "
            "a dict. Pass list(schedule.items())."
        )
    if not (isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)):
        return [(0, _checked(names, given))]
    schedule: list[tuple[int, Weights]] = []
    for entry in given:
        if not (isinstance(entry, list | tuple) and len(entry) == 2):
            raise ArgumentError(
                f"A schedule of weights lists pairs such as (1000, {{...}}), not {entry!r:.80}."
            )
        rows = int(entry[0]) if isinstance(entry[0], float) and entry[0].is_integer() else entry[0]
        start = whole("The number of rows in a schedule of weights", rows, 0)
        if start <= schedule[-1][0] if schedule else start:
            raise ArgumentError(
                f"Entry {len(schedule)} of the schedule of weights is for row {start}. The first "
                "must be for row 0, and each later one for a higher row."
            )
        schedule.append((start, _checked(names, entry[1])))
    return schedule


def _checked(names: list[str], weights: Any) -> Weights:
    _check_names("weights", weights)
    for name, weight in weights.items():
        if name not in names:
            raise ArgumentError(
                f"weights names {name!r}, which is no source. {suggest(name, names)}"
            )
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise ArgumentError(
                f"The weight of {name!r} must be a finite number of 0 or more, not {weight!r:.80}."
            )
    if lacking := [name for name in names if name not in weights]:
        raise ArgumentError(f"The source {lacking[0]!r} has no weight. Give it one, if only 0.")
    exact = [Fraction(repr(float(weights[name]))) for name in names]
    if not (total := sum(exact)):
        raise ArgumentError("All the weights are 0. Give at least one source a weight above that.")
    for name, weight in zip(names, exact, strict=True):
        if 0 < weight < SMALLEST_SHARE * total:
            raise ArgumentError(
                f"The weight of {name!r} is less than {SMALLEST_SHARE} of the sum of all. "
                "Raise it, or make it 0."
            )
    return dict(weights)


def _types(source: Any) -> Types | None:
    if is_corpus(source):
        return source.types
    return types_of(storage(source).columns) if reads_like(source, Table) else None


def _common_types(types: Mapping[str, Types]) -> Types:
    """Return the sources' columns. Integers of several widths take one that holds them all."""
    first = next(iter(types), "")
    common = dict(types.get(first, {}))
    for name, given in types.items():
        own = dict(given)
        for column in own.keys() & common.keys():
            dtypes = [np.dtype(kinds[column].dtype) for kinds in (common, own)]
            widest = np.result_type(*dtypes)
            alike = replace(own[column], dtype=common[column].dtype) == common[column]
            if alike and all(dtype.kind in "iu" for dtype in (*dtypes, widest)):
                common[column] = own[column] = replace(own[column], dtype=widest.name)
        if found := difference(common, own):
            raise _unlike(first, found[0], name, found[1])
    return common


def _unlike(name: str, form: str, other: str, other_form: str) -> DataError:
    return DataError(
        f"The sources' columns differ: {name!r} has {form}, but {other!r} has {other_form}. "
        "Give all sources of a Mix the same columns."
    )
