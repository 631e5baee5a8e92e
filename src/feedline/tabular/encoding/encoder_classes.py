"""An encoder that is given as a class from Python gets a `file.py:name`, as a model does."""

from collections.abc import Iterable, Mapping
from typing import Any

from feedline.common.usercode import file_of
from feedline.errors import ArgumentError
from feedline.sweeps.runs.snapshot import NO_FILE, reference_to


def name_classes(inputs: Any) -> tuple[Any, dict[str, type]]:
    """Return `data.inputs` with references for its classes, and the classes that have no file."""
    objects: dict[str, type] = {}

    def named(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: named(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(named, value))
        if not isinstance(value, type) or not hasattr(value, "transform"):
            return value
        reference = reference_to(value)
        if file_of(reference) == NO_FILE and objects.setdefault(reference, value) is not value:
            raise ArgumentError(f"Two encoders are classes named {value.__name__}. Rename one.")
        return reference

    return named(inputs), objects


def with_named_encoders(experiment: Any) -> tuple[Any, dict[str, type]]:
    """Apply `name_classes` to the inputs of an experiment, if it is a mapping that lists any."""
    data = experiment.get("data") if isinstance(experiment, Mapping) else None
    if not isinstance(data, Mapping) or "inputs" not in data:
        return experiment, {}
    inputs, objects = name_classes(data["inputs"])
    return {**experiment, "data": {**data, "inputs": inputs}}, objects


def by_reference(encoders: Iterable[type]) -> dict[str, type]:
    """Return `Code.objects` for classes that had no file when they were first given."""
    return {f"{NO_FILE}:{encoder.__name__}": encoder for encoder in encoders}
