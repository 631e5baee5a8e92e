"""One process's access to cached blocks: mapping them, and making those that are missing."""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.common import stages
from feedline.data.corpus.base import Columns
from feedline.data.corpus.shards.files import in_parallel
from feedline.data.corpus.shards.folder import CacheFolder, FileVersion
from feedline.data.order.mixing import LANES
from feedline.data.order.permutation import Rows
from feedline.data.table.columns import Dense

PATIENCE = 120.0
"""The seconds after which a process that has claimed a block is taken to be suspended."""
THREADS = 4

_RELEASE_INTERVAL = 0.25


class Codec(NamedTuple):
    """How a kind of block becomes the columns of a file, and comes back from those."""

    encode: Callable[[Any], Columns]
    decode: Callable[[Columns], Any]


def _as_stream(table: pa.Table) -> Columns:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"arrow": Dense(np.frombuffer(sink.getvalue(), np.uint8))}


def _from_stream(columns: Any) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(columns["arrow"].values)).read_all()


COLUMNS = Codec(lambda columns: columns, lambda columns: columns)
ARROW = Codec(_as_stream, _from_stream)


class Held(NamedTuple):
    """A block, and the stamp of its file. One for which the folder had no room has no file."""

    block: Any
    stamp: FileVersion | None


class BlockCache:
    """The blocks that `make(number, patient)` gives, of which the last `capacity` stay mapped.

    `key` covers all that they depend on. `make` returns None for a block that does not exist. It
    runs in several threads only if it `is_thread_safe`.
    """

    def __init__(
        self,
        folder: CacheFolder,
        key: int,
        make: Callable[[int, bool], Any],
        codec: Codec,
        is_thread_safe: bool,
        capacity: int = LANES + 2,
    ) -> None:
        self.folder, self.key, self.capacity = folder, key, capacity
        self._make, self._codec, self.is_thread_safe = make, codec, is_thread_safe
        self._held: dict[int, Held] = {}
        self._released = 0.0

    def keys(self, blocks: Rows) -> Rows:
        """Return the blocks' keys in the folder."""
        return blocks ^ self.key

    def reserve(self, window: int) -> None:
        """Keep so many blocks mapped. A batch may span two such windows."""
        self.capacity = max(self.capacity, 2 * window + 2)

    def has(self, block: int) -> bool:
        return self.folder.stamp(block ^ self.key) is not None

    def read(self, blocks: Sequence[int]) -> Iterator[Any]:
        """Yield each block. Those that are missing are made together."""
        for start in range(0, len(blocks), self.capacity):
            some = blocks[start : start + self.capacity]
            found = {block: held for block in some if (held := self._take_held(block))}
            if missing := [block for block in some if block not in found]:
                self._release(self.capacity - len(some))
                found |= {block: held for block in missing if (held := self._mapped(block))}
                missing = [block for block in missing if block not in found]
                if self.is_thread_safe and len(missing) > 1:
                    made = in_parallel(stages.in_background(self._obtain), missing, THREADS)
                else:
                    made = (self._obtain(block, True) for block in missing)
                with stages.stage(stages.FOR_BLOCK):
                    found.update(zip(missing, made, strict=True))
            self._held.update(found)
            yield from (found[block].block for block in some)

    def get(self, block: int, patient: bool = True) -> Any:
        """Return one block, in any thread."""
        if (held := self._take_held(block)) is None:
            self._release(self.capacity - 1)
            held = self._mapped(block) or self._obtain(block, patient)
        if held.block is not None:
            self._held[block] = held
        return held.block

    def find(self, block: int) -> Any:
        """Return the block if it is stored, or else None."""
        held = self._mapped(block)
        return held and held.block

    def store(self, block: int, patient: bool = False) -> None:
        """Make and store the block, unless that is done or another process is doing it."""
        with self.folder.claim(block ^ self.key, 0) as is_held:
            if is_held and not self.has(block) and (made := self._make(block, patient)) is not None:
                self.folder.put(block ^ self.key, self._codec.encode(made), is_awaited=False)

    def _take_held(self, block: int) -> Held | None:
        """Return a held block, unless its file has changed.

        That includes a deleted or replaced file, which another process may have found damaged.
        """
        if (held := self._held.pop(block, None)) is None or held.stamp is None:
            return held
        return held if self.folder.stamp(block ^ self.key) == held.stamp else None

    def _mapped(self, block: int) -> Held | None:
        found = self.folder.get(block ^ self.key)
        return found and Held(self._codec.decode(found[0]), found[1])

    def _obtain(self, block: int, patient: bool) -> Held:
        with stages.stage(stages.FOR_BLOCK), self.folder.claim(block ^ self.key, PATIENCE):
            stages.enter(stages.FILES)
            if (held := self._mapped(block)) is not None:
                return held
            if (made := self._make(block, patient)) is None:
                return Held(None, None)
            self.folder.put(block ^ self.key, columns := self._codec.encode(made), is_awaited=True)
            # Arrow's allocator would keep nearly twice the bytes for the original.
            return self._mapped(block) or Held(self._codec.decode(deepcopy(columns)), None)

    def _release(self, most: int) -> None:
        """Let go of the oldest blocks, and of evicted ones, which take room while mapped."""
        held = list(self._held.copy().items())
        for block, _ in held[: max(len(held) - most, 0)]:
            self._held.pop(block, None)
        if time.monotonic() > self._released + _RELEASE_INTERVAL:
            self._released = time.monotonic()
            for block, (_, stamp) in held:
                if stamp is not None and not self.has(block):
                    self._held.pop(block, None)
