"""`search.ensemble`, on the driver: which trials may take part, and what the journal keeps."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.study import TrialRecord
from feedline.tabular.experiment.jobs import Chosen
from feedline.tabular.experiment.manifest import TableManifest
from feedline.tabular.experiment.study import TableStudy
from feedline.tabular.experiment.trials import config_of
from feedline.tabular.training.trained import TrainedTrial

if TYPE_CHECKING:
    from feedline.sweeps.engines.pool import WorkerPool
    from feedline.tabular.training.ensemble import Answers

ENSEMBLE_PREDICTIONS = "ensemble.safetensors"
"""The file of the best trial that holds the ensemble's `Tested.predictions`."""

_MOST_CANDIDATES = 25
_MOST_VALUES = 2**26
"""The candidates' predictions are all in memory at once. So many take 512 MiB."""


@dataclass(frozen=True)
class EnsembleRecord:
    weights: dict[int, float]
    """The members' weights by trial number, best trial first. They sum to 1."""
    metrics: Metrics
    """The validation metrics, and those of the test if there are test rows."""
    spread: Metrics

    @classmethod
    def of(cls, study: TableStudy) -> "EnsembleRecord | None":
        """Return the ensemble of the trials that are complete now, if it has been chosen."""
        if (entry := study.ensemble) is None:
            return None
        weights = {member["trial"]: member["weight"] for member in entry["members"]}
        return cls(weights, entry["metrics"], entry["spread"])

    def members(self) -> list[dict[str, Any]]:
        return [{"trial": number, "weight": weight} for number, weight in self.weights.items()]

    def to_dict(self) -> dict[str, Any]:
        """The ensemble as `show --json` prints it."""
        spread = {"spread": self.spread} if self.spread else {}
        return {"members": self.members(), "metrics": self.metrics, **spread}


def candidates(study: TableStudy, manifest: TableManifest) -> list[TrialRecord]:
    """Return the trials whose weights the run's result depends on, best first."""
    complete = [record for record in study.leaderboard() if record.is_feasible]
    complete[1:] = [record for record in complete[1:] if "discard" not in record.attrs]
    return complete[: _MOST_CANDIDATES if manifest.experiment.search.ensemble else 1]


def trained(
    study: TableStudy, manifest: TableManifest, number: int, share: float = 1.0
) -> TrainedTrial:
    """Read a complete trial's weights from the run folder."""
    record = study.trials[number]
    weights = study.folder.weights(record, manifest.models_per_trial)
    return TrainedTrial(config_of(record, manifest), weights, share)


def choose_ensemble(
    study: TableStudy, manifest: TableManifest, pool: "WorkerPool"
) -> EnsembleRecord:
    """Choose by the validation rows. It is the best trial alone unless that can be beaten."""
    records = candidates(study, manifest)
    best, index = records[0], records[0].best_index or 0
    # One trial at a time, since the weights of all may not fit into memory.
    answers = (pool.call("validate", trained(study, manifest, r.number)) for r in records)
    if len(records) > 1 and len(predictions := _within_memory(answers)) > 1:
        chosen: Chosen = pool.call("choose", trained(study, manifest, best.number), predictions)
        weights = {r.number: w for r, w in zip(records, chosen.weights, strict=False) if w}
        # The violation and the first metric decide.
        if len(weights) > 1 and study.objective.rank(chosen.metrics)[:2] < best.rank[:2]:
            return EnsembleRecord(weights, chosen.metrics, chosen.spread)
    metrics, spread = (
        {name: value for name, value in values.items() if name.startswith("val_")}
        for values in (best.history[index], best.spreads[index])
    )
    return EnsembleRecord({best.number: 1.0}, metrics, spread)


def _within_memory(answers: "Iterator[list[Answers]]") -> "list[list[Answers]]":
    """Return the first candidates' answers, as many as `_MOST_VALUES` allows."""
    first = next(answers)
    size = sum(values.size for model in first for values in model.values())
    return [first, *islice(answers, max(_MOST_VALUES // size - 1, 0))]
