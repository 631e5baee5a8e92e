"""Which files a location stands for: itself, the matches of a pattern, or a folder's shards."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from feedline.common.lakehouse import local_names, possible_logs, refuse_logs
from feedline.data.corpus.shards.clients import Client
from feedline.data.corpus.shards.faults import is_outage, masked

Infos = dict[str, Any]
"""Files by their names, with what the listing has told of each."""

_MOST_PROBES, _THREADS = 192, 8
_LIVE_FILES = (
    "Pass the list of its live files, such as deltalake.DeltaTable(path).file_uris(), or the "
    "file paths of pyiceberg's table.scan().plan_files()."
)


def list_files(client: Client, path: str, choose: Callable[[list[str]], list[str]]) -> Infos:
    """Return the files at `path`. Of a folder's files that are not hidden, `choose` keeps some."""
    system, is_local = client.system, client.is_local
    is_literal = is_local and system.exists(path)
    if not is_literal and re.search(r"[*\[]" if "://" in path else r"[*\[?]", path):
        found = _local_matches(*_split(path)) if is_local else system.glob(path, detail=True)
        named = [part for part in path.split("/") if part.startswith(("_", "."))]
        found = {name: info for name, info in found.items() if not _is_passed_over(name, named)}
        _refuse_tables(client, found, path, None)
        return found
    if (info := system.info(path))["type"] != "directory":
        return {path: info}
    inside = _local_matches(path, "**") if is_local else system.find(path, detail=True)
    # Writers keep their own files, such as `_SUCCESS` and `_temporary/`, beside the data.
    names = [name for name in inside if not re.search(r"(^|/)[._]", name.removeprefix(path))]
    found = {name: inside[name] for name in choose(names)}
    _refuse_tables(client, found, path, inside)
    return found


def _is_passed_over(name: str, named: list[str]) -> bool:
    """A wildcard matches no hidden name, unless the pattern has `named` it by its first letter."""
    *folders, file = name.split("/")
    parts = [file, *(folder for folder in folders if "=" not in folder)]  # `_key=1` is a partition.
    return any(
        part not in named and not any(fnmatchcase(part, pattern) for pattern in named)
        for part in parts
        if part.startswith(("_", "."))
    )


def _split(pattern: str) -> tuple[str, str]:
    """Split off the folders that exist, which are no pattern whatever brackets they hold."""
    root = next(folder for folder in Path(pattern).parents if os.path.isdir(folder))  # noqa: PTH112
    return str(root), str(Path(pattern).relative_to(root))


def _local_matches(root: str, pattern: str) -> Infos:
    """Follow links to folders, which fsspec passes over, but enter each folder only once."""
    real_folder = cache(os.path.realpath)
    names: dict[tuple[str, str], str] = {}
    found = glob.glob(f"{glob.escape(root.rstrip('/'))}/{pattern}", recursive=True)  # noqa: PTH207
    for name in sorted(found, key=lambda name: (len(name), name)):
        folder, _, file = name.rpartition("/")
        names.setdefault((real_folder(folder), file), name)
    return {name: {} for name in names.values()}


def _refuse_tables(client: Client, found: Infos, path: str, inside: Iterable[str] | None) -> None:
    """Refuse files that a table's log manages. `inside` has all files below `path`, if known."""
    system, logs = client.system, possible_logs(found)
    if client.is_local or not logs:
        refuse_logs(((log, local_names(log)) for log in logs), _LIVE_FILES)
        return

    def probe(log: str) -> list[str]:
        try:
            names = system.ls(log, detail=False) if system.isdir(log) else []
        except Exception as error:
            if is_outage(error):
                raise
            return []  # The credentials need not reach above the location.
        return [name.rpartition("/")[2] for name in names]

    listed = defaultdict(list)
    for name in inside or ():
        folder, _, file = name.rpartition("/")
        listed[folder].append(file)
    top, below = client.top(path), f"{path.rstrip('/')}/"
    unknown = [
        log for log in logs if log.startswith(top) and not (inside and log.startswith(below))
    ]
    # Each takes a request, and a pattern may match thousands of partitions.
    probed = unknown[:_MOST_PROBES]
    with ThreadPoolExecutor(_THREADS) as pool:
        listed.update(
            zip(probed, (pool.map if system.async_impl else map)(probe, probed), strict=True)
        )
    refuse_logs(((masked(log), listed[log]) for log in logs), _LIVE_FILES)
