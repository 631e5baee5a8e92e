"""This module lists the types of columns, and validates the settings of one input or label."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from pydantic import (
    Field,
    GetJsonSchemaHandler,
    JsonValue,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from feedline.encoding.spec.fields import ScalarText, SpecModel
from feedline.errors import suggest
from feedline.usercode import is_reference


class RegisteredType(NamedTuple):
    """This is what validation needs of a `ColumnType`, whose own module imports polars."""

    path: str
    """The class is imported from this `module:name`."""
    settings: Collection[str] = ()
    """The type takes these fields of `InputSpec`."""


_TYPES = "feedline.encoding.column_types"
INPUT_TYPES = {
    "number": RegisteredType(f"{_TYPES}.number:NumberColumn", {"standardize"}),
    "category": RegisteredType(f"{_TYPES}.category:CategoryColumn", {"max_categories"}),
    "rank": RegisteredType(f"{_TYPES}.rank:RankColumn"),
    "date": RegisteredType(f"{_TYPES}.date:DateColumn", {"format"}),
    "vector": RegisteredType(f"{_TYPES}.vector:VectorColumn", {"standardize"}),
    "sequence": RegisteredType(
        f"{_TYPES}.sequence:SequenceColumn", {"alphabet", "length", "truncate"}
    ),
}
_CUSTOM = RegisteredType(f"{_TYPES}.custom:CustomColumn", {"params"})
_LABEL_SETTINGS = {"number": {"standardize"}, "category": {"positive", "max_categories"}}


def registered_type(name: str) -> RegisteredType:
    return _CUSTOM if is_reference(name) else INPUT_TYPES[name]


class _ColumnSpec(SpecModel):
    """A column's type alone may stand for its settings, and null for an inferred type."""

    type: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        if value is None or isinstance(value, str):
            return {"type": value}
        if not isinstance(value, Mapping | cls):
            raise ValueError(
                f"{value!r} does not describe a column. Give a type such as 'number', "
                "or settings such as {type: number, standardize: false}."
            )
        return value

    @model_serializer(mode="wrap")
    def _shorten(self, dump: SerializerFunctionWrapHandler) -> Any:
        return dump(self) if self._settings() else self.type

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = handler(core_schema)
        settings = handler.resolve_ref_schema(schema)
        if "properties" in settings:
            long_form, short_form = dict(settings), settings["properties"]["type"]
            settings.clear()
            settings["anyOf"] = [short_form, long_form]
        return schema

    def _settings(self) -> list[str]:
        return [
            name
            for name, field in type(self).model_fields.items()
            if name != "type" and getattr(self, name) != field.default
        ]

    def _check_settings(self, types: Mapping[str, Collection[str]]) -> None:
        """Refuse an unknown type, and settings that belong to another one."""
        if self.type is not None and self.type not in types:
            raise ValueError(f"There is no type {self.type!r}. {suggest(self.type, types)}")
        for setting in self._settings():
            if self.type is None or setting not in types[self.type]:
                owners = " or ".join(name for name in types if setting in types[name])
                raise ValueError(
                    f"{setting!r} is a setting of type {owners or 'file.py:Encoder'}, "
                    f"but the type is {self.type or 'not given'}."
                )


def _type_field(types: Mapping[str, object], description: str, *, custom: bool) -> Any:
    forms: list[JsonValue] = [{"enum": [*types, None]}]
    if custom:
        forms.append({"type": "string", "pattern": r"\.py:\w+$"})
    return Field(default=None, description=description, json_schema_extra={"anyOf": forms})


class InputSpec(_ColumnSpec):
    """How one input column is encoded."""

    type: str | None = _type_field(
        INPUT_TYPES,
        f"{', '.join(INPUT_TYPES)} or file.py:Encoder. Default: inferred.",
        custom=True,
    )
    standardize: bool = Field(
        default=True,
        description="number, vector: scale to the training rows' mean 0 and deviation 1.",
    )
    max_categories: int | None = Field(
        default=None,
        ge=1,
        description="category: keep this many of the most frequent; the rest count as unseen.",
    )
    alphabet: ScalarText | None = Field(
        default=None, description="sequence: its letters, such as ACGT. Default: inferred."
    )
    length: int | None = Field(
        default=None,
        ge=1,
        description="sequence: the letters that the model gets. Default: the longest.",
    )
    truncate: bool = Field(
        default=False, description="sequence: cut the end off a longer one instead of refusing it."
    )
    format: str | None = Field(
        default=None,
        description="date: its strftime format, such as '%d.%m.%Y'. Default: inferred.",
    )
    params: dict[str, JsonValue] = Field(
        default={}, description="file.py:Encoder: the arguments of its constructor."
    )

    @field_validator("alphabet")
    @classmethod
    def _check_alphabet(cls, alphabet: str | None) -> str | None:
        if alphabet is None:
            return None
        if not alphabet or not alphabet.isascii():
            raise ValueError(f"{alphabet!r} is no alphabet. Give ASCII letters, such as ACGT.")
        if repeated := [letter for letter, n in Counter(alphabet).items() if n > 1]:
            raise ValueError(f"The alphabet {alphabet!r} has {repeated[0]!r} twice.")
        return alphabet

    @model_validator(mode="after")
    def _check(self) -> Self:
        types = {name: registered.settings for name, registered in INPUT_TYPES.items()}
        if self.type and is_reference(self.type):
            types[self.type] = _CUSTOM.settings
        self._check_settings(types)
        return self


class LabelSpec(_ColumnSpec):
    """How one label column is encoded."""

    type: str | None = _type_field(
        _LABEL_SETTINGS, "number or category. Default: inferred.", custom=False
    )
    standardize: bool = Field(
        default=True,
        description="number: train on scaled values. Results are in its own units either way.",
    )
    positive: ScalarText | None = Field(
        default=None,
        description="category: the class that binary metrics count. Default: the rarer one.",
    )
    max_categories: int | None = Field(
        default=None, ge=2, description="category: the most classes to accept."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_settings(_LABEL_SETTINGS)
        return self
