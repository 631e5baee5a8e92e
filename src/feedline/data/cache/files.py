"""The files that rows are made from, so that a changed file has its rows computed again.

A record ends with a trailer, which has the stamps of the files that its row read or asked about
through Python, or that its own entries name. They are compared at each hit, so the trailer is quick
to read: the working folder, the head of a chain, and each path and stamp, joined by zeros and
followed by the size.

A file that a row reads only the first time has been kept by the dataset, and any later row may
depend on it. Such files are stored once, in a chain of records whose head the trailer names.

Any other file that the dataset names may be read by compiled code, and so counts for all rows.
"""

import json
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from feedline.common.compiled_io import announce_compiled_io
from feedline.common.reads import (
    FOLDER,
    Reads,
    Stamp,
    absolute,
    data_path,
    reused,
    stamp_of,
    stamps_of,
    unrecorded,
)
from feedline.data.cache.stat_calls import StatCalls, StatUses
from feedline.data.cache.store import Store

T = TypeVar("T")
Stamps = dict[str, Stamp | None]
_OnOutput = Callable[[str], None]

_SIZE_BYTES, _FEW_TEXTS, _MOST_FOLDERS, _LONGEST_PATH = 4, 8, 16, 1024
_FILE_NAME = re.compile(r"(/.*|\S+)\.[a-zA-Z]\w{0,7}")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Unopened(Stamp):
    """The stamp of a file that a row has only asked about. Other rows may read it unseen."""


_ANY_FOLDER = _Unopened(FOLDER, -1)
"""The stamp of a folder that was not listed, so that only its existence counts."""


@dataclass
class _History:
    """What this process has learnt of a class of datasets, whose copies may share a memo."""

    kept: Stamps = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    """The paths in `kept`, each time that one was read."""
    links: set[str] = field(default_factory=set)
    """The links of inner caches' chains whose files are in `kept`."""
    patterns: set[tuple[str, ...]] = field(default_factory=set)
    """The lists of suffixes for which a row was seen to read all of its files each time."""

    def keep(self, files: Stamps) -> None:
        self.kept |= files
        self.added += files


_histories: defaultdict[str, _History] = defaultdict(_History)


class _ThisThread(threading.local):
    row: "_RowReads | None" = None


_thread = _ThisThread()
_running: list["_RowReads"] = []
"""The rows that any thread is computing."""


class _RowReads(Reads):
    """The reads of one row. A cache inside the dataset reports its own rows' files to it.

    `known` are stamps that have just been taken. The row may leave its reads to a pool of threads,
    so what another thread reads in the dataset's `folders` counts too.
    """

    def __init__(
        self,
        history: _History,
        known: Stamps,
        folders: tuple[str, ...],
        on_output: _OnOutput,
        stats: StatUses,
    ) -> None:
        super().__init__(all_threads=bool(folders))
        self.history, self._known, self._on_output = history, known, on_output
        self._folders, self._home, self._stats = folders, threading.get_ident(), stats

    def of(self, read: Callable[[], T]) -> tuple[T, Stamps]:
        """Return the row and its inputs."""
        _stat_calls.begin(self._stats.aliases)
        outer, _thread.row = _thread.row, self
        _running.append(self)
        try:
            with self:
                row = read()
        finally:
            _thread.row = outer
            _running.remove(self)
            _stat_calls.end()
        inputs = self.files.copy()
        for path in self.written:
            inputs.pop(path, None)
        return row, inputs

    def _is_own(self, path: str) -> bool:
        return _thread.row is self or (_thread.row is None and path.startswith(self._folders))

    def on_read(self, path: str) -> None:
        if self._is_own(path) and (path not in self.files or type(self.files[path]) is _Unopened):
            self.files[path] = self._known.get(path) or stamp_of(path)

    def on_list(self, path: str) -> None:
        self.on_read(path)
        if self._stats.asks_entries and self._is_own(path):
            with unrecorded(), suppress(OSError), os.scandir(path) as entries:
                for entry in entries:
                    self.on_stat(entry.path, follows_links=True)

    def on_stat(self, path: str, *, follows_links: bool) -> None:
        if path in self.files or not self._is_own(path):
            return
        stamp = self._known.get(path) or stamp_of(path)
        if stamp is None or stamp.size != FOLDER:
            self.files[path] = stamp and _Unopened(*stamp)
        elif follows_links:  # `realpath` asks about each folder on its way.
            self.files[path] = _ANY_FOLDER

    def on_write(self, path: str) -> None:
        if threading.get_ident() == self._home:
            super().on_write(path)
            self._on_output(path)


def _on_stat(name: Any, follows_links: bool) -> None:
    if path := data_path(name, sys._getframe(2)):
        for row in tuple(_running):
            row.on_stat(path, follows_links=follows_links)


_stat_calls = StatCalls(_on_stat)


def reading(
    dataset: Any,
    read: Callable[[], T],
    known: Stamps,
    folders: tuple[str, ...] = (),
    on_output: _OnOutput = lambda path: None,
    stats: StatUses | None = None,
) -> tuple[T, Stamps]:
    """Return a row and the files that it reads each time. Those that it keeps are remembered.

    A row whose files are of a new pattern is read twice, to tell the two apart.
    """
    history = _history_of(dataset)
    arguments = history, known, folders, on_output, stats or StatUses.of(dataset)
    row, files = _RowReads(*arguments).of(read)
    if not files or _pattern(files) in history.patterns:
        return row, files
    _, again = _RowReads(*arguments).of(read)
    history.keep({path: stamp for path, stamp in files.items() if path not in again})
    history.patterns.add(_pattern(again))
    return row, again | {path: files[path] for path in again if path in files}


class RowFiles:
    """The files of one dataset's rows in a store, for one pass.

    `named` are the files and folders that the rows' shared part names, and `digest` identifies that
    part. `version` changes with any file that counts for all rows.
    """

    def __init__(self, dataset: Any, store: Store, digest: str, named: Mapping[str, Stamp]) -> None:
        announce_compiled_io()
        self._dataset, self._store, self._digest = dataset, store, digest
        self._named = {path: stamp for path, stamp in named.items() if stamp.size != FOLDER}
        self._here = absolute(".")
        folders = [path for path, stamp in named.items() if stamp.size == FOLDER]
        self._folders = tuple(f"{path}/" for path in folders[:_MOST_FOLDERS])
        self._bases = [f"{self._here}/", *self._folders]
        self._marked: set[str] = set()
        self._valid_links = {"": True}
        self._history, self._head = _history_of(dataset), ""
        kept, self._chained = self._history.kept, len(self._history.added)
        now = stamps_of(list(kept))
        # This process may still hold their old content, so its rows are not those of a new one.
        pairs = zip(kept.items(), now, strict=True)
        outdated = {path: (old, new) for (path, old), new in pairs if not _still_holds(old, new)}
        self._extend_chain({path: stamp for path, stamp in kept.items() if path not in outdated})
        self.version = xxh3_128_hexdigest(_to_json([self._named_version(), outdated]).encode())

    def compute(self, read: Callable[[], T], texts: list[str]) -> tuple[T, bytes]:
        """Return a row and its trailer. `texts` are those of its entries."""
        named, missing = self._named_by(texts)
        row, files = reading(self._dataset, read, named, self._folders, self._mark, self._stats)
        for text in missing:  # The row may have asked whether it exists, as of an optional label.
            if not any(path.endswith(text) for path in files):
                named |= dict.fromkeys(map(absolute, self._paths_for(text)))
        for path, stamp in files.items():
            if path in self._named and type(stamp) is not _Unopened:
                self._mark(path)
        if new := self._history.added[self._chained :]:
            self._chained += len(new)
            self._extend_chain({path: self._history.kept[path] for path in new})
        return row, _trailer(self._here, self._head, files | named)

    @cached_property
    def _stats(self) -> StatUses:
        return StatUses.of(self._dataset)

    def is_current(self, record: bytearray) -> bool:
        """Tell whether no file of the record's has changed."""
        if not (fields := _fields_of(record)):
            return True
        return self._are_current(fields) and (not fields[1] or self._is_valid(fields[1]))

    def report(self, found: list[bytearray]) -> None:
        """If a cached dataset around this one is computing a row, give it the records' files."""
        if (outer := _thread.row) is None:
            return
        for fields in filter(None, map(_fields_of, found)):
            outer.files = _stamps_in(fields) | outer.files
            for link, kept in self._links(fields[1], outer.history.links):
                outer.history.links.add(link)
                outer.history.keep(_stamps_in(kept))

    def _are_current(self, fields: list[str]) -> bool:
        here = fields[0]
        for place in range(2, len(fields), 2):
            stamp, stored = stamp_of(path := fields[place]), fields[place + 1]
            if _written(stamp) != stored and not _still_holds(_stamp_from(stored), stamp):
                return False
            reused(path, stamp)
            # A relative path may lead elsewhere now.
            if here != self._here and _has_namesake(path, here, self._here):
                return False
        return True

    def _named_by(self, texts: list[str]) -> tuple[Stamps, list[str]]:
        """Return the files that the texts name, and the texts that seem to name a missing one."""
        files: Stamps = {}
        missing = []
        for text in texts:
            is_likely = len(texts) <= _FEW_TEXTS or ("." in text.strip(".") or "/" in text)
            if is_likely and 0 < len(text) <= _LONGEST_PATH:
                exists = False
                for path in self._paths_for(text):
                    if stamp := stamp_of(path):
                        exists = True
                        if stamp.size != FOLDER:
                            files[absolute(path)] = stamp
                if not exists and text.isprintable() and _FILE_NAME.fullmatch(text):
                    missing.append(text)
        return files, missing

    def _paths_for(self, text: str) -> list[str]:
        return [text] if text[0] == "/" else [base + text for base in self._bases]

    def _named_version(self) -> Any:
        """Compare the named files with those that the store first met, apart from rows' own."""
        key = self._key("named")
        if (record := self._store.get(key)) is None:
            first = {p: s for p, s in sorted(self._named.items()) if not self._is_marked(p)}
            record = bytearray(_to_json(first).encode())
            if first:
                self._store.put(key, record)
        first = {path: Stamp(*stamp) for path, stamp in json.loads(record).items()}
        changed = sorted({path for path, _ in first.items() ^ self._named.items()})
        unexplained = {p: self._named.get(p) for p in changed if not self._is_marked(p)}
        return xxh3_128_hexdigest(record), unexplained

    def _mark(self, path: str) -> None:
        """Record that a file is a row's own input or output, and so does not count for all."""
        if path not in self._marked:
            self._marked.add(path)
            if not self._is_marked(path):
                self._store.put(self._key("own", path), bytearray(1))

    def _is_marked(self, path: str) -> bool:
        return self._store.get(self._key("own", path)) is not None

    def _extend_chain(self, files: Stamps) -> None:
        if files:
            record = bytearray(_trailer(self._here, self._head, files))
            self._head = xxh3_128_hexdigest(record)
            if self._store.get(bytes.fromhex(self._head)) is None:
                self._store.put(bytes.fromhex(self._head), record)

    def _links(self, head: str, known: Container[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield the chain's links from `head` back, until one is known or lost."""
        while head and head not in known and (record := self._store.get(bytes.fromhex(head))):
            yield head, (fields := _fields_of(record))
            head = fields[1]

    def _is_valid(self, head: str) -> bool:
        """Tell whether the chain is whole up to `head`, and none of its files has changed."""
        valid = self._valid_links
        if head not in valid:
            for link, fields in reversed(list(self._links(head, valid))):
                valid[link] = valid.get(fields[1], False) and self._are_current(fields)
        return valid.get(head, False)

    def _key(self, *names: str) -> bytes:
        return xxh3_128_digest(ascii([self._digest, *names]).encode())


def without_files(record: bytearray) -> bytearray:
    """Add the trailer of a row that has no files."""
    return record + bytes(_SIZE_BYTES)


def _history_of(dataset: Any) -> _History:
    return _histories[f"{type(dataset).__module__}.{type(dataset).__name__}"]


def _pattern(files: Stamps) -> tuple[str, ...]:
    return tuple(sorted([path.rpartition("/")[2].partition(".")[2][-4:] for path in files]))


def _trailer(here: str, head: str, files: Stamps) -> bytes:
    if not (head or files):
        return bytes(_SIZE_BYTES)
    pairs = [f"{path}\0{_written(stamp)}" for path, stamp in files.items()]
    text = "\0".join([here, head, *pairs]).encode(errors="surrogateescape")
    return text + len(text).to_bytes(_SIZE_BYTES, "little")


def _fields_of(record: bytearray) -> list[str]:
    if not (size := int.from_bytes(record[-_SIZE_BYTES:], "little")):
        return []
    return record[-_SIZE_BYTES - size : -_SIZE_BYTES].decode("utf-8", "surrogateescape").split("\0")


def _written(stamp: Stamp | None) -> str:
    return f"{stamp[0]} {stamp[1]}" if stamp else ""


def _stamps_in(fields: list[str]) -> Stamps:
    return dict(zip(fields[2::2], map(_stamp_from, fields[3::2]), strict=True))


def _stamp_from(text: str) -> Stamp | None:
    return Stamp(*map(int, text.split())) if text else None


def _still_holds(stored: Stamp | None, now: Stamp | None) -> bool:
    return stored == now or (stored == _ANY_FOLDER and now is not None and now.size == FOLDER)


def _has_namesake(path: str, before: str, now: str) -> bool:
    """Tell whether the way from the folder `before` to a file leads from `now` to another."""
    folder, _, name = path.rpartition("/")
    moved = _moved_folder(folder, before, now)
    return moved != folder and stamp_of(f"{moved}/{name}") is not None


@lru_cache(maxsize=4096)
def _moved_folder(folder: str, before: str, now: str) -> str:
    return os.path.normpath(f"{now}/{os.path.relpath(folder or '/', before)}").rstrip("/")
