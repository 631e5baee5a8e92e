"""Loading in worker processes, on torch's own DataLoader."""

import multiprocessing
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, fields
from functools import partial
from multiprocessing.context import BaseContext
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterDataPipe, get_worker_info, graph_settings

from feedline.common import stages
from feedline.common.generators import allow_seeding
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.pickling import ProcessPickler
from feedline.data.order.inputs import whole
from feedline.data.order.steps import Step
from feedline.errors import ArgumentError, suggest

NEED_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")

# A tuple pickles several times faster than a dataclass.
_fields_of = attrgetter(*(field.name for field in fields(Step)))
_SEEDED_EPOCHS = 1 << 20
INLINE_BYTES = 1 << 18
"""A tensor up to this size comes from a worker as bytes, and not in shared memory."""


class WorkerDataset(Dataset[Any]):
    """What torch's workers read. It holds all of the user's objects that they need.

    A spawned worker gets them in one pickle of ours, which also carries code that it cannot import.
    """

    user_dataset: Any
    user_init: Callable[[int], None] | None

    def __getstate__(self) -> bytes:
        return ProcessPickler.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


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
        for name in NEED_WORKERS:
            if value := getattr(self, name):
                raise ArgumentError(
                    f"{name}={value!r} needs workers, but num_workers=0. Set one or drop the other."
                )

    def loader(
        self, wrapper: WorkerDataset, dataset: Any, seed: int, pin: bool, sampler: Any = None
    ) -> DataLoader[Any]:
        """Make a DataLoader that passes on `wrapper`'s items, and shows `dataset` to user code."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        wrapper.user_dataset, wrapper.user_init = dataset, self.worker_init_fn
        options["worker_init_fn"] = _start_worker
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


class WorkerProcesses:
    """A DataLoader for each running pass. A later pass takes over idle persistent workers."""

    def __init__(
        self,
        workers: Workers,
        wrapper: WorkerDataset,
        dataset: Any,
        seed: int,
        pin: bool,
        sampler: Any = None,
    ) -> None:
        self._new = partial(workers.loader, wrapper, dataset, seed, pin, sampler)
        self._seed = seed
        self._idle: DataLoader[Any] | None = None

    def one_pass(self, *, fresh: bool = False, epoch: int | None = None) -> Iterator[Any]:
        """Yield a pass, then end its workers, which an error's traceback would keep running.

        With an `epoch`, the workers' seeds are those of that pass in a run from epoch 0.
        """
        loader = self._new() if self._idle is None or fresh else self._idle
        is_new, self._idle = loader is not self._idle, None
        if epoch is not None and not loader.persistent_workers:
            loader.generator.manual_seed(self._seed)
            # torch draws one such number for each pass.
            torch.empty(epoch % _SEEDED_EPOCHS, dtype=torch.int64).random_(
                generator=loader.generator
            )
        with stages.stage(stages.FOR_WORKERS):
            batches: Any = iter(loader)
        if loader.persistent_workers and is_new:
            # In a reference cycle, the queues would be finalised before torch tells the workers to
            # end, and it would wait 5 s for each. A finaliser's arguments are never garbage.
            weakref.finalize(batches, len, batches._index_queues)
        try:
            for number, (batch, work) in enumerate(stages.in_stage(stages.FOR_WORKERS, batches)):
                stages.add_work(work, of_worker=True, is_first=not number)
                yield batch
        finally:
            self._idle = loader
            if not loader.persistent_workers:
                batches._shutdown_workers()  # torch has no public way.


class StepPool:
    """Workers that each load whole steps. They last for a pass, unless they are persistent."""

    def __init__(
        self, workers: Workers, load: Callable[[Step], Any], dataset: Any, seed: int, pin: bool
    ) -> None:
        self._sampler = _StepSampler()
        self._pool = WorkerProcesses(workers, _StepDataset(load), dataset, seed, pin, self._sampler)

    def feed(self, steps: Iterator[Step]) -> BatchStream:
        sent: deque[Step] = deque()

        def send() -> Generator[Any, None, None]:
            for step in steps:
                sent.append(step)
                yield step if getattr(step, "request", None) else _fields_of(step)

        # The steps may refer to this pool, and in such a cycle persistent workers would live on.
        with closing(send()) as self._sampler.steps:
            for batch in self._pool.one_pass():
                yield sent.popleft(), batch


class _StepSampler:
    """The sampler of a DataLoader that outlives a pass."""

    steps: Iterator[tuple[Any, ...]]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self.steps


class _StepDataset(WorkerDataset):
    def __init__(self, load: Callable[[Step], Any]) -> None:
        self._load = load

    def __getitem__(self, values: Any) -> Any:
        stages.begin_work()
        step = values if isinstance(values, Step) else Step(*values)
        try:
            return WorkerBatch(self._load(step))
        except Exception as error:
            info: Any = get_worker_info()
            return WorkerBatch(FailedBatch.in_worker(info.id, error))


def _same(batch: Any) -> Any:
    return batch


def _start_worker(worker: int) -> None:
    info: Any = get_worker_info()
    dataset, init = info.dataset.user_dataset, info.dataset.user_init
    # User code reaches its dataset through `get_worker_info().dataset`, to open files or to shard.
    object.__setattr__(info, "dataset", dataset)
    allow_seeding()
    if isinstance(dataset, IterDataPipe):
        graph_settings.apply_sharding(dataset, info.num_workers, worker)
    if init is not None:
        init(worker)


class WorkerBatch:
    """A batch that is pickled at once, where torch reports a failure.

    It unpickles as the batch and the worker's account of making it.
    Small tensors travel as bytes, which is several times cheaper than torch's shared memory.
    """

    def __init__(self, batch: Any) -> None:
        stages.enter(stages.TRANSFER)
        self._parts = _BatchPickler.dumps(batch), stages.end_work()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, self._parts


def _received(pickled: bytes, work: bytes) -> tuple[Any, bytes]:
    left = stages.enter(stages.TRANSFER)
    batch = pickle.loads(pickled)
    stages.enter(left)
    return batch, work


class _BatchPickler(ProcessPickler):
    receiver_has_main = True

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return super().reducer_override(value)
        is_plain = value.layout == torch.strided and not vars(value)
        if not is_plain or value.is_nested or value.nbytes > INLINE_BYTES:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)
        except (TypeError, RuntimeError):  # NumPy lacks the dtype, or it has a gradient.
            return NotImplemented
