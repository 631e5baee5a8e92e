"""Which trials of a sweep can train as one vectorised model, and how many at once."""

import math
from collections import Counter
from collections.abc import Mapping

from feedline.tabular.experiment.settings import Experiment
from feedline.tabular.experiment.trials import config_for
from feedline.tabular.training.config import TrialConfig

MOST_MODELS = 32
"""Beyond this, arithmetic outweighs the overhead that fusing saves."""

_MOST_PROPOSALS = 256


def kind_of(config: TrialConfig) -> str:
    """A text that is the same for trials that differ in their lr and weight decay at most."""
    shared = {k: v for k, v in config.optimizer.items() if k not in ("lr", "weight_decay")}
    return repr(config.model_copy(update={"number": 0, "optimizer": shared}))


def lookahead(experiment: Experiment, folds: int, jobs: int) -> int:
    """How many trials to propose before they run, so as to find those of one kind."""
    if experiment.search.tpe is None:
        return _MOST_PROPOSALS
    # TPE learns only from trials that have ended, so it gets two rounds at least.
    most = group_size(experiment, folds, math.inf, 1)
    return min(math.ceil(experiment.trial_count / (2 * jobs)), most)


def group_size(experiment: Experiment, folds: int, waiting: float, idle_workers: int) -> int:
    """The trials of the next job, such that no worker is left without."""
    most = max(MOST_MODELS // (folds * experiment.search.repeats), 1)
    return math.ceil(min(waiting / max(idle_workers, 1), most))


def largest_group(
    experiment: Experiment, derived: Mapping[str, int], folds: int
) -> tuple[TrialConfig, int]:
    """A typical trial of the commonest kind, and how many of those a job would hold."""
    space = experiment.space
    draw = space.grid_point if experiment.search.sampler == "grid" else space.random_point
    numbers = range(min(experiment.trial_count, _MOST_PROPOSALS))
    configs = [config_for(experiment, derived, draw(number), number) for number in numbers]
    kinds = [kind_of(config) for config in configs]
    kind, count = Counter(kinds).most_common(1)[0]
    return configs[kinds.index(kind)], group_size(experiment, folds, count, 1)


def fusing_obstacle(experiment: Experiment, derived: Mapping[str, int], folds: int) -> str | None:
    """Why `search.fuse` will have no effect, as far as the experiment shows it."""
    if not experiment.search.fuse:
        return None
    if experiment.resources.workers > 1:
        return "search.fuse: the trials run unfused, since each has several resources.workers."
    if largest_group(experiment, derived, folds)[1] * folds * experiment.search.repeats == 1:
        return (
            "search.fuse: the trials run unfused, since no two differ in lr and weight_decay "
            "alone. Make the other ranges constants or choices."
        )
    return None
