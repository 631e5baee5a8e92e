"""A spool holds pieces of columns in memory up to a budget, and beyond it in an unnamed file."""

import io
import tempfile
import threading
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from feedline.tabular.encoding.cells.spelling import Floats

MEMORY_BYTES = 128 << 20

Piece: TypeAlias = Floats | pl.Series
"""A piece is one chunk of one column: numbers with NaN where missing, or cells with null there."""


class _Spilled(NamedTuple):
    start: int
    size: int
    shape: tuple[int, ...] | None
    """A series has no shape."""


PieceHandle: TypeAlias = Piece | _Spilled


class Spool(AbstractContextManager["Spool"]):
    """Once all pieces are put, several threads may get them."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._held = 0
        self._turn = threading.Lock()

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def put(self, piece: Piece) -> PieceHandle:
        if isinstance(piece, pl.Series):
            # polars leaves the 16 bytes that each string's view takes out of its estimate.
            self._held += int(piece.estimated_size()) + 16 * len(piece) * (piece.dtype == pl.String)
        else:
            self._held += piece.nbytes
        if self._held <= MEMORY_BYTES:
            return piece
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        start = self._file.seek(0, io.SEEK_END)
        if isinstance(piece, pl.Series):
            buffer = io.BytesIO()
            piece.to_frame("cells").write_ipc_stream(buffer)
            return _Spilled(start, self._file.write(buffer.getbuffer()), None)
        return _Spilled(start, self._file.write(piece.ravel().data), piece.shape)

    def get(self, handle: PieceHandle) -> Piece:
        if not isinstance(handle, _Spilled):
            return handle
        assert self._file
        with self._turn:
            self._file.seek(handle.start)
            content = self._file.read(handle.size)
        if handle.shape is None:
            return pl.read_ipc_stream(content).to_series()
        return np.frombuffer(content, np.float64).reshape(handle.shape)
