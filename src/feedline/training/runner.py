"""Starting trials, afresh or from their checkpoints, and saying why one cannot go on."""

import traceback
from collections.abc import Mapping, Sequence

from feedline.encoding.schema import Fold
from feedline.errors import RunError
from feedline.loading.distributed import DistributedContext
from feedline.search.events import Event, EventStream, Failed, Notice, Unfused
from feedline.search.timer import CheckpointTimer
from feedline.training.config import TrialConfig
from feedline.training.fused.group import FusedTrials
from feedline.training.fused.stack import why_not_fusable
from feedline.training.group import SingleTrial
from feedline.training.learner import Diverged
from feedline.training.trial import TrialState, advance, diverged
from feedline.usercode import Code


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
) -> EventStream:
    """Train until every trial has ended, or until the pacer stops them with a checkpoint.

    A trial that raises ends as `Failed`, or as `Unfused` if it was fused, unless `catch` is false.
    """
    standings, remarks = _restored(configs, checkpoints)
    if remarks:
        yield remarks
    # A kill between the files of one checkpoint leaves fused trials at different steps.
    groups: dict[object, list[TrialState]] = {}
    for standing in standings:
        key = FusedTrials.position(standing.restored) if fuse else standing.config.number
        groups.setdefault(key, []).append(standing)

    for group in groups.values():
        config, state = group[0].config, group[0].restored
        try:
            if fuse:
                states = [standing.restored for standing in group] if state else []
                fused = FusedTrials(
                    [standing.config for standing in group], folds, code, dist, states
                )
                yield from advance(fused, group, dist, timer)
            else:
                yield from advance(
                    SingleTrial(config, folds, code, dist, state), group, dist, timer
                )
        except Diverged as error:
            yield [diverged(config.number, error)]
        except Exception as error:
            # The other ranks may be waiting for this one, and only their engine can end them.
            if not catch or dist.world_size > 1:
                raise
            if fuse:
                yield [Unfused(each.config.number, why_not_fusable(error)) for each in group]
            else:
                yield [failure(error, config, folds[0], code, dist)]
        if dist.any(timer.stopping()):
            return


def _restored(
    configs: Sequence[TrialConfig], checkpoints: Mapping[int, bytes]
) -> tuple[list[TrialState], list[Event]]:
    standings = [TrialState(config) for config in configs]
    remarks: list[Event] = []
    for index, config in enumerate(configs):
        if config.number in checkpoints:
            try:
                standings[index] = TrialState.restore(config, checkpoints[config.number])
            except RunError as error:
                remarks.append(
                    Notice(
                        f"The checkpoint of trial {config.number} cannot be used: {error}. "
                        "The trial starts over, and comes to the same result."
                    )
                )
    return standings, remarks


def failure(
    error: Exception, config: TrialConfig, fold: Fold, code: Code, dist: DistributedContext
) -> Failed:
    from feedline.training.diagnosis.probe import explain_failure

    reason = explain_failure(error, config, fold, code, dist.device)
    return Failed(config.number, reason, "".join(traceback.format_exception(error)))
