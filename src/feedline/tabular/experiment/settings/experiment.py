"""An experiment that trains on a table: its checked settings, and how they are read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from feedline.common.usercode import is_reference
from feedline.sweeps.objective import Objective
from feedline.sweeps.settings.comparing import changes
from feedline.sweeps.settings.document import Document, from_file, from_python
from feedline.sweeps.settings.mistakes import KeyPath, Mistake
from feedline.sweeps.settings.schema import choice_of, schema_of
from feedline.sweeps.settings.searchable import Searchable
from feedline.sweeps.settings.sections import ResourcesSpec, Settings
from feedline.sweeps.settings.spaces import (
    DETAILS,
    KINDS,
    SearchSpace,
    entries,
    options_of,
    spaces_in,
)
from feedline.sweeps.settings.validation import given, mapping_at, overridden, validate
from feedline.tabular.encoding.choices import SECTION, SearchedData, inputs_by_name, is_searched
from feedline.tabular.experiment.settings.defaults import default_trials, section_defaults
from feedline.tabular.experiment.settings.sections import (
    BUILT_IN_PARAMS,
    ModelSpec,
    TableSearchSpec,
    TabularParams,
    TrainSection,
    metric_mistakes,
)
from feedline.tabular.experiment.settings.upgrade import (
    VERSION,
    keep_params_constant,
    params_for_resuming,
    upgrade,
)
from feedline.tabular.training.config import TABULAR, TrainConfig
from feedline.tabular.training.metrics import metric_modes


class _SearchableInputs(Searchable):
    def mistakes(self, section: dict[str, Any]) -> Iterator[Mistake]:
        """`SearchedData` finds them, since it needs the options."""
        return iter(())


_INPUTS = _SearchableInputs(("data", "inputs"))
_PARAMS = Searchable(("model", "params"), passed_to="the model")
_TRAIN = Searchable(("train",), TrainConfig)
_HOMES = dict.fromkeys(TabularParams.model_fields, "model.params")
_HOMES |= dict.fromkeys(["lr", "weight_decay"], "train.optimizer")
_SPACE_KEYS, _TEXTS = {*KINDS, *DETAILS}, {"alphabet", "format"}
_OTHER_SPACE = "The model is tabular. If the point is meant for the mlp, set model.class to mlp."


class Experiment(Settings):
    """A feedline experiment: the data, the model, how it trains and what is searched."""

    newest_version: ClassVar[int] = VERSION
    version: int = Field(VERSION, ge=1, le=VERSION, strict=True)
    """The version of this file's format."""
    seed: int = Field(0, ge=0, lt=2**63, strict=True)
    """Decides the split, the order of rows, the initial weights and the random parameters."""
    data: SearchedData
    model: ModelSpec = Field(default_factory=ModelSpec)
    train: TrainSection = Field(default_factory=TrainSection)
    search: TableSearchSpec = Field(default_factory=TableSearchSpec)
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)

    @property
    def space(self) -> SearchSpace:
        """The space of the inputs, the model's parameters and `train`, which a point holds."""
        inputs = {SECTION: self.data.choices} if self.data.choices else {}
        sections = {"model.params": self.model.params, "train": dict(self.train)}
        return SearchSpace(inputs | sections, self.seed)

    @property
    def objective(self) -> Objective:
        modes = metric_modes(self.data.labels)
        return self.search.objective_with([modes[metric] for metric in self.search.metrics])

    @property
    def unit(self) -> str:
        """What one row of a trial's history stands for."""
        return "epoch" if self.train.validate_every is None else "validation"

    @property
    def trial_count(self) -> int:
        return self.search.trial_count(self.space)

    def optimizer_names(self) -> list[str]:
        """List every optimizer that a trial might use."""
        names = (
            name
            for optimizer in options_of(self.train.optimizer)
            for name in options_of(optimizer if isinstance(optimizer, str) else optimizer["name"])
        )
        return list(dict.fromkeys(names))

    def references(self) -> list[str]:
        """List every `file.py:name` in the experiment, once each."""
        named = _references_in([self.model.reference, self.model.params, dict(self.train)])
        return list(dict.fromkeys([*named, *self.data.references()]))

    def training_references(self) -> list[str]:
        """List the `file.py:name` that training loads: the model first, then those in `train`."""
        return list(dict.fromkeys(_references_in([self.model.reference, dict(self.train)])))

    def search_keys(self) -> list[str]:
        """List the searched settings, but none that the run's baseline or its unit depends on."""
        sections = {"model.params": self.model.params, "train": dict(self.train)}
        values = {f"{name}.{key}": v for name, own in sections.items() for key, v in own.items()}
        fixed = ("train.loss", "train.loss_weights", "train.validate_every")
        return [key for key in values if key not in fixed and any(spaces_in(values[key]))]

    def differences(self, now: "Experiment") -> list[str]:
        """Return one line per change that a run's results depend on."""
        columns = {("data", "inputs"), ("data", "labels")}
        return changes(self, now, free={("data", "path")}, ordered=columns)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values for `parse`. They include the defaults, which may change later."""
        return self.model_dump(mode="json", by_alias=True)

    def with_overrides(
        self,
        *,
        epochs: int | None = None,
        seed: int | None = None,
        split: str | Mapping[str, Any] | None = None,
        **search: Any,
    ) -> "Experiment":
        """Return a checked copy with these values, the rest under `search`. None is no change."""
        sections = {"search": search, "train": {"epochs": epochs}, "data": {"split": split}}
        return parse(overridden(self, seed, **sections))


def _references_in(value: object) -> Iterator[str]:
    if is_reference(value):
        yield str(value)
    for _, item in entries(value):
        yield from _references_in(item)


def parse(
    mapping: Mapping[str, Any], *, model: str | None = None, begun: Experiment | None = None
) -> Experiment:
    """Return the experiment that `mapping` describes. One ExperimentError lists all its mistakes.

    `model`, a `file.py:name`, takes the place of `model.class`. Give it for a class that comes
    from Python, whose parameters would otherwise be taken for a built-in model's. `begun` is
    the experiment of an earlier release's run, whose built-in model is then the default.
    """
    return _checked(from_python(mapping, _keeps_spelling), model, begun)


def parse_data(mapping: Mapping[str, Any], *, model: str | None = None) -> SearchedData:
    """Return the `data` section for its path and labels. If it is wrong, raise as `parse` does."""
    section = mapping_at(from_python(mapping, _keeps_spelling).value, "data")
    keep_params_constant(section)  # Only `parse` knows whether they are searched.
    return _valid_data(section) or parse(mapping, model=model).data


@dataclass(frozen=True)
class Loaded:
    experiment: Experiment
    path: Path
    """The file's absolute path. The paths in the experiment are relative to its folder."""
    line_of: Callable[[str], int | None] = field(repr=False, compare=False)
    """Gives the line of a dotted key, as `Document.line_of` does."""


def load(
    path: str | PathLike[str], *, model: str | None = None, begun: Experiment | None = None
) -> Loaded:
    """Read a YAML or JSON experiment. One ExperimentError lists all its mistakes, with their lines.

    `model` and `begun` are as for `parse`.
    """
    advice = "If it holds the data, name it under data.path."
    document = from_file(Path(path), _keeps_spelling, if_too_large=advice)
    return Loaded(_checked(document, model, begun), Path(path).absolute(), document.line_of)


def json_schema() -> dict[str, Any]:
    """Return a schema of keys, types and ranges. It knows nothing of columns, metrics or grids."""
    schema = schema_of(Experiment, [_PARAMS, _TRAIN])
    column, definitions = {"$ref": "#/$defs/InputSpec"}, schema["$defs"]
    forms = definitions["InputSpec"]["anyOf"]
    settings = forms[1]["properties"]
    for name, setting in settings.items():
        notes = {key: setting[key] for key in ("description", "default") if key in setting}
        whole = [{"type": "object", "required": ["int"]}] * ("integer" in str(setting))
        settings[name] = notes | {"anyOf": [setting, choice_of(setting), *whole]}
    forms.append(choice_of(column))
    return schema


def _keeps_spelling(path: KeyPath) -> bool:
    """Values under `data` are names. `DataSpec` converts those that it needs as numbers."""
    match path:
        case ("data", "inputs", _, *inner) if _SPACE_KEYS & {*inner} and not _TEXTS & {*inner}:
            return False
        case ("data", "split", "validation" | "test") | ("data", "inputs", _, "params", *_):
            return False
        case ("data", "inputs", int(), _, "params", *_):
            return False
    return path[:1] == ("data",)


def _checked(document: Document, reference: str | None, begun: Experiment | None) -> Experiment:
    settings = given(document, Experiment)
    upgrade(settings)
    if begun:
        keep_params_constant(mapping_at(settings, "data"))
    model, train, search = (mapping_at(settings, name) for name in ("model", "train", "search"))
    if reference is not None:
        model["class"] = reference
    kind = _fill_defaults(settings, begun)

    # The columns' names are known as far as the data section gives them, and is right itself.
    data = mapping_at(settings, "data")
    labelled, whole = _valid_data({"labels": data.get("labels")}), _valid_data(data)
    types = {name: label.type for name, label in labelled.labels.items()} if labelled else {}
    names: dict[str, Any] = {"label": types} if types else {}
    if whole and whole.inputs is not None:
        names["input"] = dict.fromkeys(map(whole.column_of, whole.inputs))
    if any(map(is_searched, (inputs := inputs_by_name(data.get("inputs"))).values())):
        data["inputs"] = inputs
    # Beside an unknown key, which may be a misspelt "class", the params may be any model's.
    params = BUILT_IN_PARAMS.get(kind) if model.keys() <= {"class", "params"} else None
    return validate(
        replace(document, value=settings),
        Experiment,
        [_INPUTS, replace(_PARAMS, model=params), replace(_TRAIN, names=names)],
        mistakes=metric_mistakes(search, types, train) if types else (),
        homes=_HOMES,
        start_advice=_OTHER_SPACE if kind == TABULAR else "",
        default_trials=default_trials(kind),
    )


def _fill_defaults(settings: dict[str, Any], begun: Experiment | None) -> str:
    """Add the defaults that depend on the model, and return the model's `class`."""
    model, train, search = (mapping_at(settings, name) for name in ("model", "train", "search"))
    stored = begun.model if begun and begun.model.reference in BUILT_IN_PARAMS else None
    kind = str(model.setdefault("class", stored.reference if stored else TABULAR))
    if model.get("params") == {}:
        del model["params"]
    defaults = section_defaults(kind, grid=search.get("sampler") == "grid")
    if stored and kind == TABULAR:
        defaults["model"]["params"] = params_for_resuming(
            defaults["model"]["params"], stored.params
        )
    for name, values in defaults.items():
        section = mapping_at(settings, name)
        section |= values | section
    optimizer = train.get("optimizer")
    if isinstance(optimizer, dict) and _lacks_only_a_name(optimizer):
        train["optimizer"] = {"name": "AdamW", **optimizer}
    return kind


def _valid_data(data: dict[str, Any]) -> SearchedData | None:
    try:
        return SearchedData.model_validate(data)
    except ValidationError:
        return None


def _lacks_only_a_name(optimizer: dict[str, Any]) -> bool:
    """This holds for `{lr: 0.1}`, but not where a name or a space may be misspelt."""
    keywords = optimizer.keys() & {"lr", "weight_decay"}
    return bool(keywords) and not get_close_matches("name", optimizer)
