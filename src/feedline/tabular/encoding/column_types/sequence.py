"""The type `sequence` holds letters, such as DNA, at one byte each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense, Ragged, offsets_of
from feedline.errors import DataError
from feedline.tabular.encoding.cells.spelling import Mask, refuse
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.schema import Input
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent, text_of

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


@dataclass(frozen=True)
class SequenceColumn(ColumnType):
    alphabet: str
    length: int
    truncate: bool

    @classmethod
    def complete(cls, column: StagedColumn, spec: InputSpec) -> InputSpec:
        return spec.model_copy(update={"alphabet": spec.alphabet or _alphabet_of(column)})

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        """The model's input must be long enough for the whole file, rows without a label too."""
        assert spec.alphabet
        length = spec.length or max(
            1, column.longest_unlabelled, *(int(_lengths(p).max()) for p in column)
        )
        return cls(spec.alphabet, length, spec.truncate)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("sequence", (self.length, len(self.alphabet)), alphabet=self.alphabet)

    def transform(self, piece: pl.Series) -> Encoded:
        piece = text_of(piece)
        lengths = _lengths(piece)
        if (long := lengths > self.length).any():
            if not self.truncate:
                refuse(
                    long,
                    f"has {lengths[long][0]:,} letters, but the column's length is "
                    f"{self.length:,}. Shorten it, or tune with a greater length or "
                    "truncate: true.",
                )
            piece, lengths = piece.str.slice(0, self.length), lengths.clip(max=self.length)
        # Each character beyond ASCII becomes one byte that no alphabet has.
        text = piece.str.join().item()
        if not text.isascii():
            text = piece.str.replace_all(r"[^\x00-\x7f]", "\x80").str.join().item()
        codes = np.frombuffer(text.encode("latin-1").translate(self._codes), np.uint8)
        unknown = len(codes) - int(np.count_nonzero(codes))
        return Encoded(Ragged(codes, offsets_of(lengths)), absent(piece), unknown)

    def transform_for(self, column: StagedColumn) -> Callable[[Any], Encoded]:
        def dense(piece: pl.Series) -> Encoded:
            rows, missing, unknown = self.transform(piece)
            assert isinstance(rows, Ragged)
            return Encoded(Dense(rows.values.reshape(-1, self.length)), missing, unknown)

        full = all(_lengths(piece).min() >= self.length for piece in column)
        return dense if full else self.transform

    @classmethod
    def describe(cls, column: Input, low: float, high: float) -> dict[str, Any]:
        return {"alphabet": column.alphabet, "lengths": [int(low), int(high)]}

    def describe_unknown(self) -> str:
        return f"letter(s) outside the alphabet {self.alphabet}, which count as unknown"

    @cached_property
    def _codes(self) -> bytes:
        """Case counts only for an alphabet that has a letter in both cases."""
        either_case = len(set(self.alphabet.upper())) == len(self.alphabet)
        codes = bytearray(256)
        for code, letter in enumerate(self.alphabet, 1):
            for spelling in (letter.lower(), letter.upper()) if either_case else letter:
                codes[ord(spelling)] = code
        return bytes(codes)


def known_alphabet(sample: pl.Series) -> str | None:
    text = sample.str.slice(0, 1000).str.join().item().upper().encode()
    counts = np.bincount(np.frombuffer(text, np.uint8), minlength=256)

    def share(letters: str) -> float:
        return float(counts[list(letters.encode())].sum() / max(len(text), 1))

    ambiguous = share("ACGTUN-RYSWKMBDHV") > 0.99 and share("ACGTU") > 0.75
    if ambiguous or (share("ACGTUN-") > 0.95 and share("ACGTU") > 0.5):
        return "ACGU" if share("U") > share("T") else "ACGT"
    return AMINO_ACIDS if share(AMINO_ACIDS + "X-*") > 0.98 else None


def _alphabet_of(column: StagedColumn) -> str:
    """Return the letters of DNA, RNA or proteins, or else all the column's ASCII characters."""
    if alphabet := known_alphabet(column.sample()):
        return alphabet
    seen = np.zeros(256, bool)
    for cells in column.texts():
        seen[np.frombuffer(cells.str.join().item().encode(), np.uint8)] = True
    if not seen[:128].any():
        raise DataError(f"The column {column.name!r} has no ASCII letters, so it is no sequence.")
    return "".join(map(chr, np.flatnonzero(seen[:128])))


def _lengths(piece: pl.Series) -> np.ndarray:
    return text_of(piece).str.len_chars().fill_null(0).to_numpy()
