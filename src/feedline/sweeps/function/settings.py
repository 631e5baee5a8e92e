"""The experiment of a function: its name, its space and its search."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, field_validator

from feedline.common.formatting import counted
from feedline.common.usercode import is_reference
from feedline.sweeps.events import Mode
from feedline.sweeps.objective import Objective
from feedline.sweeps.settings.comparing import changes
from feedline.sweeps.settings.document import Document, from_python
from feedline.sweeps.settings.mistakes import KeyPath, Mistake, shown
from feedline.sweeps.settings.schema import schema_of
from feedline.sweeps.settings.searchable import Searchable
from feedline.sweeps.settings.sections import (
    Count,
    MetricSetting,
    PrunerSetting,
    ResourcesSpec,
    ScalarOr,
    SearchSpec,
    Settings,
)
from feedline.sweeps.settings.spaces import SearchSpace
from feedline.sweeps.settings.validation import given, mapping_at, overridden, validate

_PARAMS = Searchable(("params",), passed_to="the function")
_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(acc|accuracy|auc|auroc|bleu|f1|iou|precision|r2|recall|reward|score)(?![a-z])"
)


class FunctionSearchSpec(SearchSpec):
    """How trials are proposed, compared and stopped."""

    metric: MetricSetting = "value"
    """The name under which the function reports the value that ranks trials, or several."""
    mode: ScalarOr[Mode, list[Mode]] = "min"
    """Whether a lower or a higher value is the better one, or that for each metric."""
    repeats: int = Field(default=1, ge=1, le=100)
    """A trial runs this often, with other seeds, and is ranked by the mean."""
    steps: Count | None = None
    """How many reports a trial makes. ASHA needs this."""
    pruner: PrunerSetting | None = None  # type: ignore[assignment]
    """Default: asha with steps. Without them, median answers trial.should_prune()."""


class ParamsExperiment(Settings):
    """What the experiments of a function and of a command share."""

    version: int = Field(1, ge=1, le=Settings.newest_version, strict=True)
    """The version of this file's format."""
    seed: int = Field(0, ge=0, lt=2**63, strict=True)
    """Decides the random parameters, and each trial's seed."""
    params: dict[str, Any] = Field(default_factory=dict)
    """What each trial is given. Any value may be a search space."""
    search: FunctionSearchSpec = Field(default_factory=FunctionSearchSpec)
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)

    @property
    def space(self) -> SearchSpace:
        return SearchSpace({"params": self.params}, self.seed)

    @property
    def objective(self) -> Objective:
        mode, count = self.search.mode, len(self.search.metrics)
        return self.search.objective_with(mode if isinstance(mode, list) else [mode] * count)

    @property
    def trial_count(self) -> int:
        return self.search.trial_count(self.space)

    @property
    def unit(self) -> str:
        return "step"

    def references(self) -> list[str]:
        return []

    def search_keys(self) -> list[str]:
        return ["params", "search.steps"]

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def with_overrides(self, *, seed: int | None = None, **search: Any) -> Self:
        """Return a checked copy with these values, the rest under `search`. None is no change."""
        return self.checked(from_python(overridden(self, seed, search=search)))

    def differences(self, now: Self) -> list[str]:
        """Return a line for each change that results depend on. Code is compared by its content."""
        free: set[KeyPath] = {("function",), ("setup",)}
        if {self.search.pruner, now.search.pruner} == {None, "none"}:
            free.add(("search", "pruner"))  # Earlier releases stored the default as none.
        return changes(self, now, free=free)

    @classmethod
    def checked(cls, document: Document) -> Self:
        """Return the document's experiment. One ExperimentError lists all its mistakes."""
        settings = given(document, cls)
        search, mistakes = mapping_at(settings, "search"), []
        pruner = mapping_at(search, "pruner")
        if "steps" in search:
            search.setdefault("pruner", "asha")
        elif "asha" in (search.get("pruner"), pruner.get("name")) and pruner.get("grace") is None:
            text = "ASHA needs to know how many reports a trial makes. Give steps, or its grace."
            mistakes.append(Mistake(("search", "pruner"), text))
        if isinstance(mode := search.get("mode"), list) and len(mode) > 1:
            search.setdefault("metric", [f"value_{index}" for index in range(len(mode))])
        if problem := _mode_problem(search.get("metric"), mode):
            mistakes.append(Mistake(("search", "mode"), problem))
        document = replace(document, value=settings)
        return validate(document, cls, [_PARAMS], mistakes=mistakes)


class FunctionExperiment(ParamsExperiment):
    """A sweep of your own training function."""

    function: str
    """The function of one trial, as file.py:name."""
    setup: str | None = None
    """A function that is called once, as file.py:name. Its dict becomes the other's keywords."""

    @field_validator("function", "setup")
    @classmethod
    def _check_reference(cls, reference: str | None) -> str | None:
        if reference is not None and not is_reference(reference):
            raise ValueError(f"{shown(reference)} names no function. Write it as 'train.py:train'.")
        return reference

    @property
    def title(self) -> str:
        return self.function.rpartition(":")[2]

    def references(self) -> list[str]:
        return [name for name in (self.function, self.setup) if name]


def parse(mapping: Mapping[str, Any], source: str = "The experiment") -> FunctionExperiment:
    return FunctionExperiment.checked(replace(from_python(mapping), source=source))


def _mode_problem(metric: Any, mode: Any) -> str | None:
    names = metric if isinstance(metric, list) else [metric]
    if isinstance(mode, list) and len(mode) != len(names):
        return f"Found {len(mode)} for {counted(len(names), 'metric')}. Give one mode for each."
    for name in names if mode is None else ():
        if _HIGHER_IS_BETTER.search(str(name).lower()):
            return f"The default is min, but {shown(name)} may need max. Give one of them."
    return None


def json_schema(model: type[ParamsExperiment] = FunctionExperiment) -> dict[str, Any]:
    return schema_of(model, [_PARAMS])
