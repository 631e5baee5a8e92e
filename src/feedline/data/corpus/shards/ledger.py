"""Numbers that were found by reading a corpus, which the machine keeps for good."""

import os
from contextlib import suppress
from io import FileIO

from xxhash import xxh3_64_digest

from feedline.data.corpus.shards.folder import location

_RECORD, _RECORDS = 16, 4096
"""A record is a number and its checksum. A file has so many, and holes where none is known."""


class Ledger:
    """A number for each block, under a `key` that covers all that the numbers depend on.

    It only saves work. So what cannot be written is dropped, and what is damaged is unknown.
    """

    def __init__(self, key: int) -> None:
        self._folder, self._name = location() / "counts", f"{key:016x}"

    def get(self, block: int) -> int | None:
        with suppress(OSError), FileIO(self._file(block)) as file:
            return self._decoded(block, os.pread(file.fileno(), _RECORD, _offset(block)))
        return None

    def put(self, block: int, number: int) -> None:
        value = number.to_bytes(8, signed=True)
        with suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            descriptor = os.open(self._file(block), os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, value + self._checksum(block, value), _offset(block))
            finally:
                os.close(descriptor)

    def total(self) -> int:
        """Return the sum of all the numbers that are known."""
        total = 0
        for path in self._folder.glob(f"{self._name}-*"):
            content, first = path.read_bytes(), int(path.name.partition("-")[2]) * _RECORDS
            for block, start in enumerate(range(0, len(content), _RECORD), first):
                total += self._decoded(block, content[start : start + _RECORD]) or 0
        return total

    def _file(self, block: int) -> str:
        return f"{self._folder}/{self._name}-{block // _RECORDS}"  # A Path costs more than a read.

    def _decoded(self, block: int, record: bytes) -> int | None:
        is_sound = record[8:] == self._checksum(block, record[:8])
        return int.from_bytes(record[:8], signed=True) if is_sound else None

    def _checksum(self, block: int, value: bytes) -> bytes:
        return xxh3_64_digest(f"{self._name}-{block}".encode() + value)


def _offset(block: int) -> int:
    return block % _RECORDS * _RECORD
