"""An experiment's checked settings, and the points of its search space."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Any

from pydantic import Field, ValidationError

from feedline.encoding.spec import DataSpec
from feedline.errors import ExperimentError
from feedline.experiment.settings import defaults
from feedline.experiment.settings.checking import explained, searchable_mistakes
from feedline.experiment.settings.sections import ModelSpec, TableSearchSpec, TrainSpec
from feedline.search.events import Mode
from feedline.search.settings.document import Document, from_python
from feedline.search.settings.mistakes import Mistake, refusal, shown
from feedline.search.settings.sections import MAX_TRIALS, ResourcesSpec, Settings
from feedline.search.spaces import SearchSpace, entries, options_of
from feedline.training.metrics import metric_modes
from feedline.usercode import is_reference

VERSION = 1


class Experiment(Settings):
    """A feedline experiment: the data, the model, how it trains and what is searched."""

    version: int = Field(VERSION, ge=1, le=VERSION, strict=True)
    """The version of this file's format."""
    seed: int = Field(0, ge=0, lt=2**63, strict=True)
    """Decides the split, the order of rows, the initial weights and the random parameters."""
    data: DataSpec
    model: ModelSpec = ModelSpec()
    train: TrainSpec = TrainSpec()
    search: TableSearchSpec = TableSearchSpec()
    resources: ResourcesSpec = ResourcesSpec()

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
    def trial_count(self) -> int:
        """`search.trials`, or the grid's size if that is smaller."""
        if self.search.sampler == "grid":
            return min(self.search.trials, self.space.grid_size())
        return self.search.trials

    def optimizer_names(self) -> list[str]:
        """Every optimizer that a trial might use."""
        names = (
            name
            for optimizer in options_of(self.train.optimizer)
            for name in options_of(optimizer if isinstance(optimizer, str) else optimizer["name"])
        )
        return list(dict.fromkeys(names))

    def references(self) -> list[str]:
        """Every `file.py:name` in the experiment, once each."""
        named = _references_in([self.model.reference, self.model.params, dict(self.train)])
        return list(dict.fromkeys([*named, *self.data.references()]))

    def to_dict(self) -> dict[str, Any]:
        """JSON values that `parse` takes back. Defaults are written out, so they cannot drift."""
        return self.model_dump(mode="json", by_alias=True)

    def with_overrides(
        self, *, trials: int | None = None, epochs: int | None = None, seed: int | None = None
    ) -> "Experiment":
        """A checked copy with these values. None leaves a value as it is."""
        settings = self.to_dict()
        for section, key, value in (
            (settings["search"], "trials", trials),
            (settings["train"], "epochs", epochs),
            (settings, "seed", seed),
        ):
            if value is not None:
                section[key] = value
        return parse(settings)


def _references_in(value: object) -> Iterator[str]:
    if is_reference(value):
        yield str(value)
    for _, item in entries(value):
        yield from _references_in(item)


def parse(mapping: Mapping[str, Any], *, model: str | None = None) -> Experiment:
    """The experiment that `mapping` describes. One ExperimentError lists all its mistakes.

    `model`, a `file.py:name`, takes the place of `model.class`. Give it for a class that comes
    from Python, whose parameters would otherwise be taken for the built-in mlp's.
    """
    return checked(from_python(mapping), "The experiment", model)


def checked(document: Document, source: str, model: str | None) -> Experiment:
    def refuse(mistakes: Iterable[Mistake]) -> ExperimentError:
        return refusal(mistakes, source, document.lines)

    if not isinstance(document.value, dict):
        found = "nothing" if document.value is None else shown(document.value)
        raise refuse([Mistake((), f"Expected sections such as 'data:', but found {found}.")])
    if type(version := document.value.get("version")) is int and version > VERSION:
        text = f"It is {version}, but this feedline reads up to {VERSION}. Upgrade feedline."
        raise refuse([Mistake(("version",), text)])

    settings = _with_defaults(document.value, model)
    mistakes = chain(document.mistakes, searchable_mistakes(settings))
    try:
        experiment = Experiment.model_validate(settings)
    except ValidationError as error:
        raise refuse(chain(mistakes, explained(error, Experiment))) from None
    if first := next(mistakes, None):
        raise refuse(chain([first], mistakes))
    if experiment.search.sampler != "grid":
        return experiment

    if (size := experiment.space.grid_size()) > MAX_TRIALS:
        count = f"{size:,}" if size < 10**15 else "over 10^15"
        text = (
            f"The grid has {count} points, and the limit is {MAX_TRIALS:,}. "
            "Search fewer values, or set the sampler to tpe or random."
        )
        raise refuse([Mistake(("search", "sampler"), text)])
    search = experiment.search.model_copy(update={"trials": settings["search"].get("trials", size)})
    return experiment.model_copy(update={"search": search})


def _given(section: Any) -> Any:
    """A key with nothing after it, as when its lines are commented out, is as good as absent."""
    if section is None:
        return {}
    if isinstance(section, dict):
        return {key: value for key, value in section.items() if value is not None}
    return section


def _with_defaults(written: dict[str, Any], reference: str | None) -> dict[str, Any]:
    settings: dict[str, Any] = _given(written)
    for name in ("model", "train", "search", "resources"):
        settings[name] = _given(settings.get(name))
    model, train, search = settings["model"], settings["train"], settings["search"]
    grid = isinstance(search, dict) and search.get("sampler") == "grid"
    if isinstance(model, dict):
        if reference is not None:
            model["class"] = reference
        if model.get("class") in (None, "mlp") and model.get("params", {}) == {}:
            model["params"] = defaults.mlp_params(grid=grid)
    if isinstance(train, dict):
        optimizer = train.setdefault("optimizer", defaults.optimizer(grid=grid))
        if isinstance(optimizer, dict) and _lacks_only_a_name(optimizer):
            train["optimizer"] = {"name": defaults.OPTIMIZER, **optimizer}
    return settings


def _lacks_only_a_name(optimizer: dict[str, Any]) -> bool:
    """True for `{lr: 0.1}`, but not where a name or a space may be misspelt."""
    keywords = optimizer.keys() & {"lr", "weight_decay"}
    return bool(keywords) and not get_close_matches("name", optimizer)
