"""An input's type and settings may be searched. Each option becomes an input of its own.

The options `depth (type=number)` and `depth (type=rank)` are two columns of one encoded table. So
the file is read once, all options share one split, and no column is stored twice. A trial sees one
option of each searched input, under the input's plain name. Those options are its variant.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, Self

from pydantic import (
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from feedline.errors import ArgumentError
from feedline.sweeps.settings.mistakes import KeyPath
from feedline.sweeps.settings.searchable import Searchable
from feedline.sweeps.settings.spaces import (
    SearchSpace,
    is_continuous,
    is_space,
    kind_and_content,
    options_of,
    spaces_in,
)
from feedline.tabular.encoding.spec import DataSpec, InputSpec, registered_type

MOST_OPTIONS = 32
SECTION = "data.inputs"
"""The searched inputs have this name in a search space."""

_COMPARE = "Tune once for each, and compare the runs with 'feedline compare'."
_NOT_SEARCHED = {
    "path": f"All trials learn from one table, so this cannot be searched. {_COMPARE}",
    "read": f"All trials learn from one table, so this cannot be searched. {_COMPARE}",
    "split": f"Trials are compared on the same rows, so the split cannot be searched. {_COMPARE}",
    "labels": f"Trials are compared on the same labels, so those cannot be searched. {_COMPARE}",
    "meta": "No model sees these columns, so they cannot be searched. List them all.",
}


class SearchedData(DataSpec):
    """The table to learn from. The types and settings of its inputs may be searched.

    >>> inputs = {"age": "number", "depth": {"type": {"choice": ["number", "rank"]}}}
    >>> data = SearchedData.model_validate({"labels": "y", "inputs": inputs})
    >>> list(data.inputs), data.model_dump()["inputs"] == inputs
    (['age', 'depth (type=number)', 'depth (type=rank)'], True)
    """

    _choices: dict[str, Any] = PrivateAttr({})

    @property
    def choices(self) -> dict[str, Any]:
        """The searched inputs, as they are written."""
        return self._choices

    def variant(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Return the name of each searched input's option, given the input's settings."""
        variant = {}
        for name in self._choices:
            wanted = _content(InputSpec.model_validate(values[name]))
            for option, column in (self.inputs or {}).items():
                if self.options.get(option) == name and _content(column) == wanted:
                    variant[name] = option
            if name not in variant:
                raise ArgumentError(
                    f"The input {name!r} was not encoded as {values[name]}. Give one of its "
                    f"choices, or add this one under {SECTION}."
                )
        return variant

    @model_validator(mode="wrap")
    @classmethod
    def _expand_choices(cls, value: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value, Mapping):
            return check(value)
        for key, why in _NOT_SEARCHED.items():
            for place, _ in spaces_in(value.get(key), (key,)):
                raise _mistake(place, why)
        if is_space(value.get("inputs")):
            raise _mistake(("inputs",), f"All trials have the same input columns. {_COMPARE}")
        inputs = inputs_by_name(value.get("inputs"))
        if not (searched := {n: _options(n, c) for n, c in inputs.items() if is_searched(c)}):
            return check(value)
        # The checks of the columns' roles need the plain names.
        firsts = {name: next(iter(options.values())) for name, options in searched.items()}
        plain = DataSpec.model_validate({**value, "inputs": inputs | firsts})
        taken = {*inputs, *plain.labels, *plain.meta, *chain(*plain.split.columns().values())}
        for name, options in searched.items():
            for option in taken & options.keys():
                text = f"One of its options is called {option!r}, as a column is. Rename that one."
                raise _mistake(("inputs", name), text)
        every = (searched.get(name) or {name: column} for name, column in inputs.items())
        data = check({**value, "inputs": {n: c for each in every for n, c in each.items()}})
        data._choices = {name: inputs[name] for name in searched}
        data._options = {option: name for name, options in searched.items() for option in options}
        return data

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> Any:
        values = dump(self)
        if self._choices and "inputs" in values:
            named = ((self.column_of(name), column) for name, column in values["inputs"].items())
            values["inputs"] = {name: self._choices.get(name, column) for name, column in named}
        return values


def inputs_by_name(inputs: Any) -> dict[str, Any]:
    """Return an unchecked `data.inputs` as a mapping, or an empty one if it is malformed."""
    if not isinstance(inputs, list):
        return inputs if isinstance(inputs, dict) else {}
    entries = (each if isinstance(each, dict) else {str(each): None} for each in inputs)
    return {name: column for entry in entries for name, column in entry.items()}


def is_searched(column: Any) -> bool:
    """The `params` of a user's encoder are no space themselves, whatever their keys are called."""
    return any(place != ("params",) for place, _ in spaces_in(column))


def _options(name: str, written: Any) -> dict[str, InputSpec]:
    """Return all that a searched input can be. Each is named by the settings that set it apart."""
    path = ("inputs", name)
    for mistake in Searchable(("inputs",)).mistakes({name: written}):
        raise _mistake(mistake.path, mistake.text)
    for place, space in spaces_in(written, path):
        if is_continuous(space):
            raise _mistake(
                place,
                f"Each value is encoded and stored, and '{kind_and_content(space)[0]}' has no end "
                "of them. List a few, as {choice: [...]}.",
            )
    for column in options_of(written):
        _require_settings_of_all_types(path, column)
    grid = SearchSpace({SECTION: {name: written}}, seed=0)
    if (size := grid.grid_size()) > MOST_OPTIONS:
        raise _mistake(
            path,
            f"It has {size:,} options, and the limit is {MOST_OPTIONS}, since each is encoded and "
            "stored. List a few values, as {choice: [...]}, or give a range a step.",
        )
    with _placed(path):
        points = map(grid.grid_point, range(size))
        columns = [InputSpec.model_validate(point.values[SECTION][name]) for point in points]
    if any(column.type is None for column in columns):
        raise _mistake(
            path,
            "One of its options has no type. Name each type. To see what the column adds, tune "
            "once without it, and compare the runs with 'feedline compare'.",
        )
    contents, defaults = list(map(_content, columns)), _content(InputSpec())
    keys = [key for key in defaults if len({each[key] for each in contents}) > 1]

    def title(content: dict[str, str]) -> str:
        own = [key for key in keys if key == "type" or content[key] != defaults[key]]
        return ", ".join(f"{key}={content[key]}" for key in own or keys or ["type"])

    return {f"{name} ({title(each)})": c for each, c in zip(contents, columns, strict=True)}


def _content(column: InputSpec) -> dict[str, str]:
    """Return each setting as text, in which 1 and true differ."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for key, value in column
    }


def _require_settings_of_all_types(path: KeyPath, column: Any) -> None:
    if not isinstance(column, dict) or not is_space(column.get("type")):
        return
    settings = {}
    for kind in options_of(column["type"]):
        with suppress(KeyError, TypeError):  # An unknown type has an error of its own.
            settings[kind] = registered_type(kind).settings
    for key in column:
        takers = [kind for kind in settings if key in settings[kind]]
        if takers and (others := [kind for kind in settings if kind not in takers]):
            raise _mistake(
                (*path, key),
                f"This is a setting of {takers[0]}, but not of {others[0]}. Choose between whole "
                f"columns, as in {{choice: [{{type: {takers[0]}, {key}: ...}}, {others[0]}]}}.",
            )


def _mistake(path: KeyPath, text: str) -> ValidationError:
    detail: Any = {"type": "value_error", "loc": path, "input": None, "ctx": {"error": text}}
    return ValidationError.from_exception_data(SECTION, [detail])


@contextmanager
def _placed(path: KeyPath) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        details: Any = [each | {"loc": (*path, *each["loc"])} for each in error.errors()]
        raise ValidationError.from_exception_data(SECTION, details) from None
