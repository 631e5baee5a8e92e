"""Starting trials, from scratch or from their checkpoints, and saying why one has failed."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.common.usercode import Code
from feedline.errors import RunError
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.engines.health import is_machine_failure, note_failure
from feedline.sweeps.events import EventStream, Failed, Metrics, Restarted
from feedline.sweeps.runs.recorder import journalled, unusable_checkpoint
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.fused.group import FusedTrials, batches_its_folds
from feedline.tabular.training.fused.stack import why_not_fusable
from feedline.tabular.training.group import SingleTrial, TrialGroup
from feedline.tabular.training.learner import Diverged
from feedline.tabular.training.probe import explain_failure
from feedline.tabular.training.trial import TrialState, advance, diverged


def run_trials(
    configs: Sequence[TrialConfig],
    checkpoints: Mapping[int, bytes],
    folds: Sequence[Fold],
    code: Code,
    dist: DistributedContext,
    timer: CheckpointTimer,
    *,
    fuse: bool = False,
    catch: bool = True,
    histories: Mapping[int, Sequence[Metrics]] | None = None,
) -> EventStream:
    """Train until every trial has ended, or until the timer stops them with a checkpoint.

    A trial that raises ends as `Failed`, or as `Restarted` if it was fused, unless `catch` is off.
    A checkpoint is used only if its reports begin the trial's entry in `histories`, the journal's.
    """
    groups: dict[object, list[TrialState]] = {}
    for config in configs:
        trial = TrialState(config)
        if config.number in checkpoints:
            try:
                saved = TrialState(config, checkpoints[config.number])
                if histories is not None:
                    journalled(saved.recorder.step, saved.recorder.digest, histories[config.number])
                stacked = fuse or batches_its_folds(config, len(folds), dist.world_size)
                if FusedTrials.wrote(saved.restored) != stacked:
                    raise RunError("it and the journal disagree on whether the trial is fused")
                trial = saved
            except RunError as error:
                yield [unusable_checkpoint(config.number, error)]
        # A kill between the files of one checkpoint leaves fused trials at different steps.
        key = FusedTrials.position(trial.restored) if fuse else config.number
        groups.setdefault(key, []).append(trial)

    for trials in groups.values():
        config, state = trials[0].config, trials[0].restored
        try:
            group: TrialGroup
            if fuse:
                states = [trial.restored for trial in trials] if state else []
                group = FusedTrials([trial.config for trial in trials], folds, code, dist, states)
            else:
                group = group_of_one(config, folds, code, dist, state)
            yield from advance(group, trials, dist, timer)
        except Diverged as error:
            yield [diverged(config.number, error)]
        except Exception as error:
            note_failure(error)
            # The other ranks may be waiting for this one, and only their engine can end them.
            if not catch or dist.world_size > 1:
                raise
            if fuse:
                yield [Restarted(trial.config.number, why_not_fusable(error)) for trial in trials]
            else:
                yield [failure(error, config, folds[0], code, dist)]
        if dist.any(timer.stopping()):
            return


def group_of_one(
    config: TrialConfig, folds: Sequence[Fold], code: Code, dist: DistributedContext, state: Any
) -> TrialGroup:
    if batches_its_folds(config, len(folds), dist.world_size):
        return FusedTrials([config], folds, code, dist, [state] if state else [])
    return SingleTrial(config, folds, code, dist, state)


def failure(
    error: Exception, config: TrialConfig, fold: Fold, code: Code, dist: DistributedContext
) -> Failed:
    """Return the event for a trial that raised `error`, with the diagnosis as its reason."""
    reason = explain_failure(error, config, fold, code, dist.device)
    trace = "".join(traceback.format_exception(error))
    return Failed(config.number, reason, trace, is_machine_failure(error))
