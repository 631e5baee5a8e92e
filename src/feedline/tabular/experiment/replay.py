"""Running one trial of an experiment again."""

from collections.abc import Sequence
from typing import Any

from feedline.errors import DataError, RunError
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.replay import replay, trial_to_replay
from feedline.tabular.experiment.jobs import TableJob
from feedline.tabular.experiment.queue import is_fused
from feedline.tabular.experiment.request import Request
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.trials import config_of
from feedline.tabular.experiment.workload import TableWorkload


def replay_table(
    results: TableResults,
    number: int,
    observer: Observer,
    *,
    data: Any = None,
    model: Any = None,
    encoders: Sequence[type] = (),
    catch: bool = True,
) -> TrialRecord:
    folder, manifest = results.folder, results.manifest
    original = trial_to_replay(results.study, number)
    request = Request.stored(folder, data=data, model=model, encoders=encoders)
    hint = "A replay needs the training data. If it has moved, give it with --data."
    try:
        prepared = request.prepare(observer.progress)
    except DataError as error:
        raise DataError(f"{error} {hint}") from error
    if prepared.fingerprint != manifest.fingerprint:
        raise RunError(f"The data is not what {folder.path} was tuned on. {hint}")

    payload = TableJob([config_of(original, manifest)], bool(is_fused(original)), catch)
    assets = WorkerAssets(prepared.folds, request.code)
    return replay(original, TableWorkload(request), assets, payload, observer)
