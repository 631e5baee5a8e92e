"""Whether the files that a run's results depend on are still the same, here or as a copy.

Those are the files that its datasets name, and what its trials read or list through Python. A file
is the same if it has its size and time, or else its content. The run's own outputs do not count.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Any, Self

import psutil

from feedline.common.identity import Summary
from feedline.common.moves import Moves, Whereabouts, anchors_in, moved_anchors
from feedline.common.reads import Stamp, absolute, collector_paused, stamp_of, stamps_of, unrecorded
from feedline.sweeps.events import FileUse
from feedline.sweeps.runs import file_digests as digests
from feedline.sweeps.runs.file_digests import joint_stamp, suffix_of
from feedline.sweeps.runs.file_record import FileRecord, Known
from feedline.sweeps.runs.folder import RunFolder

# A dataset that holds the script's settings names its outputs too. One of these counts once read.
_OF_OUTPUTS = {".ckpt", ".err", ".json", ".log", ".out", ".pt", ".pth", ".yaml"}
_FILES_IN_A_POLL, _SHARE_OF_TIME_TO_POLL = 64, 0.01


class DataFiles:
    """A sweep calls `compare` at its start, enters this once it may run, and asks for `changes`."""

    def __init__(self, folder: RunFolder, record: FileRecord) -> None:
        self._folder, self._record, self._began = folder, record, time.time_ns()
        self._root = absolute(str(folder.root))
        self._stamps: dict[str, Stamp] = {}
        """Each file's stamp from when it was last found to be the same."""
        self._groups: dict[str, list[str]] = {}
        self._trusts_times = True
        self._covered: set[str] = set()
        self._kinds: set[tuple[str, str]] = set()
        """The folders and suffixes of the data. A new file of such a kind is no output."""
        self._writable: set[str] = set()
        """The files that count as outputs once they change, such as a database."""
        self._suspects: dict[str, Any] = {}
        self._hasher, self._next_poll = digests.Hasher(), 0.0
        self._to_poll: Iterator[str] = iter(())

    @collector_paused()
    def compare(self, summary: Summary) -> tuple[list[str], Moves | None]:
        """Name what differs from the record, and take the files as they are now into it.

        If the summary's paths lead to a copy, also return how to turn them into the earlier ones.
        """
        stored, named, self._covered = self._record, summary.files, summary.covered
        self._record = record = FileRecord(former=stored.former, places=_places())
        record.times["compared"] = self._began
        record.anchors = {str(index): text for index, text in anchors_in(summary.texts).items()}
        anchors = {int(index): text for index, text in stored.anchors.items()}
        where = Whereabouts(moved_anchors(anchors, summary.texts), stored.places, record.places)
        for path in stored.outputs:
            record.outputs |= dict.fromkeys([path, *where.candidates(path)], True)
        if named or stored.files:
            logs = [path for path in _open_for_writing() if path in named or path in stored.files]
            record.outputs |= dict.fromkeys(logs, True)
        singles = {path: known for path, known in stored.files.items() if not path.isdigit()}
        # Where that is quick, a copy's content is compared even if it has the same times.
        stamps = chain(named.values(), (known.stamp for known in singles.values()))
        self._trusts_times = not digests.is_small(stamps)

        self._take_named(named, stored.grouped)
        places = list(map(where.find, singles))
        changes = [
            *(self._compare_groups(stored, where, summary.texts) if stored.grouped else ()),
            *self._compare_singles(singles, places, where, stored.changed_midway),
        ]
        self._kinds = {_kind_of(path) for path in record.files if not path.isdigit()}
        for old, names in stored.folders.items():
            now = _entries(path := where.find(old))
            changes += self._in_listing(path, names, now)
            record.folders[path] = now
        compared = chain(places, *(self._groups.values() if stored.grouped else ()))
        return _at_most_ten(sorted(set(changes))), where.way_back(compared)

    def _take_named(self, named: Mapping[str, Stamp], grouped: Mapping[str, bool]) -> None:
        record, many = self._record, self._inputs(named)
        counts = Counter(suffixes := list(map(suffix_of, many)))
        common = [suffix for suffix, count in counts.items() if count > digests.MANY_FILES]
        record.grouped = dict.fromkeys(grouped or common, True)
        self._stamps = many.copy()
        for path, suffix in zip(list(many), suffixes, strict=True):
            if suffix not in record.grouped:
                stamp = many.pop(path)
                if counts[suffix] == 1 and suffix in _OF_OUTPUTS:
                    del self._stamps[path]
                else:
                    record.set("files", path, Known(*stamp))
        for key, members, stamp in digests.grouped(many):
            self._groups[key] = members
            record.set("files", key, Known(*stamp))

    def _compare_groups(
        self, stored: FileRecord, where: Whereabouts, texts: Sequence[str]
    ) -> Iterator[str]:
        for key in {*self._groups, *filter(str.isdigit, stored.files)}:
            originals = where.originals(self._members(key))
            if why := self._why_not(stored.files.get(key), key, originals):
                yield self._in_group(key, why, stored.times["compared"], texts)

    def _compare_singles(
        self,
        singles: Mapping[str, Known],
        places: Sequence[str],
        where: Whereabouts,
        changed_midway: Collection[str],
    ) -> Iterator[str]:
        former = self._record.former
        for old, path, stamp in zip(singles, places, stamps_of(places), strict=True):
            if path != old and not where.is_certain(old):
                former[old] = singles[old]
            former.pop(path, None)
            if self._is_output(path):
                continue
            if stamp is None:
                yield f"the file {_shown(path)} (it is missing)"
                continue
            self._stamps[path] = stamp
            self._note(path, None)
            if why := self._why_not(singles[old], path, [old]):
                if old in changed_midway:  # If this is accepted, it must not stop the sweep again.
                    self._writable.add(path)
                yield f"the file {_shown(path)}{why}"

    def __enter__(self) -> Self:
        """Store the record, and begin to hash the files whose content it lacks."""
        for key, known in self._record.files.items():
            if known.content is None:
                self._hasher.add(key, known.stamp, self._members(key), self._stamps)
        self._save()
        self._record.discard_if_empty(self._folder)
        return self

    def changes(self, uses: Iterable[FileUse] = ()) -> list[str]:
        """Take in what trials have done with files, and name those that have changed meanwhile."""
        for kind, path, detail in sorted(uses, key=lambda use: use[0] != "wrote"):
            if kind == "wrote":
                self._add_output(path)
            elif kind == "may write":
                self._writable.add(path)
            elif self._is_output(path) or path in self._covered:
                continue
            elif kind == "read":
                self._add_read(path, Stamp(*detail))
            elif path in self._record.folders:
                self._suspects[path] = detail
            elif os.path.isdir(path):  # noqa: PTH112
                self._record.set("folders", path, detail)
        self._poll()
        changes = {path: self._judge(path, seen) for path, seen in list(self._suspects.items())}
        self._suspects = {path: seen for path, seen in self._suspects.items() if changes[path]}
        self._save()
        return _at_most_ten(list(chain.from_iterable(changes.values())))

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        """Give the hashing a moment, and note what the trials have left behind."""
        self._hasher.close(waits=error is None)
        if error is not None:
            return
        for path in [*self._record.folders, *self._writable.intersection(self._stamps)]:
            self._judge(path, _entries(path) if path in self._record.folders else None)
        self._save()

    def _save(self) -> None:
        for key, stamp, content in self._hasher.take():
            if (known := self._record.files.get(key)) and known.stamp == stamp:
                self._record.set("files", key, Known(*stamp, content))
        self._record.save(self._folder)

    def _members(self, key: str) -> Sequence[str]:
        return self._groups.get(key, []) if key.isdigit() else [key]

    def _key(self, path: str) -> str:
        return path if path in self._record.files else digests.group_of(path)

    def _note(self, key: str, content: str | None) -> None:
        """Record a file or a group with the stamps that it has in `_stamps`."""
        members = self._members(key)
        stamp = joint_stamp(members, [self._stamps[path] for path in members])
        self._record.set("files", key, stamp and Known(*stamp, content))

    def _why_not(self, known: Known | None, key: str, originals: Sequence[str]) -> str | None:
        """Say why a recorded file or group is not the `known` one, which was at `originals`."""
        members, now = self._members(key), self._record.files.get(key)
        if known is None or now is None or now.size != known.size:
            return " (edited)"
        expected = found = known.content
        is_checked = expected and not self._trusts_times and originals != members
        if now.stamp != known.stamp or is_checked:
            if expected is None and joint_stamp(originals, stamps_of(originals)) == known.stamp:
                expected = digests.content_of(originals)
            if expected is None:
                return " (it has another time, and the run had not hashed its content yet)"
            found = digests.content_of(members)
        self._record.set("files", key, now._replace(content=found))
        return None if found == expected else " (edited)"

    def _in_group(self, key: str, why: str, since: int, texts: Sequence[str]) -> str:
        """Find the likeliest cause of a group's change, since its files' names are not stored."""
        members = self._members(key)
        names = {path.rpartition("/")[2] for path in members}
        for text in texts:
            is_member = suffix_of(text) in self._record.grouped and digests.group_of(text) == key
            if is_member and text.rpartition("/")[2] not in names and not self._is_output(text):
                return f"the file {text} (it is missing)"
        newer = [path for path in members if self._stamps[path].mtime_ns >= since - 10**7]
        if len(newer) == 1 or len(members) == 1:
            return f"the file {_shown((newer or members)[0])}{why}"
        example = f", such as {_shown((newer or members)[0])}" if members else ""
        return f"one of the files that the dataset names{example}{why}"

    def _add_read(self, path: str, read: Stamp) -> None:
        if (former := self._record.former.get(path)) and path not in self._stamps:
            self._record.set("former", path, None)
            self._record.set("files", path, former)
            self._stamps[path] = former.stamp
        if path in self._stamps:
            if read != self._stamps[path]:
                self._suspects[path] = read
        elif self._is_recent(read) and _kind_of(path) not in self._kinds:
            self._add_output(path)  # Compiled code or another program has made it for the trial.
        elif self._is_recent(read) and self._is_unlisted(path):
            folder = path.rpartition("/")[0]
            self._suspects[folder] = _entries(folder)
        elif now := stamp_of(path):  # Otherwise only the worker's machine has it.
            self._stamps[path] = stamp = read if self._is_recent(now) else now
            self._kinds.add(_kind_of(path))
            if self._is_recent(read):
                self._writable.add(path)
            self._note(path, None)
            self._hasher.add(path, stamp, [path], self._stamps)
            if stamp != now:
                self._suspects[path] = read

    def _is_unlisted(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name not in self._record.folders.get(folder, [name])

    def _is_recent(self, stamp: Stamp) -> bool:
        return self._began <= stamp.mtime_ns <= time.time_ns() + 60 * 10**9

    def _add_output(self, path: str) -> None:
        if self._is_output(path):
            return
        self._record.set("outputs", path, True)
        if path in self._stamps:
            key = self._key(path)
            if key != path:
                self._groups[key] = [each for each in self._groups[key] if each != path]
                self._note(key, None)
            self._record.set("files", path, None)
            del self._stamps[path]

    def _is_output(self, path: str) -> bool:
        while path and path != self._root and path not in self._record.outputs:
            path = path.rpartition("/")[0]
        return bool(path)

    def _inputs(self, files: Mapping[str, Stamp]) -> dict[str, Stamp]:
        outputs, is_in_output, inputs = self._record.outputs, cache(self._is_output), dict(files)
        start = os.path.commonpath([self._root, *outputs])
        for path in [path for path in files if path.startswith(start)]:
            if path in outputs or is_in_output(path.rpartition("/")[0]):
                del inputs[path]
        return inputs

    def _poll(self) -> None:
        """Look at a few files in turn, since compiled code may read those that a dataset names."""
        began = time.monotonic()
        if len(self._stamps) > _FILES_IN_A_POLL and began < self._next_poll:
            return
        paths = list(islice(self._to_poll, _FILES_IN_A_POLL))
        if not paths or len(self._stamps) <= _FILES_IN_A_POLL:
            self._to_poll = iter(list(self._stamps))
            paths = list(islice(self._to_poll, _FILES_IN_A_POLL))
        for path in paths:
            if stamp_of(path) != self._stamps.get(path):
                self._suspects.setdefault(path, None)
        self._next_poll = began + (time.monotonic() - began) / _SHARE_OF_TIME_TO_POLL

    def _judge(self, path: str, seen: Any) -> list[str]:
        """Name what has changed of a file or a folder. `seen` is how a trial has found it."""
        if path in self._record.folders and not self._is_output(path):
            return self._in_running_listing(path, seen)
        before, now = self._stamps.get(path), stamp_of(path)
        if before is None or now is None or self._is_output(path):
            return []  # A trial that needs a missing file fails by itself.
        if now == before:  # The worker's machine has a copy of its own.
            return [f"the file {_shown(path)} (edited)"] * bool(seen and seen.size != now.size)
        if path in self._writable:
            self._add_output(path)
            return []
        known, members = self._record.files[key := self._key(path)], self._members(key)
        may_be_same = now.size == before.size and known.content is not None
        if not may_be_same or known.content != digests.content_of(members):
            self._record.set("changed_midway", path, True)
            return [f"the file {_shown(path)} (edited)"]
        self._stamps[path] = now
        self._note(key, known.content)
        return []

    def _in_running_listing(self, folder: str, now: Sequence[str]) -> list[str]:
        before = self._record.folders[folder]
        if not now or set(before) == set(now):
            return []
        if not any(path.startswith(f"{folder}/") for path in self._stamps):
            for name in set(before) ^ set(now):  # Nothing in it is known as data.
                self._add_output(f"{folder}/{name}")
        return self._in_listing(folder, before, now)

    def _in_listing(self, folder: str, before: Sequence[str], now: Sequence[str]) -> list[str]:
        """Name the entries that were added or removed, and may be data."""
        differing = [name for name in set(before) ^ set(now) if not name.startswith(".")]
        differing = [name for name in differing if not self._is_output(f"{folder}/{name}")]
        if not differing or self._is_output(folder):
            return []
        paths = [f"{folder}/{name}" for name in now]
        holds_more = f"{self._root}/".startswith(f"{folder}/") or folder == absolute(".")
        if holds_more or any(path in self._record.outputs for path in paths):
            # Beside code and outputs, only what is of a kind with the data counts.
            used = [p for p in paths if p in self._stamps or p in self._record.folders]
            kinds = set(map(suffix_of, used))
            differing = [name for name in differing if suffix_of(name) in kinds]
        present = set(now)
        return [
            f"the file {_shown(path)} ({'added' if name in present else 'it is missing'})"
            for name in differing
            if not self._root.startswith(f"{(path := f'{folder}/{name}')}/")
        ]


def _kind_of(path: str) -> tuple[str, str]:
    return path.rpartition("/")[0], suffix_of(path)


def _places() -> dict[str, str]:
    places = {".": absolute("."), "script": absolute(sys.path[0] or ".")}
    variables = {f"${name}": value for name, value in os.environ.items() if "PWD" not in name}
    folders = {name: value for name, value in variables.items() if value.startswith("/")}
    return places | {name: absolute(path) for name, path in folders.items() if os.path.isdir(path)}  # noqa: PTH112


def _open_for_writing() -> set[str]:
    """Return this process's logs."""
    with suppress(psutil.Error, OSError):
        files = psutil.Process().open_files()
        return {file.path for file in files if getattr(file, "mode", "r") in ("w", "a")}
    return set()


def _entries(folder: str) -> list[str]:
    with suppress(OSError), unrecorded():
        return os.listdir(folder)  # noqa: PTH208
    return []


def _shown(path: str) -> str:
    return path.removeprefix(f"{absolute('.')}/")


def _at_most_ten(changes: Collection[str]) -> list[str]:
    more = [f"{len(changes) - 10:,} more files"] if len(changes) > 10 else []
    return [*islice(changes, 10), *more]
