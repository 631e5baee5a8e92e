"""The folders in which a machine's processes keep the decoded and processed blocks of corpora.

All corpora without a limit of their own share one folder. In each:

- `*.index` are Tables that describe the shards;
- `blocks/` has each block as a Table, under a key that covers all that its content depends on;
- `readers/` has the `Prefetch` of each running pass, whose process holds a claim on its name;
- `used` holds at least the size of `blocks/`.

The file `claims` beside the folders is locked byte by byte. Any file may be deleted at any time,
and each Table is checked against its hashes when it is mapped.
"""

import fcntl
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_digest

from feedline.common import stages
from feedline.common.claims import Claims
from feedline.common.permissions import make_private_folder
from feedline.data.corpus.base import Columns
from feedline.data.order.permutation import Rows
from feedline.data.sharing.files import lasting_root
from feedline.data.table import Table, TableWriter
from feedline.data.table.format import parse, write_file
from feedline.errors import ArgumentError, DataError, WorkFailed

SHARED = "shared"
"""The name of the folder whose limit is the default one."""

# The seconds after which the holder of a claim is taken to be suspended.
_INDEX_PATIENCE, _ROOM_PATIENCE = 300.0, 30.0
_COLUMN_OVERHEAD = 512
_SPARE_BLOCKS = 64
"""With room for so many more, no eviction will soon add up the files, so writes need no turns."""
_OVERWRITE = os.O_WRONLY | os.O_CREAT
_DUE, _UNANNOUNCED = 0, 1 << 40
"""How many blocks are needed before one that a reader uses now, and before one that none lists."""
_CLOCK_TICK = 2 * 10**9
"""The most nanoseconds by which a file system rounds a file's time."""

# Closing any descriptor of a file frees all the process's locks on it, so each stays open.
_opened: dict[tuple[int, int, int], Claims[None]] = {}


class FileVersion(NamedTuple):
    """Writing into a file changes its `size` or its `time`. Replacing it changes its `inode`."""

    inode: int
    size: int
    time: int

    @classmethod
    def of(cls, path: str | Path) -> "FileVersion | None":
        try:
            status = os.stat(path)  # noqa: PTH116  A Path would cost more than the call.
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class CacheFolder:
    """The folder of this `name`, which stays within `limit` or a quarter of the free disk."""

    def __init__(self, name: str, limit: int | None) -> None:
        self._path, self._limit = location() / name, limit
        self._blocks = str(self._path / "blocks")

    def claim(self, name: object, patience: float) -> AbstractContextManager[bool]:
        key = xxh3_64_digest(f"{self._path.name}/{name}".encode())
        return self._claims().hold(key, patience)

    def index(
        self, key: str, version: str, name: str, chunks: Callable[[], Iterable[Mapping[str, Any]]]
    ) -> Table:
        """Return the Table of these `chunks`, which one process of the machine makes.

        It describes one `version` of the shards at `key`, and replaces what describes another.
        """
        path = self._path / f"{key}-{version}-{name}.index"
        try:
            with self.claim(path.name, _INDEX_PATIENCE):
                if (columns := _mapped(path)) is not None:
                    return Table(columns, copy=False)
                for other in self._path.glob(f"{key}-*.index"):
                    if not other.name.startswith(f"{key}-{version}"):
                        other.unlink(missing_ok=True)
                with TableWriter(path) as writer:
                    for chunk in chunks():
                        writer.append(chunk)
                    written = writer.finish()
                return written if (columns := _mapped(path)) is None else Table(columns, copy=False)
        except OSError as error:
            raise self._unusable(error) from error

    def stamp(self, key: int) -> FileVersion | None:
        """Return the stamp of a block's file, or None if it is not stored."""
        return FileVersion.of(self._file(key))

    def get(self, key: int) -> tuple[Columns, FileVersion] | None:
        path = Path(self._file(key))
        if (stamp := FileVersion.of(path)) is None or (columns := _mapped(path)) is None:
            return None
        with suppress(OSError):  # Of blocks that no pass needs, the least recently used goes first.
            os.utime(path, ns=(time.time_ns(), stamp.time))
        return columns, stamp

    def put(self, key: int, columns: Columns, *, is_awaited: bool) -> None:
        """Store the block if it fits. It evicts only blocks that are needed later than itself.

        So the blocks of a window that exceeds the limit do not evict each other at every batch.
        """
        stages.note_block(key)
        table, path = Table(columns, copy=False), Path(self._file(key))
        size = padded_size(table.nbytes, columns)
        with suppress(OSError, ArgumentError), ExitStack() as claim:
            if not claim.enter_context(self.claim("room", _ROOM_PATIENCE)):
                return
            used = self._used()
            if used is None or used + size > (budget := self._budget(used)):
                used = self._evict(key, size, is_awaited)
                budget = self._budget(used)
            if used + size > budget:
                return
            self._note_used(used + size)  # First, so that a kill leaves it too high.
            if used + _SPARE_BLOCKS * size <= budget:
                claim.close()
            write_file(path, len(table), columns, None, durable=False)
            # Any write from now on changes the stamp.
            os.utime(path, ns=(now := time.time_ns(), now - _CLOCK_TICK))

    def admits(self, key: int, size: int) -> bool:
        """Tell whether the block fits beside all those that the readers need no later."""
        used = self._used() or 0
        if used + size <= (budget := self._budget(used)):
            return True
        keys, sizes, waits = self._waits()
        own = waits[keys == key]
        return bool(len(own) and sizes[waits <= own[0]].sum() <= budget)

    def room(self) -> int:
        """Return the bytes that all blocks together may take."""
        with suppress(OSError):
            return self._budget(self._used() or 0)
        return 0

    @contextmanager
    def reader(self) -> Iterator[Callable[[Rows, Rows, int], None]]:
        """Give a function that shows all processes what a pass needs, until the pass ends.

        It takes the blocks' keys and sizes in the order of need, and how many are in use now.
        """
        path, pid = self._path / "readers" / secrets.token_hex(8), os.getpid()

        def publish(keys: Rows, sizes: Rows, due: int) -> None:
            waits = np.maximum(np.arange(1, len(keys) + 1) - due, 0)
            content = np.stack([keys, sizes, waits], 1).astype("<i8").tobytes()
            with suppress(OSError), os.fdopen(os.open(path, _OVERWRITE, 0o600), "wb") as file:
                file.write(content)  # In place, so that it is never seen empty.
                file.truncate()

        with self.claim(path.name, 0):
            try:
                yield publish
            finally:
                if os.getpid() == pid:  # A forked worker has a copy of its parent's passes.
                    with suppress(OSError):
                        path.unlink()

    def _waits(self) -> tuple[Rows, Rows, Rows]:
        """Return the blocks that readers need, their sizes, and how many others come first."""
        needs = [np.empty((0, 3), np.int64)]
        for name, _, _ in _listing(self._path / "readers"):
            with suppress(OSError, ValueError), self.claim(name, 0) as has_ended:
                if has_ended:
                    (self._path / "readers" / name).unlink()
                else:
                    content = (self._path / "readers" / name).read_bytes()
                    needs.append(np.frombuffer(content, "<i8").reshape(-1, 3))
        needed = np.concatenate(needs)
        needed = needed[needed[:, 2].argsort()]
        keys, sizes, waits = needed[np.unique(needed[:, 0], return_index=True)[1]].T
        return keys, sizes, waits

    def _evict(self, key: int, size: int, is_awaited: bool) -> int:
        """Make room for `size` bytes, from the block needed last. Return the bytes in use."""
        keys, _, waits = (array.tolist() for array in self._waits())
        wait = dict(zip(map(_name, keys), waits, strict=True))
        own = _DUE if is_awaited else wait.get(_name(key), _UNANNOUNCED)
        files = _listing(Path(self._blocks))
        used = sum(taken for _, taken, _ in files)
        budget = self._budget(used)
        files.sort(key=lambda file: (-wait.get(file[0], math.inf), file[2]))
        for name, taken, _ in files if size <= budget else ():
            # Of what nobody needs, some more is freed, so that the next blocks need no listing.
            spare = 0 if name in wait else budget // 16
            if used + size + spare <= budget or wait.get(name, math.inf) <= own:
                break
            Path(self._blocks, name).unlink(missing_ok=True)
            used -= taken
        self._note_used(used)
        return used

    def _budget(self, used: int) -> int:
        room = used + shutil.disk_usage(self._path).free
        if self._limit is None:
            return room // 4
        indices = sum(size for _, size, _ in _listing(self._path))
        readers = min(self._limit // 16, 1 << 20)
        return min(self._limit - indices - readers, room * 9 // 10)

    def _used(self) -> int | None:
        with suppress(OSError):
            if len(content := (self._path / "used").read_bytes()) == 8:
                return int.from_bytes(content)
        return None

    def _note_used(self, used: int) -> None:
        with os.fdopen(os.open(self._path / "used", _OVERWRITE, 0o600), "wb") as file:
            file.write(used.to_bytes(8))

    def _file(self, key: int) -> str:
        return f"{self._blocks}/{_name(key)}"

    def _claims(self) -> Claims[None]:
        path = self._path.with_name("claims")
        try:
            # If the cache is deleted, a write may make the folder again, but not its `readers/`.
            if not (path.exists() and (self._path / "readers").exists()):
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                make_private_folder(self._path)
                (self._path / "readers").mkdir(exist_ok=True)
                with suppress(FileExistsError):  # It is never opened twice.
                    path.touch(0o600, exist_ok=False)
            status = path.stat()
            if (key := (os.getpid(), status.st_dev, status.st_ino)) not in _opened:
                _opened.setdefault(key, Claims(os.open(path, os.O_RDWR)))
                _remove_released(path.parent)
        except OSError as error:
            raise self._unusable(error) from error
        return _opened[key]

    def _unusable(self, error: OSError) -> WorkFailed:
        return WorkFailed(
            f"The cache folder {self._path} cannot be used: {error.strerror}. Set FEEDLINE_CACHE "
            "to a folder with room on a local disk."
        )


def location() -> Path:
    """Return the folder that holds all cache folders, and the counts."""
    return lasting_root() / "shards"


def usage(*, clear: bool = False) -> tuple[int, int]:
    """Return the number of all cached blocks, and their bytes with those of indices and counts.

    With `clear` they are deleted. A running pass fetches again what it needs.
    """
    # Earlier releases kept their blocks in `groups/`.
    blocks = [*location().glob("*/blocks/*"), *location().glob("*/groups/*")]
    size = 0
    for path in (*blocks, *location().glob("*/*.index"), *location().glob("counts/*")):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
            if clear:
                path.unlink()
    return len(blocks), size


def _remove_released(root: Path) -> None:
    """Delete what earlier releases have cached, unless one of their passes is running.

    Their folders each have `claims`, the blocks in `groups/`, and indices named without a key.
    """
    for claims in root.glob("*/claims"):
        with suppress(OSError), claims.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(claims.with_name("groups"), ignore_errors=True)
            for index in claims.parent.glob("*.index"):
                if index.name.count("-") == 1:
                    index.unlink()
            claims.unlink()


def padded_size(size: Any, columns: Iterable[str]) -> Any:
    """Return at least the size of a file with these columns, whose values have `size` bytes."""
    return size + _COLUMN_OVERHEAD + sum(_COLUMN_OVERHEAD // 2 + len(ascii(n)) for n in columns)


def _name(key: int) -> str:
    return f"{key:016x}"


def _mapped(path: Path) -> Columns | None:
    """Map and verify a Table. Unlike Python's mappings, Arrow's keep no file open."""
    try:
        with pa.memory_map(str(path)) as file:
            table = parse(np.frombuffer(file.read_buffer(), np.uint8), path)
        table.verify()
    except OSError:  # It is missing, or the process may open no more files.
        return None
    except DataError:
        with suppress(OSError):
            path.unlink()
        return None
    return table.columns


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    """Return each file's name, size and time of last use."""
    files = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_file():
                    files.append((entry.name, entry.stat().st_size, entry.stat().st_atime_ns))
    return files
