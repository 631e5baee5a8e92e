"""A text file in any usual encoding, compression and line ending, as blocks of UTF-8 lines."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from feedline.encoding.reading import chunk
from feedline.errors import DataError

MAX_ROW_BYTES = 64 << 20
_WESTERN = "cp1252"
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class TextFile:
    """`encoding` is certain. `legacy` serves for a file that is not Unicode."""

    def __init__(
        self, path: Path, name: str, encoding: str | None = None, legacy: str | None = None
    ) -> None:
        self.path, self.name = path, name
        self.notices: list[str] = []
        self._encoding = encoding
        self._legacy = legacy if legacy and not legacy.startswith("utf") else None

    def head(self) -> bytes:
        """The first lines: enough to tell the format and the dialect."""
        head = b""
        for block, _ in self.blocks(1 << 18):
            head += block
            if head.count(b"\n") >= 20 or len(head) > MAX_ROW_BYTES:
                break
        return head

    def blocks(self, size: int | None = None) -> Iterator[tuple[bytes, float]]:
        """Whole lines that each end in LF, and the share of the file that is read with them."""
        total, pending = max(self.path.stat().st_size, 1), b""
        with self.path.open("rb") as file, self._decompressed(file) as stream:
            data = stream.read(max(size or chunk.CHUNK_BYTES, 64))
            encoding = self._encoding or _encoding_of(data)
            wide = encoding is not None and encoding.startswith(("utf-16", "utf-32"))
            recode = _Recoder(self, "utf-8" if wide else encoding, self._legacy)
            decoder = codecs.getincrementaldecoder(encoding)() if wide and encoding else None
            while True:
                last = not data
                data = self._narrowed(decoder, data) if decoder else data
                # A CR at the very end may be the first half of a CRLF.
                end = data.rfind(b"\n") + 1
                end = len(data) if last else max(end, data.rfind(b"\r", end, -1) + 1)
                if end or (last and pending):
                    lines, pending = pending + memoryview(data)[:end], b""
                    yield recode(_with_line_feeds(lines)), file.tell() / total
                pending += data[end:]
                if len(pending) > MAX_ROW_BYTES:
                    raise DataError(
                        f"{self.name} has a line of over {MAX_ROW_BYTES >> 20} MiB, which is the "
                        "limit. Save the table with one row on each line."
                    )
                if last:
                    return
                data = stream.read(size or chunk.CHUNK_BYTES)

    def _narrowed(self, decoder: codecs.IncrementalDecoder, data: bytes) -> bytes:
        try:
            return decoder.decode(data, not data).encode()
        except UnicodeError as error:
            raise DataError(
                f"{self.name} is cut short, or in another encoding: {error}. "
                "Save it again, or set data.read.encoding."
            ) from error

    @contextmanager
    def _decompressed(self, file: io.BufferedReader) -> Iterator[Any]:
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


class _Recoder:
    """Turns blocks into UTF-8. The first byte beyond ASCII decides an encoding that is open."""

    def __init__(self, file: TextFile, encoding: str | None, legacy: str | None) -> None:
        self._file, self._encoding, self._legacy = file, encoding, legacy
        self._line = 1

    def __call__(self, block: bytes) -> bytes:
        # Encodings such as ISO-2022-JP spell other letters with ASCII bytes.
        if not block.isascii() or self._encoding not in (None, "utf-8", _WESTERN):
            block = self._recoded(block)
        if self._line == 1:
            block = block.removeprefix(codecs.BOM_UTF8)
        if (nul := block.find(b"\0")) >= 0:
            raise DataError(
                f"{self._at(block, nul)} holds a NUL byte, so the file is damaged or is no text. "
                "Give a CSV, Parquet, JSON Lines, Arrow or xlsx file, or set data.read.encoding."
            )
        self._line += count(block, "\n")
        return block

    def _recoded(self, block: bytes) -> bytes:
        if b"\0" in block:
            return block
        self._encoding = self._encoding or self._choose(block)
        try:
            text = block.decode(self._encoding)
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self._at(block, error.start)}: the bytes "
                f"{block[max(error.start - 10, 0) : error.end + 10]!r} are not {self._encoding}, "
                "as the rest is taken to be. Save the file as UTF-8, or set data.read.encoding."
            ) from error
        return block if self._encoding == "utf-8" else text.encode()

    def _choose(self, block: bytes) -> str:
        text = block.decode("utf-8", "replace")
        invalid = text.count("\ufffd") - block.count("\ufffd".encode())
        beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
        if beyond_ascii >= 2 * invalid:
            return "utf-8"
        if self._legacy:
            return self._legacy
        # Western words have an accent here and there; those of other scripts are nothing else.
        words = list(re.finditer(rb"[\x80-\xff]{4,}", block))
        if sum(len(word[0]) for word in words) > beyond_ascii / 3:
            from charset_normalizer import from_bytes

            guess = from_bytes(block[words[0].start() :][: 1 << 16]).best()
            raise DataError(
                f"{self._at(block, words[0].start())}: {words[0][0][:20]!r} is neither UTF-8 nor "
                "Western text. Save the file as UTF-8, or set data.read.encoding"
                + (f" (it may be {guess.encoding})." if guess else ".")
            )
        self._file.notices[:] = ["The file is not UTF-8, and was read as Windows-1252."]
        return _WESTERN

    def _at(self, block: bytes, offset: int) -> str:
        line = self._line + block.count(b"\n", 0, offset)
        return f"{self._file.name}, line {line}"


def count(block: bytes, character: str) -> int:
    """`block.count`, several times faster."""
    data, step = np.frombuffer(block, np.uint8), 1 << 18  # What fits in the processor's cache.
    stretches = (data[start : start + step] for start in range(0, len(data), step))
    return sum(int(np.count_nonzero(stretch == ord(character))) for stretch in stretches)


def _encoding_of(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[:200:2], start[1:200:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and letters.count(0) <= len(letters) / 10:
            return encoding
    return None


def _with_line_feeds(block: bytes) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return block if block.endswith(b"\n") else block + b"\n"
