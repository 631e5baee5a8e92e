"""Finding the files that some texts name, with no system call for each label or sentence."""

import functools
import os
from collections.abc import Iterable, Sequence
from itertools import islice

from feedline.common.reads import (
    FOLDER,
    Stamp,
    absolute,
    collector_paused,
    is_data,
    stamps_of,
    unrecorded,
)

_LONGEST_PATH, _FEW_TEXTS, _MOST_FOLDERS = 1024, 64, 16


@collector_paused()
def find_named(texts: Iterable[str]) -> dict[str, Stamp]:
    """Return the files and folders that `texts` name, by their absolute paths.

    A text may be relative to the working folder, or to one of the first few folders found.
    """
    full: list[str] = []
    relative: list[str] = []
    for text in dict.fromkeys(texts):
        if 0 < len(text) <= _LONGEST_PATH:
            if text[0] == "~" and text.startswith("~/"):
                text = os.path.expanduser(text)  # noqa: PTH111
            (full if text[0] == "/" else relative).append(text)
    found = _found_in("/", full)
    bases, searched = [absolute(".")], 0
    while relative and searched < len(bases):
        found |= _found_in(bases[searched], relative)
        folders = (path for path, stamp in found.items() if stamp.size == FOLDER)
        if len(bases) < _MOST_FOLDERS:
            bases = list(dict.fromkeys([*bases, *islice(folders, _MOST_FOLDERS)]))[:_MOST_FOLDERS]
        searched += 1
    return found


def _found_in(folder: str, names: Sequence[str]) -> dict[str, Stamp]:
    """Look up names in a folder. Many share a parent, and few parents exist."""
    entries = _entries(folder) if len(names) > _FEW_TEXTS else None

    @functools.cache
    def resolved(parent: str) -> str | None:
        if entries is not None and parent.lstrip("/").partition("/")[0] not in entries:
            return None
        path = absolute(f"{folder.rstrip('/')}/{parent.lstrip('/')}")
        return path.rstrip("/") if is_data(path) else None

    paths = []
    for name in names:
        parent, _, last = name.rpartition("/")
        if not parent and entries is not None and last not in entries:
            continue
        if (full := resolved(parent)) is None:
            continue
        if last not in ("", ".", ".."):
            paths.append(name if parent and full == parent else f"{full}/{last}")
        elif name.strip("./"):
            paths.append(absolute(f"{full}/{last}"))
    return {path: stamp for path, stamp in zip(paths, stamps_of(paths), strict=True) if stamp}


def _entries(folder: str) -> set[str] | None:
    try:
        with unrecorded():
            return {*os.listdir(folder), "", ".", ".."}  # noqa: PTH208
    except OSError:
        return None
