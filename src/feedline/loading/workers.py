"""Loading in worker processes, on torch's own DataLoader."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from multiprocessing.context import BaseContext
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from feedline.errors import ArgumentError, suggest
from feedline.loading.devices import Feed
from feedline.loading.parcels import Parcel
from feedline.order.inputs import whole
from feedline.order.steps import Step

# A tuple pickles several times faster than a dataclass.
_fields_of = attrgetter(*(field.name for field in fields(Step)))


@dataclass(frozen=True)
class Workers:
    """The arguments that go to torch's DataLoader, with their meaning there."""

    num_workers: int = 0
    worker_init_fn: Callable[[int], None] | None = None
    timeout: float = 0
    multiprocessing_context: Any = None
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    pin_memory_device: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.timeout, Real) and self.timeout >= 0):
            raise ArgumentError(f"timeout must be 0 or more seconds, not {self.timeout!r}.")
        if (init := self.worker_init_fn) is not None and not callable(init):
            raise ArgumentError(f"worker_init_fn must be a function, not {init!r:.80}.")
        context, methods = self.multiprocessing_context, multiprocessing.get_all_start_methods()
        if not (context is None or isinstance(context, BaseContext) or context in methods):
            raise ArgumentError(
                f"multiprocessing_context={context!r:.80} is neither a context nor a start "
                f"method. {suggest(context, methods)}"
            )
        if self.prefetch_factor is not None:
            whole("prefetch_factor", self.prefetch_factor, 1)
        if whole("num_workers", self.num_workers, 0):
            return
        for name in ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers"):
            if value := getattr(self, name):
                raise ArgumentError(
                    f"{name}={value!r} needs workers, but num_workers=0. Set one or drop the other."
                )

    def loader(
        self, job: Dataset[Any], dataset: Any, seed: int, pin: bool, sampler: Any = None
    ) -> DataLoader[Any]:
        """A DataLoader that passes on whatever `job` gives, and shows `dataset` to user code."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        options["worker_init_fn"] = partial(_start_worker, dataset, self.worker_init_fn)
        # Without a generator of its own, each pass would draw from the caller's.
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(
            job,
            None,
            sampler=sampler,
            collate_fn=_same,
            pin_memory=pin,
            generator=generator,
            **options,
        )


def refuse_disorder(generator: Any, in_order: bool) -> None:
    """Two of DataLoader's arguments make an order that no saved position could describe."""
    if generator is not None:
        raise ArgumentError(
            "generator= is not supported, since the order must not depend on a generator's "
            "state. Pass seed= instead."
        )
    if not in_order:
        raise ArgumentError(
            "in_order=False would let the workers' speed decide the order. Leave it out, and "
            "raise prefetch_factor to ride out slow batches."
        )


class StepPool:
    """Workers that each load whole steps. They last for a pass, unless they are persistent."""

    def __init__(
        self, workers: Workers, load: Callable[[Step], Any], dataset: Any, seed: int, pin: bool
    ) -> None:
        self._orders = _Orders()
        self._loader = workers.loader(_Job(load), dataset, seed, pin, self._orders)

    def feed(self, steps: Iterator[Step]) -> Feed:
        sent: deque[Step] = deque()

        def send() -> Iterator[tuple[Any, ...]]:
            for step in steps:
                sent.append(step)
                yield _fields_of(step)

        self._orders.steps = send()
        for batch in one_pass(self._loader):
            yield sent.popleft(), batch


def one_pass(loader: DataLoader[Any]) -> Iterator[Any]:
    """End the workers with the pass. After an error, the traceback would keep them running."""
    batches: Any = iter(loader)
    try:
        yield from batches
    finally:
        if not loader.persistent_workers:
            batches._shutdown_workers()


class _Orders:
    """The sampler of a DataLoader that outlives a pass."""

    steps: Iterator[tuple[Any, ...]]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self.steps


class _Job(Dataset[Any]):
    def __init__(self, load: Callable[[Step], Any]) -> None:
        self._load = load

    def __getitem__(self, values: tuple[Any, ...]) -> Any:
        return Parcel(self._load(Step(*values)))


def _same(batch: Any) -> Any:
    return batch


def _start_worker(dataset: Any, init: Callable[[int], None] | None, worker: int) -> None:
    # User code reaches its dataset through `get_worker_info().dataset`, to open files or to shard.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if init is not None:
        init(worker)
