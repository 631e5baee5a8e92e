"""Keeping copies, and what is derived from them, no more readable than their sources."""

import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PRIVATE = stat.S_IRWXG | stat.S_IRWXO
"""The permissions that a file lacks if only its owner may use it."""


def denied_by(sources: Iterable[Path], folder: Path) -> int:
    """Return the permissions that files in `folder` must lack if they come from these sources.

    A source is also protected by the folders above it, of which those above `folder` protect both.
    Sources that cannot be found are passed over.
    """
    folder, denied = folder.resolve(), 0
    shared, group = {folder, *folder.parents}, folder.stat().st_gid
    needs: dict[Path, int] = {}
    for source in sources:
        with suppress(OSError):
            source = source.resolve(strict=True)
            if source.parent not in needs:
                needs |= dict.fromkeys(set(source.parents) - shared, stat.S_IXOTH)
            needs[source] = stat.S_IROTH
    for path, need in needs.items():
        status = path.stat()
        lets_others, lets_group = status.st_mode & need, status.st_mode & need << 3
        if not lets_others:
            denied |= stat.S_IRWXO
        if not (lets_group and (lets_others or status.st_gid == group)):
            denied |= stat.S_IRWXG
    return denied


def revoke(path: Path, denied: int) -> None:
    """Remove permissions, unless the file is another user's or its file system has none."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & denied:
        with suppress(OSError):
            path.chmod(mode & ~denied)


def make_private_folder(path: Path) -> None:
    """Create a folder that only this user can enter, or close the one that is there to others."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    revoke(path, PRIVATE)
