"""Turning a step's rows into a batch with the user's code, under seeded generators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from feedline.common import stages
from feedline.common.generators import may_seed, seed_data_generators, seeded_generators
from feedline.common.own_generators import OwnGenerators
from feedline.data.loader.devices import upload
from feedline.data.loader.nested import like, map_leaves
from feedline.data.loader.rng import Rng
from feedline.data.loader.workers import INLINE_BYTES
from feedline.data.order import derive_seed
from feedline.data.order.counter import derive_seeds
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Step
from feedline.data.rows import RowSeeds, read_rows, reads_batches, wants_seeds
from feedline.errors import ArgumentError, DataError, suggest

Transform = Callable[[Any, Rng], Any]
Collate = Callable[[list[Any]], Any]
Dtypes = torch.dtype | dict[Any, torch.dtype] | None
Salt = tuple[int, ...]

_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, OverflowError)


@dataclass(frozen=True)
class BatchBuilder:
    """A builder loads, collates and transforms a step's rows, alike here and in a worker.

    `key` is the seed, mixed with the rank if the ranks have rows of their own. Unless it is
    `batched`, a step has one row, and its sample takes the place of a batch.
    """

    key: int
    collate_fn: Collate | None
    dtypes: Dtypes
    pad_values: Any
    lengths: bool
    transform: Transform | None
    seed_rows: bool
    batched: bool = True
    pads_by_name: bool = True
    """Whether a column such as `labels` has a padding of its own, which earlier runs lack."""
    seeds_own_generators: bool = False
    dataset_seeds: tuple[int, ...] = ()
    dataset_size: int = 0

    def seeded(self, step: Step) -> AbstractContextManager[None]:
        return seeded_generators(self.batch_seed(step))

    def load(self, dataset: Any, step: Step, indices: Rows | None = None) -> Any:
        """Load a step's batch from a map-style dataset, which may have it at other `indices`."""
        rows = (step.rows if indices is None else indices).tolist()
        if (own := self._own_generators(step)) is None:
            return self._load(dataset, step, rows, None)
        with own:
            load = partial(self._load, dataset, step, rows, own)
            batch = own.run(dataset, partial(own.run, self._code, load))
        own.is_idle = not (own.of(dataset) or own.of(self._code) or wants_seeds(dataset))
        return batch

    def _load(self, dataset: Any, step: Step, rows: list[Any], own: OwnGenerators | None) -> Any:
        owns_some = own is not None and bool(own.of(dataset))
        salt = self._salt if owns_some else ()
        with self.seeded(step):
            if ((is_wanted := wants_seeds(dataset)) or self.seed_rows) and may_seed():
                lent = own if is_wanted or owns_some else None
                samples = read_rows(
                    dataset, rows, self._row_seeds(step, salt, seed_data_generators, lent)
                )
                seed_data_generators(self.batch_seed(step))
            elif owns_some and not reads_batches(dataset):
                samples = read_rows(dataset, rows, self._row_seeds(step, salt, lambda _: None, own))
            else:
                if own is not None and owns_some:
                    own.seed(dataset, derive_seed(self.batch_seed(step), "dataset", *salt))
                samples = read_rows(dataset, rows) if self.batched else [dataset[rows[0]]]
            if own is not None and own.of(self._code):
                own.seed(self._code, self.batch_seed(step))
            return self.build(samples, step)

    def _row_seeds(
        self, step: Step, salt: Salt, apply: Callable[[int], None], own: OwnGenerators | None
    ) -> RowSeeds:
        values = step.row_keys(derive_seed(self.key, "rows", *salt)).tolist()
        return RowSeeds(values, (step.epoch, step.place), apply, own)

    @property
    def _salt(self) -> Salt:
        """What keeps the generators of two datasets from drawing alike under one loader seed."""
        return self.dataset_size, *self.dataset_seeds

    def build(self, samples: list[Any], step: Step) -> Any:
        """Collate, cast and transform the samples. The caller has seeded the generators."""
        left = stages.enter(stages.COLLATE)
        if not self.batched:
            batch = (self.collate_fn or default_convert)(samples[0])
        else:
            batch = self.collate_fn(samples) if self.collate_fn else collate(samples, step.rows)
        batch = cast(batch, self.dtypes)
        if self.transform is not None:
            stages.enter(stages.TRANSFORM)
            batch = self.transform(batch, self._rng(step, None))
        stages.enter(left)
        return batch

    def finish(self, batch: Any, step: Step, device: torch.device | None = None) -> Any:
        """Transform a batch that was gathered from columns."""
        if self.transform is None:
            return batch
        left = stages.enter(stages.TRANSFORM)
        batch = self._transformed(self.transform, batch, step, device)
        stages.enter(left)
        return batch

    def _transformed(
        self, transform: Transform, batch: Any, step: Step, device: torch.device | None
    ) -> Any:
        if device is not None:  # A resident table's ragged columns are padded on the CPU.
            batch = upload(batch, device)
        work = partial(transform, batch, self._rng(step, device))
        with self.seeded(step):
            if (own := self._own_generators(step)) is None:
                return work()
            with own:
                own.seed(self._code, self.batch_seed(step))
                batch = own.run(self._code, work, repeatable=False)  # It may work in place.
            own.is_idle = not own.of(self._code)
            return batch

    def _own_generators(self, step: Step) -> OwnGenerators | None:
        is_idle = not self.seeds_own_generators or self._own.at(step.epoch, step.place).is_idle
        return None if is_idle or not may_seed() else self._own

    @cached_property
    def _own(self) -> OwnGenerators:
        return OwnGenerators()

    @cached_property
    def _code(self) -> tuple[Collate | None, Transform | None]:
        return self.collate_fn, self.transform

    def batch_seed(self, step: Step) -> int:
        return self._batch_seeds(step.epoch, step.place + step.skipped)

    @cached_property
    def _batch_seeds(self) -> Callable[[int, int], int]:
        return derive_seeds(self.key, "batch")

    def _rng(self, step: Step, device: torch.device | None) -> Rng:
        return Rng(self._rng_key, step, device)

    @cached_property
    def _rng_key(self) -> int:
        return derive_seed(self.key, "rng")


def collate(samples: list[Any], rows: Rows) -> Any:
    """Stack samples as torch's `default_collate` does, or say why they cannot be stacked."""
    try:
        return _stacked(samples)
    except _FAILURES as error:
        found = _mismatch(samples, rows.tolist(), "") if isinstance(samples, list) else None
        if found is None and isinstance(error, RuntimeError):  # Memory, most likely.
            raise DataError(f"torch failed to stack samples of one shape: {error}") from error
        raise DataError(
            f"The samples cannot be stacked into a batch: {found or error}. Pass a collate_fn "
            "that pads or lists them, or load from a Table, which pads ragged columns."
        ) from error


def _stacked(samples: Any) -> Any:
    """Stack the commonest samples directly, which wins back much of what seeding a batch costs."""
    kind = type(samples[0])
    if kind is tuple:
        return [_stacked(column) for column in zip(*samples, strict=True)]
    if kind is dict:
        return {key: _stacked([sample[key] for sample in samples]) for key in samples[0]}
    if kind is torch.Tensor and _stacks_plainly(samples):
        return torch.stack(samples)
    if kind is int and set(map(type, samples)) == {int}:
        return torch.from_numpy(np.array(samples, np.int64))
    return default_collate(samples)


def _stacks_plainly(tensors: Sequence[torch.Tensor]) -> bool:
    """In a worker, torch stacks into new shared memory, which a small batch would not travel in."""
    first = tensors[0]
    is_usual = default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn
    is_dense = first.layout is torch.strided and not first.is_nested
    return is_usual and is_dense and first.nbytes * len(tensors) <= INLINE_BYTES


def _mismatch(values: Sequence[Any], rows: Sequence[Any], path: str) -> str | None:
    """Describe the first place at which the samples differ in form."""
    forms: dict[str, list[Any]] = {}
    for row, value in zip(rows, values, strict=False):
        forms.setdefault(_form(value), []).append(row)
    if len(forms) > 1:
        shown = [f"{form} in {_rows(found)}" for form, found in list(forms.items())[:4]]
        return f"sample{path} has {'; '.join(shown)}{'; and others' if len(forms) > 4 else ''}"
    first = values[0]
    keys: Iterable[Any] = first if isinstance(first, Mapping) else ()
    if isinstance(first, list | tuple):
        keys = range(len(first))
    elif first is None:
        return f"sample{path} is None in {_rows(rows)}"
    inside = (_mismatch([value[key] for value in values], rows, f"{path}[{key!r}]") for key in keys)
    return next(filter(None, inside), None)


def _form(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"the shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"the keys {sorted(value, key=repr)}"
    if isinstance(value, list | tuple):
        return f"the length {len(value)}"
    return "a number" if isinstance(value, int | float) else f"a {type(value).__name__}"


def _rows(rows: Sequence[Any]) -> str:
    more = f" and {len(rows) - 3} more" if len(rows) > 3 else ""
    return f"{'rows' if len(rows) > 1 else 'row'} {', '.join(map(repr, rows[:3]))}{more}"


def parse_dtypes(given: Any) -> Dtypes:
    """Check the `dtypes` argument: one dtype for a whole batch, or one for each named column."""
    if isinstance(given, Mapping):
        return {key: _dtype(value) for key, value in given.items()}
    return None if given is None else _dtype(given)


def cast(batch: Any, dtypes: Dtypes) -> Any:
    """Cast a collated batch. The columns of a tuple or a list are named by their place."""
    if dtypes is None:
        return batch
    if isinstance(dtypes, torch.dtype):
        return map_leaves(batch, lambda v: v.to(dtypes) if isinstance(v, torch.Tensor) else v)
    if isinstance(batch, Mapping):
        columns = dict(batch)
    elif isinstance(batch, list | tuple):
        columns = dict(zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True))
    else:
        raise ArgumentError(
            f"dtypes names {', '.join(map(repr, dtypes))}, but a batch is a "
            f"{type(batch).__name__} without columns. Pass a single dtype."
        )
    for key, dtype in dtypes.items():
        if key not in columns:
            raise ArgumentError(
                f"dtypes names {key!r}, which is no column. {suggest(key, columns)}"
            )
        columns[key] = cast(columns[key], dtype)
    return like(batch, columns if isinstance(batch, Mapping) else list(columns.values()))


def _dtype(given: Any) -> torch.dtype:
    named = getattr(torch, given.removeprefix("torch."), None) if isinstance(given, str) else given
    if isinstance(named, torch.dtype):
        return named
    try:
        if named is not None:
            return torch.from_numpy(np.empty(0, named)).dtype
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"dtypes has {given!r}, which is no dtype. Use one like torch.float32.")
