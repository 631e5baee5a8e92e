"""The experiment file's JSON Schema, for editors."""

from typing import Any

from feedline.experiment.settings.experiment import Experiment
from feedline.experiment.settings.sections import OWN_PARAMS, TRAIN_RULES
from feedline.search.settings.rules import LAYERS, Rule, Schema

_RANGES: dict[str, tuple[Schema, str]] = {
    "uniform": ({"type": "number"}, "A number between the two ends."),
    "loguniform": (
        {"type": "number", "exclusiveMinimum": 0},
        "A number between the two ends, spread evenly in its logarithm.",
    ),
    "int": ({"type": "integer"}, "A whole number, both ends included."),
}


def json_schema() -> dict[str, Any]:
    """A schema of keys, types and ranges. It knows nothing of columns, metrics or grids."""
    schema = Experiment.model_json_schema(by_alias=True)
    definitions = schema["$defs"]

    def searchable(rule: Rule) -> Schema:
        reference = {"$ref": f"#/$defs/{rule.title}"}
        if rule.title not in definitions:
            definitions[rule.title] = {}  # A choice refers to its own rule.
            definitions[rule.title] = with_spaces(rule.schema(searchable), reference)
        return reference

    def with_spaces(constant: Schema, reference: Schema) -> Schema:
        options = {"type": "array", "minItems": 1, "items": reference}
        forms = [constant, _space("choice", options, "One of these values.")]
        kinds = _types_of(constant)
        for kind, (end, description) in _RANGES.items():
            if kinds & {"any", "number", end["type"]}:
                ends = {"type": "array", "minItems": 2, "maxItems": 2}
                ends["items"] = {"allOf": [end, constant]}
                forms.append(_space(kind, ends, description))
        if "any" in kinds:
            forms.append(_space("layers", LAYERS.schema(searchable), "A list of layer sizes."))
        return {"anyOf": forms}

    definitions["ModelSpec"]["properties"]["params"] |= OWN_PARAMS.schema(searchable)
    for key, rule in TRAIN_RULES.items():
        definitions["TrainSpec"]["properties"][key] |= searchable(rule)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _types_of(schema: Schema) -> set[str]:
    kinds = schema.get("type", [] if schema else "any")
    return {kinds} if isinstance(kinds, str) else set(kinds)


def _space(kind: str, content: Schema, description: str) -> Schema:
    return {
        "type": "object",
        "properties": {kind: {**content, "description": description}},
        "required": [kind],
        "additionalProperties": False,
    }
