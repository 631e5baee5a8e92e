"""A source is a file, a folder or glob of parts, or a data frame."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl
import xxhash

from feedline.encoding.reading import frames
from feedline.encoding.reading.chunk import Chunk, Likely, Part
from feedline.encoding.reading.delimited import DelimitedPart
from feedline.encoding.reading.jsonlines import JsonPart
from feedline.encoding.reading.text import TextFile
from feedline.encoding.reading.workbook import SheetPart
from feedline.encoding.spec import ReadSpec
from feedline.errors import DataError, suggest

_TABLE_NAME = re.compile(
    r"\.(csv|tsv|tab|psv|parquet|pq|jsonl|ndjson|arrow|ipc|feather|xlsx)(\.(gz|bz2|xz))?$", re.I
)
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xlsx",
}


@dataclass(frozen=True)
class _File:
    path: Path
    name: str
    keys: dict[str, str]
    """The file's folders stand for these columns, as in `year=2024/part-0.parquet`."""


class SourceReader:
    """The reader gives the rows of all parts in order. Each part may order its columns freely."""

    def __init__(self, name: str, parts: Sequence[tuple[Part, _File]]) -> None:
        self.name, self._parts = name, parts
        self.empty_rows = 0
        """The last pass over the chunks skipped this many empty rows."""
        names = [list(dict.fromkeys([*part.columns, *file.keys])) for part, file in parts]
        self.columns = names[0]
        for (_, file), columns in zip(parts, names, strict=True):
            if odd := sorted(set(columns) ^ set(self.columns)):
                raise DataError(
                    f"Only one of {parts[0][1].name} and {file.name} has the column {odd[0]!r}. "
                    "All parts must have the same columns."
                )

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(notice for part, _ in self._parts for notice in part.notices))

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        """Yield the chunks that are not empty. Each call starts from the first row."""
        self.empty_rows = 0
        for index, (part, file) in enumerate(self._parts):
            stored = set(part.columns)
            wanted = [name for name in columns if name in stored] or part.columns[:1]
            with _reading(file.name):
                for chunk in part.chunks(wanted, likely):
                    self.empty_rows += chunk.empty
                    if rows := len(chunk.frame):
                        keys = [
                            pl.Series(name, [file.keys[name]]).new_from_index(0, rows)
                            for name in columns
                            if name not in stored
                        ]
                        frame = chunk.frame.hstack(keys)[list(columns)] if keys else chunk.frame
                        yield Chunk(frame, chunk.location, (index + chunk.done) / len(self._parts))


def open_reader(
    source: Any, read: ReadSpec, wanted: Collection[str], *, legacy_encoding: str | None = None
) -> SourceReader:
    """Open a path or a data frame. The `wanted` column names help to find the header."""
    if not isinstance(source, str | os.PathLike):
        part = frames.FramePart(frames.as_frame(source), frames.FRAME_NAME)
        return SourceReader(frames.FRAME_NAME, [(part, _File(Path(), frames.FRAME_NAME, {}))])
    parts = []
    for file in _files(Path(source)):
        with _reading(file.name):
            parts.append((_open(file, read, wanted, legacy_encoding), file))
    return SourceReader(Path(source).name or str(source), parts)


def content_digest(source: Path | pl.DataFrame) -> str:
    """Hash the content alone, so that a file may be moved, renamed or touched."""
    digest = xxhash.xxh3_128()
    if isinstance(source, pl.DataFrame):
        frames.feed_frame(source, digest.update)
        return digest.hexdigest()
    for file in _files(source):
        with _reading(file.name), file.path.open("rb") as stream:
            content = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
        digest.update(repr((content, file.keys)).encode())
    return digest.hexdigest()


def _open(file: _File, read: ReadSpec, wanted: Collection[str], legacy: str | None) -> Part:
    with file.path.open("rb") as stream:
        start = stream.read(8)
    signed = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
    kind = read.format or signed
    if kind == "parquet":
        scan = pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
        return frames.FramePart(scan, file.name)
    if kind == "arrow":
        return frames.open_arrow(file.path, file.name)
    if kind == "xlsx":
        return SheetPart(file.path, file.name, read, wanted)
    text = TextFile(file.path, file.name, read.encoding, legacy)
    head = text.head()
    array = re.match(rb"\s*\[\s*[{\]]", head) is not None
    if kind == "jsonl" or (kind is None and (array or re.match(rb'\s*\{\s*["}]', head))):
        return JsonPart(text, array=array)
    return DelimitedPart(text, head, read, wanted)


def _files(path: Path) -> list[_File]:
    with _reading(str(path)):
        if path.is_file():
            return [_File(path, path.name, {})]
        if path.is_dir():
            root, found = path, [p for p in path.rglob("*") if _TABLE_NAME.search(p.name)]
        elif path.exists():
            raise DataError(f"{path} is not a regular file, and is read twice. Save it first.")
        else:
            # The folders that exist are no pattern, whatever brackets their names hold.
            root = next(folder for folder in path.absolute().parents if folder.is_dir())
            pattern = str(path.absolute().relative_to(root))
            found = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
            if not found and not re.search(r"[*?]", pattern):
                near = suggest(pattern, sorted(entry.name for entry in root.iterdir()))
                near = near if near.startswith("Did") else "Check the path."
                raise DataError(f"The data file {path} does not exist. {near}")
        names = [
            name
            for name in (file.relative_to(root) for file in found if file.is_file())
            if not any(part.startswith((".", "_", "~$")) for part in name.parts)
        ]
    if not names:
        raise DataError(
            f"Found no data file in {path}. Give a file, a folder of files such as *.csv or "
            "*.parquet, or a pattern that matches the parts."
        )
    return [_File(root / name, str(name), _keys(name)) for name in sorted(names, key=_naturally)]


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


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        raise DataError(
            f"Cannot read {name}: {reason}. Save it again, or set data.read.format."
        ) from error
