"""A run's `files.jsonl.gz`: what it knows of the data files that its results depend on.

Each line adds to those before it. A sweep writes the file anew when it begins, and then appends.
"""

import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Self

from feedline.common import atomic
from feedline.common.permissions import denied_by, revoke
from feedline.common.reads import Stamp
from feedline.errors import RunError
from feedline.sweeps.runs.folder import DATA_FILES, RunFolder


class KnownFile(NamedTuple):
    """A file, or a group of files, as the run found it."""

    size: int
    mtime_ns: int
    content: str | None = None
    """Its digest, once it has been hashed."""

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns)


@dataclass
class FileRecord:
    """Each field is a dict, whose entries `set` changes and `save` then stores."""

    files: dict[str, KnownFile] = field(default_factory=dict)
    """By a file's absolute path, or by the number of a group of a dataset's many files."""
    grouped: dict[str, bool] = field(default_factory=dict)
    """The suffixes of the files in those groups."""
    folders: dict[str, list[str]] = field(default_factory=dict)
    """The entries of each folder that a trial has listed."""
    outputs: dict[str, bool] = field(default_factory=dict)
    """The files and folders that the run's own code has made or written."""
    changed_midway: dict[str, bool] = field(default_factory=dict)
    """Files whose change has stopped the last sweep. A trial may have written them unseen."""
    former: dict[str, KnownFile] = field(default_factory=dict)
    """Files that seem to have moved. They count again if a trial reads them in their old place."""
    anchors: dict[str, str] = field(default_factory=dict)
    """Some of the paths that the identity holds, by their position among its texts."""
    places: dict[str, str] = field(default_factory=dict)
    """The folders that a trial may build its paths from, such as the working folder."""
    times: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._unsaved: dict[str, dict[str, Any]] = defaultdict(dict)
        self._is_begun, self._checked = False, {""}

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        record, path = cls(), folder.root / DATA_FILES
        content = folder.read(path) if path.exists() else b""
        try:
            with suppress(EOFError), gzip.open(BytesIO(content)) as lines:  # A kill may cut it.
                for line in lines:
                    for name, entries in json.loads(line).items():
                        for key, value in entries.items():
                            is_known = value and name in ("files", "former")
                            record.set(name, key, KnownFile(*value) if is_known else value)
        except (OSError, zlib.error, AttributeError, KeyError, TypeError, ValueError) as error:
            raise RunError(
                f"{folder.path / DATA_FILES} is damaged. Restore it from a copy, or delete it to "
                "continue without checking the data files that earlier trials used."
            ) from error
        return record

    def set(self, name: str, key: str, value: Any) -> None:
        """Change an entry of a field. None removes it."""
        entries = vars(self)[name]
        if entries.get(key) != value:
            entries[key] = self._unsaved[name][key] = value
            if value is None:
                del entries[key]

    def discard_if_empty(self, folder: RunFolder) -> None:
        """Remove an earlier sweep's file, if `save` has had nothing to replace it with."""
        if not self._is_begun:
            with folder.writing():
                (folder.root / DATA_FILES).unlink(missing_ok=True)

    def save(self, folder: RunFolder) -> None:
        if self._is_begun and self._unsaved:
            with folder.writing(), (path := folder.root / DATA_FILES).open("ab") as file:
                revoke(path, self._denied(self._unsaved, folder))
                file.write(_line(self._unsaved))
        elif not self._is_begun and (self.files or self.folders or self.outputs):
            values = {name: value for name, value in vars(self).items() if name[0] != "_"}
            with folder.writing():
                denied = folder.denied | self._denied(values, folder)
                atomic.write(folder.root / DATA_FILES, _line(values), denied)
            self._is_begun = True
        self._unsaved.clear()

    def _denied(self, values: Mapping[str, Mapping[str, Any]], folder: RunFolder) -> int:
        """Return the permissions that keep names from those who may not list their folders."""
        files = [*values.get("files", ()), *values.get("anchors", {}).values()]
        new = {*values.get("folders", ()), *(path.rpartition("/")[0] for path in files)}
        new -= self._checked
        self._checked |= new
        return denied_by(map(Path, new), folder.root) if new else 0


def _line(values: dict[str, Any]) -> bytes:
    return gzip.compress(f"{json.dumps(values, separators=(',', ':'))}\n".encode(), 4, mtime=0)
