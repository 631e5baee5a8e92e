"""The folder in which a machine's processes keep the decoded row groups of one set of shards.

- `claims` is locked byte by byte, and holds the size of `groups/`;
- `*.index` are Tables that describe the shards;
- `groups/` has each row group as a Table;
- `readers/` has the `Prefetch` of each running pass, whose process holds a claim on its name.

All names begin with the `version` of the files that they come from. Any file may be deleted at any
time, and each Table is checked against its hashes when it is mapped.
"""

import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from feedline.common.claims import Claims
from feedline.data.corpus.base import Columns
from feedline.data.corpus.read_plan import Prefetch
from feedline.data.order.permutation import Rows
from feedline.data.sharing.files import lasting_root
from feedline.data.table import Table, TableWriter
from feedline.data.table.format import write_file
from feedline.data.table.table import storage
from feedline.errors import DataError, WorkFailed

# The seconds after which the holder of a claim is taken to be suspended.
_INDEX_PATIENCE, _ROOM_PATIENCE = 300.0, 30.0
_COLUMN_OVERHEAD = 512
_OVERWRITE = os.O_WRONLY | os.O_CREAT


class _ClaimsFile(NamedTuple):
    descriptor: int
    claims: Claims[None]


# Closing any descriptor of a file frees all the process's locks on it, so each stays open.
_opened: dict[tuple[int, int, int], _ClaimsFile] = {}


class CacheFolder:
    """One `version` of the shards in the folder at `path`, which stays within `limit` bytes."""

    def __init__(self, path: Path, version: str, limit: int | None) -> None:
        self._path, self._version, self._limit = path, version, limit

    def claim(self, name: object, patience: float) -> AbstractContextManager[bool]:
        return self._claims_file().claims.hold(xxh3_64_digest(str(name).encode()), patience)

    def index(self, name: str, chunks: Callable[[], Iterable[Mapping[str, Any]]]) -> Table:
        """Return the Table of these `chunks`, which one process of the machine makes."""
        path = self._path / f"{self._version}-{name}.index"
        try:
            with self.claim(path.name, _INDEX_PATIENCE):
                if (table := _mapped(path)) is not None:
                    return table
                for other in self._path.glob("*.index"):
                    if not other.name.startswith(self._version):
                        other.unlink(missing_ok=True)
                with TableWriter(path) as writer:
                    for chunk in chunks():
                        writer.append(chunk)
                    return writer.finish()
        except OSError as error:
            raise self._unusable(error) from error

    def has(self, group: int) -> bool:
        return self._file(group).exists()

    def get(self, group: int) -> Columns | None:
        if (table := _mapped(path := self._file(group))) is None:
            return None
        with suppress(OSError):  # Of groups that no pass needs, the least recently used goes first.
            os.utime(path)
        return storage(table).columns

    def put(self, group: int, columns: Columns, *, is_awaited: bool) -> None:
        """Store the group if it fits. Unless it `is_awaited`, it evicts only groups due later."""
        table, path = Table(columns, copy=False), self._file(group)
        size = padded_size(table.nbytes, columns)
        with suppress(OSError), self.claim("room", _ROOM_PATIENCE) as is_held:
            if not is_held:
                return
            used = self._used()
            if used is None or used + size > self._budget(used):
                used = self._evict(group, size, is_awaited)
            if used + size <= self._budget(used):
                self._note_used(used + size)  # First, so that a kill leaves it too high.
                write_file(path, len(table), columns, None, durable=False)
                self._note_used(used + path.stat().st_size)

    def admits(self, group: int, sizes: Rows) -> bool:
        """Tell whether the group fits beside all those that the readers need no later."""
        groups, waits = self._waits()
        if not len(own := waits[groups == group]):
            return False
        return bool(sizes[groups[waits <= own[0]]].sum() <= self._budget(self._used() or 0))

    def overhead(self) -> int:
        """Return the bytes of the limit that are kept for the indices and for `readers/`."""
        indices = sum(size for _, size, _ in _listing(self._path))
        return indices + min((self._limit or 0) // 64, 1 << 20)

    @contextmanager
    def reader(self) -> Iterator[Callable[[Prefetch], None]]:
        """Give a function that shows a pass's `Prefetch` to all processes, until the pass ends."""
        path, pid = self._path / "readers" / f"{self._version}-{secrets.token_hex(8)}", os.getpid()

        def publish(prefetch: Prefetch) -> None:
            content = np.append(prefetch.due, prefetch.groups).astype("<u4").tobytes()
            with suppress(OSError), os.fdopen(os.open(path, _OVERWRITE, 0o600), "wb") as file:
                file.write(content)  # In place, so that it is never seen empty.
                file.truncate()

        with self.claim(path.name, 0):
            try:
                yield publish
            finally:
                if os.getpid() == pid:  # A forked worker has a copy of its parent's passes.
                    path.unlink(missing_ok=True)

    def _waits(self) -> tuple[Rows, Rows]:
        """Return the groups that readers need, and how many others come first. Those due have 0."""
        groups, waits = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for name, _, _ in _listing(self._path / "readers"):
            with suppress(OSError, ValueError, IndexError), self.claim(name, 0) as has_ended:
                if has_ended:
                    (self._path / "readers" / name).unlink()
                elif name.startswith(self._version):
                    numbers = np.frombuffer((self._path / "readers" / name).read_bytes(), "<u4")
                    waits.append(np.maximum(np.arange(1, len(numbers)) - int(numbers[0]), 0))
                    groups.append(numbers[1:].astype(np.int64))
        order = (all_waits := np.concatenate(waits)).argsort()
        distinct, firsts = np.unique(np.concatenate(groups)[order], return_index=True)
        return distinct, all_waits[order[firsts]]

    def _evict(self, group: int, size: int, is_awaited: bool) -> int:
        """Make room for `size` bytes, from the group needed last. Return the bytes in use."""
        groups, waits = (array.tolist() for array in self._waits())
        wait = dict(zip(map(self._name, groups), waits, strict=True))
        own = -1 if is_awaited else wait.get(self._name(group), math.inf)
        files = _listing(self._path / "groups")
        used = sum(taken for _, taken, _ in files)
        budget = self._budget(used)
        files.sort(key=lambda file: (-wait.get(file[0], math.inf), file[2]))
        for name, taken, _ in files if size <= budget else ():
            # Of what nobody needs, some more is freed, so that the next groups need no listing.
            spare = 0 if name in wait else budget // 16
            if used + size + spare <= budget or wait.get(name, math.inf) <= own:
                break
            (self._path / "groups" / name).unlink(missing_ok=True)
            used -= taken
        self._note_used(used)
        return used

    def _budget(self, used: int) -> int:
        room = used + shutil.disk_usage(self._path).free
        if self._limit is None:
            return room // 4
        return min(self._limit - self.overhead(), room * 9 // 10)

    def _used(self) -> int | None:
        content = os.pread(self._claims_file().descriptor, 8, 0)
        return int.from_bytes(content) if content else None

    def _note_used(self, used: int) -> None:
        os.pwrite(self._claims_file().descriptor, used.to_bytes(8), 0)

    def _name(self, group: int) -> str:
        return f"{self._version}-{group}"

    def _file(self, group: int) -> Path:
        return self._path / "groups" / self._name(group)

    def _claims_file(self) -> _ClaimsFile:
        path = self._path / "claims"
        try:
            if not path.exists():
                self._path.mkdir(0o700, parents=True, exist_ok=True)
                (self._path / "readers").mkdir(exist_ok=True)
                path.touch()
            status = path.stat()
            if (key := (os.getpid(), status.st_dev, status.st_ino)) not in _opened:
                descriptor = os.open(path, os.O_RDWR)
                _opened.setdefault(key, _ClaimsFile(descriptor, Claims(descriptor)))
        except OSError as error:
            raise self._unusable(error) from error
        return _opened[key]

    def _unusable(self, error: OSError) -> WorkFailed:
        return WorkFailed(
            f"The cache folder {self._path} cannot be used: {error.strerror}. Set FEEDLINE_CACHE "
            "to a folder with room on a local disk."
        )


def location() -> Path:
    """Return the folder that holds the folders of all sets of shards."""
    return lasting_root() / "shards"


def usage(*, clear: bool = False) -> tuple[int, int]:
    """Return the number of all cached row groups, and their bytes with those of the indices.

    With `clear` they are deleted. A running pass fetches again what it needs.
    """
    groups, size = list(location().glob("*/groups/*")), 0
    for path in (*groups, *location().glob("*/*.index")):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
            if clear:
                path.unlink()
    return len(groups), size


def padded_size(size: Any, columns: Mapping[str, Any]) -> Any:
    """Return at least the size of a file with these columns, whose values have `size` bytes."""
    return size + _COLUMN_OVERHEAD + sum(_COLUMN_OVERHEAD // 2 + len(ascii(n)) for n in columns)


def _mapped(path: Path) -> Table | None:
    if path.exists():
        with suppress(DataError):
            return Table.open(path, verify=True)
        with suppress(OSError):
            path.unlink()
    return None


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    """Return each file's name, size and time of modification."""
    files = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_file():
                    files.append((entry.name, entry.stat().st_size, entry.stat().st_mtime_ns))
    return files
