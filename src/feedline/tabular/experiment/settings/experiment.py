"""An experiment that trains on a table: its checked settings, and how they are read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from feedline.common.usercode import is_reference
from feedline.sweeps.events import Mode
from feedline.sweeps.settings.comparing import changes, grid_changes
from feedline.sweeps.settings.document import Document, from_file, from_python
from feedline.sweeps.settings.mistakes import KeyPath
from feedline.sweeps.settings.schema import schema_of
from feedline.sweeps.settings.searchable import Searchable
from feedline.sweeps.settings.sections import FREE_TO_CHANGE, ResourcesSpec, Settings
from feedline.sweeps.settings.spaces import SearchSpace, entries, options_of
from feedline.sweeps.settings.validation import given, mapping_at, overridden, validate
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.experiment.settings.defaults import is_bare, section_defaults
from feedline.tabular.experiment.settings.sections import (
    BUILT_IN_PARAMS,
    ModelSpec,
    TableSearchSpec,
    TabularParams,
    TrainSection,
    metric_mistakes,
)
from feedline.tabular.training.config import TABULAR, TrainConfig
from feedline.tabular.training.metrics import metric_modes

_PARAMS = Searchable(("model", "params"), passed_to="the model")
_TRAIN = Searchable(("train",), TrainConfig)
_HOMES = dict.fromkeys(TabularParams.model_fields, "model.params")
_HOMES |= dict.fromkeys(["lr", "weight_decay"], "train.optimizer")


class Experiment(Settings):
    """A feedline experiment: the data, the model, how it trains and what is searched."""

    newest_version: ClassVar[int] = 2
    version: int = Field(1, ge=1, le=newest_version, strict=True)
    """The version of this file's format. The default model is mlp in 1, and tabular in 2."""
    seed: int = Field(0, ge=0, lt=2**63, strict=True)
    """Decides the split, the order of rows, the initial weights and the random parameters."""
    data: DataSpec
    model: ModelSpec = Field(default_factory=ModelSpec)
    train: TrainSection = Field(default_factory=TrainSection)
    search: TableSearchSpec = Field(default_factory=TableSearchSpec)
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)

    @property
    def space(self) -> SearchSpace:
        """The space of the model's parameters and of `train`, which a point's values hold."""
        sections = {"model.params": self.model.params, "train": dict(self.train)}
        return SearchSpace(sections, self.seed)

    @property
    def mode(self) -> Mode:
        """The direction in which `search.metric` gets better."""
        return metric_modes(self.data.labels)[self.search.metric]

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

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values that `parse` takes back, with the defaults, lest they drift."""
        values = self.model_dump(mode="json", by_alias=True)
        if self.version > 1:
            values["model"]["class"] = self.model.reference or "mlp"
        return values

    def with_overrides(
        self, *, epochs: int | None = None, seed: int | None = None, **search: Any
    ) -> "Experiment":
        """Return a checked copy with these values, the rest under `search`. None is no change."""
        return parse(overridden(self.to_dict(), seed, search=search, train={"epochs": epochs}))


def _references_in(value: object) -> Iterator[str]:
    if is_reference(value):
        yield str(value)
    for _, item in entries(value):
        yield from _references_in(item)


def parse(
    mapping: Mapping[str, Any], *, model: str | None = None, version: int | None = None
) -> Experiment:
    """Return the experiment that `mapping` describes. One ExperimentError lists all its mistakes.

    `model`, a `file.py:name`, takes the place of `model.class`. Give it for a class that comes
    from Python, whose parameters would otherwise be taken for a built-in model's. `version` is
    for an experiment that states none. By default that is 2 if it has nothing but data, a seed and
    a trial count, and else 1.
    """
    return _checked(from_python(mapping, _keeps_spelling), model, version)


@dataclass(frozen=True)
class Loaded:
    experiment: Experiment
    path: Path
    """The file's absolute path. The paths in the experiment are relative to its folder."""
    line_of: Callable[[str], int | None] = field(repr=False, compare=False)
    """Gives the line of a dotted key, as `Document.line_of` does."""


def load(
    path: str | PathLike[str], *, model: str | None = None, version: int | None = None
) -> Loaded:
    """Read a YAML or JSON experiment. One ExperimentError lists all its mistakes, with their lines.

    `model` and `version` are as for `parse`.
    """
    advice = "If it holds the data, name it under data.path."
    document = from_file(Path(path), _keeps_spelling, if_too_large=advice)
    return Loaded(_checked(document, model, version), Path(path).absolute(), document.line_of)


def json_schema() -> dict[str, Any]:
    """Return a schema of keys, types and ranges. It knows nothing of columns, metrics or grids."""
    return schema_of(Experiment, [_PARAMS, _TRAIN])


def differences(before: Experiment, now: Experiment) -> list[str]:
    """Return one line per change that a run's results depend on."""
    free = FREE_TO_CHANGE | {("data", "path")}
    columns = {("data", "inputs"), ("data", "labels")}
    was, current = (each.model_dump(mode="json", by_alias=True) for each in (before, now))
    found = changes(was, current, free=free, ordered=columns)
    if not found and before.search.sampler == "grid":
        return grid_changes(before.space, now.space)
    return found


def _keeps_spelling(path: KeyPath) -> bool:
    """Values under `data` are names. `DataSpec` converts those that it needs as numbers."""
    match path:
        case ("data", "split", "validation" | "test") | ("data", "inputs", _, "params", *_):
            return False
        case ("data", "inputs", int(), _, "params", *_):
            return False
    return path[:1] == ("data",)


def _checked(document: Document, reference: str | None, version: int | None) -> Experiment:
    settings = given(document, Experiment)
    model, train, search = (mapping_at(settings, name) for name in ("model", "train", "search"))
    if reference is not None:
        model["class"] = reference
    if settings.setdefault("version", version or (2 if is_bare(settings) else 1)) == 2:
        model.setdefault("class", TABULAR)
    kind = None if model.get("class") in (None, "mlp") else str(model["class"])
    if model.get("params") == {}:
        del model["params"]
    for name, defaults in section_defaults(kind, grid=search.get("sampler") == "grid").items():
        section = mapping_at(settings, name)
        section |= defaults | section
    optimizer = train.get("optimizer")
    if isinstance(optimizer, dict) and _lacks_only_a_name(optimizer):
        train["optimizer"] = {"name": "AdamW", **optimizer}

    # The columns' names are known as far as the data section gives them, and is right itself.
    data = mapping_at(settings, "data")
    labelled, whole = _valid_data({"labels": data.get("labels")}), _valid_data(data)
    types = {name: label.type for name, label in labelled.labels.items()} if labelled else {}
    names: dict[str, Any] = {"label": types} if types else {}
    if whole and whole.inputs is not None:
        names["input"] = whole.inputs
    # Beside an unknown key, which may be a misspelt "class", the params may be any model's.
    params = BUILT_IN_PARAMS.get(kind) if model.keys() <= {"class", "params"} else None
    metric = search.get("metric", "val_loss")
    return validate(
        replace(document, value=settings),
        Experiment,
        [replace(_PARAMS, model=params), replace(_TRAIN, names=names)],
        mistakes=metric_mistakes(metric, types, train) if isinstance(metric, str) and types else (),
        homes=_HOMES,
    )


def _valid_data(data: dict[str, Any]) -> DataSpec | None:
    try:
        return DataSpec.model_validate(data)
    except ValidationError:
        return None


def _lacks_only_a_name(optimizer: dict[str, Any]) -> bool:
    """This holds for `{lr: 0.1}`, but not where a name or a space may be misspelt."""
    keywords = optimizer.keys() & {"lr", "weight_decay"}
    return bool(keywords) and not get_close_matches("name", optimizer)
