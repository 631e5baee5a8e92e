"""The files that a run's results depend on, as a sweep knows them.

Those are the files that its datasets name, and what its trials read or list through Python. A file
is the same if it has its size and time, or else its content. The run's own outputs do not count.
"""

import os
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import compress, islice

from feedline.common.named_files import MANY_FILES, OF_OUTPUTS, suffix_of
from feedline.common.reads import Stamp, absolute, unrecorded
from feedline.sweeps.runs import file_digests as digests
from feedline.sweeps.runs.file_digests import joint_stamp
from feedline.sweeps.runs.file_record import FileRecord, KnownFile
from feedline.sweeps.runs.folder import RunFolder


class DataFiles:
    """`FileComparison` fills this when a sweep starts, and `FileWatch` keeps it up to date."""

    def __init__(self, folder: RunFolder, covered: set[str]) -> None:
        self.folder, self.record, self.began = folder, FileRecord(), time.time_ns()
        self.root = absolute(str(folder.root))
        self.covered = covered
        """The files that the identity covers wherever they are stored."""
        self.stamps: dict[str, Stamp] = {}
        """Each file's stamp from when it was last found to be the same."""
        self.groups: dict[str, list[str]] = {}
        self.writable: set[str] = set()
        """The files that count as outputs once they change, such as a database."""

    def add_named(self, named: Mapping[str, Stamp], grouped: Mapping[str, bool]) -> None:
        """Record what the datasets name. `grouped` has the suffixes that the run has in groups."""
        record = self.record
        self.stamps = many = self._inputs(named)
        counts = Counter(suffixes := list(map(suffix_of, many)))
        common = [suffix for suffix, count in counts.items() if count > MANY_FILES]
        record.grouped = dict.fromkeys(grouped or common, True)
        if rare := counts.keys() - record.grouped:
            many = many.copy()
            for path in list(compress(many, map(rare.__contains__, suffixes))):
                stamp, suffix = many.pop(path), suffix_of(path)
                if counts[suffix] == 1 and suffix in OF_OUTPUTS:  # It counts once it is read.
                    del self.stamps[path]
                else:
                    record.set("files", path, KnownFile(*stamp))
        for key, members, stamp in digests.grouped(many):
            self.groups[key] = members
            record.set("files", key, KnownFile(*stamp))

    def members(self, key: str) -> Sequence[str]:
        return self.groups.get(key, []) if key.isdigit() else [key]

    def key(self, path: str) -> str:
        return path if path in self.record.files else digests.group_of(path)

    def note(self, key: str, content: str | None) -> None:
        """Record a file or a group with the stamps that it has in `stamps`."""
        members = self.members(key)
        stamp = joint_stamp(members, [self.stamps[path] for path in members])
        self.record.set("files", key, stamp and KnownFile(*stamp, content))

    def add_output(self, path: str) -> None:
        if self.is_output(path):
            return
        self.record.set("outputs", path, True)
        if path in self.stamps:
            key = self.key(path)
            if key != path:
                self.groups[key] = [each for each in self.groups[key] if each != path]
                self.note(key, None)
            self.record.set("files", path, None)
            del self.stamps[path]

    def is_output(self, path: str) -> bool:
        while path and path != self.root and path not in self.record.outputs:
            path = path.rpartition("/")[0]
        return bool(path)

    def _inputs(self, files: Mapping[str, Stamp]) -> dict[str, Stamp]:
        outputs, is_in_output, inputs = self.record.outputs, cache(self.is_output), dict(files)
        start = os.path.commonpath([self.root, *outputs])
        for path in [path for path in files if path.startswith(start)]:
            if path in outputs or is_in_output(path.rpartition("/")[0]):
                del inputs[path]
        return inputs

    def in_listing(self, folder: str, before: Sequence[str], now: Sequence[str]) -> list[str]:
        """Name the entries that were added or removed, and may be data."""
        differing = [name for name in set(before) ^ set(now) if not name.startswith(".")]
        differing = [name for name in differing if not self.is_output(f"{folder}/{name}")]
        if not differing or self.is_output(folder):
            return []
        paths = [f"{folder}/{name}" for name in now]
        holds_more = f"{self.root}/".startswith(f"{folder}/") or folder == absolute(".")
        if holds_more or any(path in self.record.outputs for path in paths):
            # Beside code and outputs, only what is of a kind with the data counts.
            used = [p for p in paths if p in self.stamps or p in self.record.folders]
            kinds = set(map(suffix_of, used))
            differing = [name for name in differing if suffix_of(name) in kinds]
        present = set(now)
        return [
            f"the file {shown(path)} ({'added' if name in present else 'it is missing'})"
            for name in differing
            if not self.root.startswith(f"{(path := f'{folder}/{name}')}/")
        ]


def entries_of(folder: str) -> list[str]:
    with suppress(OSError), unrecorded():
        return os.listdir(folder)  # noqa: PTH208
    return []


def shown(path: str) -> str:
    return path.removeprefix(f"{absolute('.')}/")


def at_most_ten(changes: Collection[str]) -> list[str]:
    more = [f"{len(changes) - 10:,} more files"] if len(changes) > 10 else []
    return [*islice(changes, 10), *more]
