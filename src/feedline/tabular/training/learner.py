"""One model, learning from one fold."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feedline.common.usercode import Code
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.events import Metrics
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.training.accumulation import micro_batches, partial_terms
from feedline.tabular.training.averaging import WeightAverage
from feedline.tabular.training.batches import (
    Batch,
    EvaluationBatches,
    TrainingBatches,
    sampled_matrix,
)
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.network import Evaluation, Network
from feedline.tabular.training.optimizers import build_optimizer, optimizer_step
from feedline.tabular.training.position import StepCounter
from feedline.tabular.training.scores import score
from feedline.tabular.training.tabular import Tabular

_STEPS_BETWEEN_DIVERGENCE_CHECKS = 256


class Diverged(Exception):
    """A loss or a prediction is no longer finite."""


class _WithUnusedParameter(nn.Module):
    """The model beside an empty parameter, since DDP warns if it finds none that is unused."""

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.model, self.unused = model, nn.Parameter(like.new_empty(0))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


class Learner:
    """Trains one model, whose initial weights depend only on the seed, the trial and `member`."""

    def __init__(
        self,
        config: TrialConfig,
        folds: Sequence[Fold],
        code: Code,
        dist: DistributedContext,
        member: tuple[int, int],
    ) -> None:
        fold = folds[member[0]]
        self.config, self.fold, self.dist = config, fold, dist
        schemas = [each.schema for each in folds]
        self.network = network = Network(config, fold.schema, code, dist, member, schemas)
        if isinstance(network.model, Tabular) and network.model.numbers:
            network.model.fit(sampled_matrix(network.pipeline, fold.train))
        self.batches = TrainingBatches(network.pipeline, config, fold.train, repeat=member[1])
        if any(map(nn.parameter.is_lazy, network.model.state_dict(keep_vars=True).values())):
            with torch.no_grad():
                network.forward(next(self.batches.epoch(0)), network.model.eval())
        self.parameters: list[Tensor] = [p for p in network.model.parameters() if p.requires_grad]
        self.optimizer = build_optimizer(config, self.parameters)
        self._module = network.model
        self._unsynchronised: Callable[[], AbstractContextManager[None]] = nullcontext
        if dist.world_size > 1:
            # One worker trains a model with a branch that a batch leaves out, so several must too.
            self._module = nn.parallel.DistributedDataParallel(
                _WithUnusedParameter(network.model, self.parameters[0]), find_unused_parameters=True
            )
            self._unsynchronised = self._module.no_sync
        self._average = WeightAverage(self.parameters, config.ema)
        fewest = config.fewest_steps(folds, dist.world_size)
        self.position = StepCounter(config, self.batches.steps, fewest)
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=dist.device)

    @cached_property
    def validation(self) -> EvaluationBatches:
        return self.network.batches(self.fold.validation)

    def train(self, pause: Callable[[], bool]) -> bool:
        """Train until a validation is due and return True, or until `pause()` and return False."""
        self._module.train()
        position = self.position
        for (batch,) in position.batches(self.batches):
            backward = partial(self._backward, batch)
            self._loss_sum += optimizer_step(
                self.config, self.optimizer, self.parameters, backward, position.rate
            )
            position.advance()
            self._average.update(position.taken)
            if position.unvalidated % _STEPS_BETWEEN_DIVERGENCE_CHECKS == 0:
                self._training_loss()
            if not position.validation_due and pause():
                return False
        return True

    def _backward(self, batch: Batch) -> Tensor:
        """Set the gradients to those of the loss on `batch`, and return that loss."""
        for parameter in self.parameters:
            parameter.grad = None
        objective, ranks = self.network.objective, self.dist.world_size
        shares = {}
        if ranks > 1:
            names = [None] if objective.custom else objective.losses
            shares = {name: self._share(name, batch) for name in names}

        def add_gradients(part: Batch) -> Tensor:
            output = self.network.forward(part, self._module)
            if part is batch:
                terms = objective.terms(output, batch)
            else:
                terms = partial_terms(objective, output, part, batch)
            if shares:
                terms = {name: term * shares[name] for name, term in terms.items()}
            loss: Tensor = objective.total(terms)
            torch.autograd.backward(loss)
            return loss.detach()

        if self.config.accumulate == 1:
            loss = add_gradients(batch)
        else:
            *first, last = micro_batches(batch, math.ceil(self.config.batch_size / ranks))
            with self._unsynchronised():
                losses = [add_gradients(part) for part in first]
            loss = sum(losses, add_gradients(last))
        # L-BFGS branches on the loss, so the ranks must agree on it.
        return self.dist.sum(loss) / ranks if ranks > 1 else loss

    def _share(self, label: str | None, batch: Batch) -> float:
        """Return the factor by which the mean of the ranks' terms is that of the global batch."""
        if label is None or self.fold.schema.labels[label].complete:
            return batch.weight
        rows = batch.present[label].sum() * (1 if batch.weight else 0)
        return float(rows * self.dist.world_size / self.dist.sum(rows).clamp(min=1))

    def _training_loss(self) -> float:
        mean = float(self._loss_sum) / self.position.unvalidated
        return checked_loss(mean, self.position.epoch + 1, self.network)

    def validate(self) -> Metrics:
        """Return the validation metrics, and the mean training loss since the last call."""
        training_loss = self._training_loss()
        if self.dist.world_size > 1:  # Each rank's BatchNorm has seen other rows.
            for buffer in self.network.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        evaluation = None
        if len(self.fold.validation):
            with self._average.applied():
                evaluation = self.network.evaluate(self.validation)
        metrics = validation_metrics(
            self.fold, evaluation, training_loss, self.position, self.network.config
        )
        self.position.validated()
        self._loss_sum.zero_()
        return metrics

    def weights(self) -> dict[str, Any]:
        """Return a copy of the `state_dict` of the model as it is validated."""
        with self._average.applied():
            return {
                key: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
                for key, value in self.network.model.state_dict().items()
            }

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.network.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "epoch": self.position.epoch,
            "step": self.position.step,
            "unvalidated": self.position.unvalidated,
            "loss_sum": self._loss_sum,
            "average": self._average.values,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.position.restore(state["epoch"], state["step"], state["unvalidated"])
        self._loss_sum.copy_(state["loss_sum"])
        self._average = WeightAverage(self.parameters, self.config.ema, state["average"])


def checked_loss(loss: float, epoch: int, network: Network) -> float:
    if math.isfinite(loss):
        return loss
    found = f"the training loss is {loss} in epoch {epoch}"
    patchy = [name for name, label in network.schema.labels.items() if not label.complete]
    if math.isnan(loss) and patchy and network.objective.custom:
        found += (
            f". A batch may have no row with the label {patchy[0]!r}, and a mean over no rows is "
            f"nan: in the loss method, divide a sum by mask[{patchy[0]!r}].sum().clamp(min=1)"
        )
    raise Diverged(found)


def validation_metrics(
    fold: Fold,
    evaluation: Evaluation | None,
    training_loss: float,
    position: StepCounter,
    config: TrialConfig,
) -> Metrics:
    """The final fit has no validation rows, and so no `evaluation`."""
    if evaluation is None:
        return {"train_loss": training_loss}
    outcomes: list[Any] = [*evaluation.predictions.values(), list(evaluation.losses.values())]
    if not all(np.isfinite(values).all() for values in outcomes):
        raise Diverged(f"the validation loss is not finite after {position}")
    scores = score(
        "val",
        fold.schema,
        fold.validation,
        evaluation.predictions,
        evaluation.losses,
        config.thresholds,
    )
    return {"train_loss": training_loss, **scores}
