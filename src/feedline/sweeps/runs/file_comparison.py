"""Whether a stored run's data files are still the same, here or as a copy."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import psutil

from feedline.common.identity import Summary
from feedline.common.moves import Moves, Whereabouts, anchors_in, moved_anchors
from feedline.common.named_files import suffix_of
from feedline.common.reads import absolute, collector_paused, stamps_of
from feedline.sweeps.runs import file_digests as digests
from feedline.sweeps.runs.data_files import DataFiles, at_most_ten, entries_of, shown
from feedline.sweeps.runs.file_digests import joint_stamp
from feedline.sweeps.runs.file_record import FileRecord, KnownFile
from feedline.sweeps.runs.folder import RunFolder


class FileComparison:
    """Compares the files with the `stored` record, which is empty for a new run."""

    def __init__(self, folder: RunFolder, stored: FileRecord, summary: Summary) -> None:
        self.files = DataFiles(folder, summary.covered)
        """The files as they are now."""
        self.changes, self.moves = self._compare(stored, summary)
        """If the summary's paths lead to a copy, `moves` turns them into the earlier ones."""

    @collector_paused()
    def _compare(self, stored: FileRecord, summary: Summary) -> tuple[list[str], Moves | None]:
        record, named = self.files.record, summary.files
        record.former, record.places = stored.former, _places()
        record.times["compared"] = self.files.began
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

        self.files.add_named(named, stored.grouped)
        places = list(map(where.find, singles))
        changes = [
            *(self._compare_groups(stored, where, summary.texts) if stored.grouped else ()),
            *self._compare_singles(singles, places, where, stored.changed_midway),
        ]
        for old, names in stored.folders.items():
            now = entries_of(path := where.find(old))
            changes += self.files.in_listing(path, names, now)
            record.folders[path] = now
        compared = chain(places, *(self.files.groups.values() if stored.grouped else ()))
        return at_most_ten(sorted(set(changes))), where.way_back(compared)

    def _compare_groups(
        self, stored: FileRecord, where: Whereabouts, texts: Sequence[str]
    ) -> Iterator[str]:
        for key in {*self.files.groups, *filter(str.isdigit, stored.files)}:
            originals = where.originals(self.files.members(key))
            if why := self._why_not(stored.files.get(key), key, originals):
                yield self._in_group(key, why, stored.times["compared"], texts)

    def _compare_singles(
        self,
        singles: Mapping[str, KnownFile],
        places: Sequence[str],
        where: Whereabouts,
        changed_midway: Collection[str],
    ) -> Iterator[str]:
        former = self.files.record.former
        for old, path, stamp in zip(singles, places, stamps_of(places), strict=True):
            if path != old and not where.is_certain(old):
                former[old] = singles[old]
            former.pop(path, None)
            if self.files.is_output(path):
                continue
            if stamp is None:
                yield f"the file {shown(path)} (it is missing)"
                continue
            self.files.stamps[path] = stamp
            self.files.note(path, None)
            if why := self._why_not(singles[old], path, [old]):
                if old in changed_midway:  # If this is accepted, it must not stop the sweep again.
                    self.files.writable.add(path)
                yield f"the file {shown(path)}{why}"

    def _why_not(self, known: KnownFile | None, key: str, originals: Sequence[str]) -> str | None:
        """Say why a recorded file or group is not the `known` one, which was at `originals`."""
        members, now = self.files.members(key), self.files.record.files.get(key)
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
        self.files.record.set("files", key, now._replace(content=found))
        return None if found == expected else " (edited)"

    def _in_group(self, key: str, why: str, since: int, texts: Sequence[str]) -> str:
        """Find the likeliest cause of a group's change, since its files' names are not stored."""
        members = self.files.members(key)
        names = {path.rpartition("/")[2] for path in members}
        for text in texts:
            if suffix_of(text) not in self.files.record.grouped or digests.group_of(text) != key:
                continue
            if text.rpartition("/")[2] not in names and not self.files.is_output(text):
                return f"the file {text} (it is missing)"
        newer = [path for path in members if self.files.stamps[path].mtime_ns >= since - 10**7]
        if len(newer) == 1 or len(members) == 1:
            return f"the file {shown((newer or members)[0])}{why}"
        example = f", such as {shown((newer or members)[0])}" if members else ""
        return f"one of the files that the dataset names{example}{why}"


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
