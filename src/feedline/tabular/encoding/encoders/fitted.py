"""This module reads and encodes new rows with one fold's encoders, however they were saved."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from feedline.common import atomic
from feedline.common.usercode import Code
from feedline.data.table import Table
from feedline.data.table.columns import Column, Dense, Ragged, Sparse, Text, offsets_of
from feedline.errors import DataError, abridged
from feedline.tabular.encoding.column_types import (
    ColumnType,
    Encoded,
    chunk_rows,
    keep_for,
    parse_columns,
)
from feedline.tabular.encoding.column_types.number import Bounded
from feedline.tabular.encoding.column_types.vector import VectorColumn
from feedline.tabular.encoding.encoder_classes import by_reference
from feedline.tabular.encoding.encoders.labels import encode_label
from feedline.tabular.encoding.encoders.saved import FILE_NAME, Saved
from feedline.tabular.encoding.pretrained import Pretrained
from feedline.tabular.encoding.reading.annotated import as_source
from feedline.tabular.encoding.reading.derived import in_source, open_with_derived
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.reading.source import SourceReader
from feedline.tabular.encoding.schema import FINAL, Schema
from feedline.tabular.encoding.spec import InputSpec, LabelSpec, ReadSpec
from feedline.tabular.encoding.staging.column import Keep, text_of
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import ProgressCallback, Stage, require_columns, silent
from feedline.tabular.encoding.tasks import TaskColumn

_ABOUT_THE_FILE = ("format", "encoding", "separator", "quote", "header_line", "names", "sheet")
_USUAL_UNKNOWN = 0.01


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
        """Write `encoders.json` into the folder, and a copy of any pretrained model."""
        for pretrained in _models_of(self.saved):
            pretrained.copy_to(Path(folder))
        _write(self.saved, Path(folder))

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        code: Code | None = None,
        *,
        encoders: Sequence[type] = (),
    ) -> Self:
        """The user's own encoder classes are looked for in `code`, or the working directory.

        `encoders` gives those from a notebook or a script, which have no file of their own.
        """
        saved, code = Saved.load(Path(folder)), code or Code()
        places = Path(folder).absolute(), Path(folder).resolve().parent  # Folds share their copies.
        found = {name: encoder.with_copies(places) for name, encoder in saved.encoders.items()}
        objects = {**code.objects, **by_reference(encoders)}
        return cls(replace(saved, encoders=found), replace(code, objects=objects))

    def transform(self, data: Any, *, labels: bool = True) -> Table:
        """Encode a file or a data frame in memory, with the meta columns and `labels` it has."""
        unknown: Counter[str] = Counter()
        with Spool() as spool:
            stage = stage_new_rows(self.saved, data, spool, silent, labels=labels)
            meta = [name for name in self.saved.meta if name in stage.columns]
            chunks = list(self.chunks(stage, unknown, meta))
        frequent = self.frequent(unknown, len(stage))
        for text in (*self.unknown_notices(frequent), *self.outlier_warnings(unknown)):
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
        for index, start in enumerate(stage.locations.starts):
            columns: dict[str, Column] = {}
            for name, step in steps.items():
                with stage[name].blamed(start):
                    values, missing, strange = step(stage[name][index])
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
            elif isinstance(self._encoders[name], Bounded):
                continue
            else:
                what = self._encoders[name].describe_unknown()
            notices.append(f"{name!r} has {count:,} {what}.")
        return notices

    def frequent(self, unknown: Counter[str], rows: int) -> Counter[str]:
        """Return those counts that are too high for the rare categories or letters of any data."""

        def is_frequent(name: str) -> bool:
            if (column := self.schema.inputs.get(name)) is None:
                return True
            cells = rows * (column.shape[0] if column.form == "sequence" else 1)
            return unknown[name] > _USUAL_UNKNOWN * cells

        return Counter({name: unknown[name] for name in +unknown if is_frequent(name)})

    def outlier_warnings(self, unknown: Counter[str]) -> list[str]:
        """Return one warning for all the wild values that `chunks` bounded, if there are any."""
        counts = {
            name: count
            for name, count in (+unknown).most_common()
            if isinstance(self._encoders.get(name), Bounded)
        }
        if not counts:
            return []
        where = abridged([f"{count:,} in {name!r}" for name, count in counts.items()])
        cause, advice = "and were bounded", ""
        for name in counts:
            if isinstance(vector := self._encoders[name], VectorColumn) and vector.shares:
                cause += ", or were preprocessed in another way"
                advice = f" The training rows of {name!r} hold {vector.shares.describe()}."
                break
        return [
            f"{sum(counts.values()):,} value(s) lie far outside the range of the training rows, "
            f"{cause}: {where}. Check them for mistakes or another unit.{advice}"
        ]


def save_folds(
    folds: Sequence[Encoders], root: Path, denied: int, final: Encoders | None = None
) -> list[Pretrained]:
    """Save each fold's encoders and the final fit's, and return the models that they share.

    The encoders' files lack the permissions in `denied`.
    """
    models = _models_of(folds[0].saved)
    for pretrained in models:
        pretrained.copy_to(root)
    for number, encoders in enumerate(folds):
        _write(encoders.saved, root / str(number), denied)
    if final:
        _write(final.saved, root / FINAL, denied)
    return models


def _models_of(saved: Saved) -> list[Pretrained]:
    return list(dict.fromkeys(model for each in saved.encoders.values() for model in each.needs()))


def _write(saved: Saved, folder: Path, denied: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    atomic.write(folder / FILE_NAME, saved.to_json(), denied)


def stage_new_rows(
    saved: Saved, source: Any, spool: Spool, progress: ProgressCallback, *, labels: bool
) -> Stage:
    """Stage all inputs, and the meta columns and, if asked for, the labels that the source has."""
    read = ReadSpec.model_validate(saved.read).under(saved.format)
    if not isinstance(source, str | os.PathLike):
        source = as_source(source, saved.may_stack)
    reader = _open(saved, source, read)
    present, width = set(reader.columns), saved.hints.numbered
    if reader.numbered and saved.is_shifted(present):
        raise DataError(
            f"{reader.name} has {reader.numbered} columns and no header, but the training file "
            f"has {width}. Give it the same columns; those of the labels may be empty."
        )
    specs: dict[str, InputSpec | LabelSpec] = {
        name: InputSpec(type=column.type, format=saved.date_formats.get(name))
        for name, column in saved.inputs.items()
    }
    for name, label in saved.labels.items():
        needs = [tidy_name(name)]
        if labels and label.source:
            tasks = TaskColumn(
                name, label.classes, label.source, read, label.separator, label.missing_value
            )
            if present.issuperset(needs := tasks.needs):
                reader.derive(tidy_name(name), tasks)
        if labels and present.issuperset(needs):
            specs[name] = LabelSpec(type=label.form)
    keeps = {name: keep_for(spec) for name, spec in specs.items()}
    keeps |= {name: Keep.ALL for name in saved.meta if tidy_name(name) in present}
    stage = Stage(reader, keeps, read, spool, progress, chunk_rows=chunk_rows(specs.values()))
    parse_columns(stage, specs, saved.hints)
    return stage


def _open(saved: Saved, source: Any, read: ReadSpec) -> SourceReader:
    """Try the training file's settings and detection, and take the first that finds the inputs."""
    detected = read.model_validate(read.model_dump(exclude=set(_ABOUT_THE_FILE)))
    trained = read.model_copy(update={"encoding": None})
    # Names that stand in for a header fit any file, even one that has a header.
    attempts = [detected, trained] if read.names else [trained, detected]
    wanted = dict.fromkeys(saved.inputs, "the model takes as an input")
    opened = partial(open_with_derived, source, options=saved.options, new_rows=True)
    errors = {}
    for attempt in attempts:
        try:
            reader = opened(attempt, wanted, saved.windows, legacy_encoding=read.encoding)
            if read.names and attempt is detected and reader.has_bed_files:
                with suppress(DataError):  # BED's own names may stand for other columns here.
                    reader = opened(trained, wanted, saved.windows)
            require_columns(reader, in_source(wanted, saved.options, saved.windows))
            return reader
        except DataError as error:
            errors[attempt is detected] = error
    raise errors[True]


def _joined(parts: list[Any]) -> Column:
    if isinstance(parts[0], Dense):
        return Dense(np.concatenate([part.values for part in parts]))
    if isinstance(parts[0], Sparse):
        entries: Any = _joined([part.entries for part in parts])
        return Sparse(entries, parts[0].default)
    rows = [part.utf8 if isinstance(part, Text) else part for part in parts]
    lengths = np.concatenate([part.lengths() for part in rows])
    joined = Ragged(np.concatenate([part.flat for part in rows]), offsets_of(lengths))
    return Text(joined) if isinstance(parts[0], Text) else joined
