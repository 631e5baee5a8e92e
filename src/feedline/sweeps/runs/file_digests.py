"""The stamps and the content digests of groups of files, and hashing them beside a sweep."""

import threading
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import xxhash

from feedline.common.reads import Stamp, stamps_of, unrecorded

_GROUPS = 1024
_CHUNK_BYTES, _BYTES_FOR_OPENING = 1 << 20, 1 << 15
_BYTES_AT_ONCE = 1 << 27
"""So much is hashed before the sweep continues."""
_SECONDS_UNHURRIED, _SHARE_OF_TIME, _SECONDS_TO_FINISH = 10, 0.25, 2
_MOST_FILES_TO_FINISH = 50_000


def group_of(path: str) -> str:
    """Return the key of a file's group, which stays the same when its folder is moved."""
    return str(zlib.crc32(_names([path])[0]) % _GROUPS)


def grouped(files: Mapping[str, Stamp]) -> Iterator[tuple[str, list[str], Stamp]]:
    """Yield each group's key, paths and joint stamp. There may be millions of files."""
    if not files:
        return
    paths, names = np.array(list(files), object), np.array(_names(files), object)
    stamps = _as_array(files.values())
    keys = (np.fromiter(map(zlib.crc32, names), np.uint32) % _GROUPS).astype(np.uint16)
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield str(keys[group[0]]), paths[group].tolist(), _joint(names[group], stamps[group])


def joint_stamp(paths: Sequence[str], stamps: Sequence[Stamp | None]) -> Stamp | None:
    """Return a file's stamp. For several, return digests of their names and sizes, and times."""
    if len(paths) == 1:
        return stamps[0]
    return _joint(_names(paths), _as_array(stamps)) if paths and None not in stamps else None


def _joint(names: Iterable[bytes], stamps: np.ndarray) -> Stamp:
    if len(stamps) == 1:
        return Stamp(*stamps[0].tolist())
    sizes, times = b"/".join(names) + stamps[:, 0].tobytes(), stamps[:, 1].tobytes()
    return Stamp(xxhash.xxh3_64_intdigest(sizes), xxhash.xxh3_64_intdigest(times))


def _names(paths: Iterable[str]) -> list[bytes]:
    names = "/".join([path.rpartition("/")[2] for path in paths])
    return names.encode(errors="surrogatepass").split(b"/")


def _as_array(stamps: Iterable[Any]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(stamps), np.int64).reshape(-1, 2)


def cost_of(stamps: Iterable[Stamp]) -> int:
    return sum(stamp.size + _BYTES_FOR_OPENING for stamp in stamps)


def is_small(stamps: Iterable[Stamp]) -> bool:
    """Whether hashing these files takes no time worth saving."""
    return cost_of(islice(stamps, _BYTES_AT_ONCE // _BYTES_FOR_OPENING + 1)) <= _BYTES_AT_ONCE


def content_of(paths: Sequence[str], pause: "_Pace | None" = None) -> str | None:
    """Return the digest of the files' content, or None if one cannot be read."""
    digest = xxhash.xxh3_64()
    try:
        with unrecorded():
            for path in paths:
                with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                    while chunk := file.read(_CHUNK_BYTES):
                        digest.update(chunk)
                        if pause and pause.is_cancelled():
                            return None
    except OSError:
        return None
    return digest.hexdigest()


class _Pace:
    """Leaves most of the disk's time to the trials, once hashing turns out to be a long job."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._rested = time.monotonic() + _SECONDS_UNHURRIED

    def is_cancelled(self) -> bool:
        if (worked := time.monotonic() - self._rested) > 0.1:
            self.cancelled.wait(worked * (1 / _SHARE_OF_TIME - 1))
            self._rested = time.monotonic()
        return self.cancelled.is_set()


class Hasher:
    """Hashes the first files at once, and all others in a thread while the sweep runs."""

    def __init__(self) -> None:
        self._waiting = deque[tuple[str, Sequence[str], Stamp]]()
        self._done = deque[tuple[str, Stamp, str]]()
        self._budget, self._pace = _BYTES_AT_ONCE, _Pace()
        self._thread: threading.Thread | None = None

    def add(self, key: str, stamp: Stamp, paths: Sequence[str], own: Mapping[str, Stamp]) -> None:
        """Hash a group, unless it no longer has this stamp. `own` has the stamp of each file."""
        has_room = self._budget >= len(paths) * _BYTES_FOR_OPENING
        if has_room and (cost := cost_of(map(own.__getitem__, paths))) <= self._budget:
            self._budget -= cost
            self._hash(key, paths, stamp, None)
        else:
            self._waiting.append((key, paths, stamp))

    def take(self) -> list[tuple[str, Stamp, str]]:
        """Return the key, the stamp and the digest of each group that was hashed meanwhile."""
        if self._waiting and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, name="feedline-hash", daemon=True)
            self._thread.start()
        return [self._done.popleft() for _ in range(len(self._done))]

    def close(self, *, waits: bool) -> None:
        left = sum(len(paths) for _, paths, _ in self._waiting.copy())
        if self._thread and waits and left <= _MOST_FILES_TO_FINISH:
            self._thread.join(_SECONDS_TO_FINISH)
        self._pace.cancelled.set()
        if self._thread:
            self._thread.join(_SECONDS_TO_FINISH)
        self._waiting = deque()

    def _work(self) -> None:
        waiting = self._waiting
        while waiting and not self._pace.is_cancelled():
            self._hash(*waiting.popleft(), self._pace)

    def _hash(self, key: str, paths: Sequence[str], stamp: Stamp, pace: _Pace | None) -> None:
        content = content_of(paths, pace)
        if content is not None and joint_stamp(paths, stamps_of(paths)) == stamp:
            self._done.append((key, stamp, content))
