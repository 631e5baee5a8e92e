"""Where a trial runs: its device, and its rank if it is data-parallel."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class DistributedContext:
    """With a `world_size` above 1, the default process group must be the trial's ranks."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1
    gpu_share: float = 1
    """The fraction of its GPU that is this rank's."""

    def synchronize(self) -> None:
        """Wait for the work that is queued on the device, so that a clock can measure it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` over the ranks, all of which must call this."""
        if self.world_size > 1:
            values = values.to(self.device, copy=True)
            distributed.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        """Whether `flag` holds on any rank, so that all of them act alike."""
        return flag if self.world_size == 1 else bool(self.sum(torch.tensor(int(flag))))
