"""The file `encoders.json` holds one fold's schema and encoders as plain data."""

import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from feedline.common import checked_json
from feedline.common.usercode import is_reference
from feedline.errors import DataError
from feedline.tabular.encoding.column_types import column_type
from feedline.tabular.encoding.reading.windows import Windows
from feedline.tabular.encoding.rules import ENCODING_VERSION, Rules
from feedline.tabular.encoding.schema import OPTIONAL, UNSAVED, Input, Label, Schema
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.staging.parsing import ParseHints

FILE_NAME = "encoders.json"
_HINTS_KEY = "habits"
"""The key under which the file stores `Saved.hints`."""
_MEANING = "classes", "tags", "alphabet", "mean", "scale", "values"


@dataclass(frozen=True)
class Saved:
    inputs: dict[str, Input]
    labels: dict[str, Label]
    encoders: dict[str, Any]
    """Each input has an instance of its `ColumnType`."""
    meta: list[str]
    read: dict[str, Any]
    """This is the training run's `data.read`."""
    date_formats: dict[str, str]
    hints: ParseHints
    """How the training file spelled its values. The names of these fields are stored."""
    format: Annotated[int, Field(ge=1)] = ENCODING_VERSION
    """New rows are read by the rules of this version, as the training rows were."""

    @property
    def rules(self) -> Rules:
        return Rules(self.format)

    @property
    def windows(self) -> dict[str, Windows]:
        """This says how each interval is cut from its genome."""
        return {n: self.encoders[n].windows for n, c in self.inputs.items() if c.type == "interval"}

    @cached_property
    def options(self) -> dict[str, str]:
        """This is `DataSpec.options`."""
        return {name: c.option_of for name, c in self.inputs.items() if c.option_of}

    def of_variant(self, variant: Mapping[str, str], kept: Container[str] = ()) -> "Saved":
        """Return the encoders of `Schema.of_variant`."""
        inputs = dict(Schema(self.inputs, self.labels).of_variant(variant, kept).inputs)
        stored = {name: variant.get(name, name) for name in [*inputs, *self.labels]}

        def own(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: values[key] for name, key in stored.items() if key in values}

        by_column: Any = {key: own(v) for key, v in vars(self.hints).items() if isinstance(v, dict)}
        truths = tuple(own(dict.fromkeys(self.hints.truths)))
        hints = replace(self.hints, truths=truths, **by_column)
        encoders, formats = own(self.encoders), own(self.date_formats)
        return replace(self, inputs=inputs, encoders=encoders, date_formats=formats, hints=hints)

    @property
    def meaning(self) -> str:
        """The names and units that the codes stand for, which equal tables need not share."""
        columns = [*self.encoders.values(), *self.labels.values()]
        fitted = [[getattr(column, key, None) for key in _MEANING] for column in columns]
        return json.dumps([fitted, self.hints.features])

    def may_stack(self, name: str) -> bool:
        """Return whether this column is a vector input whose arrays keep their shape."""
        names = [name, *(option for option, column in self.options.items() if column == name)]
        is_vector = any(n in self.inputs and self.inputs[n].type == "vector" for n in names)
        return is_vector and self.rules.keeps_array_shapes

    def is_shifted(self, columns: Iterable[str]) -> bool:
        """Return whether a gap or an addition may have moved a headerless file's inputs."""
        differing = {str(number + 1) for number in range(self.hints.numbered)} ^ set(columns)
        tasks = [
            n for each in self.labels.values() if each.source == "columns" for n in each.classes
        ]
        return bool(self.hints.numbered) and not differing <= {*self.labels, *self.meta, *tasks}

    def to_json(self) -> bytes:
        encoders = {
            name: {**_fields(encoder), "kind": _kind(self.inputs[name])}
            for name, encoder in self.encoders.items()
        }
        stored = {_HINTS_KEY if name == "hints" else name: v for name, v in _fields(self).items()}
        content = {"format": self.format, **stored, "encoders": encoders}
        return checked_json.dumps(content, default=_fields)

    @staticmethod
    def load(folder: Path) -> "Saved":
        path = folder / FILE_NAME
        try:
            content = path.read_bytes()
        except OSError as error:
            raise DataError(
                f"Cannot read {path}: {error.strerror}. Give a folder that Encoders.save wrote."
            ) from error
        return Saved.from_json(content, path)

    @staticmethod
    def from_json(content: bytes, where: object) -> "Saved":
        try:
            values = json.loads(content)
            if (version := values["format"]) <= ENCODING_VERSION:
                checked_json.verify(content)
                saved: Saved = _adapter(Saved).validate_python(
                    values | {"hints": values[_HINTS_KEY]}
                )
                ReadSpec.model_validate(saved.read)
                kinds = {name: each["kind"] for name, each in saved.encoders.items()}
                if kinds != {name: _kind(column) for name, column in saved.inputs.items()}:
                    raise ValueError("the inputs and the encoders differ")
                encoders = {
                    name: _adapter(column_type(saved.inputs[name].type)).validate_python(each)
                    for name, each in saved.encoders.items()
                }
                return replace(saved, encoders=encoders)
        except (KeyError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"{where} is damaged ({reason}). Restore it from a copy.") from error
        raise DataError(
            f"{where} has format {version}, and this feedline reads up to {ENCODING_VERSION}. "
            "Upgrade feedline."
        )


def _kind(column: Input) -> str:
    return "custom" if is_reference(column.type) else column.type


def _fields(item: Any) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, this copies nothing, which shows with thousands of columns."""
    return {
        name: getattr(item, name)
        for name, optional, default in _saved_fields(item.__class__)
        if not (optional and getattr(item, name) == default)
    }


@cache
def _saved_fields(kind: Any) -> list[tuple[str, bool, Any]]:
    saved = [field for field in fields(kind) if field.metadata != UNSAVED]
    defaults = (f.default if f.default_factory is MISSING else f.default_factory() for f in saved)
    return [(f.name, f.metadata == OPTIONAL, d) for f, d in zip(saved, defaults, strict=True)]


_adapter: Any = cache(TypeAdapter)
