"""How far one model's training has come, and when it is validated next."""

from collections.abc import Iterator
from dataclasses import dataclass

from feedline.tabular.training.batches import Batch, TrainingBatches
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.optimizers import scheduled_rate


@dataclass
class StepCounter:
    """Counts a model's optimizer steps."""

    config: TrialConfig
    steps_per_epoch: int
    fewest_steps: int
    """The whole training of the trial's smallest fold, which decides how often all validate."""
    epoch: int = 0
    step: int = 0
    """The steps taken in this epoch."""
    unvalidated: int = 0
    """The steps taken since the last validation."""

    def __str__(self) -> str:
        return f"step {self.taken}" if self.config.validate_every else f"epoch {self.epoch + 1}"

    @property
    def taken(self) -> int:
        return self.epoch * self.steps_per_epoch + self.step

    @property
    def _total(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def rate(self) -> float:
        """The next step's learning rate, as a share of the optimizer's `lr`."""
        return scheduled_rate(self.config.schedule, self.taken, self._total, self.config.warmup)

    @property
    def validation_due(self) -> bool:
        if not self.unvalidated:
            return False
        if self.config.validate_every is None:
            return self.step >= self.steps_per_epoch
        is_time = self.unvalidated >= self.config.validate_every
        return (is_time and self.taken < self.fewest_steps) or self.finished

    @property
    def finished(self) -> bool:
        return self.taken >= self._total

    def batches(self, *sources: TrainingBatches) -> Iterator[tuple[Batch, ...]]:
        """Yield each source's batch for the steps until the next validation. Call `advance`."""
        while not self.validation_due:
            self._turn_epoch()
            streams = [source.epoch(self.epoch, self.step) for source in sources]
            for batches in zip(*streams, strict=True):
                yield batches
                if self.validation_due:
                    return

    def advance(self) -> None:
        self.step += 1
        self.unvalidated += 1

    def validated(self) -> None:
        self.unvalidated = 0
        self._turn_epoch()

    def restore(self, epoch: int, step: int, unvalidated: int) -> None:
        self.epoch, self.step, self.unvalidated = epoch, step, unvalidated

    def _turn_epoch(self) -> None:
        if self.step >= self.steps_per_epoch:
            self.epoch, self.step = self.epoch + 1, 0
