"""The parameters' importance by Optuna's PED-ANOVA, guarded by a permutation test.

Both use the trials' ranks. So one wild loss outweighs nothing, a pruned trial counts with the
best score that it reached, and a failed one counts as the worst.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import create_trial

from feedline.report.parameters import Parameter, parameters_of
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.optuna_bridge import new_study

_FEWEST = 4
_ENOUGH, _ENOUGH_PER_PARAMETER = 20, 5
_MOST_CONTRASTS = 3
_SHUFFLES = 1000
_FEWEST_IN_A_STRATUM = 6
CHANCE = 0.05


@dataclass(frozen=True)
class Group:
    """The trials with one level of a parameter, or with a third of its values."""

    title: str
    median: float | None
    """The median of the trials' metric, or None if most of them failed."""


@dataclass(frozen=True)
class Contrast:
    name: str
    best: Group
    worst: Group


@dataclass(frozen=True)
class Importance:
    parameters: list[Parameter]
    """The most important parameter comes first."""
    shares: list[float]
    """Each parameter has a share of the importance, unless the trials give no evidence."""
    contrasts: list[Contrast]
    """The most important parameters have a contrast each, if their effect is beyond chance."""
    trials: int
    wanted: int
    """With fewer trials than this, the shares mean little."""


def importance_of(results: Results) -> Importance:
    records = [record for record in results.study.trials.values() if record.state != "unfinished"]
    parameters = parameters_of(records, results.settings.space)
    wanted = max(_ENOUGH, _ENOUGH_PER_PARAMETER * len(parameters))
    ranks = ranks_of(records)
    if not parameters or len(records) < _FEWEST or len(set(ranks.values())) == 1:
        return Importance(parameters, [], [], len(records), wanted)

    weighed = zip(_shares(parameters, ranks), parameters, strict=True)
    pairs = sorted(weighed, key=lambda pair: -pair[0])
    shares, parameters = [share for share, _ in pairs], [parameter for _, parameter in pairs]
    # Of many parameters, one looks good by chance, so each must pass a stricter test.
    chance = CHANCE / len(parameters)
    named: list[Parameter] = []
    contrasts = []
    for parameter in parameters[:_MOST_CONTRASTS]:
        if contrast := contrast_of(parameter, ranks, chance, named):
            named.append(parameter)
            contrasts.append(contrast)
    return Importance(parameters, shares, contrasts, len(records), wanted)


def ranks_of(records: Sequence[TrialRecord]) -> dict[TrialRecord, float]:
    keys = [math.inf if r.state == "failed" else r.objective.cost(r.value) for r in records]
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return dict(zip(records, (np.cumsum(sizes) - sizes / 2)[group].tolist(), strict=True))


def _shares(parameters: Sequence[Parameter], ranks: dict[TrialRecord, float]) -> list[float]:
    """Measure how much the best quarter of the trials differs from all in each parameter."""
    by_key = {str(index): parameter for index, parameter in enumerate(parameters)}
    distributions = {key: _distribution(parameter) for key, parameter in by_key.items()}
    study = new_study("min")
    for record, rank in ranks.items():
        params = {key: p.values[record] for key, p in by_key.items() if record in p.values}
        used = {key: distributions[key] for key in params}
        study.add_trial(create_trial(value=rank, params=params, distributions=used))
    # If the quarter reached into a tie for the last place, it would take in every trial.
    last = max(ranks.values())
    ahead = sum(rank < last for rank in ranks.values())
    quantile = min(0.25, (ahead - 0.5) / len(ranks))
    with warnings.catch_warnings(action="ignore"):  # The report itself warns of few trials.
        evaluator = PedAnovaImportanceEvaluator(target_quantile=quantile)
        shares = get_param_importances(study, evaluator=evaluator)
    return [shares[key] for key in by_key]


def _distribution(parameter: Parameter) -> BaseDistribution:
    if parameter.levels is not None:
        return CategoricalDistribution(range(len(parameter.levels)))
    values = parameter.values.values()
    return FloatDistribution(min(values), max(values), log=parameter.log)


def contrast_of(
    parameter: Parameter,
    ranks: dict[TrialRecord, float],
    chance: float,
    named: Sequence[Parameter] = (),
) -> Contrast | None:
    """Return the best and worst group, unless shuffled ranks often set the groups as far apart.

    TPE repeats all values of a good trial, also those that did nothing for it. So the groups must
    also differ, the same way, among trials that are alike in the parameters already `named`.
    """
    records, values = list(parameter.values), np.array(list(parameter.values.values()))
    levels = (
        values if parameter.levels else np.quantile(values, [1 / 3, 2 / 3]).searchsorted(values)
    )
    groups = np.unique(levels, return_inverse=True)[1]
    sizes, own = np.bincount(groups), np.array([ranks[record] for record in records])
    means = np.bincount(groups, own) / sizes
    best, worst = int(means.argmin()), int(means.argmax())
    others = [other for other in named if not _is_under(other, records, groups)]
    for given in ((), others) if others else ((),):
        strata = _strata(records, given)
        centred = own - (np.bincount(strata, own) / np.bincount(strata))[strata]
        within = np.bincount(groups, centred) / sizes
        if within[best] >= within[worst] or _p_value(groups, centred, strata) > chance:
            return None

    def described(group: int) -> Group:
        members = sorted(
            (records[i] for i in np.flatnonzero(groups == group)), key=ranks.__getitem__
        )
        middle = members[(len(members) - 1) // 2 : len(members) // 2 + 1]
        scores = [r.value for r in middle if r.state != "failed" and r.value is not None]
        inside = [parameter.values[record] for record in members]
        ends = [min(inside), max(inside)]
        if parameter.levels is None and ends[1] - ends[0] > 0.2 * abs(ends[1]):
            ends = [end if isinstance(end, int) else float(f"{end:.2g}") for end in ends]
        title = " to ".join(dict.fromkeys(map(parameter.spell, ends)))
        return Group(title, median(scores) if scores else None)

    return Contrast(parameter.name, described(best), described(worst))


def _is_under(parameter: Parameter, records: Sequence[TrialRecord], groups: NDArray[Any]) -> bool:
    """Whether the groups decide which trials have it, as the optimizer does for SGD's momentum.

    Trials that are alike in such a parameter are in one group, so they cannot compare the groups.
    """
    has_it = [record in parameter.values for record in records]
    return set((np.bincount(groups, has_it) / np.bincount(groups)).tolist()) == {0, 1}


def _strata(records: Sequence[TrialRecord], parameters: Sequence[Parameter]) -> NDArray[Any]:
    """Number sets of similar trials. The sets are halved along each parameter in turn."""
    parts = [np.arange(len(records))]
    for parameter in cycle(parameters):
        if len(parts[-1]) < 2 * _FEWEST_IN_A_STRATUM:
            break
        values = np.array([parameter.values.get(record, -math.inf) for record in records])
        ordered = (part[values[part].argsort(kind="stable")] for part in parts)
        parts = [half for part in ordered for half in np.array_split(part, 2)]
    strata = np.empty(len(records), int)
    for number, part in enumerate(parts):
        strata[part] = number
    return strata


def _p_value(groups: NDArray[Any], centred: NDArray[Any], strata: NDArray[Any]) -> float:
    """Return the share of shuffles within the strata that set the groups at least as far apart."""
    stable, sizes = strata.argsort(kind="stable"), np.bincount(groups)
    places = groups[stable]

    def separation(order: NDArray[Any]) -> float:
        return float((np.bincount(places, centred[order]) ** 2 / sizes).sum())

    rng, observed = np.random.default_rng(0), separation(stable) * (1 - 1e-12)
    shuffles = ((strata + rng.random(len(strata))).argsort() for _ in range(_SHUFFLES))
    return sum(separation(order) >= observed for order in shuffles) / _SHUFFLES
