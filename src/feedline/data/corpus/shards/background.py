"""The threads that fetch blocks and the forked processes that run steps, for all passes.

They only save time, so nothing waits for them for long. That rules out the pools of
`concurrent.futures`, whose exit handlers wait for every task. The garbage collector may end a pass
in any thread and at any moment, so ending one takes no lock.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import NoReturn

import numpy.ma  # noqa: F401  NumPy would import it in a thread, which can hang a forked worker.

from feedline.common import stages
from feedline.common.generators import allow_seeding
from feedline.common.machine import local_ranks, usable_cpus
from feedline.data.corpus.shards.blocks import PATIENCE, THREADS
from feedline.data.corpus.shards.pipeline import Pipeline

_MOST_PROCESSES = 32
_NICENESS = 5
_SECONDS_AT_FORK, _SECONDS_AT_EXIT = 2.0, 10.0
"""A fork and an exit wait for a fetch until it has taken so long."""
_SHORT_SLEEP, _LONG_SLEEP = 0.002, 0.5


class _Gate:
    """Holds the threads back between two fetches.

    A forked process would inherit the locks that they hold, and an exit that finds one of them
    inside Arrow or torch may abort.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._inside: dict[int, float] = {}
        self._closers: set[int] = set()

    @contextmanager
    def inside(self) -> Iterator[None]:
        self._inside[me := threading.get_ident()] = time.monotonic()
        try:
            while self._closers:
                del self._inside[me]
                time.sleep(_SHORT_SLEEP)
                self._inside[me] = time.monotonic()
            yield
        finally:
            self._inside.pop(me, None)

    def close(self, seconds: float = _SECONDS_AT_FORK) -> None:
        self._closers.add(me := threading.get_ident())
        for thread, since in self._inside.copy().items():
            while thread != me and thread in self._inside and time.monotonic() < since + seconds:
                time.sleep(_SHORT_SLEEP)

    def open(self) -> None:
        self._closers.discard(threading.get_ident())


GATE = _Gate()
_children: set[int] = set()


class _StepProcess:
    """A copy of this process, which stores the blocks that it is sent."""

    def __init__(self, pipelines: dict[int, Pipeline]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        parent = os.getpid()
        _flush()
        with theirs:
            if not (pid := os.fork()):
                _serve(pipelines, theirs, self._connection, parent)
            _children.add(pid)
        self._pid = pid

    def make(self, pipeline: Pipeline, block: int, is_wanted: Callable[[int], bool]) -> bool:
        """Return False if the process has died, or is still at a block that was given up on."""
        deadline = time.monotonic() + PATIENCE
        with suppress(OSError, EOFError):
            self._connection.send((id(pipeline), block))
            while not self._connection.poll(_LONG_SLEEP):
                if time.monotonic() > deadline and not is_wanted(block):
                    return False
            stages.add_work(self._connection.recv(), of_worker=False)
            return True
        return False

    def end(self) -> None:
        _kill(self._pid)
        self._connection.close()


class _StepProcesses:
    """Up to `count` processes that know these `pipelines`. If one fails, all are closed."""

    def __init__(self, pipelines: dict[int, Pipeline], count: int) -> None:
        self.pipelines, self.is_closed = pipelines, False
        self._idle: SimpleQueue[_StepProcess | None] = SimpleQueue()
        with suppress(OSError):  # The machine allows no more processes.
            for _ in range(count):
                self._idle.put(_StepProcess(pipelines))
        if self._idle.empty():
            self._idle.put(None)

    def make(self, pipeline: Pipeline, block: int, is_wanted: Callable[[int], bool]) -> None:
        process = self._idle.get()
        try:
            is_due = not self.is_closed and is_wanted(block)
            if process and is_due and not process.make(pipeline, block, is_wanted):
                self.is_closed = True
        finally:
            self._idle.put(process)
            if self.is_closed:
                self.close()

    def close(self) -> None:
        """End the idle processes now, and the others after their blocks."""
        self.is_closed = True
        with suppress(Empty):
            while True:
                if process := self._idle.get_nowait():
                    process.end()
        self._idle.put(None)


class Background:
    """The threads and processes of one process, which end when its last pass leaves."""

    _current: Callable[[], "Background | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._pid, self._users, self._threads = os.getpid(), 0, 0
        self.cores = min(-(-usable_cpus() // local_ranks()), _MOST_PROCESSES)
        self._tasks: SimpleQueue[Callable[[], bool] | None] = SimpleQueue()
        self._pipelines = weakref.WeakValueDictionary[int, Pipeline]()
        self._processes: _StepProcesses | None = None

    @classmethod
    def join(cls, pipeline: Pipeline) -> "Background":
        current = cls._current()
        if current is None or current._pid != os.getpid() or not current._users:
            current = cls()
            cls._current = weakref.ref(current)
        current._users += 1
        current._pipelines[id(pipeline)] = pipeline
        return current

    def leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._tasks.put(None)

    def repeat(self, task: Callable[[], bool]) -> None:
        """Call `task` in a thread until it returns False. Tasks take turns."""
        self._tasks.put(task)
        if self._threads < THREADS + self.cores:
            self._threads += 1
            threading.Thread(target=self._work, name="feedline-shards", daemon=True).start()

    def fork_for(self, pipeline: Pipeline) -> None:
        """Start processes that know this pipeline, unless they run, or forking is not safe here."""
        if sys.platform != "linux" or multiprocessing.current_process().daemon:
            return
        if (old := self._processes) and id(pipeline) in old.pipelines and not old.is_closed:
            return
        self._processes = _StepProcesses(dict(self._pipelines), self.cores)
        if old:
            old.close()

    def process(self, pipeline: Pipeline, block: int, is_wanted: Callable[[int], bool]) -> None:
        """Have a process make the block, and wait for that."""
        if (processes := self._processes) and id(pipeline) in processes.pipelines:
            with stages.stage(stages.FOR_STEPS):
                processes.make(pipeline, block, is_wanted)

    def _work(self) -> None:
        while task := self._tasks.get():
            if task():
                self._tasks.put(task)
            del task  # It would keep its pass from being collected.
        self._tasks.put(None)
        if self._processes:
            self._processes.close()


def _serve(
    pipelines: dict[int, Pipeline], own: Connection, other: Connection, parent: int
) -> NoReturn:
    try:
        gc.freeze()  # The finalizers of the parent's garbage may need threads that are not here.
        other.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.nice(_NICENESS)
        allow_seeding()
        # Each process has one core, and a thread pool that was started before the fork would hang.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()
        while True:
            pipeline, block = own.recv()
            stages.begin_work(stages.FILES)
            with suppress(Exception):  # The read that needs the block raises the error.
                pipelines[pipeline].cache.store(block)
            _flush()
            own.send(stages.end_work())
    finally:
        os._exit(0)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_LONG_SLEEP)
    os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _kill(pid: int) -> None:
    with suppress(KeyError, OSError):
        _children.remove(pid)  # Once it has been waited for, another process may get its number.
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _at_exit() -> None:
    for pid in _children.copy():
        _kill(pid)
    GATE.close(_SECONDS_AT_EXIT)


atexit.register(_at_exit)
os.register_at_fork(before=GATE.close, after_in_parent=GATE.open, after_in_child=GATE.reset)
os.register_at_fork(after_in_child=_children.clear)
