"""The parts of the section share these fields for names, which YAML may take for other types."""

import datetime
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

SCALAR = {"type": ["string", "number", "boolean"]}


def as_text(value: object) -> object:
    """YAML makes a number, date or bool of `2020`, `2020-01-01` or `yes`, where a name is meant."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | datetime.date) else value


def as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(as_text(value), str) else value


ScalarText = Annotated[str, BeforeValidator(as_text), WithJsonSchema(SCALAR)]
ScalarTexts = Annotated[
    list[ScalarText],
    BeforeValidator(as_list),
    WithJsonSchema({"anyOf": [{"type": "array", "items": SCALAR}, SCALAR]}),
]


class SpecModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
