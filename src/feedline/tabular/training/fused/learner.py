"""A stack of models that learn in step, each from its own fold and repeat."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from feedline.common.generators import borrowed_generators
from feedline.sweeps.events import Metrics
from feedline.tabular.training.averaging import WeightAverage
from feedline.tabular.training.batches import Batch
from feedline.tabular.training.fused.optimizer import RowOptimizer
from feedline.tabular.training.fused.stack import (
    EVERY_ROW,
    NotFusable,
    Stack,
    combine_rows,
    plain_attributes,
)
from feedline.tabular.training.learner import Diverged, Learner, checked_loss, validation_metrics
from feedline.tabular.training.network import Assessment, Evaluation
from feedline.tabular.training.tabular import Tabular


class StackedLearner:
    """Trains the models of `learners[trial][lane]` as one. A lane is one fold and repeat.

    The stack's rows are the first trial's lanes, then the second's, and so on.
    """

    def __init__(self, learners: Sequence[Sequence[Learner]]) -> None:
        self.lanes = learners[0]
        self._configs = [trial[0].config for trial in learners]
        self._network = self.lanes[0].network
        models = [learner.network.model for trial in learners for learner in trial]
        self._stack, self._stackable = Stack(models), isinstance(models[0], Tabular)
        self.position = self.lanes[0].position
        self._loss_sums = self._stack.weights.new_zeros(len(self._stack.weights)).double()
        self._optimizer = self._new_optimizer()
        self._average = WeightAverage([self._stack.weights], self._configs[0].ema)
        _require_same_tensors(models)
        for model in models:
            model.eval()
        self._require_same_answers(learners)
        self._lanes_stack = len(self.lanes) > 1

    def _new_optimizer(self) -> RowOptimizer:
        configs = [config for config in self._configs for _ in self.lanes]
        return RowOptimizer(configs, self._stack.weights)

    @torch.no_grad()
    def _require_same_answers(self, learners: Sequence[Sequence[Learner]]) -> None:
        """Catch models that differ in more than their rows, as by a number from their fold."""
        tolerance = 1e-3 if self._configs[0].precision == "float32" else 1e-1
        for index, lane in enumerate(self.lanes):
            batch = next(lane.batches.epoch(0)).head(8)
            with borrowed_generators(lane.dist.device):
                fused = self._assess(index, batch)
            for row, trial in enumerate(learners):
                with borrowed_generators(lane.dist.device):
                    alone = trial[index].network.assess(batch)
                for rows, own in zip(_values(fused), _values(alone), strict=True):
                    if not torch.allclose(rows[row], own, tolerance, tolerance, equal_nan=True):
                        raise NotFusable(
                            "its instances differ in something that is no parameter or buffer"
                        )

    def train(self, pause: Callable[[], bool]) -> bool:
        """Train until a validation is due and return True, or until `pause()` and return False."""
        self._network.model.train()
        position, counters = self.position, self._counters()
        for batches in position.batches(*(lane.batches for lane in self.lanes)):
            losses = self._losses(batches)
            self._optimizer.step(self._stack.gradients(losses), position.rate)
            self._loss_sums += losses.detach()
            position.advance()
            self._average.update(position.taken)
            if not position.validation_due and pause():
                break
        if changed := self._counters().items() - counters.items():
            raise NotFusable(f"its folds and repeats would share {min(changed)[0]}, which changes")
        return position.validation_due

    def _counters(self) -> dict[str, float]:
        """Return the plain numbers that the lanes share, since one model's code runs for all."""
        return plain_attributes(self._network.model, int | float) if len(self.lanes) > 1 else {}

    def _losses(self, batches: Sequence[Batch]) -> Tensor:
        if self._stackable:
            # Folds that are smaller than one batch may differ by a row.
            rows = min(batch.rows for batch in batches)
            batches = [batch.head(rows) if batch.rows > rows else batch for batch in batches]
            objective, batches = self._network.objective, batches * len(self._configs)
            terms = map(objective.terms, self._outputs(batches), batches)
            return torch.stack([objective.total(each) for each in terms])
        if len(batches) == 1:
            return self._stack.map(partial(self._loss, batches[0]))
        rows = batches[0].rows
        shapes = {tuple(x.shape for x in batch.arguments.values()) for batch in batches}
        if self._lanes_stack and len(shapes) == 1:
            parts = [[batch.arguments, batch.labels, batch.present] for batch in batches]
            data = combine_rows(lambda tensors: torch.stack(tensors * len(self._configs)), parts)
            buffers = {name: buffer.clone() for name, buffer in self._stack.buffers.items()}
            try:
                return self._stack.map(lambda own: self._loss(Batch(rows, *own)), data)
            except RuntimeError:  # Picking rows by a mask needs one mask for all members.
                self._lanes_stack = False
                self._stack.buffers = buffers
        by_lane = [
            self._stack.map(partial(self._loss, batch), rows=self._rows_of(lane))
            for lane, batch in enumerate(batches)
        ]
        return torch.stack(by_lane, dim=1).flatten()

    def _outputs(self, batches: Sequence[Batch], rows: slice = EVERY_ROW) -> Tensor:
        """Return what each of `rows` of a stackable model gives for its own batch."""
        columns = [matrix.T for batch in batches for matrix in batch.arguments.values()]
        with self._network.precision():
            return self._stack.forward(pad_sequence(columns, batch_first=True).mT, rows).float()

    def _loss(self, batch: Batch, _: None = None) -> Tensor:
        objective = self._network.objective
        loss: Tensor = objective.total(objective.terms(self._network.forward(batch), batch))
        return loss

    def _rows_of(self, lane: int) -> slice:
        return slice(lane, None, len(self.lanes))

    def _assess(self, lane: int, batch: Batch) -> Assessment:
        network, rows = self._network, self._rows_of(lane)
        if not self._stackable:
            return self._stack.map(lambda _: network.assess(batch), rows=rows)
        outputs = self._outputs([batch] * len(self._configs), rows)
        predictions, terms = default_collate([network.assess_output(o, batch) for o in outputs])
        return predictions, terms

    def validate(self) -> list[list[Metrics | Diverged]]:
        """Validate, and return the metrics by trial and lane."""
        self._network.model.eval()
        position = self.position
        losses = (self._loss_sums / position.unvalidated).view(-1, len(self.lanes)).tolist()
        self._loss_sums.zero_()
        outcomes: list[list[Metrics | Diverged]] = [[] for _ in self._configs]
        with self._average.applied():
            by_lane = [self._evaluate(index) for index in range(len(self.lanes))]
        for index, (lane, evaluations) in enumerate(zip(self.lanes, by_lane, strict=True)):
            for trial, evaluation in enumerate(evaluations):
                try:
                    loss = checked_loss(losses[trial][index], position.epoch + 1, lane.network)
                    metrics = validation_metrics(
                        lane.fold, evaluation, loss, position, lane.network.config
                    )
                    outcomes[trial].append(metrics)
                except Diverged as error:
                    outcomes[trial].append(error)
        position.validated()
        return outcomes

    def _evaluate(self, index: int) -> Sequence[Evaluation | None]:
        lane = self.lanes[index]
        if not len(lane.fold.validation):
            return [None] * len(self._configs)
        return lane.network.evaluate_each(lane.validation, partial(self._assess, index))

    def weights(self, trial: int) -> list[dict[str, Tensor]]:
        first = trial * len(self.lanes)
        with self._average.applied():
            return [self._stack.state_dict(first + lane) for lane in range(len(self.lanes))]

    def state(self, trials: Sequence[int]) -> Any:
        """Return what the trials at these positions need to resume at this step."""
        rows = [
            trial * len(self.lanes) + lane for trial in trials for lane in range(len(self.lanes))
        ]
        whole = {
            "weights": self._stack.weights,
            "buffers": self._stack.buffers,
            "optimizer": self._optimizer.inner.state_dict(),
            "loss_sums": self._loss_sums,
            "average": self._average.values,
            "position": [self.position.epoch, self.position.step, self.position.unvalidated],
        }
        return combine_rows(lambda tensors: tensors[0][rows], [whole])

    def load(self, states: Sequence[Any]) -> None:
        """Resume from states that together hold all the trials, in order."""
        device = self._stack.weights.device
        state = combine_rows(lambda tensors: torch.cat(tensors).to(device), states)
        self._stack.hold(state["weights"], state["buffers"])
        self._optimizer = self._new_optimizer()
        self._optimizer.inner.load_state_dict(state["optimizer"])
        self._loss_sums = state["loss_sums"]
        self._average = WeightAverage([self._stack.weights], self._configs[0].ema, state["average"])
        self.position.restore(*state["position"])

    def keep(self, trials: Sequence[int]) -> None:
        """Keep only the trials at these positions."""
        state = self.state(trials)
        self._configs = [self._configs[trial] for trial in trials]
        self.load([state])


def _require_same_tensors(models: Sequence[nn.Module]) -> None:
    first, *others = (plain_attributes(model, Tensor) for model in models)
    for name, tensor in first.items():
        is_derived = tensor.requires_grad  # From parameters, as weight_norm does at each call.
        if not is_derived and not all(tensor.equal(o.get(name, tensor)) for o in others):
            raise NotFusable(f"its instances differ in {name}, which is no parameter or buffer")


def _values(assessment: Assessment) -> list[Tensor]:
    predictions, terms = assessment
    return [*predictions.values(), *terms.values()]
