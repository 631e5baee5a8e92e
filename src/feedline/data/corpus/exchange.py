"""Telling the other ranks the counts of blocks, so that they need not process those too.

The exchange is only a shortcut. A rank that gets no answer counts the block itself.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

_BEAT = 0.5
"""A rank that is processing blocks says so at this interval, in seconds."""
_SILENCE, _LONGEST_WAIT = 5.0, 300.0
"""The seconds after which a rank stops waiting for a silent owner, and for any."""
_POSTED = 1 << 15
"""A rank keeps so many counts in the store."""


class Store(Protocol):
    rank: int

    def post(self, key: str, value: Any) -> None: ...

    def wait(self, keys: Iterable[str], timeout: float) -> dict[str, Any]: ...

    def remove(self, key: str) -> None: ...


class CountExchange:
    """One rank's side of the exchange, for all its corpora. Any thread may post."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._posted: deque[str] = deque()
        self._workers: list[Callable[[], bool]] = []
        self._heart: threading.Thread | None = None
        self._lock = threading.Lock()
        self._beats: dict[int, tuple[Any, float]] = {}
        """Each owner's last sign of life, and when this rank first saw it."""

    def post(self, corpus: int, block: int, count: int) -> None:
        self._store.post(key := f"counts/{corpus}/{block}", count)
        self._posted.append(key)
        if len(self._posted) > _POSTED:
            self._store.remove(self._posted.popleft())

    def wait(self, corpus: int, block: int, owner: int) -> int | None:
        """Return a block's count, or None if its `owner` shows no progress."""
        key, beat, began = f"counts/{corpus}/{block}", f"counts/busy/{owner}", time.monotonic()
        timeout = 0.0
        while key not in (found := self._store.wait([key], timeout)):
            sign, now = self._store.wait([beat], 0).get(beat), time.monotonic()
            if owner not in self._beats or self._beats[owner][0] != sign:
                self._beats[owner] = sign, now
            if now > min(self._beats[owner][1] + _SILENCE, began + _LONGEST_WAIT):
                return None
            timeout = _BEAT / 10
        self._beats.pop(owner, None)
        return int(found[key])

    @contextmanager
    def showing_progress(self, is_busy: Callable[[], bool]) -> Iterator[None]:
        """Tell the others to keep waiting, whenever `is_busy()` is true within this context."""
        with self._lock:
            self._workers.append(is_busy)
            if self._heart is None:
                self._heart = threading.Thread(target=self._beat, daemon=True)
                self._heart.start()
        try:
            yield
        finally:
            self._workers.remove(is_busy)

    def _beat(self) -> None:
        while True:
            with self._lock:
                if not (workers := list(self._workers)):
                    self._heart = None
                    return
            if any(is_busy() for is_busy in workers):
                self._store.post(f"counts/busy/{self._store.rank}", time.time())
            time.sleep(_BEAT)
