"""`Encoders` holds the fitted encoders of one fold."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from feedline import atomic
from feedline.encoding.column_types import ColumnType, Encoded
from feedline.encoding.encoders.labels import encode_label
from feedline.encoding.encoders.new_rows import stage_new_rows
from feedline.encoding.encoders.saved import FILE_NAME, Saved
from feedline.encoding.schema import Schema
from feedline.encoding.staging import Spool, Stage, text_of
from feedline.encoding.staging.stage import silent
from feedline.errors import DataError
from feedline.table import Table
from feedline.table.columns import Column, Dense, Ragged, Text, offsets_of
from feedline.usercode import Code


class Encoders:
    """The encoders encode new rows as the training rows were. `schema` describes the result."""

    def __init__(self, saved: Saved, code: Code) -> None:
        self.saved = saved
        self.schema = Schema(saved.inputs, saved.labels)
        self._code = code
        self._encoders: dict[str, ColumnType] = {
            name: encoder.bind(code) for name, encoder in saved.encoders.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoders, (self.saved, self._code)

    def __repr__(self) -> str:
        return f"<Encoders of {len(self.schema.inputs)} input(s) for {list(self.schema.labels)}>"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `encoders.json` into the folder."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        atomic.write(Path(folder, FILE_NAME), self.saved.to_json())

    @classmethod
    def load(cls, folder: str | os.PathLike[str], code: Code | None = None) -> Self:
        """The user's own encoder classes are looked for in `code`, or the working directory."""
        path = Path(folder, FILE_NAME)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise DataError(
                f"Cannot read {path}: {error.strerror}. Give a folder that Encoders.save wrote."
            ) from error
        return cls(Saved.from_json(content, path), code or Code())

    def transform(self, data: Any) -> Table:
        """Encode a file or a data frame in memory, with the labels and meta columns that it has."""
        unknown: Counter[str] = Counter()
        with Spool() as spool:
            stage = stage_new_rows(self.saved, data, spool, silent, labels=True)
            meta = [name for name in self.saved.meta if name in stage.columns]
            chunks = list(self.chunks(stage, unknown, meta))
        for text in self.unknown_notices(unknown):
            warnings.warn(text, stacklevel=2)
        return Table({name: _joined([c[name] for c in chunks]) for name in chunks[0]}, copy=False)

    def chunks(
        self, stage: Stage, unknown: Counter[str], meta: Sequence[str] = ()
    ) -> Iterator[dict[str, Column]]:
        """Yield a parsed stage's chunks, encoded. `unknown` counts what no encoder knows."""
        steps: dict[str, Callable[[Any], Encoded]] = {
            name: encoder.transform_for(stage[name]) for name, encoder in self._encoders.items()
        }
        for name, label in self.schema.labels.items():
            if name in stage.columns:
                steps[name] = partial(encode_label, label)
        for index in range(len(stage.locations.starts)):
            columns: dict[str, Column] = {}
            for name, step in steps.items():
                values, missing, strange = stage[name].apply(step, index)
                columns[name] = values
                columns[self.schema[name].missing] = Dense(missing)
                unknown[name] += strange
            for name in meta:
                columns[name] = Text.from_strings(text_of(stage[name][index]).fill_null(""))
            yield columns

    def unknown_notices(self, unknown: Counter[str]) -> list[str]:
        """Return the notices for the counts that `chunks` made."""
        notices = []
        for name, count in (+unknown).items():
            if name in self.schema.labels:
                what = "row(s) of an unseen class, which count as having no label"
            else:
                what = self._encoders[name].describe_unknown()
            notices.append(f"{name!r} has {count:,} {what}.")
        return notices


def _joined(parts: list[Any]) -> Column:
    if isinstance(parts[0], Dense):
        return Dense(np.concatenate([part.values for part in parts]))
    rows = [part.utf8 if isinstance(part, Text) else part for part in parts]
    lengths = np.concatenate([part.lengths() for part in rows])
    joined = Ragged(np.concatenate([part.flat for part in rows]), offsets_of(lengths))
    return Text(joined) if isinstance(parts[0], Text) else joined
