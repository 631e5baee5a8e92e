"""Making a pass's next blocks in the background: threads fetch, and forked processes run the steps.

The threads and the processes are shared by all corpora of a process, and end with the last pass.
A user's function never runs in a thread, where it would share the loop's generators and its core.
Whatever fails here is left to the read that needs the block, which then raises the error.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it in a thread, which can hang a forked worker.

from feedline.common.machine import usable_cpus
from feedline.data.corpus.read_plan import Prefetch
from feedline.data.corpus.shards.blocks import THREADS
from feedline.data.corpus.shards.pipeline import Pipeline

_MOST_PROCESSES = 32
_NICENESS = 5
_ROOM_INTERVAL = 0.02


class _Daemons(ForkContext):
    """A process that `multiprocessing` has started ends its daemons, and waits for other children.

    It does so before a pool can tell its processes to end, so it would wait for ever.
    """

    def Process(self, **arguments: Any) -> ForkProcess:  # type: ignore[override]
        return ForkProcess(**arguments, daemon=True)


class _Background:
    """The threads and processes of one process. A forked process has a copy of the `pipelines`."""

    _current: Callable[[], "_Background | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._pid, self._users = os.getpid(), 0
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        self.cores = min(-(-usable_cpus() // ranks), _MOST_PROCESSES)
        self.threads = ThreadPoolExecutor(THREADS + self.cores, "feedline-shards")
        self.pipelines: dict[int, Pipeline] = {}
        self._processes: ProcessPoolExecutor | None = None
        self._forked: dict[int, Pipeline] = {}

    @classmethod
    def join(cls) -> "_Background":
        current = cls._current()
        if current is None or current._pid != os.getpid() or not current._users:
            current = cls()
            cls._current = weakref.ref(current)
        current._users += 1
        return current

    def leave(self) -> None:
        self._users -= 1
        if not self._users and self._pid == os.getpid():
            self.threads.shutdown(wait=False, cancel_futures=True)
            if self._processes is not None:
                self._processes.shutdown(wait=False, cancel_futures=True)

    def fork_for(self, pipeline: Pipeline) -> None:
        """Start processes that know this pipeline, unless they run, or forking is not safe here."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if id(pipeline) in self._forked or not can_fork:
            return
        if self._processes is not None:
            self._processes.shutdown(wait=False)
        self._forked = dict(self.pipelines)
        arguments = self._forked, self._pid
        self._processes = ProcessPoolExecutor(self.cores, _Daemons(), _start_process, arguments)
        with suppress(OSError):  # All are forked at the first task, which is thus in this thread.
            self._processes.submit(int)

    def process(self, pipeline: Pipeline, block: int) -> None:
        if self._processes is not None and id(pipeline) in self._forked:
            self._processes.submit(_process, id(pipeline), block).result()


class Prefetcher:
    """Makes the blocks that a pass is about to read, and calls `on_ready` for each in a thread."""

    def __init__(self, pipeline: Pipeline, on_ready: Callable[[int], None] | None = None) -> None:
        self._pipeline, self._cache, self._on_ready = pipeline, pipeline.cache, on_ready
        self._background, stack = _Background.join(), ExitStack()
        stack.callback(self._background.leave)
        self._background.pipelines[id(pipeline)] = pipeline
        self._publish = stack.enter_context(self._cache.folder.reader())
        # A pass that is left open ends at exit, before the interpreter takes its modules apart.
        self._leave = weakref.finalize(self, stack.close)
        self._expected: tuple[Prefetch, bool] | None = None
        self._queue: deque[int] = deque()
        self._begun: set[int] = set()
        self._ready: set[int] = set()
        self._blocked_since: float | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._begun or (self._queue and self._blocked_since is None))

    def expect(self, prefetch: Prefetch, *, ahead: bool) -> None:
        """Protect the blocks from eviction. Make those that are due, and with `ahead` the next."""
        if self._expected != (prefetch, ahead):
            self._expected, blocks = (prefetch, ahead), prefetch.blocks
            self._publish(self._cache.keys(blocks), self._pipeline.sizes(blocks), prefetch.due)
        elif (since := self._blocked_since) is None or time.monotonic() < since + _ROOM_INTERVAL:
            return
        wanted = prefetch.blocks[: prefetch.soon if ahead else prefetch.due].tolist()
        missing = {block for block in wanted if not self._cache.has(block)}
        if missing and self._pipeline.steps:
            self._background.fork_for(self._pipeline)
        self._ready = self._ready.intersection(wanted) - missing
        self._queue.clear()
        pending = set(wanted) - self._ready if self._on_ready else missing
        self._queue = deque(b for b in wanted if b in pending and b not in self._begun)
        self._blocked_since = None
        threads = THREADS + self._background.cores if self._pipeline.steps else THREADS
        for _ in range(min(threads, len(self._queue))):
            self._background.threads.submit(self._make_next, self._queue)

    def close(self) -> None:
        self._queue.clear()
        self._leave()

    def _make_next(self, queue: deque[int]) -> None:
        """Each task submits the next, so that an exit waits only for blocks that have begun."""
        with suppress(Exception):
            self._begun.add(block := queue.popleft())
            try:
                has_room = self._make(block)
            finally:
                self._begun.discard(block)
            if has_room:
                self._background.threads.submit(self._make_next, queue)
            else:
                self._blocked_since = time.monotonic()
            return
        queue.clear()

    def _make(self, block: int) -> bool:
        """Make a block unless another process does. Return False if it has to wait for room."""
        pipeline, cache = self._pipeline, self._cache
        if not cache.has(block):
            blocks = np.array([block])
            if not cache.folder.admits(int(cache.keys(blocks)[0]), int(pipeline.sizes(blocks)[0])):
                return False
            if not pipeline.steps:
                cache.store(block)
            elif pipeline.fetch_input(block):
                self._background.process(pipeline, block)
        if self._on_ready is not None:
            self._on_ready(block)
            self._ready.add(block)
        return True


_inherited: dict[int, Pipeline] = {}


def _start_process(pipelines: dict[int, Pipeline], parent: int) -> None:
    _inherited.update(pipelines)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.nice(_NICENESS)
    # Each process has one core, and a thread pool that was started before the fork would hang.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _process(pipeline: int, block: int) -> None:
    with suppress(Exception):  # An error may not even pickle.
        _inherited[pipeline].cache.store(block)
