"""Opening an experiment file."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from feedline.errors import ExperimentError
from feedline.experiment.settings.experiment import Experiment, checked
from feedline.search.settings.document import MAX_BYTES, from_yaml
from feedline.search.settings.mistakes import KeyPath, dotted


@dataclass(frozen=True)
class Loaded:
    experiment: Experiment
    path: Path
    """Absolute. The paths in the experiment are as written: relative to this file's folder."""
    _lines: Mapping[KeyPath, int] = field(repr=False)

    def line_of(self, key: str) -> int | None:
        """The line of a dotted key such as `train.optimizer.name`.

        For a key that the file does not spell out, as under a choice, it is the line of the nearest
        one around it, and None if the whole section is left to its defaults.
        """
        lines = {dotted(place): line for place, line in self._lines.items() if place}
        while key and key not in lines:
            key = key.rpartition(".")[0]
        return lines.get(key)


def load(path: str | PathLike[str], *, model: str | None = None) -> Loaded:
    """Read a YAML or JSON experiment. One ExperimentError lists all its mistakes, with their lines.

    `model` is as for `parse`.
    """
    path = Path(path)
    document = from_yaml(_text_of(path), str(path))
    return Loaded(checked(document, str(path), model), path.absolute(), document.lines)


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ExperimentError(f"Cannot read the experiment {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ExperimentError(
            f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for an experiment file. "
            "If it holds the data, name it under data.path."
        )
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ExperimentError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8.") from None
