"""The effect of each searched choice in `data.inputs`, with its spread over the trials."""

import json
from dataclasses import dataclass
from statistics import median

from feedline.common.formatting import brief_names, short
from feedline.report.importance import CHANCE, contrast_of, ranks_of
from feedline.report.parameters import Parameter, spell
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.tabular.encoding.choices import SECTION

_FEWEST = 4
"""With three trials on each side, chance separates two options too often."""


@dataclass(frozen=True)
class Option:
    title: str
    records: list[TrialRecord]
    """Its trials that have ended."""

    @property
    def scores(self) -> list[float]:
        """A pruned trial counts with the best score that it reached. The best comes first."""
        scored = [r for r in self.records if r.state != "failed" and r.value is not None]
        scored.sort(key=lambda record: record.objective.cost(record.value))
        return [record.value for record in scored if record.value is not None]

    def count(self, state: str) -> int:
        return sum(record.state == state for record in self.records)


@dataclass(frozen=True)
class ChoiceEffect:
    name: str
    rows: list[list[str]]
    """Each option has its cells under `HEADER`. The best median comes first."""
    verdict: str


HEADER = ("option", "trials", "pruned", "failed", "median", "effect", "best", "worst")


def effects_of(results: Results) -> list[ChoiceEffect]:
    ended = [record for record in results.study.trials.values() if record.state != "unfinished"]
    # The corners add the options that no trial has taken.
    every = [
        *(p.params for p in results.settings.space.corner_points()),
        *(r.params for r in ended),
    ]
    names = [*dict.fromkeys(n for params in every for n in params if n.startswith(f"{SECTION}."))]
    effects = []
    for name, brief in brief_names(names).items():
        values = {json.dumps(params[name]): params[name] for params in every if name in params}
        own = [record for record in ended if name in record.params]
        options = [
            Option(spell(value), [r for r in own if json.dumps(r.params[name]) == key])
            for key, value in values.items()
        ]
        cost = results.study.objective.cost
        options.sort(key=lambda each: cost(median(each.scores) if each.scores else None))
        rows = [_row(option, options[0]) for option in options]
        fair = _comparable(results, name, options)
        verdict = _why_untested(results, own) or _verdict(fair, CHANCE / len(names))
        effects.append(ChoiceEffect(brief, rows, verdict))
    return effects


def note_for(results: Results) -> str:
    return (
        f"The figures are the trials' {results.study.metric}, and the effect is the distance to "
        "the best median. The trials also differ in their seeds and their other parameters."
    )


def _why_untested(results: Results, records: list[TrialRecord]) -> str | None:
    """The test assumes that the trials of equally good options are interchangeable."""
    reasons, fixes = [], []
    if any(results.manifest.settings_of(record).search.tpe for record in records):
        reasons.append("TPE gives the early leader more trials, and better ones")
        fixes.append("search.sampler to grid or random")
    if any(record.state == "pruned" for record in records):
        reasons.append("pruning wrongs an option that learns slowly")
        fixes.append("search.pruner to none")
    text = f"Not tested, since {', and '.join(reasons)}. To compare, set {', and '.join(fixes)}."
    return text if reasons else None


def _comparable(results: Results, name: str, options: list[Option]) -> list[Option]:
    """Leave out the trials whose other parameters were not equally likely under each option."""

    def others(record: TrialRecord) -> str:
        params = {n: v for n, v in record.params.items() if not f"{n}.".startswith(f"{name}.")}
        return json.dumps(params, sort_keys=True)

    # A changed search begins again with its `start_with` points, or with its grid.
    first = max((end for end, _ in results.manifest.earlier_settings), default=0)
    first += len(results.settings.search.start_with)
    options = [Option(o.title, [r for r in o.records if r.number >= first]) for o in options]
    if results.settings.search.sampler != "grid":
        return options
    # An unfinished grid has given its last option only the first values of the other parameters.
    reached = [{*map(others, o.records)} for o in options if len(o.scores) >= _FEWEST]
    return [
        Option(o.title, [r for r in o.records if all(others(r) in each for each in reached)])
        for o in options
    ]


def _row(option: Option, leader: Option) -> list[str]:
    counts = map(str, (len(option.records), option.count("pruned"), option.count("failed")))
    if not (scores := option.scores):
        return [option.title, *counts, *"----"]
    effect = "" if option is leader else f"{median(scores) - median(leader.scores):+.3g}"
    return [
        option.title,
        *counts,
        short(median(scores)),
        effect,
        *map(short, (scores[0], scores[-1])),
    ]


def _verdict(options: list[Option], chance: float) -> str:
    """Test by the trials' ranks, as the importances do."""
    tried = [option for option in options if len(option.scores) >= _FEWEST]
    if len(tried) < 2:
        return f"Too few trials to tell: an option needs {_FEWEST}."
    levels = {record: float(n) for n, option in enumerate(tried) for record in option.records}
    parameter = Parameter("", levels, [option.title for option in tried])
    rest = " The other options have too few trials to tell." if len(tried) < len(options) else ""
    if contrast := contrast_of(parameter, ranks_of(list(levels)), chance):
        return f"{contrast.best.title} beats {contrast.worst.title} by more than chance.{rest}"
    return f"The differences are within the reach of chance.{rest}"
