"""Finding every mistake in an experiment, within each section and between them."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from feedline.encoding.spec import DataSpec
from feedline.errors import suggest
from feedline.experiment.settings.sections import MLP_PARAMS, OWN_PARAMS, TRAIN_RULES
from feedline.search.settings.mistakes import KeyPath, Mistake, dotted, shown
from feedline.search.settings.rules import Columns, mistakes_in
from feedline.search.spaces import spaces_in
from feedline.training.metrics import CATEGORY_METRICS, NUMBER_METRICS

_METRICS = {"category": ("loss", *CATEGORY_METRICS), "number": ("loss", *NUMBER_METRICS)}
_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping",
    "string": "text",
}


def explained(error: ValidationError, top: type[BaseModel]) -> Iterator[Mistake]:
    """pydantic's findings, each with what was found and the nearest valid key or value."""
    details = error.errors()
    unknown = [detail["loc"] for detail in details if detail["type"] == "extra_forbidden"]
    for detail in details:
        place = detail["loc"]
        if detail["type"] == "extra_forbidden":
            yield Mistake(place, f"Unknown key. {_nearest_key(place, top)}")
        elif detail["type"] != "missing":
            yield Mistake(place, _reworded(detail, top))
        else:
            typed = [str(other[-1]) for other in unknown if other[:-1] == place[:-1]]
            if not get_close_matches(str(place[-1]), typed):
                yield Mistake(place, "This key is required. Add it.")


def _reworded(detail: ErrorDetails, top: type[BaseModel]) -> str:
    found, kind = detail["input"], detail["type"]
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    if kind == "literal_error" and isinstance(found, str):
        annotation = _annotation_at(detail["loc"], top)
        forms = [annotation, *get_args(annotation)]
        known = [word for form in forms for word in get_args(form) if isinstance(word, str)]
        return f"{shown(found)} is unknown. {suggest(found, known)}"
    if what := _EXPECTED.get(kind.partition("_")[0]):
        searched = " Only model.params and train can be searched." * any(spaces_in(found))
        return f"Expected {what}, but found {shown(found)}.{searched}"
    return (
        f"{detail['msg'].replace('Input should be', 'Expected a value')}, but found {shown(found)}."
    )


def _keys_of(annotation: Any) -> dict[str, Any]:
    fields = getattr(annotation, "model_fields", {})
    return {field.alias or name: field.annotation for name, field in fields.items()}


def _annotation_at(place: KeyPath, top: type[BaseModel]) -> Any:
    annotation: Any = top
    for step in place:
        mappings = [a for a in (annotation, *get_args(annotation)) if get_origin(a) is dict]
        annotation = get_args(mappings[0])[1] if mappings else _keys_of(annotation).get(str(step))
    return annotation


def _nearest_key(place: KeyPath, top: type[BaseModel]) -> str:
    key, parent = str(place[-1]), place[:-1]
    known = _keys_of(_annotation_at(parent, top))
    homes = {"lr": "train.optimizer", "weight_decay": "train.optimizer"}
    homes |= dict.fromkeys(MLP_PARAMS.known, "model.params")
    homes |= {name: section for section, spec in _keys_of(top).items() for name in _keys_of(spec)}
    if key in homes and len(parent) < 2 and not get_close_matches(key, known, cutoff=0.8):
        return f"It belongs under {homes[key]}."
    return suggest(key, known)


def _mapping(value: Any, key: str) -> dict[str, Any]:
    return found if isinstance(found := value.get(key), dict) else {}


def _valid_data(data: dict[str, Any]) -> DataSpec | None:
    try:
        return DataSpec.model_validate(data)
    except ValidationError:
        return None


def searchable_mistakes(settings: dict[str, Any]) -> Iterator[Mistake]:
    """The mistakes under `model.params` and `train`, and in the search over them.

    `settings` may be wrong in any way. What pydantic reports is passed over here.
    """
    data = _mapping(settings, "data")
    labels, whole = _valid_data({"labels": data.get("labels")}), _valid_data(data)
    types = {name: label.type for name, label in labels.labels.items()} if labels else {}
    columns = Columns(types or None, whole.inputs if whole else None)

    model, train, search = (_mapping(settings, key) for key in ("model", "train", "search"))
    params = _mapping(model, "params")
    # Beside an unknown key, which may be a misspelt "class", the params need not be the mlp's.
    built_in = model.get("class") in (None, "mlp") and model.keys() <= {"class", "params"}
    rule = MLP_PARAMS if built_in else OWN_PARAMS
    yield from rule.check(params, ("model", "params"), Columns())
    for key in filter(TRAIN_RULES.__contains__, train):
        yield from mistakes_in(train[key], TRAIN_RULES[key], ("train", key), columns)

    if isinstance(metric := search.get("metric", "val_loss"), str) and types:
        yield from _metric_mistakes(metric, types, train)
    if search.get("sampler") == "grid":
        for place, section in ((("model", "params"), params), (("train",), train)):
            for key, value in section.items():
                yield from _continuous_mistakes(value, (*place, key))


def _continuous_mistakes(value: Any, place: KeyPath) -> Iterator[Mistake]:
    for inner, kind in spaces_in(value, place):
        if kind in ("uniform", "loguniform"):
            yield Mistake(
                (*inner, kind),
                "A grid cannot cover a continuous range. List its values as {choice: [...]}, "
                "or set search.sampler to tpe or random.",
            )


def _metric_mistakes(
    metric: str, types: dict[str, str | None], train: dict[str, Any]
) -> Iterator[Mistake]:
    place = ("search", "metric")
    # Each metric's name, with the searched settings that would change its scale between trials.
    known = {"val_loss": ["loss", "loss_weights"]}
    for label, kind in types.items():
        prefix = f"val_{label}_" if len(types) > 1 else "val_"
        for name in _METRICS[kind] if kind else sum(_METRICS.values(), ()):
            known.setdefault(prefix + name, ["loss"] if name == "loss" else [])
    if metric not in known:
        why = "Trials are compared on validation rows. " * metric.startswith(("test_", "train_"))
        for label, kind in types.items():
            other = "number" if kind == "category" else "category"
            name = metric.removeprefix("val_").removeprefix(f"{label}_" * (len(types) > 1))
            if kind and name in _METRICS[other] and (len(types) == 1 or label in metric):
                why = f"{label!r} is a {kind}, and that is a metric for a {other}. "
        yield Mistake(place, f"There is no metric {metric!r}. {why}{suggest(metric, known)}")
    elif searched := [key for key in known[metric] if any(spaces_in(train.get(key)))]:
        neutral = next(name for name, scaled_by in known.items() if not scaled_by)
        yield Mistake(
            place,
            f"{metric} cannot compare trials while {dotted(('train', searched[0]))} is searched, "
            f"since each has a loss of its own. Set a metric such as {neutral}.",
        )
