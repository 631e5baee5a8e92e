"""What a worker does with a job or a task, on any engine."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
import torch

from feedline.errors import FeedlineError
from feedline.loading.distributed import DistributedContext
from feedline.loading.generators import borrowed_generators
from feedline.search.events import EventStream
from feedline.search.jobs import Checked, CheckTask, Job, Setting, Task, Tested, TestTask
from feedline.search.timer import CheckpointTimer
from feedline.training.diagnosis.probe import probe
from feedline.training.ensemble import Ensemble
from feedline.training.runner import run_trials
from feedline.training.scores import score, truth_of

if TYPE_CHECKING:
    from feedline.search.settings.sections import ResourcesSpec


def train(
    job: Job,
    setting: Setting,
    place: DistributedContext,
    timer: CheckpointTimer,
    *,
    catch: bool = True,
) -> EventStream:
    torch.set_num_threads(setting.threads)
    folds, code = setting.folds, setting.code
    return run_trials(
        job.configs, job.checkpoints, folds, code, place, timer, fuse=job.fused, catch=catch
    )


def perform(task: Task, setting: Setting, place: DistributedContext) -> list[Checked] | Tested:
    torch.set_num_threads(setting.threads)
    if isinstance(task, CheckTask):
        return _check(task, setting, place)
    return _test(task, setting, place)


@contextmanager
def in_foreground(resources: "ResourcesSpec") -> Iterator[DistributedContext]:
    """The place for work in the user's own process, whose threads and generators are put back."""
    on_gpu = resources.gpus != 0 and torch.cuda.is_available()
    place = DistributedContext(torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
    threads = torch.get_num_threads()
    torch.set_num_threads(resources.cpus)
    try:
        with borrowed_generators(place.device), torch.enable_grad():
            yield place
    finally:
        torch.set_num_threads(threads)


def _check(task: CheckTask, setting: Setting, place: DistributedContext) -> list[Checked]:
    results: list[Checked] = []
    fold, began = setting.folds[0], time.monotonic()
    for config in task.configs:
        try:
            found = probe(config, fold, setting.code, device=place.device, workers=task.workers)
        except FeedlineError as error:
            trace = "".join(traceback.format_exception(error))
            # A copy, which does not keep the model alive through its frames.
            results.append(Checked(error=type(error)(str(error)), traceback=trace))
        else:
            results.append(Checked(found))
            if task.seconds is not None and time.monotonic() - began > task.seconds:
                break
    return results


def _test(task: TestTask, setting: Setting, place: DistributedContext) -> Tested:
    schemas = [fold.schema for fold in setting.folds]
    ensemble = Ensemble(task.config, schemas, task.weights, setting.code, place)
    evaluation = ensemble.evaluate([fold.test for fold in setting.folds])
    schema, table = schemas[0], setting.folds[0].test
    arrays = {}
    for name, label in schema.labels.items():
        present, arrays[f"truth/{name}"] = truth_of(table, label)
        arrays[f"predicted/{name}"] = np.ascontiguousarray(evaluation.predictions[name][present])
    metrics = score("test", schema, table, evaluation.predictions, evaluation.losses)
    return Tested(metrics, safetensors.numpy.save(arrays))
