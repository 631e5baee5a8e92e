"""This module reads new rows with a training run's types, however their file was saved."""

from typing import Any

from feedline.encoding.column_types import keep_for, parse_columns
from feedline.encoding.encoders.saved import Saved
from feedline.encoding.reading import SourceReader, open_reader, tidy_name
from feedline.encoding.spec import InputSpec, LabelSpec, ReadSpec
from feedline.encoding.staging import Keep, Spool, Stage, require_columns
from feedline.encoding.staging.stage import ProgressCallback
from feedline.errors import DataError

_ABOUT_THE_FILE = ("format", "encoding", "separator", "quote", "header_line", "names", "sheet")


def stage_new_rows(
    saved: Saved, source: Any, spool: Spool, progress: ProgressCallback, *, labels: bool
) -> Stage:
    """Stage all inputs, and the meta columns and, if asked for, the labels that the source has."""
    read = ReadSpec.model_validate(saved.read)
    reader = _open(saved, source, read)
    present = set(reader.columns)
    specs: dict[str, InputSpec | LabelSpec] = {
        name: InputSpec(type=column.type, format=saved.date_formats.get(name))
        for name, column in saved.inputs.items()
    }
    for name, label in saved.labels.items():
        if labels and tidy_name(name) in present:
            specs[name] = LabelSpec(type=label.form)
    keeps = {name: keep_for(spec) for name, spec in specs.items()}
    keeps |= {name: Keep.ALL for name in saved.meta if tidy_name(name) in present}
    stage = Stage(reader, keeps, read, spool, progress)
    if not len(stage):
        raise DataError(f"{stage.name} is empty: it has column names but no rows. Add rows.")
    parse_columns(stage, specs, saved.habits)
    return stage


def _open(saved: Saved, source: Any, read: ReadSpec) -> SourceReader:
    """Try the training file's settings and detection, and take the first that finds the inputs."""
    detected = ReadSpec.model_validate(read.model_dump(exclude=set(_ABOUT_THE_FILE)))
    trained = read.model_copy(update={"encoding": None})
    # Names that stand in for a header fit any file, even one that has a header.
    attempts = [detected, trained] if read.names else [trained, detected]
    wanted = dict.fromkeys(saved.inputs, "the model takes as an input")
    errors = {}
    for attempt in attempts:
        try:
            reader = open_reader(source, attempt, wanted, legacy_encoding=read.encoding)
            require_columns(reader, wanted)
            return reader
        except DataError as error:
            errors[attempt is detected] = error
    raise errors[True]
