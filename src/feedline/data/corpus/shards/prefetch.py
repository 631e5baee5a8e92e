"""Making a pass's next blocks in the background: threads fetch, and forked processes run the steps.

A user's function never runs in a thread, where it would share the loop's generators and its core.
Whatever fails here is left to the read that needs the block, which then raises the error.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from feedline.common import stages
from feedline.data.corpus.read_plan import Prefetch
from feedline.data.corpus.shards.background import GATE, Background
from feedline.data.corpus.shards.blocks import THREADS
from feedline.data.corpus.shards.pipeline import Pipeline

_ROOM_INTERVAL = 0.02


class Prefetcher:
    """Makes the blocks that a pass is about to read, and calls `on_ready` for each in a thread."""

    def __init__(self, pipeline: Pipeline, on_ready: Callable[[int], None] | None = None) -> None:
        self._pipeline, self._cache, self._on_ready = pipeline, pipeline.cache, on_ready
        with ExitStack() as stack:
            self._publish = stack.enter_context(self._cache.folder.reader())
            self._background = Background.join(pipeline)
            stack.callback(self._background.leave)
            # A pass that is left open ends at exit, before the interpreter takes its modules apart.
            self._leave = weakref.finalize(self, stack.pop_all().close)
        self._expected: tuple[Prefetch, bool] | None = None
        self._wanted: set[int] = set()
        self._queue: deque[int] = deque()
        self._begun: set[int] = set()
        self._ready: set[int] = set()
        self._blocked_since: float | None = None

    @property
    def is_busy(self) -> bool:
        has_work = self._begun or (self._queue and self._blocked_since is None)
        return bool(has_work and self._leave.alive)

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
        self._wanted = set(wanted)
        self._ready = self._ready.intersection(wanted) - missing
        self._queue.clear()
        pending = self._wanted - self._ready if self._on_ready else missing
        self._queue = deque(b for b in wanted if b in pending and b not in self._begun)
        self._blocked_since = None
        threads = THREADS + self._background.cores if self._pipeline.steps else THREADS
        for _ in range(min(threads, len(self._queue))):
            self._background.repeat(stages.in_background(partial(self._make_next, self._queue)))

    def close(self) -> None:
        self._queue.clear()
        self._wanted = set()
        self._leave()

    def _make_next(self, queue: deque[int]) -> bool:
        """Make the queue's first block, and tell whether to continue."""
        with suppress(Exception):
            self._begun.add(block := queue.popleft())
            try:
                has_room = self._make(block)
            finally:
                self._begun.discard(block)
            if not has_room:
                self._blocked_since = time.monotonic()
            return has_room
        queue.clear()
        return False

    def _make(self, block: int) -> bool:
        """Make a block unless another process does. Return False if it has to wait for room."""
        pipeline, cache, blocks = self._pipeline, self._cache, np.array([block])
        if not cache.has(block):
            with GATE.inside():
                key, size = int(cache.keys(blocks)[0]), int(pipeline.sizes(blocks)[0])
                if not cache.folder.admits(key, size):
                    return False
                if not pipeline.steps:
                    cache.store(block)
                needs_steps = pipeline.steps and pipeline.fetch_input(block)
            if needs_steps:
                self._background.process(pipeline, block, self._is_wanted)
        if self._on_ready is not None:
            with GATE.inside():
                self._on_ready(block)
            self._ready.add(block)
        return True

    def _is_wanted(self, block: int) -> bool:
        return block in self._wanted and not self._cache.has(block)
