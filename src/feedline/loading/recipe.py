"""Turning a step's rows into a batch with the user's code, under seeded generators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from feedline.errors import DataError
from feedline.loading.casting import Dtypes, cast
from feedline.loading.rng import Rng
from feedline.loading.seeding import borrowed_globals, seed_globals
from feedline.order import derive_seed
from feedline.order.steps import Step

Transform = Callable[[Any, Rng], Any]
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Recipe:
    """Everything but the rows that decides a batch, the same in this process and in a worker.

    `key` is the seed, mixed with the rank if the ranks have rows of their own.
    """

    key: int
    collate_fn: Collate | None
    dtypes: Dtypes
    transform: Transform | None
    seed_rows: bool

    def seeded(self, step: Step) -> AbstractContextManager[None]:
        return borrowed_globals(self.batch_seed(step))

    def load(self, dataset: Any, step: Step) -> Any:
        """The batch of a map-style dataset."""
        rows = step.rows.tolist()
        many = getattr(dataset, "__getitems__", None)
        with self.seeded(step):
            if not self.seed_rows:
                return self.build(many(rows) if many else [dataset[row] for row in rows], step)
            samples: list[Any] = []
            seeds = step.row_keys(derive_seed(self.key, "rows")).tolist()
            for row, seed in zip(rows, seeds, strict=True):
                seed_globals(seed)
                samples.extend(many([row]) if many else [dataset[row]])
            seed_globals(self.batch_seed(step))
            return self.build(samples, step)

    def build(self, samples: list[Any], step: Step) -> Any:
        """Collate, cast and transform. The caller has seeded the generators."""
        batch = self.collate_fn(samples) if self.collate_fn else _collate(samples, step)
        batch = cast(batch, self.dtypes)
        return batch if self.transform is None else self.transform(batch, self._rng(step, None))

    def finish(self, batch: Any, step: Step, device: torch.device | None = None) -> Any:
        """Transform a batch that was gathered from columns."""
        if self.transform is None:
            return batch
        with self.seeded(step):
            return self.transform(batch, self._rng(step, device))

    def batch_seed(self, step: Step) -> int:
        return derive_seed(self.key, "batch", step.epoch, step.place + step.skipped)

    def _rng(self, step: Step, device: torch.device | None) -> Rng:
        return Rng(derive_seed(self.key, "rng"), step, device)


def _collate(samples: list[Any], step: Step) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
        found = _misfit(samples, step.rows.tolist(), "") if isinstance(samples, list) else None
        raise DataError(
            f"The samples cannot be stacked into a batch: {found or error}. Pass a collate_fn "
            "that pads or lists them, or load from a Table, which pads ragged columns."
        ) from error


def _misfit(values: Sequence[Any], rows: Sequence[Any], path: str) -> str | None:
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
    inside = (_misfit([value[key] for value in values], rows, f"{path}[{key!r}]") for key in keys)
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
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(repr, rows[:3]))}{more}"
