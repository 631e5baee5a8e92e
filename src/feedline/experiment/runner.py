"""What a worker does for an experiment: it trains trials, checks a model, and tests the best."""

import copy
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from feedline.encoding.schema import Fold
from feedline.errors import FeedlineError
from feedline.experiment.jobs import Checked, TableJob, Tested
from feedline.loading.distributed import DistributedContext
from feedline.search import checksums
from feedline.search.engines.health import DEVICE_FAILED, note_failure, why_unfit
from feedline.search.events import Failed
from feedline.search.timer import CheckpointTimer
from feedline.search.workload import Job, WorkerContext
from feedline.training.config import TrialConfig
from feedline.training.diagnosis.probe import probe
from feedline.training.ensemble import Ensemble, load_members
from feedline.training.runner import failure, run_trials
from feedline.training.scores import score, truth_of


class TableRunner:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._code, self._dist = context, context.code, context.dist
        self._folds: Sequence[Fold] = context.data

    def run(self, job: Job) -> None:
        work: TableJob = job.payload
        shared = self._folds, self._code, self._dist, CheckpointTimer(self._context.stopping)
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
        return failure(error, job.payload.configs[0], self._folds[0], self._code, self._dist)

    def check(
        self, configs: Sequence[TrialConfig], workers: int, seconds: float | None
    ) -> list[Checked]:
        """Try each on a small batch. After `seconds`, once one has passed, leave out the rest."""
        results: list[Checked] = []
        fold, device, began = self._folds[0], self._dist.device, time.monotonic()
        for config in configs:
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
                if seconds is not None and time.monotonic() - began > seconds:
                    break
        return results

    def _missed(self, error: BaseException | None) -> bool:
        while error is not None and not isinstance(error, FileNotFoundError):
            error = error.__cause__
        if error is None or not isinstance(error.filename, str | Path):
            return False
        return Path(error.filename).resolve().is_relative_to(self._code.root.resolve())

    def test(self, config: TrialConfig, weights: Sequence[bytes]) -> Tested:
        """Run a finished trial's models on the test rows."""
        schemas, alone = (
            [fold.schema for fold in self._folds],
            DistributedContext(self._dist.device),
        )
        ensemble = Ensemble(load_members(config, schemas, weights, self._code, alone))
        evaluation = ensemble.evaluate([fold.test for fold in self._folds])
        schema, table = schemas[0], self._folds[0].test
        arrays = {}
        for name, label in schema.labels.items():
            present, arrays[f"truth/{name}"] = truth_of(table, label)
            predicted = evaluation.predictions[name][present]
            arrays[f"predicted/{name}"] = np.ascontiguousarray(predicted)
        metrics = score("test", schema, table, evaluation.predictions, evaluation.losses)
        content = safetensors.numpy.save(arrays, metadata=checksums.metadata())
        return Tested(metrics, checksums.sealed(content))
