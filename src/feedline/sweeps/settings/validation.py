"""From a document to checked settings, or to one error that lists all its mistakes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from pydantic import ValidationError

from feedline.errors import ArgumentError
from feedline.sweeps.settings.document import Document
from feedline.sweeps.settings.messages import reworded
from feedline.sweeps.settings.mistakes import MOST_SOUGHT, KeyPath, Mistake, dotted, refusal, shown
from feedline.sweeps.settings.searchable import Searchable
from feedline.sweeps.settings.sections import DEFAULT_TRIALS, MAX_TRIALS, Settings, SweepSettings
from feedline.sweeps.settings.spaces import SearchSpace, is_continuous, kind_and_content, spaces_in

_SettingsT = TypeVar("_SettingsT", bound=Settings)


def given(document: Document, model: type[Settings]) -> dict[str, Any]:
    """Return what the document sets, with a mapping for each section that is left out.

    A key with nothing after it, as when its lines are commented out, is as good as absent.
    """
    if not isinstance(document.value, dict):
        found = "nothing" if document.value is None else shown(document.value)
        first = next((name for name, f in model.model_fields.items() if f.is_required()), "search")
        text = f"Expected sections such as '{first}:', but found {found}."
        raise refusal([Mistake((), text)], document.source, document.lines)
    newest = model.newest_version
    if type(version := document.value.get("version")) is int and version > newest:
        text = f"It is {version}, but this feedline reads up to {newest}. Upgrade feedline."
        raise refusal([Mistake(("version",), text)], document.source, document.lines)
    settings = {key: value for key, value in document.value.items() if value is not None}
    for name, field in model.model_fields.items():
        is_section = Settings in getattr(field.annotation, "__mro__", ())
        if is_section and isinstance(section := settings.setdefault(name, {}), dict):
            settings[name] = {key: value for key, value in section.items() if value is not None}
    search = mapping_at(settings, "search")
    for key in search.keys() & {"sampler", "pruner"}:
        if mapping_at(search, key).keys() == {"name"}:
            search[key] = search[key]["name"]
    return settings


def mapping_at(settings: Any, *path: str | int) -> dict[str, Any]:
    """Return the mapping at `path` of unchecked settings, or an empty one if there is none."""
    for step in path:
        settings = settings.get(step) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def overridden(experiment: SweepSettings, seed: int | None, **sections: Any) -> dict[str, Any]:
    """Return the settings with a seed and with values by section, except those that are None."""
    settings = experiment.to_dict()
    if "trials" not in experiment.search.model_fields_set:  # Its default depends on the time.
        del settings["search"]["trials"]
    result = dict(settings) if seed is None else settings | {"seed": seed}
    for name, values in sections.items():
        result[name] = settings[name] | {k: v for k, v in values.items() if v is not None}
    return result


def validate(
    document: Document,
    model: type[_SettingsT],
    searchable: Sequence[Searchable],
    *,
    mistakes: Iterable[Mistake] = (),
    homes: Mapping[str, str] = {},
    start_advice: str = "",
    default_trials: int = DEFAULT_TRIALS,
) -> _SettingsT:
    """Return the document as a `model`, which has a `search` section, or raise an ExperimentError.

    The error also lists the caller's own `mistakes`. `homes` gives the section of keys that tend
    to stray from it. `start_advice` ends the message for a `start_with` point outside the space.
    `search.trials` defaults to a grid's size, to the limit if a time is given, or `default_trials`.
    """
    settings = given(document, model)
    sections = {section.path: mapping_at(settings, *section.path) for section in searchable}
    refused: list[Mistake] = []
    try:
        checked = model.model_validate(settings)
    except ValidationError as error:
        names = list(map(dotted, sections))
        refused = list(islice(reworded(error, model, names, homes), MOST_SOUGHT))

    def searched_mistakes() -> Iterator[Mistake]:
        unknown = {mistake.path for mistake in refused}
        for section in searchable:
            depth = len(section.path)
            for key in document.numeric_keys:
                if section.passed_to and key[:depth] == section.path:
                    fix = f"Write '{key[-1]}' in quotes, or use a list."
                    yield Mistake(key, f"Keys reach {section.passed_to} as text. {fix}")
            found = section.mistakes(sections[section.path])
            yield from (mistake for mistake in found if mistake.path[: depth + 1] not in unknown)

    grid = mapping_at(settings, "search").get("sampler") == "grid"
    continuous = _continuous_mistakes(sections) if grid else ()
    every = chain(document.mistakes, searched_mistakes(), mistakes, continuous, refused)
    if found := list(islice(every, MOST_SOUGHT)):
        raise refusal(found, document.source, document.lines)
    space = SearchSpace({dotted(path): section for path, section in sections.items()}, seed=0)
    points = mapping_at(settings, "search").get("start_with", [])
    if found := list(_start_mistakes(points, space, start_advice, grid=grid)):
        raise refusal(found, document.source, document.lines)
    search = dict(checked)["search"]
    size = space.grid_size() if grid else MAX_TRIALS if search.may_fill_its_time else default_trials
    if size > MAX_TRIALS:
        count = f"{size:,}" if size < 10**15 else "over 10^15"
        text = (
            f"The grid has {count} points, and the limit is {MAX_TRIALS:,}. "
            "Search fewer values, or set the sampler to tpe or random."
        )
        raise refusal([Mistake(("search", "sampler"), text)], document.source, document.lines)
    if "trials" in search.model_fields_set:
        return checked
    return checked.model_copy(update={"search": search.with_default_trials(size)})


def _start_mistakes(
    points: Sequence[Mapping[str, Any]], space: SearchSpace, advice: str, *, grid: bool
) -> Iterator[Mistake]:
    if points and grid:
        text = "A grid runs each of its points in turn. Leave this out, or use another sampler."
        yield Mistake(("search", "start_with"), text)
        return
    for index, values in enumerate(() if space.is_empty else points):
        try:
            space.point_with(values, index)
        except ArgumentError as error:
            yield Mistake(("search", "start_with", index), f"{error} {advice}".strip())


def _continuous_mistakes(sections: Mapping[KeyPath, dict[str, Any]]) -> Iterator[Mistake]:
    values = {(*path, key): v for path, section in sections.items() for key, v in section.items()}
    for path, value in values.items():
        for inner, space in spaces_in(value, path):
            if is_continuous(space):
                yield Mistake(
                    (*inner, kind_and_content(space)[0]),
                    "A grid cannot cover a continuous range. List its values as {choice: [...]}, "
                    "give a uniform range a step, or set search.sampler to tpe or random.",
                )
