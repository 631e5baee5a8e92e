"""Naming what holds a loop up, and its remedy. All here is a pure function of what was measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.common import stages
from feedline.common.formatting import counted

LEAST_SHARE, LEAST_SECONDS = 0.1, 0.05
"""A loop that waits for less of its time, or for less in all, gets no advice."""

_NEXT_TO_NO_CPU = 0.25
"""Processes that together use less of a core than this are waiting for something else."""
_BUSY = 0.7
"""Workers that work for this share of their time are what the loop waits for."""
_SHORT_BATCH = 0.001

_WORK = {
    stages.SAMPLER: "the sampler",
    stages.FILES: "reading the corpus's files",
    stages.STEPS: "the corpus's steps",
    stages.UNCACHED: "the functions of map(..., cache=False)",
    stages.COLLATE: "joining the rows into a batch",
    stages.TRANSFORM: "the loader's transform",
    stages.TRANSFER: "moving the batches",
}


class Setup(NamedTuple):
    """How a loader reads. It `gathers` if it copies whole batches out of stored columns.

    `may_share` tells that it is in a trial, and that `fl.cached` could share its dataset's rows.
    """

    workers: int = 0
    is_persistent: bool = False
    takes_workers: bool = True
    is_stream: bool = False
    gathers: bool = False
    may_share: bool = False


@dataclass(frozen=True)
class Measured:
    """A stretch of `elapsed` seconds, with the counts and the seconds of a `stages.Account`.

    `used` and `free` are the mean numbers of cores that the loader's processes kept busy, and that
    it could have had.
    """

    elapsed: float
    loop: Mapping[str, float]
    workers: Mapping[str, float] = field(default_factory=dict)
    background: Mapping[str, float] = field(default_factory=dict)
    turnover: float = 0.0
    first_batches: float = 0.0
    handover: float = 0.0
    squares: float = 0.0
    batches: int = 0
    made: int = 0
    remade: int = 0
    used: float = 0.0
    free: float = 0.0

    def since(self, earlier: "Measured") -> "Measured":
        """Return the difference of two totals."""
        return Measured(*map(_minus, vars(self).values(), vars(earlier).values()))

    @property
    def waiting(self) -> float:
        return sum(self.loop.values())

    @property
    def share(self) -> float:
        return min(self.waiting / self.elapsed, 1.0) if self.elapsed > 0 else 0.0

    @property
    def matters(self) -> bool:
        return self.share >= LEAST_SHARE and self.waiting >= LEAST_SECONDS


def advise(measured: Measured, setup: Setup, who: str = "The loop") -> str | None:
    """Return what holds the loop up and the remedy, or None if it hardly waits."""
    if not measured.matters:
        return None
    return f"{who} waits for data {measured.share:.0%} of the time, {_cause(measured, setup)}"


def advise_of_rank(own: float, share: float, advice: str) -> str | None:
    """Return another rank's `advice`, if it waits for clearly more of its time than this one."""
    if share < max(2 * own, own + LEAST_SHARE):
        return None
    return f"{advice} This rank waits for data {own:.0%} of the time, so that one holds it up."


def _minus(total: Any, earlier: Any) -> Any:
    if isinstance(total, Mapping):
        return {name: value - earlier[name] for name, value in total.items()}
    return total - earlier


def _cause(measured: Measured, setup: Setup) -> str:
    if setup.workers and not setup.is_persistent and measured.turnover > measured.waiting / 2:
        return "mostly while its workers start and end in each epoch. Pass persistent_workers=True."
    waited = measured.loop.get(stages.FOR_WORKERS, 0.0)
    worked = sum(measured.workers.values())
    if waited > measured.waiting / 2 and worked < _BUSY * setup.workers * measured.elapsed:
        if worked < min(waited, max(measured.handover, _SHORT_BATCH * measured.batches)):
            return (
                "mostly in transfer (from the workers), since a batch takes longer to hand over "
                "than to make. Pass num_workers=0, or a larger batch size."
            )
        if measured.handover > waited / 2:
            return (
                "mostly in transfer (from the workers), for batches that are already made. Send "
                "fewer and larger batches, with fewer bytes and Python objects in a row."
            )
        if measured.first_batches > waited / 2:
            return (
                "mostly for the first batch of each pass, which no worker makes ahead, so more "
                "workers would not help. Make a batch cheaper"
                f"{'' if setup.is_stream else ', or pass repeat=True to read ahead across epochs'}."
            )
        if (
            measured.batches * measured.squares > 2 * worked**2
        ):  # They vary by more than their mean.
            return (
                "although its workers are often idle, since some batches take far longer than "
                "others. Raise prefetch_factor, so that the workers get further ahead."
            )
        if worked < setup.workers * waited / 2:
            return (
                "although its workers are mostly idle, so more would not help. "
                "Make a batch cheaper."
            )
    blame = _blame(measured)
    stage = max(blame, key=blame.__getitem__)
    work = _WORK.get(stage) or _reading(setup)
    return f"mostly in {stages.STAGES[stage]} ({work}). {_remedy(stage, measured, setup)}"


def _blame(measured: Measured) -> dict[str, float]:
    """Divide the loop's seconds among the stages. A wait goes to the work that it waited for."""
    blame = {name: measured.loop.get(name, 0.0) for name in [*stages.STAGES, stages.FOR_BLOCK]}
    _divide(measured.loop.get(stages.FOR_WORKERS, 0.0), measured.workers, blame)
    everywhere = measured.loop, measured.workers, measured.background
    files, steps, queued = (
        sum(seconds.get(name, 0.0) for seconds in everywhere)
        for name in (stages.FILES, stages.STEPS, stages.FOR_STEPS)
    )
    # Fewer processes run steps than threads fetch, so blocks may queue for one.
    _divide(
        blame.pop(stages.FOR_BLOCK), {stages.FILES: files, stages.STEPS: max(steps, queued)}, blame
    )
    return blame


def _divide(seconds: float, weights: Mapping[str, float], blame: dict[str, float]) -> None:
    total = sum(weights.get(name, 0.0) for name in blame)
    for name in blame if total else ():
        blame[name] += seconds * weights.get(name, 0.0) / total


def _reading(setup: Setup) -> str:
    if setup.gathers:
        return "copying the rows of each batch"
    return "iterating over the dataset" if setup.is_stream else "the dataset's __getitem__"


def _remedy(stage: str, measured: Measured, setup: Setup) -> str:
    if _needs_larger_cache(stage, measured, setup):
        return (
            f"Of {measured.made:,} blocks, {measured.remade:,} had been made before, and the cache "
            "had no room to keep them. Raise cache_limit, or set FEEDLINE_CACHE to a larger disk."
        )
    match stage:
        case stages.FILES:
            return "Choose fewer columns=, or move the files to faster or nearer storage."
        case stages.STEPS:
            return (
                "Their output is cached, so later epochs and runs on this machine are faster. "
                "Until then, give the job more cores, or make the steps cheaper."
            )
        case stages.SAMPLER:
            return "It runs in the loop's own process, so make it cheaper, or use order=."
        case stages.TRANSFER:
            return (
                "Send fewer bytes, such as uint8 that the model converts, or keep a Table on the "
                "device with resident=True."
            )
        case stages.ROWS if setup.gathers:
            return (
                "Choose fewer or narrower columns, or a larger batch size. Data that is not in "
                "memory needs a fast local disk."
            )
        case stages.ROWS if setup.may_share:
            return (
                "Every trial repeats that work. Wrap the dataset in fl.cached to do it once. Make "
                "that call outside the trials, and pass its result in with fl.with_parameters."
            )
    return _in_parallel(measured, setup)


def _needs_larger_cache(stage: str, measured: Measured, setup: Setup) -> bool:
    if measured.remade <= max(measured.made / 10, 1):
        return False
    # Threads that make blocks also slow down the copying of batches.
    making = sum(measured.background.get(name, 0.0) for name in (stages.FILES, stages.STEPS))
    is_slowed = stage == stages.ROWS and setup.gathers and making > measured.waiting / 2
    return is_slowed or stage in (stages.FILES, stages.STEPS)


def _in_parallel(measured: Measured, setup: Setup) -> str:
    """Return the remedy for work that workers can do."""
    workers, share = setup.workers, measured.share
    if not setup.takes_workers:
        return "Make that code cheaper, since this loader cannot run it in workers."
    busy = f"Its {counted(workers, 'worker')} cannot keep up" if workers else "It has no workers"
    if measured.used < _NEXT_TO_NO_CPU:
        why, most = "that work needs little CPU", max(4 * workers, 8)
    elif measured.free >= share / 2:
        # Without workers, the loop's own core is set free too.
        why, most = "cores are free", workers + round(measured.free + share * (not workers))
    else:
        return "No core is free for a further worker. Make that code cheaper, or add cores."
    enough = math.ceil((workers or share) / max(1 - share, 0.01))
    stream = " Each worker must then yield only its own part of the stream."
    return (
        f"{busy}, and {why}, so pass num_workers={max(min(enough, most), workers + 1)}."
        f"{stream * (setup.is_stream and workers < 2)}"
    )
