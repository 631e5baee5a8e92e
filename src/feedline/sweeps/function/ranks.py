"""Keeping the ranks of one trial in step, and finding out when they are not."""

import time
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from feedline.errors import ModelError
from feedline.sweeps.engines.distributed import DistributedContext

_DOINGS = (
    "reports",
    "asks for a batch",
    "calls trial.checkpoint()",
    "returns",
    "asks for a parameter",
    "raises TrialPruned",
)
REPORT, BATCH, CHECKPOINT, RETURN, SUGGEST, PRUNE = range(6)

# Rank 0 often works alone, as in an evaluation, so the others wait longer for it than it for them.
_SECONDS_FOR_OTHERS, _SECONDS_FOR_FIRST = 30, 600


class Ranks:
    """Uses a process group of its own, so that its collectives never mix with the user's."""

    def __init__(self, dist: DistributedContext) -> None:
        self.rank, self.size = dist.rank, dist.world_size
        self._group = distributed.new_group(backend="gloo") if self.size > 1 else None
        self.begin()

    def begin(self) -> None:
        self._began = time.monotonic()

    def meet(self, doing: int, *flags: bool) -> tuple[bool, ...]:
        """Require all ranks to be doing the same. Return whether each flag holds on any of them."""
        if self._group is None:
            return flags
        own = torch.tensor([doing, *flags, False, False][:3], device="cpu")
        every = [torch.empty_like(own) for _ in range(self.size)]
        asked = time.monotonic()
        # A rank that lags by ten times all the trial's time so far is not merely slow.
        floor = _SECONDS_FOR_FIRST if self.rank else _SECONDS_FOR_OTHERS
        patience = max(floor, 10 * (asked - self._began))
        work = distributed.all_gather(every, own, self._group, async_op=True)
        try:
            work.wait(timedelta(seconds=patience))
        except RuntimeError:
            if time.monotonic() - asked < patience:
                raise
            raise _mismatch(
                f"Rank {self.rank} {_DOINGS[doing]}, but not all others did in {patience:.0f} s"
            ) from None
        doings, *raised = torch.stack(every).T.tolist()
        if other := next((rank for rank, each in enumerate(doings) if each != doings[0]), None):
            raise _mismatch(
                f"Rank 0 {_DOINGS[doings[0]]} while rank {other} {_DOINGS[doings[other]]}"
            )
        return tuple(map(any, raised[: len(flags)]))

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value` on rank 0, and nothing on the others."""
        if self._group is None:
            return [value]
        values = [None] * self.size if self.rank == 0 else None
        distributed.gather_object(value, values, group=self._group)
        return values or []


def _mismatch(found: str) -> ModelError:
    return ModelError(
        f"{found}. All ranks must call trial.report and trial.checkpoint, ask for parameters, and "
        "take batches from the first tracked loader, equally often. Only rank 0's metrics count."
    )
