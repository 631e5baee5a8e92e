"""An experiment's `data` section says which columns to use, and how to read and split them."""

import codecs
import datetime
import json
from collections import Counter
from collections.abc import Collection, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    GetJsonSchemaHandler,
    JsonValue,
    PlainValidator,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from feedline.common.usercode import is_reference
from feedline.errors import suggest
from feedline.sweeps.settings.sections import Count, Settings
from feedline.sweeps.settings.spaces import spaces_in
from feedline.tabular.encoding.rules import Rules

EMBEDDED_TEXT = "{type: text, embed: sentence-transformers/all-MiniLM-L6-v2}"
DEFAULT_FRACTION = 0.15
_SCALAR = {"type": ["string", "number", "boolean"]}


def _as_text(value: object) -> object:
    """YAML makes a number, date or bool of `2020`, `2020-01-01` or `yes`, where a name is meant."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | datetime.date) else value


def _as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(_as_text(value), str) else value


ScalarText = Annotated[str, BeforeValidator(_as_text), WithJsonSchema(_SCALAR)]
ScalarTexts = Annotated[
    list[ScalarText],
    BeforeValidator(_as_list),
    WithJsonSchema({"anyOf": [{"type": "array", "items": _SCALAR}, _SCALAR]}),
]


class RegisteredType(NamedTuple):
    """This is what validation needs of a `ColumnType`, whose own module imports polars."""

    path: str
    """The class is imported from this `module:name`."""
    settings: Collection[str] = ()
    """The type takes these fields of `InputSpec`."""


_TYPES = "feedline.tabular.encoding.column_types"
INPUT_TYPES = {
    "number": RegisteredType(f"{_TYPES}.number:NumberColumn", {"standardize"}),
    "category": RegisteredType(
        f"{_TYPES}.category:CategoryColumn", {"max_categories", "merge_spellings"}
    ),
    "tags": RegisteredType(f"{_TYPES}.tags:TagsColumn", {"separator", "max_categories"}),
    "rank": RegisteredType(f"{_TYPES}.rank:RankColumn"),
    "date": RegisteredType(f"{_TYPES}.date:DateColumn", {"format"}),
    "vector": RegisteredType(f"{_TYPES}.vector:VectorColumn", {"standardize", "shape"}),
    "sequence": RegisteredType(
        f"{_TYPES}.sequence:SequenceColumn", {"alphabet", "length", "truncate"}
    ),
    "interval": RegisteredType(
        f"{_TYPES}.interval:IntervalColumn",
        {"genome", "length", "stranded", "alphabet", "truncate"},
    ),
    "image": RegisteredType(f"{_TYPES}.image:ImageColumn", {"size", "embed"}),
    "text": RegisteredType(f"{_TYPES}.text:TextColumn", {"tokenizer", "length", "embed"}),
}
_CUSTOM = RegisteredType(f"{_TYPES}.custom:CustomColumn", {"params"})
_LABEL_SETTINGS = {
    "number": {"standardize"},
    "category": {"positive", "max_categories", "merge_spellings"},
    "multilabel": {"columns", "missing", "separator", "max_categories"},
}
_Separator = Annotated[str, Field(min_length=1, max_length=1, pattern=r"^[\x00-\x7f]$")]


def registered_type(name: str) -> RegisteredType:
    """A multilabel is staged as text, as tags are."""
    return _CUSTOM if is_reference(name) else INPUT_TYPES["tags" if name == "multilabel" else name]


def constant_params(params: Any) -> Any:
    """Return an encoder's `params` as JSON text if any would be taken for a search space."""
    return json.dumps(params) if any(spaces_in(params)) else params


class _ColumnSpec(Settings):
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
        if not self._settings():
            return self.type
        values = dump(self)
        if "params" in values:
            values["params"] = constant_params(values["params"])
        return values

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
        if self.model_fields_set <= {"type"}:  # A wide table has thousands of these.
            return []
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
    standardize: bool = True
    """number, vector: scale to the training rows' mean 0 and deviation 1."""
    max_categories: int | None = Field(default=None, ge=1)
    """category, tags: keep this many of the most frequent; the rest count as unseen."""
    separator: _Separator | None = None
    """tags: the character between them. Default: inferred."""
    merge_spellings: bool | None = None
    """category: whether spellings such as red and RED are one class. Default: if they are words."""
    alphabet: ScalarText | None = None
    """sequence, interval: its letters, such as ACGT. Default: inferred."""
    length: int | None = Field(default=None, ge=1)
    """sequence, interval: the number of letters. Default: the longest. text: the most tokens."""
    truncate: bool = False
    """sequence, interval: cut the end off a longer one instead of refusing it."""
    genome: str | None = Field(default=None, min_length=1)
    """interval: the FASTA file to cut windows from, relative to the experiment file."""
    stranded: bool | None = None
    """interval: reverse-complement the rows whose strand is -. Default: if there are strands."""
    format: str | None = None
    """date: its strftime format, such as '%d.%m.%Y'. Default: inferred."""
    shape: list[Count] | None = Field(default=None, min_length=1)
    """vector: the shape in which the model gets a row, such as [3, 32, 32]. Default: its own."""
    size: Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    """image: the pixels of a square's side, or [height, width]. Default: 64."""
    tokenizer: str | None = Field(default=None, min_length=1)
    """text: the model whose token ids yours gets, by its name on the hub or its folder."""
    embed: str | None = Field(default=None, min_length=1)
    """image, text: a frozen model that makes a vector of it, by name on the hub or by folder."""
    params: dict[str, JsonValue] = Field(default={})
    """file.py:Encoder: the arguments of its constructor. As JSON text, they are never searched."""

    @field_validator("params", mode="before", json_schema_input_type=dict[str, JsonValue] | str)
    @classmethod
    def _read_json(cls, params: object) -> object:
        try:
            return json.loads(params) if isinstance(params, str) else params
        except ValueError:
            return params

    @field_validator("genome", mode="before")
    @classmethod
    def _accept_paths(cls, genome: object) -> object:
        return fspath(genome) if isinstance(genome, PathLike) else genome

    @field_validator("size", mode="wrap")
    @classmethod
    def _check_size(cls, size: object, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(size)
        except ValidationError:
            raise ValueError("Give a whole number of pixels from 1, or [height, width].") from None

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
        if self.embed and (self.size or self.tokenizer):
            other = "size" if self.size else "tokenizer"
            raise ValueError(f"The model under 'embed' has its own {other}. Give one of the two.")
        return self


class LabelSpec(_ColumnSpec):
    """How one label column is encoded."""

    type: str | None = _type_field(
        _LABEL_SETTINGS, "number, category or multilabel. Default: inferred.", custom=False
    )
    standardize: bool = True
    """number: train on scaled values. Results are in its own units either way."""
    positive: ScalarText | None = None
    """category: the class that metrics count. Default: 1, true or yes, or else the rarer."""
    max_categories: int | None = Field(default=None, ge=2)
    """category: the most classes to accept. multilabel: learn only so many of the tags."""
    columns: ScalarTexts = Field(default=[])
    """multilabel: its tasks' columns, where * matches any text. Default: the label's name."""
    missing: Literal[-1, 0] | None = None
    """multilabel: which of -1 and 0 marks a missing value, if it has both. The other means no."""
    separator: _Separator | None = None
    """multilabel: the character between tags. Default: inferred."""
    merge_spellings: bool | None = None
    """category: whether spellings such as bad, BAD and bad. are one class."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_settings(_LABEL_SETTINGS)
        return self


class ReadSpec(Settings):
    """How the file is read. Each setting is detected unless it is given."""

    _rules: Rules = Rules()

    format: (
        Literal["csv", "parquet", "jsonl", "arrow", "xlsx", "fasta", "bed", "h5ad", "npz"] | None
    ) = None
    """The kind of file; csv stands for any separator."""
    encoding: str | None = None
    """Such as utf-8, utf-16 or windows-1252."""
    separator: str | None = None
    """The character between cells, or 'tab'."""
    quote: Literal['"', "'", ""] | None = None
    """The character around cells; '' if quotes are ordinary text."""
    header_line: int | None = Field(default=None, ge=1)
    """The line that holds the column names, counted from 1."""
    names: ScalarTexts = Field(default=[])
    """Column names for a file without a header, or in place of header_line's."""
    short_rows: Literal["error", "pad"] = "error"
    """pad: a row with too few cells has missing values at its end."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for columns that leave it open, such as 1,234."""
    day_first: bool | None = None
    """Whether 01/02/2024 is 1 February, for columns that leave it open."""
    missing: ScalarTexts = Field(default=[])
    """More spellings of a missing value, such as -999."""
    not_missing: ScalarTexts = Field(default=[])
    """What looks like a missing value but is none here, such as NA for Namibia."""
    infinity: Literal["error", "missing"] = "error"
    """missing: an infinite number counts as a missing value."""
    sheet: ScalarText | list[ScalarText] | None = None
    """xlsx: the sheet's name, or a list of sheets to join."""

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, separator: str | None) -> str | None:
        separator = "\t" if separator in ("tab", r"\t") else separator
        if separator is not None and (len(separator.encode()) != 1 or separator in "\r\n\"'"):
            raise ValueError(f"{separator!r} cannot separate cells. Give one character, or 'tab'.")
        return separator

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and b"".decode(encoding) + codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(
                f"There is no encoding {encoding!r}. Try utf-8, utf-16 or windows-1252."
            ) from None

    @property
    def rules(self) -> Rules:
        return self._rules

    def under(self, version: int) -> Self:
        """Return the same settings, to be applied by the rules of that encoding version."""
        spec = self.model_copy()
        spec._rules = Rules(version)
        return spec


def _as_share(value: object) -> float | list[str]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not 0 <= value < 1:
            raise ValueError(
                f"{value} is not a fraction from 0 to below 1. "
                f"If it is a value of the split column, write [{value}]."
            )
        return float(value)
    values = _as_list(value)
    if isinstance(values, list | tuple) and all(isinstance(_as_text(v), str) for v in values):
        return [str(_as_text(v)) for v in values]
    raise ValueError("Give a fraction such as 0.15, or a list of the split column's values.")


SplitShare = Annotated[
    Any,
    PlainValidator(_as_share),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
                {"type": "array", "items": _SCALAR},
                {"type": "string"},
            ]
        }
    ),
]


class SplitSpec(Settings):
    """Which rows are for training, validation and the final test. Default: as the table shows."""

    column: ScalarText | None = Field(
        default=None,
        description="Split by this column: by the values listed under validation and test, "
        "or else it holds train, validation and test, or 0, 1 and 2.",
    )
    validation: SplitShare = None
    """A fraction of the rows (default 0.15), or values of the split column."""
    test: SplitShare = None
    """A fraction of the rows (default 0.15), or values of the split column."""
    group: ScalarText | None = None
    """Rows with the same value in this column stay on the same side."""
    time: ScalarTexts = Field(default=[])
    """The latest rows by this column are held out. A list has a time's parts, the year first."""
    random: bool = False
    """Draw the rows at random, whatever the table has. `split: random` is short for this."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return {key: item for key, item in value.items() if item is not None}
        if value == "random":
            return {"random": True}
        if isinstance(value, str):
            raise ValueError(
                f"{value!r} is no split. Give random, or a mapping such as {{group: COLUMN}} or "
                "{time: COLUMN}."
            )
        return {} if value is None else value

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"anyOf": [handler(core_schema), {"const": "random"}]}

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = [kind for kind in ("random", "group", "time") if getattr(self, kind)]
        if len(kinds := kinds + ["column"] * bool(self.random and self.column)) > 1:
            raise ValueError(f"{kinds[0]!r} and {kinds[1]!r} are two kinds of split. Give one.")
        lists = [share for share in (self.validation, self.test) if isinstance(share, list)]
        if lists and self.column is None:
            raise ValueError(f"The values {lists[0]} need 'column', the column that holds them.")
        if self.column is not None and not lists and (self.validation, self.test) != (None, None):
            raise ValueError(
                f"With the column {self.column!r}, list its values under validation or test, "
                "or give neither. To draw fractions and keep its values together, use 'group'."
            )
        if len(lists) == 2 and (both := [value for value in lists[0] if value in lists[1]]):
            raise ValueError(f"{both[0]!r} is listed under both validation and test.")
        if self.validation in (0, []):
            raise ValueError("Trials are compared on validation rows, so there must be some.")
        if sum(self.fractions()) >= 1:
            validation, test = self.fractions()
            raise ValueError(f"validation {validation} and test {test} leave no rows to train on.")
        return self

    def columns(self) -> dict[str, list[str]]:
        """Return the columns that are named, by setting."""
        single = {"column": self.column, "group": self.group}
        named = {key: [name] for key, name in single.items() if name}
        return named | {"time": self.time} if self.time else named

    def fractions(self) -> tuple[float, float]:
        """Return the shares of validation and test rows that are drawn."""
        if self.column is None:
            defaults = DEFAULT_FRACTION, DEFAULT_FRACTION
        else:
            defaults = DEFAULT_FRACTION if self.test is not None else 0.0, 0.0
        validation, test = (
            default if share is None else 0.0 if isinstance(share, list) else share
            for share, default in zip((self.validation, self.test), defaults, strict=True)
        )
        return validation, test


def _columns_field(description: str, **default: Any) -> Any:
    def allow_names(schema: dict[str, Any]) -> None:
        keys = ["anyOf"] if "anyOf" in schema else ["type", "additionalProperties"]
        by_name = {key: schema.pop(key) for key in keys}
        schema["anyOf"] = [by_name, {"type": "array"}, _SCALAR]

    return Field(description=description, json_schema_extra=allow_names, **default)


class DataSpec(Settings):
    """The table to learn from.

    >>> spec = DataSpec.model_validate({"labels": ["class"], "inputs": {"age": "number"}})
    >>> spec.model_dump(mode="json", exclude_defaults=True)
    {'inputs': {'age': 'number'}, 'labels': {'class': None}}
    """

    path: str | None = None
    """A file, a folder or glob of parts, or class folders, relative to the experiment file."""
    inputs: dict[ScalarText, InputSpec] | None = _columns_field(
        "The model's inputs and their types. Default: every other column, inferred.", default=None
    )
    labels: dict[ScalarText, LabelSpec] = _columns_field("The columns to predict, and their types.")
    meta: ScalarTexts = Field(default=[])
    """Columns carried along to the predictions and never shown to the model."""
    split: SplitSpec = SplitSpec()
    """Training, validation and test rows."""
    read: ReadSpec = ReadSpec()
    """How to read the file, where that is unclear."""

    _options: dict[str, str] = PrivateAttr({})

    @property
    def options(self) -> dict[str, str]:
        """Each of the `inputs` that is an option of a searched column maps to that column."""
        return self._options

    def column_of(self, name: str) -> str:
        return self._options.get(name, name)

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
        columns = _as_list(value)
        if isinstance(columns, list | tuple):
            pairs: list[tuple[object, object]] = []
            for item in columns:
                if not isinstance(_as_text(item), str | Mapping):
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
        for name, label in self.labels.items():
            if taken := [column for column in label.columns if column in roles]:
                raise ValueError(
                    f"The column {taken[0]!r} is a task of {name!r}, and is also under "
                    f"{roles[taken[0]]}. Keep one."
                )
        for name, column in (self.inputs or {}).items():
            if column.type == "interval" and not column.genome:
                raise ValueError(
                    f"The interval {name!r} needs 'genome', as in "
                    "{type: interval, genome: hg38.fa, length: 200}."
                )
            if (
                column.genome
                and column.stranded is None
                and "strand" in map(str.lower, self.labels)
            ):
                raise ValueError(
                    f"The label 'strand' would also decide on which strand {name!r} is read. Give "
                    "the input stranded: false, or rename the column in data.read.names."
                )
            if column.type == "text" and not (column.embed or column.tokenizer):
                raise ValueError(
                    f"The text {name!r} needs 'embed', as in {EMBEDDED_TEXT}, or 'tokenizer' for "
                    "a model of your own."
                )
        return self

    def may_stack(self, name: str) -> bool:
        """Return whether this column may be a vector input whose arrays keep their shape."""
        if not self.read.rules.keeps_array_shapes:
            return False
        if self.inputs is None:
            return name not in self.meta and name not in self.labels
        names = [name, *(option for option, column in self._options.items() if column == name)]
        return any(n in self.inputs and self.inputs[n].type in (None, "vector") for n in names)

    def under(self, version: int) -> Self:
        """Return the same section, to be encoded by the rules of that encoding version."""
        return self.model_copy(update={"read": self.read.under(version)})

    def references(self) -> list[str]:
        """Return the `file.py:name` of each of the user's own encoders."""
        types = (column.type for column in (self.inputs or {}).values())
        return list(dict.fromkeys(name for name in types if name and is_reference(name)))
