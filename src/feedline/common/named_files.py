"""Finding the files that some texts name, with no system call for each label or sentence."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

from feedline.common.reads import (
    FOLDER,
    Stamp,
    absolute,
    collector_paused,
    is_data,
    stamps_of,
    unrecorded,
)

MANY_FILES = 1000
"""If a dataset names more files with one suffix, a run stores them in groups, without names."""
OF_OUTPUTS = {".ckpt", ".err", ".json", ".log", ".out", ".pt", ".pth", ".yaml"}
"""A dataset that holds the script's settings names its outputs too, which have such suffixes."""
LONGEST_PATH = 1024
"""A longer text is taken for no path."""

_FEW_TEXTS, _MOST_FOLDERS = 64, 16


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return f".{suffix}" if dot and "/" not in suffix else ""


@collector_paused()
def find_named(texts: Iterable[str]) -> dict[str, Stamp]:
    """Return the files and folders that `texts` name, by their absolute paths.

    A text may be relative to the working folder, or to one of the first few folders found.
    """
    distinct = [text for text in dict.fromkeys(texts) if 0 < len(text) <= LONGEST_PATH]
    full, relative = [text for text in distinct if text[0] == "/"], list[str]()
    if len(full) < len(distinct):
        full += [os.path.expanduser(text) for text in distinct if text[:2] == "~/"]  # noqa: PTH111
        relative = [text for text in distinct if text[0] != "/" and text[:2] != "~/"]
    found = _found_in("/", full)
    if not relative:
        return found
    bases, searched = list(dict.fromkeys([absolute("."), *_folders_in(found)])), 0
    while searched < min(len(bases), _MOST_FOLDERS):
        found |= (more := _found_in(bases[searched], relative))
        bases, searched = list(dict.fromkeys([*bases, *_folders_in(more)])), searched + 1
    return found


def find_files(texts: Iterable[str]) -> dict[str, Stamp]:
    found = find_named(texts)
    for folder in _folders_in(found):
        del found[folder]
    return found


def _folders_in(found: Mapping[str, Stamp]) -> list[str]:
    return [path for path, stamp in found.items() if stamp.size == FOLDER]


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
    stamps = stamps_of(paths)
    return dict(zip(compress(paths, stamps), filter(None, stamps), strict=True))


def _entries(folder: str) -> set[str] | None:
    try:
        with unrecorded():
            return {*os.listdir(folder), "", ".", ".."}  # noqa: PTH208
    except OSError:
        return None
