"""A source is a file, a folder or glob of parts, or a data frame."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from feedline.errors import DataError, abridged
from feedline.tabular.encoding.reading import frames
from feedline.tabular.encoding.reading.annotated import OBJECT_NAME, AnnDataPart, is_anndata
from feedline.tabular.encoding.reading.arff import ArffPart, is_arff
from feedline.tabular.encoding.reading.bed import BedPart, is_bed, kind_in_name
from feedline.tabular.encoding.reading.chunk import Chunk, Derived, Likely, Omission, Part
from feedline.tabular.encoding.reading.delimited import DelimitedPart
from feedline.tabular.encoding.reading.fasta import FastaPart, is_fasta
from feedline.tabular.encoding.reading.image_folder import ImageFolder
from feedline.tabular.encoding.reading.jsonlines import JsonPart
from feedline.tabular.encoding.reading.listing import (
    ARRAYS_NAME,
    File,
    Listing,
    list_files,
    split_in_name,
)
from feedline.tabular.encoding.reading.npz import NpzPart, is_npz
from feedline.tabular.encoding.reading.text import TextFile
from feedline.tabular.encoding.reading.workbook import WorkbookPart
from feedline.tabular.encoding.spec import ReadSpec

_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xlsx",
    b"\x89HDF\r\n\x1a\n": "h5ad",
}
_JSON = re.compile(rb'\s*((//|#|```).*\n\s*)*+((?P<array>\[\s*[{\]])|\{\s*["}])')
"""JSON below a comment is still taken for JSON, so that its reader can name that line."""


class SourceReader:
    """The reader gives the rows of all parts in order. Each part may order its columns freely."""

    def __init__(
        self,
        name: str,
        folder: Path,
        parts: Sequence[tuple[Part, File]],
        skipped: Sequence[str] = (),
        keeps_empty_rows: bool = False,
    ) -> None:
        self.name, self._parts, self._skipped = name, parts, skipped
        self._keeps_empty_rows = keeps_empty_rows
        self.folder = folder.absolute()
        """A path in a cell is relative to this: the table's folder, or the working directory."""
        self._derived: dict[str, Derived] = {}
        self.empty_rows = 0
        """The last pass over the chunks skipped this many empty rows."""
        names = [list(dict.fromkeys([*part.columns, *file.keys])) for part, file in parts]
        self.columns, self.stored_columns = list(names[0]), names[0]
        """The second leaves out those that `derive` adds, which the user has never seen."""
        for (_, file), columns in zip(parts, names, strict=True):
            if odd := sorted(set(columns) ^ set(self.columns)):
                raise DataError(
                    f"Only one of {parts[0][1].name} and {file.name} has the column {odd[0]!r}. "
                    "All parts must have the same columns. If one holds rows without labels, "
                    "leave it out here and give it to feedline predict."
                )

    @property
    def numbered(self) -> int:
        """This counts the columns if they have only their positions for names, and is else 0."""
        numbered = all(name == str(number) for number, name in enumerate(self.columns, 1))
        return len(self.columns) if numbered else 0

    @property
    def has_bed_files(self) -> bool:
        return any(isinstance(part, BedPart) for part, _ in self._parts)

    @property
    def notices(self) -> list[str]:
        notices = dict.fromkeys(notice for part, _ in self._parts for notice in part.notices)
        return [*notices, *self.skipped_files]

    @property
    def skipped_files(self) -> list[str]:
        """This holds the notice of the files in a folder that were not read, if there are any."""
        if not self._skipped:
            return []
        text = f"Skipped what is no part of the table in {self.name}: {abridged(self._skipped)}."
        return [Omission(text)]

    def explain(self, name: str) -> str:
        """Say what a name that is no column stands for in the source, if anything."""
        part = self._parts[0][0]
        return part.explain(name) if isinstance(part, AnnDataPart) else ""

    def derive(self, name: str, column: Derived) -> None:
        """Add a column, or replace the stored one of that name."""
        self._derived[name] = column
        if name not in self.columns:
            self.columns.append(name)

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        """Yield the chunks that are not empty. Each call starts from the first row."""
        if not self._derived:
            yield from self._stored_chunks(columns, likely)
            return
        derived = {name: self._derived[name] for name in columns if name in self._derived}
        needed = [name for column in derived.values() for name in column.needs]
        stored = list(dict.fromkeys([*(name for name in columns if name not in derived), *needed]))
        # Chunks end at the same rows, whichever columns are asked for.
        rows = min(column.chunk_rows for column in self._derived.values())
        for whole in self._stored_chunks(stored, likely):
            for chunk in whole.slices(rows):
                made = [column(chunk).alias(name) for name, column in derived.items()]
                cells = {each.name: each for each in (*chunk.frame, *made)}
                yield Chunk(pl.DataFrame([cells[n] for n in columns]), chunk.location, chunk.done)

    def _stored_chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        self.empty_rows = 0
        for index, (part, file) in enumerate(self._parts):
            stored = set(part.columns)
            wanted = [name for name in columns if name in stored] or part.columns[:1]
            with _reading(file.name):
                for chunk in self._without_empty_rows(part.chunks(wanted, likely)):
                    if rows := len(chunk.frame):
                        keys = [
                            pl.Series(name, [file.keys[name]]).new_from_index(0, rows)
                            for name in columns
                            if name not in stored
                        ]
                        frame = chunk.frame.hstack(keys)[list(columns)] if keys else chunk.frame
                        yield Chunk(frame, chunk.location, (index + chunk.done) / len(self._parts))

    def _without_empty_rows(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """A reader that keeps empty rows skips only those at the end, where they shift no other."""
        held: list[Chunk] = []
        for chunk in chunks:
            if (skipped := chunk.empty) is not None and self._keeps_empty_rows:
                skipped = skipped.cum_min(reverse=True)
            if self._keeps_empty_rows and len(chunk.frame) and (skipped is None or not skipped[0]):
                yield from held
                self.empty_rows -= sum(len(each.frame) for each in held)
                held.clear()
            if skipped is None:
                yield chunk
                continue
            self.empty_rows += int(skipped.sum())
            if self._keeps_empty_rows:
                held.append(chunk.only(skipped))
            yield chunk.only(~skipped)


def open_reader(
    source: Any,
    read: ReadSpec,
    wanted: Collection[str],
    *,
    legacy_encoding: str | None = None,
    new_rows: bool = False,
) -> SourceReader:
    """Open a path or a data frame. The `wanted` column names help to find the header.

    Each of a source's `new_rows` needs a prediction, on whichever sheet it is, and even if empty.
    """
    if is_anndata(source):
        part = AnnDataPart(source, OBJECT_NAME, read.rules, None if new_rows else wanted)
        return SourceReader(OBJECT_NAME, Path(), [(part, File(Path(), OBJECT_NAME, {}))])
    if not isinstance(source, str | os.PathLike):
        return _frame_reader(frames.as_frame(source), frames.FRAME_NAME, Path(), read)
    if images := ImageFolder.at(source):
        frame, skipped = pl.DataFrame(images.columns()), list(map(repr, images.skipped))
        return _frame_reader(frame, images.root.name, images.root, read, skipped)
    parts = []
    files, skipped = _list(Path(source), read)
    for file in files:
        with _reading(file.name):
            parts.append((_open(file, read, wanted, legacy_encoding, new_rows), file))
    root = files[0].path.parents[len(Path(files[0].name).parts) - 1]
    keeps_empty_rows = new_rows and read.rules.keeps_empty_rows
    return SourceReader(Path(source).name or str(source), root, parts, skipped, keeps_empty_rows)


def _frame_reader(
    frame: pl.DataFrame, name: str, folder: Path, read: ReadSpec, skipped: Sequence[str] = ()
) -> SourceReader:
    part = frames.FramePart(frame, name, read.rules)
    return SourceReader(name, folder, [(part, File(Path(), name, {}))], skipped)


def files_of(source: Path, read: ReadSpec) -> list[Path]:
    """List the files that the rows are read from."""
    if folder := ImageFolder.at(source):
        return [folder.root / image for image in folder.images]
    return [file.path for file in _list(source, read)[0]]


def content_digest(source: Any, read: ReadSpec) -> str:
    """Hash the content alone, so that a file may be moved, renamed or touched.

    Of several files' names, only the splits that they name count. So does the ending of BED.
    """
    digest = xxhash.xxh3_128()
    if isinstance(source, pl.DataFrame):
        frames.feed_frame(source, digest.update)
        return digest.hexdigest()
    if is_anndata(source):
        AnnDataPart(source, OBJECT_NAME, read.rules, None).feed(digest.update)
        return digest.hexdigest()
    if images := ImageFolder.at(source):
        return xxhash.xxh3_128_hexdigest(ascii([images.images, images.skipped]).encode())
    files, skipped = _list(source, read)
    digest.update("".join(skipped).encode())  # The cached notices name them.
    for file in files:
        with _reading(file.name), file.path.open("rb") as stream:
            content = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
        digest.update(repr((content, file.keys)).encode())
        if read.rules.reads_fasta_and_bed:
            digest.update(kind_in_name(file.name).encode())
        if len(files) > 1 and read.rules.infers_split:
            digest.update(split_in_name(file.name).encode())
    return digest.hexdigest()


def _open(
    file: File, read: ReadSpec, wanted: Collection[str], legacy: str | None, new_rows: bool
) -> Part:
    with file.path.open("rb") as stream:
        start = stream.read(1024)
    signed = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
    if is_npz(start):
        signed = "npz"
    elif signed in (None, "xlsx") and (ending := ARRAYS_NAME.search(file.name)):
        signed = ending[1].lower()  # Its reader then names the damage.
    kind = read.format or signed
    if kind == "npz":
        return NpzPart(file.path, file.name, read.rules, () if new_rows else wanted)
    if kind == "h5ad":
        return AnnDataPart(file.path, file.name, read.rules, None if new_rows else wanted)
    if kind in ("parquet", "arrow"):
        from feedline.tabular.encoding.reading.arrow import open_arrow, open_parquet

        frame = (open_parquet if kind == "parquet" else open_arrow)(file.path, read.rules)
        return frames.FramePart(frame, file.name, read.rules)
    if kind == "xlsx":
        return WorkbookPart(file.path, file.name, read, wanted, joins=new_rows)
    text = TextFile(file.path, file.name, read.rules, read.encoding, legacy)
    head = text.head()
    opening = _JSON.match(head)
    if kind == "jsonl" or (kind is None and opening):
        return JsonPart(text, array=bool(opening and opening["array"]))
    if kind is None and read.rules.reads_arff and not read.names and is_arff(head):
        return ArffPart(text)
    detects = kind is None and read.rules.reads_fasta_and_bed
    detects &= not (read.separator or read.header_line)
    if kind == "fasta" or (detects and is_fasta(file.name, head)):
        return FastaPart(text)
    if kind == "bed" or (detects and is_bed(file.name, head)):
        return BedPart(text, read.names, new_rows)
    return DelimitedPart(text, head, read, wanted)


def _list(path: Path, read: ReadSpec) -> Listing:
    with _reading(str(path)):
        return list_files(path, read.rules)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror or error}.") from error
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        reason = str(error).partition("\n")[0]
        fix = "Save it again, or set data.read.format."
        raise DataError(f"Cannot read {name}: {reason}. {fix}") from error
