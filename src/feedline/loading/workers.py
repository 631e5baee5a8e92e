"""Loading in worker processes, on torch's own DataLoader."""

import io
import multiprocessing
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from feedline.errors import ArgumentError, suggest
from feedline.loading.devices import BatchStream
from feedline.order.inputs import whole
from feedline.order.steps import Step

# A tuple pickles several times faster than a dataclass.
_fields_of = attrgetter(*(field.name for field in fields(Step)))
_INLINE_BYTES = 1 << 18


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
        self, wrapper: Dataset[Any], dataset: Any, seed: int, pin: bool, sampler: Any = None
    ) -> DataLoader[Any]:
        """Make a DataLoader that passes on `wrapper`'s items, and shows `dataset` to user code."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        options["worker_init_fn"] = partial(_start_worker, dataset, self.worker_init_fn)
        # Without a generator of its own, each pass would draw from the caller's.
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(
            wrapper,
            None,
            sampler=sampler,
            collate_fn=_same,
            pin_memory=pin,
            generator=generator,
            **options,
        )


def require_reproducible(generator: Any, in_order: bool) -> None:
    """Refuse the two arguments of DataLoader whose order no saved position could describe."""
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
        self._sampler = _StepSampler()
        self._loader = workers.loader(_StepDataset(load), dataset, seed, pin, self._sampler)

    def feed(self, steps: Iterator[Step]) -> BatchStream:
        sent: deque[Step] = deque()

        def send() -> Iterator[tuple[Any, ...]]:
            for step in steps:
                sent.append(step)
                yield _fields_of(step)

        self._sampler.steps = send()
        for batch in one_pass(self._loader):
            yield sent.popleft(), batch


def one_pass(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield a pass, then end its workers, which the traceback of an error would keep running."""
    batches: Any = iter(loader)
    try:
        yield from batches
    finally:
        if not loader.persistent_workers:
            batches._shutdown_workers()  # torch has no public way.


class _StepSampler:
    """The sampler of a DataLoader that outlives a pass."""

    steps: Iterator[tuple[Any, ...]]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self.steps


class _StepDataset(Dataset[Any]):
    def __init__(self, load: Callable[[Step], Any]) -> None:
        self._load = load

    def __getitem__(self, values: tuple[Any, ...]) -> Any:
        return PickledBatch(self._load(Step(*values)))


def _same(batch: Any) -> Any:
    return batch


def _start_worker(dataset: Any, init: Callable[[int], None] | None, worker: int) -> None:
    # User code reaches its dataset through `get_worker_info().dataset`, to open files or to shard.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if init is not None:
        init(worker)


class PickledBatch:
    """A batch that is pickled at once, where torch reports a failure, and unpickles as itself.

    Small tensors travel as bytes, which is several times cheaper than torch's shared memory.
    """

    def __init__(self, batch: Any) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(batch)
        self._bytes = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not vars(value)
        if not is_plain or value.is_nested or value.nbytes > _INLINE_BYTES:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)
        except (TypeError, RuntimeError):  # NumPy lacks the dtype, or it has a gradient.
            return NotImplemented
