"""The process's decoders of files that must be read in order, each kept where it stopped."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from feedline.data.corpus.shards.formats.base import Chunk

MOST = 256
"""Each decoder holds a few MiB, and no open file or connection."""


@dataclass(eq=False)
class Decoder:
    """The `chunks` of the file `key`, of which `position` were read. Its reads may be `patient`."""

    key: Hashable
    patient: bool = False
    position: int = 0
    chunks: Iterator[Chunk] = field(init=False)


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[Decoder] = []
        self._busy: set[Hashable] = set()
        self._drops = 0
        self._dropped: dict[Hashable, int] = {}

    def crowd(self, key: Hashable) -> int:
        """If the file's decoder had to give way, return about how many files are read in turn."""
        dropped = self._dropped.get(key)
        return 0 if dropped is None else MOST + self._drops - dropped

    def read(
        self, key: Hashable, number: int, patient: bool, start: Callable[[Decoder], Iterator[Chunk]]
    ) -> Chunk | None:
        """Return a file's chunk, or None past its end.

        The nearest decoder before the chunk continues, or else `start` makes one. Threads take
        turns at one file, since that is faster than decoding it again from its start.
        """
        with self._changed:
            self._changed.wait_for(lambda: key not in self._busy)
            self._busy.add(key)
            self._dropped.pop(key, None)
            before = [each for each in self._idle if each.key == key and each.position <= number]
            if decoder := max(before, key=lambda each: each.position, default=None):
                self._idle.remove(decoder)
        chunk = None
        try:
            if decoder is None:
                decoder = Decoder(key)
                decoder.chunks = start(decoder)
            decoder.patient = patient
            for candidate in decoder.chunks:
                decoder.position += 1
                if decoder.position > number:
                    chunk = candidate
                    break
            return chunk
        finally:
            with self._changed:
                if decoder and chunk:
                    self._idle.append(decoder)
                while len(self._idle) > MOST:
                    self._dropped[self._idle.pop(0).key] = self._drops
                    self._drops += 1
                self._busy.discard(key)
                self._changed.notify_all()


DECODERS = _Pool()
os.register_at_fork(after_in_child=DECODERS.forget)
