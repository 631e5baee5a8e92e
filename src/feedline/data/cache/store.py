"""Records by key in two files, which any number of processes read and write without waiting.

`rows` holds the records, one appended after another. `index` holds the counters, and then a series
of hash tables, each four times as large as the last. A key is stored in the first table whose
bucket had room for it, so nothing ever moves, and a bucket with room ends a search. Unwritten parts
read as zeros. A slot has the key, and its record's offset, size and checksum.

A record is written before its slot, and checked whenever it is read. So a kill or damage can lose a
record, but never yields a wrong one. A writer claims a free slot before it fills it, and takes the
next if another has. The files are not mapped, since a mapping answers a full disk or a shortened
file with a bus error. Nothing is evicted: under shuffled epochs, the records that happen to be
there are as good as any.
"""

import errno
import fcntl
import os
import struct
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from feedline.common.claims import Claims
from feedline.data.sharing import files

FILES = ("index", "rows")

_COUNTER = struct.Struct("<QQ")  # Hits and misses.
_COUNTERS = 256
_SLOT = struct.Struct("<16sQQQ")
_NO_SLOT = bytes(_SLOT.size)
_BUCKET_BYTES = 16 * _SLOT.size
_BUCKETS = [64 * 4**table for table in range(12)]
_TABLES = [
    (_COUNTERS * _COUNTER.size + _BUCKET_BYTES * sum(_BUCKETS[:table]), buckets)
    for table, buckets in enumerate(_BUCKETS)
]
_PLAUSIBLE_BYTES = 1 << 24
_MOST_SPARED, _MOST_UNCHECKED, _BLOCK = 1 << 30, 1 << 20, 4096

_Found = tuple[int, bytes, int | None]
"""A bucket's place in the index, its content, and the place of a key's slot in that."""


class Store:
    """One process's access to a store. Keys are hashes of 16 bytes.

    A forked child must open its own, since the file's position tells where a record went.
    """

    def __init__(self, index: Path, rows: Path, limit: int | None) -> None:
        self.pid = os.getpid()
        self._index = self._open(index, os.O_RDWR)
        self._rows = self._open(rows, os.O_RDWR | os.O_APPEND)
        self._appending = threading.Lock()
        # Where the rows last ended, and how far they may grow before the room is measured again.
        self._end = self._sure_end = 0
        room = files.room(self._rows) + self.size()
        self._limit = room // 2 if limit is None else min(limit, room)
        self.claims: Claims[bytearray] = Claims(self._index)
        self.is_full = False
        """Whether this process's last record was not kept."""

    def get(self, key: bytes) -> bytearray | None:
        """Return a copy of the record, or None if it is missing or damaged."""
        try:
            _, bucket, at = self._search(key, _TABLES)
            if at is None:
                return None
            _, offset, size, checksum = _SLOT.unpack_from(bucket, at)
            if size > _PLAUSIBLE_BYTES and size > os.fstat(self._rows).st_size:
                return None
            record = bytearray(size)
            os.preadv(self._rows, [record], offset)
        except (OSError, OverflowError, struct.error):
            return None
        return record if _checksum(key, record) == checksum else None

    def put(self, key: bytes, record: bytearray) -> None:
        """Keep the record, if there is room for it."""
        try:
            self.is_full = not (self._has_room(len(record)) and self._write(key, record))
        except OSError:
            self.is_full = True

    def count(self, hits: int, misses: int) -> None:
        """Add to the machine's counts. Each thread has a counter that others seldom use."""
        place = threading.get_native_id() % _COUNTERS * _COUNTER.size
        with suppress(OSError, struct.error):
            earlier = _COUNTER.unpack(self._read(place, _COUNTER.size))
            os.pwrite(self._index, _COUNTER.pack(earlier[0] + hits, earlier[1] + misses), place)

    def counts(self) -> tuple[int, int]:
        counters = _COUNTER.iter_unpack(self._read(0, _COUNTERS * _COUNTER.size))
        hits, misses = map(sum, zip(*counters, strict=True))
        return hits, misses

    def size(self) -> int:
        return os.fstat(self._rows).st_size + 512 * os.fstat(self._index).st_blocks

    def _open(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, flags)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _read(self, place: int, size: int) -> bytes:
        return os.pread(self._index, size, place).ljust(size, b"\0")

    def _search(self, key: bytes, tables: Iterable[tuple[int, int]]) -> _Found:
        """Find the first bucket that has the key or room for it."""
        number = int.from_bytes(key[:8], "little")
        for start, buckets in tables:
            place = start + number % buckets * _BUCKET_BYTES
            bucket = os.pread(self._index, _BUCKET_BYTES, place)
            if (at := bucket.find(key)) >= 0 and at % _SLOT.size == 0:
                return place, bucket, at
            if len(bucket) < _BUCKET_BYTES or bucket.endswith(_NO_SLOT):
                return place, bucket, None
        raise OSError(errno.ENOSPC, "The store's index is full")

    def _has_room(self, size: int) -> bool:
        """Spare a tenth of the file system: Ray and torch crash when /dev/shm runs out."""
        self._sure_end -= _BLOCK  # The slot may need a new one.
        if self._end + size > self._sure_end:
            disk = os.fstatvfs(self._rows)
            spared = min(disk.f_blocks * disk.f_frsize // 10, _MOST_SPARED)
            room = min(self._limit - self.size(), disk.f_bavail * disk.f_frsize - spared)
            self._end = os.fstat(self._rows).st_size
            self._sure_end = self._end + min(room // 16, _MOST_UNCHECKED)
            return size + 2 * _BLOCK <= room  # So may the counters.
        return True

    def _write(self, key: bytes, record: bytearray) -> bool:
        with self._appending:
            if os.write(self._rows, record) < len(record):
                return False
            self._end = os.lseek(self._rows, 0, os.SEEK_CUR)
            offset = self._end - len(record)
            slot = _SLOT.pack(key, offset, len(record), _checksum(key, record))
            tables = iter(_TABLES)
            while True:  # Other writers may fill a bucket first.
                place, bucket, at = self._search(key, tables)
                if at is not None:
                    return os.pwrite(self._index, slot, place + at) == len(slot)
                used = -(-len(bucket.rstrip(b"\0")) // _SLOT.size)
                for free in range(place + used * _SLOT.size, place + _BUCKET_BYTES, _SLOT.size):
                    if self.claims.lock(free, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        try:
                            if self._read(free, len(slot)) == _NO_SLOT:
                                return os.pwrite(self._index, slot, free) == len(slot)
                        finally:
                            self.claims.lock(free, fcntl.LOCK_UN)


def _checksum(key: bytes, record: bytearray) -> int:
    """It depends on the key, so that a slot torn between two writers matches neither record."""
    return xxh3_64_intdigest(record, int.from_bytes(key[8:], "little"))
