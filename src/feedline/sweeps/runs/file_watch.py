"""Following the data files while a sweep runs: what its trials use, and what changes meanwhile."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Self

from feedline.common.named_files import suffix_of
from feedline.common.reads import Stamp, stamp_of
from feedline.sweeps.events import FileUse
from feedline.sweeps.runs import file_digests as digests
from feedline.sweeps.runs.data_files import DataFiles, at_most_ten, entries_of, shown
from feedline.sweeps.runs.file_record import KnownFile

_FILES_IN_A_POLL, _SHARE_OF_TIME_TO_POLL = 64, 0.01


class FileWatch:
    """A sweep enters this once it may run, and asks for `changes` before it keeps a result."""

    def __init__(self, files: DataFiles) -> None:
        self._files, self._record = files, files.record
        self._kinds = {_kind_of(path) for path in files.record.files if not path.isdigit()}
        """The folders and suffixes of the data. A new file of such a kind is no output."""
        self._suspects: dict[str, Any] = {}
        self._hasher, self._next_poll = digests.Hasher(), 0.0
        self._to_poll: Iterator[str] = iter(())

    def __enter__(self) -> Self:
        """Store the record, and begin to hash the files whose content it lacks."""
        for key, known in self._record.files.items():
            if known.content is None:
                self._hasher.add(key, known.stamp, self._files.members(key), self._files.stamps)
        self._save()
        self._record.discard_if_empty(self._files.folder)
        return self

    def changes(self, uses: Iterable[FileUse] = ()) -> list[str]:
        """Take in what trials have done with files, and name those that have changed meanwhile."""
        for kind, path, detail in sorted(uses, key=lambda use: use[0] != "wrote"):
            if kind == "wrote":
                self._files.add_output(path)
            elif kind == "may write":
                self._files.writable.add(path)
            elif self._files.is_output(path) or path in self._files.covered:
                continue
            elif kind == "read":
                self._add_read(path, Stamp(*detail))
            elif path in self._record.folders:
                self._suspects[path] = detail
            elif os.path.isdir(path):  # noqa: PTH112
                self._record.set("folders", path, detail)
        self._poll()
        if not self._suspects:
            self._save()
            return []
        changes = {path: self._judge(path, seen) for path, seen in list(self._suspects.items())}
        self._suspects = {path: seen for path, seen in self._suspects.items() if changes[path]}
        self._save()
        return at_most_ten(list(chain.from_iterable(changes.values())))

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        """Give the hashing a moment, and note what the trials have left behind."""
        self._hasher.close(waits=error is None)
        if error is not None:
            return
        folders = self._record.folders
        for path in [*folders, *filter(self._files.stamps.get, self._files.writable)]:
            self._judge(path, entries_of(path) if path in folders else None)
        self._save()

    def _save(self) -> None:
        for key, stamp, content in self._hasher.take():
            if (known := self._record.files.get(key)) and known.stamp == stamp:
                self._record.set("files", key, KnownFile(*stamp, content))
        self._record.save(self._files.folder)

    def _add_read(self, path: str, read: Stamp) -> None:
        if (former := self._record.former.get(path)) and path not in self._files.stamps:
            self._record.set("former", path, None)
            self._record.set("files", path, former)
            self._files.stamps[path] = former.stamp
        if path in self._files.stamps:
            if read != self._files.stamps[path]:
                self._suspects[path] = read
        elif self._is_recent(read) and _kind_of(path) not in self._kinds:
            self._files.add_output(path)  # Compiled code or another program has made it.
        elif self._is_recent(read) and self._is_unlisted(path):
            folder = path.rpartition("/")[0]
            self._suspects[folder] = entries_of(folder)
        elif now := stamp_of(path):  # Otherwise only the worker's machine has it.
            self._files.stamps[path] = stamp = read if self._is_recent(now) else now
            self._kinds.add(_kind_of(path))
            if self._is_recent(read):
                self._files.writable.add(path)
            self._files.note(path, None)
            self._hasher.add(path, stamp, [path], self._files.stamps)
            if stamp != now:
                self._suspects[path] = read

    def _is_unlisted(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name not in self._record.folders.get(folder, [name])

    def _is_recent(self, stamp: Stamp) -> bool:
        return self._files.began <= stamp.mtime_ns <= time.time_ns() + 60 * 10**9

    def _poll(self) -> None:
        """Look at a few files in turn, since compiled code may read those that a dataset names."""
        began, count = time.monotonic(), len(self._files.stamps)
        if not count or (count > _FILES_IN_A_POLL and began < self._next_poll):
            return
        paths = list(islice(self._to_poll, _FILES_IN_A_POLL))
        if not paths or count <= _FILES_IN_A_POLL:
            self._to_poll = iter(list(self._files.stamps))
            paths = list(islice(self._to_poll, _FILES_IN_A_POLL))
        for path in paths:
            if stamp_of(path) != self._files.stamps.get(path):
                self._suspects.setdefault(path, None)
        self._next_poll = began + (time.monotonic() - began) / _SHARE_OF_TIME_TO_POLL

    def _judge(self, path: str, seen: Any) -> list[str]:
        """Name what has changed of a file or a folder. `seen` is how a trial has found it."""
        if path in self._record.folders and not self._files.is_output(path):
            return self._in_running_listing(path, seen)
        before, now = self._files.stamps.get(path), stamp_of(path)
        if before is None or now is None or self._files.is_output(path):
            return []  # A trial that needs a missing file fails by itself.
        if now == before:  # The worker's machine has a copy of its own.
            return [f"the file {shown(path)} (edited)"] * bool(seen and seen.size != now.size)
        if path in self._files.writable:
            self._files.add_output(path)
            return []
        key = self._files.key(path)
        known, members = self._record.files[key], self._files.members(key)
        may_be_same = now.size == before.size and known.content is not None
        if not may_be_same or known.content != digests.content_of(members):
            self._record.set("changed_midway", path, True)
            return [f"the file {shown(path)} (edited)"]
        self._files.stamps[path] = now
        self._files.note(key, known.content)
        return []

    def _in_running_listing(self, folder: str, now: Sequence[str]) -> list[str]:
        before = self._record.folders[folder]
        if not now or set(before) == set(now):
            return []
        if not any(path.startswith(f"{folder}/") for path in self._files.stamps):
            for name in set(before) ^ set(now):  # Nothing in it is known as data.
                self._files.add_output(f"{folder}/{name}")
        return self._files.in_listing(folder, before, now)


def _kind_of(path: str) -> tuple[str, str]:
    return path.rpartition("/")[0], suffix_of(path)
