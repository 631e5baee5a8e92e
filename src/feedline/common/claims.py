"""Splitting work between processes, with locks that the system frees when their holder ends.

A claim only saves work, and no result depends on it. So a process waits for another's claim about
as long as the work should take, and then does the work itself: the holder may be suspended.
"""

import fcntl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Generic, Protocol, TypeVar, cast

T = TypeVar("T")

_FIRST_PATIENCE, _LEAST_PATIENCE = 1.0, 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2
_LONGEST_RUN = 0.03


class Work(Protocol[T]):
    """Results that any process can make, and then all can find. Each key is a hash."""

    keys: Sequence[bytes]

    def find(self, place: int) -> T | None: ...

    def make(self, places: list[int]) -> list[T]: ...


class Claims(Generic[T]):
    """Claims as locks on single bytes of an open file, whose content they do not touch.

    Such locks belong to a process, so a forked child inherits none, and threads share them.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._slowest: float | None = None
        self._made = 0
        self._is_alone = False
        self._holders: dict[bytes, object] = {}

    @contextmanager
    def hold(self, key: bytes, patience: float) -> Iterator[bool]:
        """Claim `key` against other threads too, and tell if that succeeded within `patience`."""
        me, deadline, pause = object(), time.monotonic() + patience, _FIRST_PAUSE

        def take() -> bool:
            is_mine = self._holders.setdefault(key, me) is me
            return is_mine and self._lock(key, fcntl.LOCK_EX | fcntl.LOCK_NB)

        try:
            while not (is_held := take()) and time.monotonic() < deadline:
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)
            yield is_held
        finally:
            if self._holders.get(key) is me:
                self._lock(key, fcntl.LOCK_UN)
                del self._holders[key]

    def obtain(self, work: Work[T], meanwhile: Callable[[], bool]) -> list[T]:
        """Return all results, leaving those that others have claimed for last.

        While it waits it calls `meanwhile`, which tells whether it had something useful to do.
        """
        results = [work.find(place) for place in range(len(work.keys))]
        if missing := [place for place, result in enumerate(results) if result is None]:
            run, self._made = self._run_length(len(missing)), 0
            made = self.attempt(work, missing, run)
            made |= self._wait(work, [place for place in missing if place not in made], meanwhile)
            self._is_alone = self._made == len(missing)
            for place, result in made.items():
                results[place] = result
        return cast(list[T], results)

    def attempt(self, work: Work[T], places: list[int], run: int = 1) -> dict[int, T]:
        """Find or make the results that no other process has claimed, `run` claims at a time."""
        results: dict[int, T] = {}
        rest = iter(places)
        while held := list(islice(self._claimed(work, rest), run)):
            try:
                # Another process may have finished one in the meantime.
                results |= {at: found for at in held if (found := work.find(at)) is not None}
                results |= self._make(work, [place for place in held if place not in results])
            finally:
                for place in held:
                    self._lock(work.keys[place], fcntl.LOCK_UN)
        return results

    def _run_length(self, missing: int) -> int:
        """Return how many claims to take at once: one, unless nobody helped the last time.

        Storing several results in a row is far cheaper, since making one empties the CPU's caches.
        But others would idle until such a run ends.
        """
        longest = int(_LONGEST_RUN / (self._slowest or 1)) if self._is_alone else 1
        return max(min(missing // 4, longest), 1)

    def _claimed(self, work: Work[T], places: Iterator[int]) -> Iterator[int]:
        return (at for at in places if self._lock(work.keys[at], fcntl.LOCK_EX | fcntl.LOCK_NB))

    def _lock(self, key: bytes, operation: int) -> bool:
        return self.lock(int.from_bytes(key[-8:]) >> 2, operation)

    def lock(self, byte: int, operation: int) -> bool:
        """Lock or unlock one byte, and tell whether that succeeded."""
        try:
            fcntl.lockf(self._descriptor, operation, 1, byte)
        except OSError as error:  # On a file system without locks, every claim succeeds.
            return not isinstance(error, BlockingIOError | PermissionError)
        return True

    def _wait(
        self, work: Work[T], places: list[int], meanwhile: Callable[[], bool]
    ) -> dict[int, T]:
        results: dict[int, T] = {}
        since, pause = time.monotonic(), _FIRST_PAUSE
        while places:
            slowest = self._slowest
            patience = _FIRST_PATIENCE if slowest is None else _LEAST_PATIENCE + 3 * slowest
            if arrived := self.attempt(work, places):
                results |= arrived
                places, since = [at for at in places if at not in arrived], time.monotonic()
            elif time.monotonic() - since > patience:
                for place in places:  # Others that have given up may be making them too.
                    found = work.find(place)
                    results |= self._make(work, [place]) if found is None else {place: found}
                break
            elif not meanwhile():
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)
        return results

    def _make(self, work: Work[T], places: list[int]) -> dict[int, T]:
        if not places:
            return {}
        began = time.monotonic()
        results = work.make(places)
        self._made += len(places)
        # An unusual time, such as that of a first import, is soon forgotten.
        each = (time.monotonic() - began) / len(places)
        self._slowest = max(each, 0.8 * (self._slowest or 0))
        return dict(zip(places, results, strict=True))
