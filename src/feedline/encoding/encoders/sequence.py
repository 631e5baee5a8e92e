"""The encoder of sequences, such as DNA: one byte for each letter."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import polars as pl

from feedline.encoding.cells.spelling import refuse
from feedline.encoding.encoders.contract import Encoded, InputLayout
from feedline.encoding.spec import InputSpec
from feedline.encoding.staging import StagedColumn, absent, text_of
from feedline.table.columns import Ragged, offsets_of


@dataclass(frozen=True)
class Sequence:
    alphabet: str
    length: int
    truncate: bool
    kind: Literal["sequence"] = "sequence"

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec) -> Self:
        """The model's input must be long enough for the whole file, rows without a label too."""
        assert spec.alphabet
        length = spec.length or max(
            1, column.longest_unlabelled, *(int(_lengths(p).max()) for p in column)
        )
        return cls(spec.alphabet, length, spec.truncate)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("sequence", (self.length, len(self.alphabet)), alphabet=self.alphabet)

    def fills(self, pieces: Iterable[pl.Series]) -> bool:
        """Whether no row needs padding."""
        return all(_lengths(piece).min() >= self.length for piece in pieces)

    def transform(self, piece: pl.Series) -> Encoded:
        piece = text_of(piece)
        lengths = _lengths(piece)
        if (long := lengths > self.length).any():
            if not self.truncate:
                refuse(
                    long,
                    f"has {lengths[long][0]:,} letters, but the column's length is "
                    f"{self.length:,}. Shorten it, or give the column a greater length or "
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

    @cached_property
    def _codes(self) -> bytes:
        """Case counts only for an alphabet that has a letter in both cases."""
        either_case = len(set(self.alphabet.upper())) == len(self.alphabet)
        codes = bytearray(256)
        for code, letter in enumerate(self.alphabet, 1):
            for spelling in (letter.lower(), letter.upper()) if either_case else letter:
                codes[ord(spelling)] = code
        return bytes(codes)


def _lengths(piece: pl.Series) -> np.ndarray:
    return text_of(piece).str.len_chars().fill_null(0).to_numpy()
