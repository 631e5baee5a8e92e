"""The final fit: each member of the ensemble is trained once more, on all rows.

These trainings are records of their own kind, so they are checkpointed and resumed as trials are.
Each depends on its trial alone, and so stays valid when a longer sweep chooses another ensemble.
No score comes from them, since they have seen the validation and the test rows.
"""

from collections.abc import Sequence

from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.study import TrialRecord, entry_for
from feedline.sweeps.search.queue import TrialQueue
from feedline.sweeps.search.sweep import retrain_if_damaged
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.experiment.ensembling import EnsembleRecord
from feedline.tabular.experiment.manifest import TableManifest
from feedline.tabular.experiment.study import FINAL_FIT, TableStudy
from feedline.tabular.experiment.trials import config_of
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.trained import TrainedTrial

_MOST_SEEDS = 3


def final_fits(study: TableStudy, manifest: TableManifest) -> dict[int, TrialRecord | None]:
    """Return the final fit of each of the ensemble's members, or None if it has not begun."""
    ensemble = EnsembleRecord.of(study)
    members = ensemble.weights if ensemble and manifest.final_fit else ()
    return {number: study.unranked.get((FINAL_FIT, number)) for number in members}


class FinalQueue(TrialQueue):
    """Holds the final fits that the ensemble lacks, and proposes no trial."""

    def __init__(self, manifest: TableManifest, study: TableStudy) -> None:
        super().__init__(manifest, study)
        self.waiting.clear()
        for number, record in final_fits(study, manifest).items():
            if record is None:
                trial = study.trials[number]
                start = {"kind": FINAL_FIT, "picks": trial.picks, "params": trial.params}
                self.waiting += study.log([entry_for(trial, "start", **start)])
            elif record.state == "unfinished":
                self.waiting.append(record)

    def propose(self, count: int) -> None:
        pass


def final_config(
    trial: TrialRecord, manifest: TableManifest, folds: Sequence[Fold], final: Fold
) -> TrialConfig:
    """Return the trial's config, set to end at the point of its schedule at which it was best.

    A shorter schedule that anneals to that point gave worse models. A network that stops early is
    noisy but cheap, so there are as many seeds as fit into the epochs that the trial took.
    """
    config, workers = config_of(trial, manifest), manifest.experiment.resources.workers
    best = (trial.best_index or 0) + 1
    reports = best * config.validations([final], workers) / config.validations(folds, workers)
    repeats = config.repeats * min(len(trial.history) // best, _MOST_SEEDS)
    changes = {"stop_after": max(round(reports), 1), "patience": None, "repeats": repeats}
    return config.model_copy(update=changes)


def trained_finals(study: TableStudy, manifest: TableManifest) -> list[TrainedTrial]:
    """Read the networks of a complete final fit from the run folder, with their members' shares."""
    ensemble, trials = EnsembleRecord.of(study), []
    assert ensemble is not None
    for number, share in ensemble.weights.items():
        record = study.unranked[FINAL_FIT, number]
        weights = study.folder.weights(record, _networks(record))
        config = config_of(record, manifest).model_copy(update={"repeats": len(weights)})
        trials.append(TrainedTrial(config, weights, share))
    return trials


def refit_if_damaged(study: TableStudy, observer: Observer) -> None:
    for record in study.unranked.values():
        if record.kind == FINAL_FIT and record.state == "complete":
            retrain_if_damaged(study, [record], _networks(record), observer)


def _networks(record: TrialRecord) -> int:
    return int(record.attrs["end"]["files"])
