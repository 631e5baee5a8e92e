"""Counting the seconds that the work for a loader spends in each stage, wherever it runs.

A thread that works for a loader has a `Stopwatch`, which is in one stage at a time. Code that
belongs to another stage says so with `enter` or `stage`. In any other thread those do nothing.
"""

import marshal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

ROWS, SAMPLER, FILES = "rows", "sampler", "files"
"""Reading a dataset's rows, running its sampler, and fetching and decoding a corpus's blocks."""
STEPS, UNCACHED = "steps", "uncached"
"""A corpus's cached steps, and the functions of `map(..., cache=False)`."""
COLLATE, TRANSFORM, TRANSFER = "collate", "transform", "transfer"
FOR_WORKERS, FOR_BLOCK, FOR_STEPS = "for workers", "for a block", "for steps"
"""Waiting for the loader's workers, for a block that another makes, and for a step's process."""

STAGES = {
    ROWS: "fetch",
    SAMPLER: "fetch",
    FILES: "fetch",
    STEPS: "process",
    UNCACHED: "process",
    COLLATE: "collate",
    TRANSFORM: "transform",
    TRANSFER: "transfer",
}
"""The name under which `Loader.stats` reports each kind of work."""

_NO_SECONDS = dict.fromkeys([*STAGES, FOR_WORKERS, FOR_BLOCK, FOR_STEPS], 0.0)
_REMEMBERED_BLOCKS = 1 << 16


class Account:
    """All work for one loader: the seconds of the `loop`, the `workers` and the `background`.

    `made` counts the blocks that were fetched or processed, and `remade` those of them that had
    been made before. `batches` are the workers', and `cpu` is the time of other processes.
    `squares` sums the squares of the batches' seconds. Of the loop's wait for workers, `handover`
    is the part in which the batch was already made, `first_batches` went to making the first batch
    of each of their passes, and `turnover` to ending and beginning those.
    """

    def __init__(self) -> None:
        self.loop, self.workers = _NO_SECONDS.copy(), _NO_SECONDS.copy()
        self.background = _NO_SECONDS.copy()
        self.fetched = self.made = self.remade = self.batches = 0
        self.cpu = self.squares = self.handover = self.first_batches = self.turnover = 0.0
        self.waited_before = 0.0
        """The loop's wait for workers up to their last batch."""
        self.blocks: set[int] = set()

    def add_block(self, key: int) -> None:
        self.made += 1
        self.remade += key in self.blocks
        if len(self.blocks) >= _REMEMBERED_BLOCKS:
            self.blocks.clear()
        self.blocks.add(key)


class Stopwatch:
    """One thread's share of an `account`. It adds to the `seconds` of its `stage`."""

    __slots__ = ("account", "seconds", "since", "stage")

    def __init__(self, account: Account, seconds: dict[str, float], stage: str = ROWS) -> None:
        self.account, self.seconds, self.stage, self.since = account, seconds, stage, perf_counter()


class _Thread(threading.local):
    stopwatch: Stopwatch | None = None
    cpu = 0.0


thread = _Thread()


def enter(name: str) -> str:
    """Count this thread's time as the stage `name` from now on. Return the stage that it left."""
    if (watch := thread.stopwatch) is None:
        return name
    now, left = perf_counter(), watch.stage
    watch.seconds[left] += now - watch.since
    watch.stage, watch.since = name, now
    return left


@contextmanager
def stage(name: str) -> Iterator[None]:
    left = enter(name)
    try:
        yield
    finally:
        enter(left)


def in_stage(name: str, items: Iterable[T]) -> Iterator[T]:
    """Yield the items, and count the time that each takes as the stage `name`."""
    left = enter(name)
    for item in items:
        enter(left)
        yield item
        left = enter(name)
    enter(left)


def note_fetched(size: int) -> None:
    if (watch := thread.stopwatch) is not None:
        watch.account.fetched += size


def note_block(key: int) -> None:
    """Count a block that was just fetched or processed."""
    if (watch := thread.stopwatch) is not None:
        watch.account.add_block(key)


def in_background(function: Callable[P, T]) -> Callable[P, T]:
    """Return a function for other threads, whose work counts for this thread's loader."""
    if (watch := thread.stopwatch) is None:
        return function
    account = watch.account

    def counted(*arguments: P.args, **options: P.kwargs) -> T:
        outer, thread.stopwatch = thread.stopwatch, Stopwatch(account, account.background, FILES)
        try:
            return function(*arguments, **options)
        finally:
            enter(FILES)
            thread.stopwatch = outer

    return counted


def begin_work(name: str = ROWS) -> None:
    """Begin a piece of work for another process."""
    account = Account()
    thread.stopwatch = Stopwatch(account, account.loop, name)


def end_work() -> bytes:
    """Return what has been done since `begin_work`, for the other process's `add_work`."""
    enter(ROWS)
    own, thread.stopwatch = thread.stopwatch.account if thread.stopwatch else Account(), None
    before, thread.cpu = thread.cpu, process_time()
    seconds = {name: value for name, value in own.loop.items() if value}
    cpu = max(thread.cpu - before, 0.0)  # A forked process begins at 0.
    return marshal.dumps((seconds, own.fetched, own.blocks, cpu, perf_counter()))


def add_work(work: bytes, *, of_worker: bool, is_first: bool = False) -> None:
    """Count the result of a worker's or a background process's `end_work`."""
    if (watch := thread.stopwatch) is None:
        return
    account, (seconds, fetched, blocks, cpu, ended) = watch.account, marshal.loads(work)
    for name, value in seconds.items():
        (account.workers if of_worker else account.background)[name] += value
    for key in blocks:
        account.add_block(key)
    account.fetched += fetched
    account.cpu += cpu
    if of_worker:  # All processes of a machine have the same clock.
        before, account.waited_before = account.waited_before, account.loop[FOR_WORKERS]
        waited, worked = account.waited_before - before, sum(seconds.values())
        account.handover += min(max(watch.since - ended, 0.0), waited)
        account.first_batches += is_first * min(worked, waited)
        account.turnover += is_first * max(waited - worked, 0.0)
        account.squares += worked * worked
        account.batches += 1
