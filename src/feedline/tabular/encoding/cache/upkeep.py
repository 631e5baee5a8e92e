"""This module locates, lists and empties the cache."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from feedline.data.sharing.files import lasting_root
from feedline.errors import WorkFailed
from feedline.tabular.encoding.cache.entry import LEASE, is_leased, locked, read_index
from feedline.tabular.encoding.reading.genome import indexes

_KEY = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class CacheEntry:
    key: str
    source: str | None
    """The entry was first made from this file. An unfinished or damaged entry has None."""
    labels: tuple[str, ...]
    rows: int
    folds: int
    size: int
    """The size is in bytes."""
    used: datetime
    in_use: bool


@dataclass(frozen=True)
class Cleared:
    removed: list[CacheEntry]
    kept: list[CacheEntry]
    """A running process uses or is building these entries."""


def location() -> Path:
    """Return the entries' folder, within `FEEDLINE_CACHE` or else the user's cache folder."""
    return lasting_root() / "encoded"


def entries() -> list[CacheEntry]:
    """Return the entries, from the one that was used last."""
    found = []
    for folder in list(location().glob("*/")):
        if _KEY.fullmatch(folder.name):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                found.append(_describe(folder, _is_busy(folder)))
    return sorted(found, key=lambda entry: entry.used, reverse=True)


def clear() -> Cleared:
    """Remove every entry that is not in use and the genomes' indexes, but no file of the user's."""
    for index in indexes().glob("*.fai"):
        if _KEY.fullmatch(index.stem):
            with suppress(OSError):
                index.unlink()
    cleared = Cleared([], [])
    for entry in entries():
        (cleared.removed if _remove(location() / entry.key) else cleared.kept).append(entry)
    return cleared


def _is_busy(folder: Path) -> bool:
    try:
        with locked(folder):
            return is_leased(folder)
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _describe(folder: Path, in_use: bool) -> CacheEntry:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    used = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
    if (content := read_index(folder)) is None:
        return CacheEntry(folder.name, None, (), 0, 0, size, used, in_use)
    labels, summary = tuple(content["spec"]["labels"]), content["summary"]
    rows = sum(summary["rows"].values())
    return CacheEntry(
        folder.name, content["source"], labels, rows, summary["folds"], size, used, in_use
    )


def _remove(folder: Path) -> bool:
    try:
        with locked(folder):
            if is_leased(folder):
                return False
            if folder.exists():
                shutil.rmtree(folder)
            folder.with_suffix(LEASE).unlink(missing_ok=True)
    except BlockingIOError:
        return False
    except OSError as error:
        raise WorkFailed(f"Cannot remove {folder}: {error.strerror or error}.") from error
    return True
