"""Recognising Delta, Iceberg and Hudi tables, whose folders also keep the files of deleted rows."""

import os
import re
from collections.abc import Iterable

from feedline.errors import DataError

_LOGS = {
    "_delta_log": ("a Delta", re.compile(r"\d{20}\..+")),
    "metadata": (
        "an Iceberg",
        re.compile(r"(v\d+|\d{5,}-[\da-f-]+)(\.gz)?\.metadata\.json(\.gz)?"),
    ),
    ".hoodie": ("a Hudi", re.compile(r"hoodie\.properties")),
}
"""For each folder that may hold a log, the kind of table and the names of the log's files."""


def possible_logs(files: Iterable[str]) -> list[str]:
    """Return the folders whose log would manage one of these files, the outermost first.

    >>> possible_logs(["t/0.parquet", "t/_change_data/0.parquet", "u/0.csv"])
    ['t/_delta_log', 't/metadata', 't/.hoodie']
    """
    roots: set[str] = set()
    for folder in {file.rpartition("/")[0] for file in files if file.endswith(".parquet")}:
        # A table keeps no rows in its hidden folders.
        while (name := folder.rpartition("/")[2]) and name[0] not in "._" and folder not in roots:
            roots.add(folder)
            folder = folder.rpartition("/")[0]
    ordered = sorted(roots, key=lambda root: (root.count("/"), root))
    return [f"{root}/{log}" for root in ordered for log in _LOGS]


def refuse_logs(listings: Iterable[tuple[str, Iterable[str]]], fix: str) -> None:
    """Raise an error that ends in `fix` if a folder has a log, given the names of its files."""
    for folder, names in listings:
        root, _, log = folder.rpartition("/")
        kind, pattern = _LOGS[log]
        if any(map(pattern.fullmatch, names)):
            raise DataError(
                f"{root} is {kind} table. Its folder also keeps deleted and replaced rows, and "
                f"feedline does not read the log that tells them apart. {fix}"
            )


def local_names(folder: str) -> list[str]:
    """Return the names in a local folder, or none if it cannot be listed."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
