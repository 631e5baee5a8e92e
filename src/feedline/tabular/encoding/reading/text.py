"""This module reads a text file in any usual encoding, compression and line ending."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.tabular.encoding.reading import chunk
from feedline.tabular.encoding.rules import Rules

MAX_ROW_BYTES = 64 << 20
_STEP = 1 << 16
_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class TextFile:
    """`encoding` is certain. `legacy` serves for a file that is not Unicode."""

    def __init__(
        self, path: Path, name: str, rules: Rules, encoding: str | None, legacy: str | None
    ) -> None:
        self.path, self.name = path, name
        self.notices: list[str] = []
        self.has_returns = False
        """If set, some line that `blocks` has read ended in CR or CRLF."""
        self._encoding, self._rules = encoding, rules
        self._legacy = legacy if legacy and not legacy.startswith("utf") else None

    def head(self) -> bytes:
        """Return the first lines: enough to tell the format and the dialect."""
        head = b""
        for block, _ in self.blocks(1 << 18):
            head += block
            if head.count(b"\n") >= 20 or len(head) > MAX_ROW_BYTES:
                break
        return head

    def blocks(self, size: int = 0, encoding: str | None = None) -> Iterator[tuple[bytes, float]]:
        """Yield whole lines as UTF-8 that ends in LF, with the share of the file that is read."""
        size, encoding = size or chunk.CHUNK_BYTES, encoding or self._encoding
        total, line = max(self.path.stat().st_size, 1), 1
        with self.path.open("rb") as file, self.decompressed(file) as stream:
            encoding = encoding or _wide_encoding(stream.peek(200)[:200])
            # Bytes that do not decode become lone surrogates, which tell their line.
            reader = io.TextIOWrapper(stream, encoding or "utf-8", "surrogateescape")
            for index, pieces in enumerate(iter(lambda: self._read_lines(reader, size), [])):
                if index == 0 and pieces[0].startswith("\ufeff"):
                    pieces[0], encoding = pieces[0][1:], reader.encoding
                try:
                    block = b"".join(map(str.encode, pieces))
                except UnicodeEncodeError:
                    block = None
                if block is None or b"\0" in block:
                    legacy = self._legacy_encoding("".join(pieces), line, encoding)
                    # The earlier blocks were ASCII, so they are the same in that encoding.
                    yield from islice(self.blocks(size, legacy), index, None)
                    return
                if not all(map(str.isascii, pieces)):
                    encoding = reader.encoding
                if len(block) > MAX_ROW_BYTES:
                    for number, row in enumerate(io.BytesIO(block), line):
                        self.check_row(len(row) - 1, number)
                line += count(block, "\n")
                self.has_returns |= reader.newlines not in (None, "\n")
                yield block if block.endswith(b"\n") else block + b"\n", file.tell() / total

    def check_row(self, size: int, line: int) -> None:
        if size > MAX_ROW_BYTES and self._rules.limits_row_size:
            raise DataError(
                f"{self.name}, line {line} starts a row of over {MAX_ROW_BYTES >> 20} MiB, which "
                "is the limit. Shorten it, or save the table as Parquet."
            )

    def line_endings(self) -> Iterator[str]:
        """Yield each line's ending as the file spells it."""
        with self.path.open("rb") as file, self.decompressed(file) as stream:
            encoding = self._encoding or _wide_encoding(stream.peek(200)[:200]) or "latin-1"
            with io.TextIOWrapper(stream, encoding, "replace", newline="") as lines:
                yield from (line[len(line.rstrip("\r\n")) :] for line in lines)

    def _read_lines(self, reader: io.TextIOWrapper, size: int) -> list[str]:
        """Read `size` characters and the rest of that line, in pieces that fit the CPU's cache."""
        try:
            pieces = [reader.read(min(_STEP, size - start)) for start in range(0, size, _STEP)]
            pieces.append(reader.readline(MAX_ROW_BYTES))
        except UnicodeError as error:
            raise DataError(
                f"{self.name} is cut short, or in another encoding: {error}. "
                "Save it again, or set data.read.encoding."
            ) from error
        if len(pieces[-1]) == MAX_ROW_BYTES:
            raise DataError(
                f"{self.name} has a line of over {MAX_ROW_BYTES >> 20} MiB, which is the "
                "limit. Save the table with one row on each line."
            )
        return pieces if pieces[0] else []

    def _legacy_encoding(self, text: str, line: int, encoding: str | None) -> str:
        """Choose another encoding for text that did not decode, or refuse the file."""
        if (nul := text.find("\0")) >= 0:
            raise DataError(
                f"{self._at(line, text, nul)} holds a NUL byte, so the file is damaged or is no "
                "text. Give a CSV, Parquet, JSON Lines, Arrow, ARFF or xlsx file, or set "
                "data.read.encoding."
            )
        beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
        invalid = re.findall(r"[\udc80-\udcff]", text)
        if encoding or beyond_ascii >= 2 * len(invalid):
            first, encoding = text.index(invalid[0]), encoding or "utf-8"
            near = text[max(first - 10, 0) : first + 11].encode(errors="surrogateescape")
            raise DataError(
                f"{self._at(line, text, first)}: the bytes {near!r} are not {encoding}, as the "
                "rest is taken to be. Save the file as UTF-8, or set data.read.encoding."
            )
        if self._legacy:
            return self._legacy
        # charset-normalizer judges prose: it refuses a Western table of prices such as "£5", and
        # passes one with a few Cyrillic words. Only other scripts have long runs beyond ASCII.
        words = list(re.finditer(r"[^\x00-\x7f]{4,}", text))
        if sum(len(word[0]) for word in words) > beyond_ascii / 3:
            from charset_normalizer import from_bytes

            sample = text[words[0].start() :][: 1 << 16].encode(errors="surrogateescape")
            guess = from_bytes(sample).best()
            raise DataError(
                f"{self._at(line, text, words[0].start())}: "
                f"{words[0][0].encode(errors='surrogateescape')[:20]!r} is neither UTF-8 nor "
                "Western text. Save the file as UTF-8, or set data.read.encoding"
                + (f" (it may be {guess.encoding})." if guess else ".")
            )
        self.notices = ["The file is not UTF-8, and was read as Windows-1252."]
        return "cp1252"

    def _at(self, line: int, text: str, offset: int) -> str:
        line += text.count("\n", 0, offset)
        return f"{self.name}, line {line}"

    @contextmanager
    def decompressed(self, file: io.BufferedReader) -> Iterator[Any]:
        opener = next((o for m, o in _COMPRESSIONS.items() if re.match(m, file.peek(16))), None)
        if opener is None:
            yield file
            return
        try:
            with opener(file) as stream:
                yield stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DataError(
                f"{self.name} cannot be decompressed: {error}. Copy or download it again."
            ) from error


def count(block: bytes, character: str) -> int:
    """This is `block.count`, several times faster."""
    data, step = np.frombuffer(block, np.uint8), 1 << 18  # What fits in the processor's cache.
    stretches = (data[start : start + step] for start in range(0, len(data), step))
    return sum(int(np.count_nonzero(stretch == ord(character))) for stretch in stretches)


def _wide_encoding(start: bytes) -> str | None:
    """Tell UTF-16 and UTF-32 apart. Only they have such a mark, or so many zero bytes."""
    if not start.startswith(_MARKS) and start.count(0) <= len(start) / 4:
        return None
    from charset_normalizer import from_bytes

    # Left to choose the byte order, it takes some tables for Chinese text.
    order = "le" if start[1::2].count(0) > start[::2].count(0) else "be"
    wide = ["utf_16", "utf_32"] if start.startswith(_MARKS) else [f"utf_16_{order}"]
    for sample in (start, start[:-2]):  # The first may end within a surrogate pair.
        if match := from_bytes(sample, cp_isolation=wide, threshold=math.inf).best():
            return match.encoding
    return None
