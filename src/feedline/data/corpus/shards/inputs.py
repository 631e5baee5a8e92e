"""The files that a step names: noticing an edit between passes, and a copy on another machine.

A step's identity has the stamps of the files that it names, from when it was first asked. Not each
of those is an input: a step may write a log, or keep in memory what it has read once.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from xxhash import xxh3_128

from feedline.common.identity import digest_of
from feedline.common.reads import Reads, Stamp, stamp_of, unrecorded
from feedline.data.corpus.shards.ledger import Ledger
from feedline.data.corpus.steps.base import BlockStep
from feedline.data.order.counter import derive_seed

_MOST_FILES = 64
"""More are data rather than settings, and would take too long to check for each index."""
_MOST_HASHED_BYTES = 1 << 31


class _CountedReads(Reads):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def on_read(self, path: str) -> None:
        self.counts[path] += 1


@contextmanager
def noting_inputs(step: BlockStep) -> Iterator[None]:
    """Tell the machine's processes which of its named files the step reads again and again."""
    if not 0 < len(files := step.files()) <= _MOST_FILES:
        yield
        return
    with _CountedReads() as reads:
        yield
    for path in files.keys() - reads.written:
        if reads.counts[path] > 1:
            _ledger(step, path).put(0, 1)


def has_edited_input(step: BlockStep) -> bool:
    files = step.files()
    edited = (path for path, stamp in files.items() if stamp_of(path) != stamp)
    return len(files) <= _MOST_FILES and any(_ledger(step, path).get(0) for path in edited)


def shared_identity(step: BlockStep) -> str:
    """Return an identity in which files count by their content, since copies differ in time."""
    files = step.files()
    if len(files) > _MOST_FILES or sum(stamp.size for stamp in files.values()) > _MOST_HASHED_BYTES:
        return step.identity()
    return digest_of([step.identity_without_files(), *(_content(*file) for file in files.items())])


@lru_cache(maxsize=_MOST_FILES)
def _content(path: str, stamp: Stamp) -> str:
    with suppress(OSError), unrecorded(), Path(path).open("rb") as file:
        if stamp_of(path) == stamp:
            return hashlib.file_digest(file, xxh3_128).hexdigest()
    return str(stamp)


def _ledger(step: BlockStep, path: str) -> Ledger:
    return Ledger(derive_seed("input", step.identity(), path))
