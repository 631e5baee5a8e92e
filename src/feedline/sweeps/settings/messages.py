"""Rewording pydantic's errors, so that each says what was found and the nearest valid choice."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import ErrorDetails

from feedline.errors import suggest
from feedline.sweeps.settings.mistakes import KeyPath, Mistake, dotted, shown
from feedline.sweeps.settings.spaces import spaces_in

_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping",
    "string": "text",
}
_WRITE_A_CHOICE = " To search over these values, write {choice: [...]}."
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "exclusiveMaximum": "below",
    "maximum": "at most",
}


def alternatives(schema: JsonSchemaValue, root: JsonSchemaValue) -> list[JsonSchemaValue]:
    """Return the forms that a part of the JSON Schema `root` allows, without $ref and unions."""
    if "$ref" in schema:
        return alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if union := schema.get("anyOf") or schema.get("oneOf"):
        return [form for member in union for form in alternatives(member, root)]
    return [schema]


@cache
def _schema_of(model: type[BaseModel]) -> JsonSchemaValue:
    return model.model_json_schema()


def _forms_at(path: KeyPath, model: type[BaseModel]) -> list[JsonSchemaValue]:
    forms = [root := _schema_of(model)]
    for step in path:
        parts = [
            form.get("properties", {}).get(
                step, form.get("additionalProperties", form.get("items"))
            )
            for form in forms
        ]
        forms = [form for p in parts if isinstance(p, dict) for form in alternatives(p, root)]
    return forms


def _listed(keyword: str, path: KeyPath, model: type[BaseModel]) -> list[Any]:
    """Return the keys ("properties") or the values ("enum") that `model` allows at `path`."""
    return list(dict.fromkeys(x for form in _forms_at(path, model) for x in form.get(keyword, ())))


def reworded(
    error: ValidationError,
    model: type[BaseModel],
    searchable: Sequence[str],
    homes: Mapping[str, str],
) -> Iterator[Mistake]:
    """Reword the errors of a whole experiment. `homes` tells where else a stray key may belong."""
    sections = _listed("properties", (), model)
    homes = {
        **homes,
        **{k: name for name in sections for k in _listed("properties", (name,), model)},
    }
    details = error.errors()
    unknown = [_untagged(detail) for detail in details if detail["type"] == "extra_forbidden"]
    for detail in details:
        path, kind, found = _untagged(detail), detail["type"], detail["input"]
        if kind == "missing":
            typed = [str(other[-1]) for other in unknown if other[:-1] == path[:-1]]
            if not get_close_matches(str(path[-1]), typed):
                yield Mistake(path, "This key is required. Add it.")
        elif text := _specific(detail, model, path, homes if len(path) <= 2 else {}):
            yield Mistake(path, text)
        elif what := _EXPECTED.get(kind.partition("_")[0]):
            hint = f" Search spaces belong under {' or '.join(searchable)}."
            text = f"Expected {what}, but found {shown(found)}."
            if isinstance(found, list) and dotted(path[:2]) in searchable and path[3:]:
                text += _WRITE_A_CHOICE
            yield Mistake(path, text + hint if searchable and any(spaces_in(found)) else text)
        else:
            expected = detail["msg"].replace("Input should be", "Expected a value")
            yield Mistake(path, f"{expected}, but found {shown(found)}.")


def _untagged(detail: ErrorDetails) -> KeyPath:
    """Return an error's place without the tags of `ScalarOr`."""
    return tuple(step for step in detail["loc"] if step not in ("<one>", "<many>"))


def _specific(
    detail: ErrorDetails, model: type[BaseModel], path: KeyPath, homes: Mapping[str, str]
) -> str | None:
    """Word a validator's own error, an unknown key or an unknown name. Return None for others."""
    kind, found = detail["type"], detail["input"]
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    if kind == "literal_error" and isinstance(found, str):
        return f"{shown(found)} is unknown. {suggest(found, _listed('enum', path, model))}"
    if kind == "extra_forbidden":
        key, known = str(path[-1]), _listed("properties", path[:-1], model)
        if key in homes and not get_close_matches(key, known, cutoff=0.8):
            return f"Unknown key. It belongs under {homes[key]}."
        return f"Unknown key. {suggest(key, known)}"
    return None


def reworded_setting(
    detail: ErrorDetails, model: type[BaseModel], path: KeyPath, found: Any
) -> str:
    """Reword an error in a searchable setting, by describing all that it may be."""
    if text := _specific(detail, model, path, {}):
        return text
    if detail["type"] == "missing":
        key = str(detail["loc"][-1])
        alike = get_close_matches(key, found.keys() - _listed("properties", path, model), n=1)
        hint = f"Did you mean it by {alike[0]!r}?" if alike else "Add it."
        return f"The key {key!r} is missing. {hint}"
    forms = _forms_at(path, model)
    if forms[0].get("type") == "array":
        return f"Expected a list, but found {shown(found)}. Put it in [ ]."
    what, hint = _described(forms[0]), ""
    if forms[0].get("type") != "string" and {"type": "null"} in forms:
        what += ", or null"
        if isinstance(found, str) and found.lower() == "none":
            hint = " Write null."
    if isinstance(found, list) and found:
        hint = _WRITE_A_CHOICE
    return f"Expected {what}, but found {shown(found)}.{hint}"


def _described(form: JsonSchemaValue) -> str:
    match form:
        case {"enum": values}:
            return " or ".join(map(shown, values))
        case {"type": "integer" | "number" as kind}:
            noun = "a whole number" if kind == "integer" else "a number"
            bounds = [f"{word} {form[key]:.15g}" for key, word in _BOUNDS.items() if key in form]
            return f"{noun} that is {' and '.join(bounds)}" if bounds else noun
        case {"propertyNames": {"description": role}}:
            return f"a mapping with an entry per {role}"
        case {"required": keys}:
            return "a mapping such as {" + ", ".join(f"{key}: ..." for key in keys) + "}"
    nouns = {"boolean": "true or false", "string": "a name", "object": "a mapping"}
    return nouns.get(form.get("type", ""), "another value")
