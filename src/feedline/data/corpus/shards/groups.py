"""One process's access to row groups: mapping them, fetching them, and fetching them ahead."""

import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy.ma  # noqa: F401  NumPy would import it in a thread, which can hang a forked worker.

from feedline.data.corpus.base import Columns
from feedline.data.corpus.read_plan import Prefetch
from feedline.data.corpus.shards.catalog import Catalog
from feedline.data.corpus.shards.files import in_parallel
from feedline.data.corpus.shards.folder import CacheFolder, padded_size

_THREADS = 4
_PATIENCE = 120.0
"""The seconds after which a process that has claimed a group is taken to be suspended."""
_ROOM_INTERVAL = 0.02


class RowGroups:
    """The groups of a `catalog`, of which the last `capacity` stay mapped or in memory."""

    def __init__(self, catalog: Catalog, folder: CacheFolder, capacity: int) -> None:
        self.catalog, self.folder, self.capacity = catalog, folder, capacity
        self.sizes = padded_size(catalog.sizes, catalog.types)
        # Each group, and whether it is mapped. One for which the folder had no room is in memory.
        self._held: dict[int, tuple[Columns, bool]] = {}

    def read(self, groups: Sequence[int]) -> Iterator[Columns]:
        """Yield the columns of each group."""
        for start in range(0, len(groups), self.capacity):
            some = groups[start : start + self.capacity]
            found = {group: held for group in some if (held := self._held.pop(group, None))}
            if missing := [group for group in some if group not in found]:
                self._release(self.capacity - len(some))
                for group in missing:
                    if (columns := self.folder.get(group)) is not None:
                        found[group] = columns, True
                missing = [group for group in missing if group not in found]
                found.update(
                    zip(missing, in_parallel(self._obtain, missing, _THREADS), strict=True)
                )
            self._held.update(found)
            yield from (found[group][0] for group in some)

    def prefetch(self, group: int) -> bool:
        """Fetch the group unless another does. Return False if it has to wait for room."""
        with self.folder.claim(group, 0) as is_held:
            if is_held and not self.folder.has(group):
                if not self.folder.admits(group, self.sizes):
                    return False
                self.folder.put(group, self.catalog.fetch(group, False), is_awaited=False)
        return True

    def _obtain(self, group: int, patient: bool) -> tuple[Columns, bool]:
        with self.folder.claim(group, _PATIENCE):
            if (mapped := self.folder.get(group)) is None:
                self.folder.put(
                    group, columns := self.catalog.fetch(group, patient), is_awaited=True
                )
                if (mapped := self.folder.get(group)) is None:
                    return columns, False
            return mapped, True

    def _release(self, most: int) -> None:
        """Let go of the oldest groups, and of evicted ones, which take room while mapped."""
        held = list(self._held.items())
        for place, (group, (_, is_mapped)) in enumerate(held):
            if len(held) - place > most or (is_mapped and not self.folder.has(group)):
                self._held.pop(group, None)


class GroupPrefetcher:
    """Threads that fetch what one pass is about to read. They leave all errors to that read."""

    def __init__(self, groups: RowGroups) -> None:
        self._groups, stack = groups, ExitStack()
        self._publish = stack.enter_context(groups.folder.reader())
        # A pass that is left open ends at exit, before the interpreter takes its modules apart.
        self._leave = weakref.finalize(self, stack.close)
        self._pool = ThreadPoolExecutor(_THREADS, "feedline-shards")
        self._expected: tuple[Prefetch, bool] | None = None
        self._queue: deque[int] = deque()
        self._blocked_since: float | None = None

    def expect(self, prefetch: Prefetch, *, ahead: bool) -> None:
        if self._expected != (prefetch, ahead):
            self._expected = prefetch, ahead
            self._publish(prefetch)
        elif (since := self._blocked_since) is None or time.monotonic() < since + _ROOM_INTERVAL:
            return
        wanted = prefetch.groups[: prefetch.soon if ahead else prefetch.due].tolist()
        self._queue.clear()
        self._queue = deque(group for group in wanted if not self._groups.folder.has(group))
        self._blocked_since = None
        for _ in range(min(_THREADS, len(self._queue))):
            self._pool.submit(self._fetch_next, self._queue)

    def close(self) -> None:
        self._queue.clear()
        self._pool.shutdown(wait=False)
        self._leave()

    def _fetch_next(self, queue: deque[int]) -> None:
        """Each task submits the next, so that an exit waits only for fetches that have begun."""
        with suppress(Exception):
            if self._groups.prefetch(queue.popleft()):
                self._pool.submit(self._fetch_next, queue)
            else:
                self._blocked_since = time.monotonic()
