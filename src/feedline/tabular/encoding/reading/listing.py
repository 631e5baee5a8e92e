"""This module finds the files that a path, a folder or a glob stands for."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from feedline.common.lakehouse import local_names, possible_logs, refuse_logs
from feedline.errors import DataError, abridged, suggest
from feedline.tabular.encoding.reading.bed import BED_NAME
from feedline.tabular.encoding.reading.fasta import FASTA_NAME
from feedline.tabular.encoding.rules import Rules

_TABLE_NAME = re.compile(
    r"\.(csv|tsv|tab|psv|parquet|pq|jsonl|ndjson|arrow|ipc|feather|xlsx)(\.(gz|bz2|xz))?$", re.I
)
_PART_NAME = re.compile(
    r"(.*\.arff|(part-[\w-]*\d[\w-]*|\d{6}_\d+(_copy_\d+)?)(\.json|\.txt)?)(\.(gz|bz2|xz))?", re.I
)
"""Spark and Hive name their parts so, often without an ending."""
ARRAYS_NAME = re.compile(r"\.(h5ad|npz)$", re.I)
_CACHE_NAME = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
"""Hugging Face keeps the results of `map` and `filter` under such names, beside the data."""
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|\..*\.crc|\.DS_Store"
    r"|(state|dataset_info|dataset_dict)\.json"
)
"""These files hold no rows, so skipping them is not worth a notice."""
_LIVE_ROWS = (
    "Read its live rows with polars.read_delta(path), polars.scan_iceberg(path).collect() or the "
    "table's own library. Then pass that frame, or save it as one Parquet file."
)
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    keys: dict[str, str]
    """The file's folders stand for these columns, as in `year=2024/part-0.parquet`."""


class Listing(NamedTuple):
    files: list[File]
    skipped: list[str]


def list_files(path: Path, rules: Rules) -> Listing:
    """Return the parts in natural order, and the names of the files that are skipped."""
    if path.is_file():
        return Listing([File(path, path.name, {})], [])
    if path.exists() and not path.is_dir():
        raise DataError(f"{path} is not a regular file, and is read twice. Save it first.")
    root, found = (path, None) if path.is_dir() else _matches(path)
    if rules.sifts_folders:
        parts, skipped = _sift(root, found, is_table_name)
        # Beside a table, these are no part of it.
        for pattern in (BED_NAME, FASTA_NAME, ARRAYS_NAME):
            if not parts:
                parts, skipped = _sift(root, found, pattern.search)
    else:
        if found is None:
            found = [file for file in root.rglob("*") if _TABLE_NAME.search(file.name)]
        parts = [file for file in found if file.is_file() and not _hidden(file.relative_to(root))]
        skipped = []
    if not parts:
        raise DataError(
            f"Found no data file in {path}{f', only {abridged(skipped)}' if skipped else ''}. Give "
            "a file, a folder of files such as *.csv or *.parquet, or a pattern that matches the "
            "parts."
        )
    if rules.refuses_lakehouse_tables:
        logs = possible_logs(os.path.abspath(part) for part in parts)  # noqa: PTH100
        refuse_logs(((log, local_names(log)) for log in logs), _LIVE_ROWS)
    names = sorted((part.relative_to(root) for part in parts), key=_naturally)
    return Listing([File(root / name, str(name), _keys(name)) for name in names], skipped)


def is_table_name(name: str) -> bool:
    return bool(_TABLE_NAME.search(name) or _PART_NAME.fullmatch(name))


def split_in_name(name: str) -> str:
    """Return the split that a file or one of its folders is named for, or else an empty text.

    >>> list(map(split_in_name, ["dev/part-0.csv", "adultTest.csv", "trainset.csv", "latest.csv"]))
    ['validation', 'test', 'train', '']
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    stems = (re.sub(r"(data)?(set)?$", "", word.lower()) for word in reversed(words))
    return next((SPLIT_WORDS[stem] for stem in stems if stem in SPLIT_WORDS), "")


def _matches(path: Path) -> tuple[Path, list[Path]]:
    # The folders that exist are no pattern, whatever brackets their names hold.
    root = next(folder for folder in path.absolute().parents if folder.is_dir())
    pattern = str(path.absolute().relative_to(root))
    found = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    if not found and not re.search(r"[*?]", pattern):
        near = suggest(pattern, sorted(entry.name for entry in root.iterdir()))
        near = near if near.startswith("Did") else "Check the path."
        raise DataError(f"The data file {path} does not exist. {near}")
    return root, found


def _sift(
    root: Path, matched: list[Path] | None, is_part: Callable[[str], object]
) -> tuple[list[Path], list[str]]:
    """Divide a glob's matches, or else all below `root`, into parts and the names of the rest."""
    shards = cache(_saved_shards)
    parts, skipped = [], []
    for file in _walk(root) if matched is None else matched:
        name, listed = file.relative_to(root), shards(file.parent)
        if _BOOKKEEPING.fullmatch(file.name):
            continue
        table = matched or is_part(file.name)
        stale = file.name not in listed if listed else _CACHE_NAME.fullmatch(file.name)
        if table and not stale and not _hidden(name) and file.is_file() and file.stat().st_size:
            parts.append(file)
        else:
            skipped.append(repr(str(name)))
    return parts, sorted(skipped)


def _walk(root: Path) -> Iterator[Path]:
    """Yield the files, and the folders that are not entered. No link leads to a folder twice."""
    entered: set[Path] = set()
    folders = [root]
    while folders:
        folder = folders.pop()
        if (real := folder.resolve()) in entered:
            yield folder
            continue
        entered.add(real)
        for entry in sorted(folder.iterdir()):
            if not entry.is_dir() or _hidden(Path(entry.name)):
                yield entry
            elif not entry.is_symlink():
                folders.append(entry)
            elif root.resolve().is_relative_to(entry.resolve()):
                yield entry
            else:
                folders.insert(0, entry)  # Links come last, so that a folder has its own name.


def _saved_shards(folder: Path) -> set[str]:
    """Return the files that Hugging Face's `save_to_disk` lists as the data, if it wrote here."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        state = json.loads((folder / "state.json").read_bytes())
        return {shard["filename"] for shard in state["_data_files"]}
    return set()


def _hidden(name: Path) -> bool:
    return any(part.startswith((".", "_", "~$")) for part in name.parts)


def _naturally(path: Path) -> tuple[list[str | int], str]:
    """`part-2` comes before `part-10`."""
    pieces = re.split(r"(\d+)", path.as_posix())
    return [int(p) if index % 2 else p for index, p in enumerate(pieces)], path.as_posix()


def _keys(path: Path) -> dict[str, str]:
    pairs = (unquote(folder).partition("=") for folder in path.parent.parts)
    return {
        key: value.replace("__HIVE_DEFAULT_PARTITION__", "")
        for key, equals, value in pairs
        if key and equals
    }
