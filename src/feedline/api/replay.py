"""Running one trial of a sweep again, in this process."""

from contextlib import closing
from typing import Any

from feedline.errors import ArgumentError, DataError, RunError
from feedline.experiment.request import Request
from feedline.experiment.trials import config_of
from feedline.search import work
from feedline.search.events import Completed, Failed, Reported, Unfused
from feedline.search.folder import RunFolder
from feedline.search.formatting import short
from feedline.search.jobs import Job, Setting
from feedline.search.observer import Observer
from feedline.search.study import TrialRecord
from feedline.search.timer import CheckpointTimer


def replay(
    folder: RunFolder,
    number: int,
    observer: Observer,
    *,
    data: Any = None,
    model: Any = None,
    catch: bool = True,
) -> TrialRecord:
    """Train the trial anew, as far as it got in the sweep. The folder is only read."""
    manifest = folder.manifest()
    trials = folder.study(manifest.experiment.search.metric, manifest.experiment.mode).trials
    if number not in trials:
        has = f"trials 0 to {len(trials) - 1}" if trials else "no trial yet"
        raise ArgumentError(f"There is no trial {number}: {folder.path} has {has}.")
    request = Request.stored(folder, data=data, model=model)
    hint = "A replay needs the training data. If it has moved, give it with --data."
    try:
        prepared = request.prepare(observer.progress)
    except DataError as error:
        raise DataError(f"{error} {hint}") from error
    if prepared.fingerprint != manifest.fingerprint:
        raise RunError(f"The data is not what {folder.path} was tuned on. {hint}")

    original, resources = trials[number], manifest.experiment.resources
    record = TrialRecord(number, original.metric, original.mode, original.picks, original.params)
    job = Job([config_of(original, manifest)], fused=bool(original.fused))
    setting = Setting(prepared.folds, request.code, resources.cpus)
    with (
        work.in_foreground(resources) as dist,
        closing(work.train(job, setting, dist, CheckpointTimer(), catch=catch)) as course,
    ):
        for events in course:
            for event in events:
                if isinstance(event, Reported):
                    record.note_epoch(event.step, event.metrics, event.spread, event.seconds)
                    value = short(event.metrics[record.metric])
                    observer.note(f"Epoch {event.step}: {record.metric} {value}")
                elif isinstance(event, Completed):
                    record.state = "complete"
                elif isinstance(event, Failed | Unfused):
                    record.state, record.error = "failed", event.reason
            if original.state == "pruned" and len(record.history) == len(original.history):
                record.state = "pruned"
                break

    epochs = enumerate(zip(original.history, record.history, strict=False), 1)
    if differing := [epoch for epoch, (before, now) in epochs if before != now]:
        observer.warn(
            f"The history differs from the sweep's from epoch {differing[0]} on. Rounding differs "
            "with the processor, torch's version, resources, and a fused trial's company."
        )
    return record
