"""A model together with all that is needed to feed it and to read its outputs."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from feedline.common.generators import seed_generators
from feedline.common.usercode import Code
from feedline.data.order import derive_seed
from feedline.data.table import Table
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.tabular.encoding.schema import Schema
from feedline.tabular.training.augment import Augmentation
from feedline.tabular.training.batches import Batch, BatchPipeline, EvaluationBatches
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.model import build_model, wiring_for
from feedline.tabular.training.objective import TrialLoss

Assessment = tuple[dict[str, Tensor], dict[str | None, Tensor]]
"""The pair of a batch's predictions by label and the terms of its loss."""


@dataclass(frozen=True)
class Evaluation:
    predictions: dict[str, NDArray[Any]]
    """Each label has probabilities `[N, classes]`, or values `[N]` in its own units."""
    losses: dict[str | None, float]
    """Each label has its loss, and the key None the total. Rows without labels have none."""


class Network:
    """Builds a model. For one `member`, a fold and repeat, it makes the same draws every time.

    `folds` has the schemas of all folds, for which the default model takes the same shapes.
    """

    def __init__(
        self,
        config: TrialConfig,
        schema: Schema,
        code: Code,
        dist: DistributedContext,
        member: tuple[int, int] | None = None,
        folds: Sequence[Schema] = (),
    ) -> None:
        if member is not None:
            seed_generators(
                derive_seed(config.seed, "weights", config.number, *member), dist.device
            )
        self.config, self.schema, self.dist = config, schema, dist
        augmentation = Augmentation(config.augment, schema, code)
        if augmentation.steps:
            folds = [Augmentation(config.augment, each, code).schema for each in folds]
        self.model = build_model(config, augmentation.schema, code, folds).to(dist.device)
        self.wiring = wiring_for(self.model, config, augmentation.schema, code)
        self.pipeline = BatchPipeline(schema, augmentation, self.wiring, dist)
        self.objective = TrialLoss(config, schema.labels, self.model, dist.device)

    def forward(self, batch: Batch, model: torch.nn.Module | None = None) -> Any:
        """Return the output for `batch`. `model` may be a wrapper of this network's model."""
        model = self.model if model is None else model
        if self.config.precision == "float32":
            return self.wiring.call(model, batch.arguments)
        with self.precision():
            output = self.wiring.call(model, batch.arguments)
        if isinstance(output, dict):
            return {key: _widened(value) for key, value in output.items()}
        return _widened(output)

    def precision(self) -> AbstractContextManager[Any]:
        """Return the context in which the model runs at the trial's precision."""
        if self.config.precision == "float32":
            return nullcontext()
        return torch.autocast(self.dist.device.type, torch.bfloat16)

    def batches(self, table: Table) -> EvaluationBatches:
        return EvaluationBatches(self.pipeline, self.config, table)

    def arguments(self, table: Table) -> dict[str, Tensor]:
        """Return what the model gets for all of a table's rows, as one batch to evaluate."""
        config = self.config.model_copy(update={"batch_size": len(table)})
        (batch,) = EvaluationBatches(self.pipeline, config, table)
        return batch.arguments

    def assess(self, batch: Batch) -> Assessment:
        return self.assess_output(self.forward(batch), batch)

    def assess_output(self, output: Any, batch: Batch) -> Assessment:
        terms = self.objective.terms(output, batch) if batch.labels else {}
        return self.objective.predictions(output, batch.rows), terms

    def evaluate(self, batches: EvaluationBatches) -> Evaluation:
        """Predict every row once. All ranks call this, and all get the whole result."""

        def as_only_model(batch: Batch) -> Assessment:
            predictions, terms = self.assess(batch)
            return (
                {name: values[None] for name, values in predictions.items()},
                {name: term[None] for name, term in terms.items()},
            )

        self.model.eval()
        return self.evaluate_each(batches, as_only_model)[0]

    @torch.no_grad()
    def evaluate_each(
        self, batches: EvaluationBatches, assess: Callable[[Batch], Assessment]
    ) -> list[Evaluation]:
        """Evaluate several models like this one, whose results `assess` gives stacked."""
        parts = []
        sums: dict[str | None, Tensor] = {}
        counts: Counter[str | None] = Counter()
        for batch in batches:
            predictions, terms = assess(batch)
            parts.append({name: values.transpose(0, 1) for name, values in predictions.items()})
            for name, term in terms.items():
                rows = batch.rows if name is None else int(batch.present[name].sum())
                if not batch.weight:  # The batch is a rank's filler.
                    rows = 0
                sums[name] = sums.get(name, 0) + term.double() * rows
                counts[name] += rows
        means = {}
        for name, total in sums.items():
            if rows := int(self.dist.sum(torch.tensor(counts[name]))):
                means[name] = (self.dist.sum(total) / rows).tolist()

        gathered = batches.loader.gather(parts)
        stacked = {}
        for name, label in self.schema.labels.items():
            values = gathered[name].transpose(0, 1).double().contiguous().numpy()
            stacked[name] = values * label.scale + label.mean if label.form == "number" else values
        evaluations = []
        for model, own in enumerate(zip(*stacked.values(), strict=True)):
            losses = {name: values[model] for name, values in means.items()}
            if losses:
                losses[None] = self.objective.total(losses)
            evaluations.append(Evaluation(dict(zip(stacked, own, strict=True)), losses))
        return evaluations


def _widened(output: Any) -> Any:
    """Losses are computed in float32, whatever precision the model ran in."""
    is_half = isinstance(output, Tensor) and output.dtype == torch.bfloat16
    return output.float() if is_half else output
