"""The file `encoders.json`."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeAlias

from pydantic import Field, TypeAdapter

from feedline.encoding.encoders.category import Category
from feedline.encoding.encoders.custom import Custom
from feedline.encoding.encoders.numeric import Date, Number, Rank, Vector
from feedline.encoding.encoders.sequence import Sequence
from feedline.encoding.schema import Input, Label
from feedline.encoding.spec import ReadSpec
from feedline.encoding.staging import ParseHints
from feedline.errors import DataError

FILE_NAME = "encoders.json"
FORMAT_VERSION = 1

Learned: TypeAlias = Number | Vector | Rank | Date | Category | Sequence | Custom


@dataclass(frozen=True)
class Saved:
    inputs: dict[str, Input]
    labels: dict[str, Label]
    encoders: dict[str, Annotated[Learned, Field(discriminator="kind")]]
    meta: list[str]
    read: dict[str, Any]
    """The training run's `data.read`."""
    date_formats: dict[str, str]
    habits: ParseHints

    def to_json(self) -> bytes:
        return (
            json.dumps({"format": FORMAT_VERSION, **vars(self)}, default=_fields).encode() + b"\n"
        )

    @staticmethod
    def from_json(content: bytes, where: object) -> "Saved":
        try:
            values = json.loads(content)
            if (version := values["format"]) <= FORMAT_VERSION:
                saved = _adapter().validate_python(values)
                ReadSpec.model_validate(saved.read)
                if saved.inputs.keys() != saved.encoders.keys():
                    raise ValueError("the inputs and the encoders differ")
                return saved
        except (KeyError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"{where} is damaged ({reason}). Restore it from a copy.") from error
        raise DataError(
            f"{where} has format {version}, and this feedline reads up to {FORMAT_VERSION}. "
            "Upgrade feedline."
        )


def _fields(item: Any) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, this copies nothing, which shows with thousands of columns."""
    return {name: getattr(item, name) for name in item.__dataclass_fields__}


@cache
def _adapter() -> TypeAdapter[Saved]:
    return TypeAdapter(Saved)
