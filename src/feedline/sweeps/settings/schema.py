"""An experiment file's JSON Schema, for editors."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaValue

from feedline.sweeps.settings.messages import alternatives
from feedline.sweeps.settings.mistakes import dotted
from feedline.sweeps.settings.searchable import LayerSizes, Searchable

_NOTES = ("title", "description", "default")
_RANGES: dict[str, tuple[JsonSchemaValue, str]] = {
    "uniform": ({"type": "number"}, "A number between the two ends."),
    "loguniform": (
        {"type": "number", "exclusiveMinimum": 0},
        "A number between the two ends, spread evenly in its logarithm.",
    ),
    "int": ({"type": "integer"}, "A whole number, both ends included."),
}
_DETAILS: dict[str, JsonSchemaValue] = {
    "uniform": {"step": {"type": "number", "exclusiveMinimum": 0}},
    "int": {"step": {"type": "integer", "minimum": 1}, "log": {"type": "boolean"}},
}


def schema_of(model: type[BaseModel], searchable: Sequence[Searchable]) -> JsonSchemaValue:
    """Return the JSON Schema of `model`, with search spaces allowed in the searchable sections."""
    schema = model.model_json_schema()
    references: dict[str, JsonSchemaValue] = {}

    def parts_searchable(form: JsonSchemaValue, name: str, root: Any) -> JsonSchemaValue:
        form = dict(form)
        if "properties" in form:
            form["properties"] = {
                key: {note: part[note] for note in _NOTES if note in part}
                | with_spaces(part, f"{name}.{key}", root)
                for key, part in form["properties"].items()
            }
        for key in ("additionalProperties", "items"):
            if part := form.get(key):
                form[key] = with_spaces({} if part is True else part, f"{name}.each", root)
        return form

    def with_spaces(part: JsonSchemaValue, name: str, root: Any) -> JsonSchemaValue:
        forms = [{k: form[k] for k in form if k not in _NOTES} for form in alternatives(part, root)]
        if (identity := json.dumps(forms)) in references:
            return references[identity]
        while name in schema["$defs"]:
            name += "_"
        # The definition is entered first, since a choice refers to it in turn.
        reference = references[identity] = {"$ref": f"#/$defs/{name}"}
        schema["$defs"][name] = {"anyOf": (allowed := [])}
        allowed += [parts_searchable(form, name, root) for form in forms]
        allowed.append(choice_of(reference))
        for form in forms:
            for kind, (end, description) in _RANGES.items():
                if form.get("type", "number") in ("number", end["type"]):
                    ends = {"type": "array", "minItems": 2, "maxItems": 2}
                    ends |= {"items": {"allOf": [end, form]}, "description": description}
                    allowed.append(_space(kind, ends))
            if not form:
                layers = LayerSizes.model_json_schema()
                allowed.append(_space("layers", parts_searchable(layers, "layers", layers)))
        return reference

    for section in searchable:
        target = schema
        for step in section.path:
            [target] = alternatives(target["properties"][step], schema)
        own = section.model.model_json_schema() if section.model else {"additionalProperties": True}
        target |= parts_searchable(own, dotted(section.path), own)
        target.pop("$defs", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def choice_of(value: JsonSchemaValue) -> JsonSchemaValue:
    options = {"type": "array", "minItems": 1, "items": value}
    return _space("choice", options | {"description": "One of these values."})


def _space(kind: str, content: JsonSchemaValue) -> JsonSchemaValue:
    return {
        "type": "object",
        "properties": {kind: content, **_DETAILS.get(kind, {})},
        "required": [kind],
        "additionalProperties": False,
    }
