"""The keys of a dataset's rows, which change with anything that a row may depend on."""

import io
import operator
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from xxhash import xxh3_128_digest

from feedline.common.identity import Identity, identify_without
from feedline.common.named_files import find_named
from feedline.common.own_generators import find_generators
from feedline.common.reach import Reach
from feedline.data.cache.changes import Changes
from feedline.data.cache.entries import Parts, parts_of, written
from feedline.data.cache.files import RowFiles
from feedline.data.cache.folder import Folder
from feedline.data.cache.store import Store

# Readers that do not tell of their passes get new keys after this many times their cost.
_AFTER_A_REPEAT, _AFTER_HITS = 20, 200


class Keys:
    """A dataset's keys for one pass, and a quick test of whether they are out of date.

    If `resets`, the dataset's own generators are seeded for each row, so their state does not
    count.
    """

    def __init__(
        self,
        dataset: Any,
        store: Store,
        folder: Folder | None,
        changes: Changes,
        *,
        resets: bool,
    ) -> None:
        began = time.monotonic()
        self.resets, self._dataset, self._changes = resets, dataset, changes
        self.generators = find_generators(dataset) if resets else []
        parts, identity, digest = self._identify()
        self._digest = changes.aliases.get(digest, digest)
        self.entries: Callable[[Any], Any] = parts.entries or (lambda index: None)
        self.parts = [*parts.caches, *identity.objects]
        """The objects that the dataset is made of."""
        named = {**identity.named, **find_named(_open_files(dataset))}
        self.files = RowFiles(dataset, store, self._digest, named)
        generation = folder.generation() if folder else ""
        self._prefix = f"{self._digest} {self.files.version} {generation}"
        self._released = folder.released_prefix(dataset) if folder else None
        changes.watch()
        self._has_computed = False
        self._pid, self._seen = os.getpid(), set[str]()
        self._began, self._cost = began, time.monotonic() - began

    def key(self, name: str, entries: Any = None, seed: int | None = None) -> bytes:
        own = "" if entries is None else written(entries)
        return xxh3_128_digest(f"{self._prefix} {name} {seed} {own}".encode())

    def released_key(self, name: str, seed: int | None) -> bytes | None:
        """Return the row's key in a store of version 1, if its rows are still the dataset's."""
        if self._released is None or (self.generators and seed is not None):
            return None
        return xxh3_128_digest(f"{self._released} {name} {seed}".encode())

    def has_changed(self) -> bool:
        return self._pid != os.getpid() or self._changes.has_any()

    def may_begin_pass(self, names: list[str], length: int) -> bool:
        """Guess from the rows and the time, for a reader that does not tell of its passes.

        Rows may also repeat within a pass, and a pass may have none of the last one's. But new keys
        in the middle of computing would scatter the rows of a dataset that keeps a memo.
        """
        waited = time.monotonic() - self._began
        if self._seen.isdisjoint(names):
            is_due = not self._has_computed and waited > _AFTER_HITS * self._cost
        else:
            is_due = len(self._seen) >= length or waited > _AFTER_A_REPEAT * self._cost
        self._seen.update(names)
        return is_due

    def accept_changes(self) -> None:
        """Disregard what the dataset has changed in itself while it computed rows."""
        is_first, self._has_computed = not self._has_computed, True
        if self._changes.has_any():
            self._changes.accept()
            if is_first:  # It may have loaded a file, or made a generator.
                self.generators = find_generators(self._dataset) if self.resets else []
                self._changes.aliases[self._identify()[2]] = self._digest

    def _identify(self) -> tuple[Parts, Identity, str]:
        with self._changes.without_scratch():
            parts = parts_of(self._dataset)
            identity = identify_without(self.generators, dataset=parts.shared)
            return parts, identity, identity.digest_with(identity.mapped)


def name_of(index: Any) -> str | None:
    """Write an index in a way that all processes agree on, or return None if there is none."""
    if type(index) is int:
        return str(index)
    if isinstance(index, str | bytes):
        return ascii(index)
    if isinstance(index, tuple):
        names = [name_of(part) for part in index]
        return None if None in names else ascii(names)
    with suppress(TypeError):
        if not getattr(index, "ndim", 0):
            return str(operator.index(index))
    return None


def _open_files(dataset: Any) -> list[str]:
    """Return the names of the files that the dataset holds open for reading."""
    held = Reach([dataset], (io.FileIO, io.BufferedReader, io.TextIOWrapper)).found
    names = [getattr(file, "name", None) for file in held if not file.closed and file.readable()]
    return [name for name in names if isinstance(name, str)]
