"""This module validates the `data` section as a whole."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from feedline.encoding.spec.columns import InputSpec, LabelSpec
from feedline.encoding.spec.fields import (
    SCALAR,
    ScalarText,
    ScalarTexts,
    SpecModel,
    as_list,
    as_text,
)
from feedline.encoding.spec.read import ReadSpec
from feedline.encoding.spec.split import SplitSpec
from feedline.usercode import is_reference


def _columns_field(description: str, **default: Any) -> Any:
    def allow_names(schema: dict[str, Any]) -> None:
        keys = ["anyOf"] if "anyOf" in schema else ["type", "additionalProperties"]
        by_name = {key: schema.pop(key) for key in keys}
        schema["anyOf"] = [by_name, {"type": "array"}, SCALAR]

    return Field(description=description, json_schema_extra=allow_names, **default)


class DataSpec(SpecModel):
    """The table to learn from.

    >>> spec = DataSpec.model_validate({"labels": ["class"], "inputs": {"age": "number"}})
    >>> spec.model_dump(mode="json", exclude_defaults=True)
    {'inputs': {'age': 'number'}, 'labels': {'class': None}}
    """

    path: str | None = Field(
        default=None,
        description="A file, or a folder or glob of parts, relative to the experiment file.",
    )
    inputs: dict[ScalarText, InputSpec] | None = _columns_field(
        "The model's inputs and their types. Default: every other column, inferred.", default=None
    )
    labels: dict[ScalarText, LabelSpec] = _columns_field("The columns to predict, and their types.")
    meta: ScalarTexts = Field(
        default=[],
        description="Columns carried along to the predictions and never shown to the model.",
    )
    split: SplitSpec = Field(default=SplitSpec(), description="Training, validation and test rows.")
    read: ReadSpec = Field(
        default=ReadSpec(), description="How to read the file, where that is unclear."
    )

    @field_validator("path", mode="before")
    @classmethod
    def _accept_paths(cls, path: object) -> object:
        return fspath(path) if isinstance(path, PathLike) else path

    @field_validator("read", mode="before")
    @classmethod
    def _accept_null(cls, read: object) -> object:
        return {} if read is None else read

    @field_validator("inputs", "labels", mode="before")
    @classmethod
    def _accept_names(cls, value: object) -> object:
        if value is None:
            return None
        columns = as_list(value)
        if isinstance(columns, list | tuple):
            pairs: list[tuple[object, object]] = []
            for item in columns:
                if not isinstance(as_text(item), str | Mapping):
                    raise ValueError(f"{item!r} is not a column's name.")
                pairs.extend(item.items() if isinstance(item, Mapping) else [(item, None)])
            columns = dict(pairs)
        if columns == {}:
            raise ValueError("Name at least one column.")
        return columns

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        roles: dict[str, str] = {}
        for role, names in (("labels", self.labels), ("inputs", self.inputs), ("meta", self.meta)):
            for name in names or ():
                if name in roles:
                    where = "twice" if roles[name] == role else f"and under {roles[name]}"
                    raise ValueError(f"The column {name!r} is under {role} {where}. Keep one.")
                roles[name] = role
        return self

    def references(self) -> list[str]:
        """Return the `file.py:name` of each of the user's own encoders."""
        types = (column.type for column in (self.inputs or {}).values())
        return list(dict.fromkeys(name for name in types if name and is_reference(name)))
