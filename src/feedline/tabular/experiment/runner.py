"""What a worker does for an experiment: it trains trials, checks a model, and tests the result."""

import copy
import statistics
import time
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from feedline.common.generators import borrowed_generators, seed_generators
from feedline.common.identity import Summary, identify, identify_as
from feedline.common.moves import Moves
from feedline.data.table.table import release_pages
from feedline.errors import FeedlineError
from feedline.sweeps.engines.health import DEVICE_FAILED, note_failure, why_unfit
from feedline.sweeps.engines.job import Job, WorkerContext
from feedline.sweeps.events import Failed
from feedline.sweeps.runs import checksums
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.sweeps.script.global_options import set_options
from feedline.sweeps.script.own_values import Place
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.experiment.jobs import Checked, Chosen, TableData, TableJob, Tested
from feedline.tabular.experiment.script_values import ScriptModules
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.ensemble import Answers, Ensemble, load_ensemble
from feedline.tabular.training.findings import InputImportance
from feedline.tabular.training.greedy import Mixer, mean_costs, select
from feedline.tabular.training.model import load_isolated
from feedline.tabular.training.network import Evaluation
from feedline.tabular.training.permutation import permutation_importance
from feedline.tabular.training.probe import probe
from feedline.tabular.training.rescoring import Rescorer
from feedline.tabular.training.runner import failure, run_trials
from feedline.tabular.training.scores import score, summarise, truth_of
from feedline.tabular.training.trained import TrainedTrial
from feedline.tabular.training.variants import folds_of


class TableRunner:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._code, self._dist = context, context.code, context.dist
        data: TableData = context.data
        self._folds, self._final = data.folds, data.final

    def run(self, job: Job) -> None:
        work: TableJob = job.payload
        set_options(work.options)
        timer = CheckpointTimer(self._context.stopping)
        shared = self._folds_for(work.configs[0]), self._code, self._dist, timer
        self._context.relay(
            run_trials(
                work.configs,
                job.checkpoints,
                *shared,
                fuse=work.fused,
                catch=work.catch,
                histories=job.histories,
            )
        )

    def failure(self, error: Exception, job: Job) -> Failed:
        config = job.payload.configs[0]
        return failure(error, config, self._folds_for(config)[0], self._code, self._dist)

    def _folds_for(self, config: TrialConfig) -> Sequence[Fold]:
        if not (self._final and config.stop_after):
            return folds_of(config.variant, self._folds)
        for fold in self._folds:  # The final fit's table holds all their rows again.
            for table in (fold.train, fold.validation, fold.test):
                release_pages(table)
        return folds_of(config.variant, [self._final])

    def identify(self, name: str, reference: str, moves: Moves | None) -> Summary:
        """Return the identity of a user's object, under this name."""
        return identify_as({name: load_isolated(self._code, reference)}, moves).summary()

    def used_digests(self, modules: ScriptModules) -> dict[Place, str]:
        identity = identify(value=load_isolated(self._code, modules.reference))
        return modules.used_digests(identity, self._code)

    def not_set(self, modules: ScriptModules, places: Sequence[Place]) -> set[Place]:
        identity = identify(value=load_isolated(self._code, modules.reference))
        with borrowed_generators():
            seed_generators(1, torch.device("cpu"))  # The first import had another seed.
            return modules.not_set(identity, self._code, places)

    def check(
        self, configs: Sequence[TrialConfig], workers: int, seconds: float | None
    ) -> list[Checked]:
        """Try each on a small batch. After `seconds`, once one has passed, leave out the rest.

        Every option of a searched input is tried, however long that takes.
        """
        results: list[Checked] = []
        device, began = self._dist.device, time.monotonic()
        untried = {option for config in configs for option in config.variant.values()}
        for config in configs:
            fold = self._folds_for(config)[0]
            untried -= {*config.variant.values()}
            try:
                results.append(
                    Checked(probe(config, fold, self._code, device=device, workers=workers))
                )
            except FeedlineError as error:
                note_failure(error)
                trace = "".join(traceback.format_exception(error))
                # A copy, which does not keep the model alive through its frames.
                results.append(Checked(None, copy.copy(error), trace, self._missed(error)))
                if why_unfit(device) == DEVICE_FAILED:  # The other corners would all fail for it.
                    break
            else:
                is_late = seconds is not None and time.monotonic() - began > seconds
                # All trials' outputs are read alike, so all corners must agree on an unusual way.
                is_unusual = any(each.probe and each.probe.links for each in results)
                if is_late and not (untried or is_unusual):
                    break
        return results

    def _missed(self, error: BaseException | None) -> bool:
        while error is not None and not isinstance(error, FileNotFoundError):
            error = error.__cause__
        if error is None or not isinstance(error.filename, str | Path):
            return False
        return Path(error.filename).resolve().is_relative_to(self._code.root.resolve())

    def test(self, trial: TrainedTrial, thresholds: Mapping[str, float]) -> Tested:
        """Run a finished trial's models on the test rows. The losses are the means of theirs."""
        evaluation = self._ensemble([trial]).evaluate([fold.test for fold in self._folds])
        return self._tested(evaluation, thresholds)

    def importance(self, trial: TrainedTrial) -> dict[str, InputImportance]:
        """Find the inputs that matter to a finished trial's models, one for each fold."""
        ensemble = self._ensemble([trial])
        networks = [member.network for member in ensemble.members[: len(self._folds)]]
        with ensemble.running():
            return permutation_importance(networks, self._folds_for(trial.config))

    def validate(self, trial: TrainedTrial) -> list[Answers]:
        """Return what each of a finished trial's models predicts for its own validation rows."""
        tables = [fold.validation for fold in self._folds]
        return [each.predictions for each in self._ensemble([trial]).evaluate_each(tables)]

    def choose(self, best: TrainedTrial, predictions: Sequence[Sequence[Answers]]) -> Chosen:
        """Choose an ensemble from what `validate` gave for each candidate, the `best` first."""
        ensemble, tables = self._ensemble([best]), [fold.validation for fold in self._folds]
        with ensemble.running():
            mixers = [
                Mixer(member.network, member.table(tables), answers)
                for member, *answers in zip(ensemble.members, *predictions, strict=True)
            ]
            weights = select(len(predictions), partial(mean_costs, mixers))
            metrics, spread = summarise([mixer.metrics(weights) for mixer in mixers])
        return Chosen(weights.tolist(), metrics, spread)

    def test_ensemble(
        self, trials: Sequence[TrainedTrial], thresholds: Mapping[str, float]
    ) -> Tested:
        """Score the trials' mean prediction for the test rows, by the loss of the first."""
        ensemble, tables = self._ensemble(trials), [fold.test for fold in self._folds]
        predictions = ensemble.evaluate(tables).predictions
        with ensemble.running():
            # Each fold has its own scale of a number, and each model may have its own loss.
            losses = [
                Rescorer(member.network, member.table(tables)).losses(predictions)
                for member in ensemble.members[: len(trials[0].weights)]
            ]
        means = {name: statistics.fmean(each[name] for each in losses) for name in losses[0]}
        return self._tested(Evaluation(predictions, means), thresholds)

    def _ensemble(self, trials: Sequence[TrainedTrial]) -> Ensemble:
        schemas = [fold.schema for fold in self._folds]
        return load_ensemble(trials, schemas, self._code, self._dist.device)

    def _tested(self, evaluation: Evaluation, thresholds: Mapping[str, float]) -> Tested:
        schema, table = self._folds[0].schema, self._folds[0].test
        arrays = {}
        for name, label in schema.labels.items():
            present, arrays[f"truth/{name}"] = truth_of(table, label)
            predicted = evaluation.predictions[name][present]
            arrays[f"predicted/{name}"] = np.ascontiguousarray(predicted)
            if (clusters := self._folds[0].test_clusters) is not None:
                arrays[f"clusters/{name}"] = np.ascontiguousarray(clusters[present])
            if (rows := self._folds[0].test_rows) is not None:
                arrays[f"rows/{name}"] = np.ascontiguousarray(rows[present])
        metrics = score(
            "test", schema, table, evaluation.predictions, evaluation.losses, thresholds
        )
        content = safetensors.numpy.save(arrays, metadata=checksums.metadata())
        return Tested(metrics, checksums.sealed(content))
