"""A model together with all that is needed to feed it and to read its outputs."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from feedline.encoding.schema import Schema
from feedline.table import Table
from feedline.training.augment import Augmentation
from feedline.training.batches import Batch, EvaluationBatches
from feedline.training.model import Wiring, build_model
from feedline.training.objective import Objective
from feedline.training.place import Place
from feedline.training.recipe import Recipe
from feedline.usercode import Code


@dataclass(frozen=True)
class Evaluation:
    predictions: dict[str, NDArray[Any]]
    """By label: probabilities `[N, classes]`, or values `[N]` in the label's own units."""
    losses: dict[str | None, float]
    """By label, and under the key None the whole loss. Empty for rows without labels."""


class Network:
    def __init__(self, recipe: Recipe, schema: Schema, code: Code, place: Place) -> None:
        self.recipe, self.schema, self.place = recipe, schema, place
        self.augmentation = Augmentation(recipe.augment, schema, code)
        self.model = build_model(recipe, self.augmentation.schema, code).to(place.device)
        self.wiring = Wiring.of(self.model, self.augmentation.schema)
        self.objective = Objective(recipe, schema.labels, self.model, place.device)

    def forward(self, batch: Batch, model: torch.nn.Module | None = None) -> Any:
        """The output of `model`, which is this one's or a wrapper of it, for `batch`."""
        model = self.model if model is None else model
        if self.recipe.precision == "float32":
            return self.wiring.call(model, batch.arguments)
        with torch.autocast(self.place.device.type, torch.bfloat16):
            output = self.wiring.call(model, batch.arguments)
        if isinstance(output, dict):
            return {key: _widened(value) for key, value in output.items()}
        return _widened(output)

    def batches(self, table: Table) -> EvaluationBatches:
        return EvaluationBatches(
            self.recipe, table, self.schema, self.wiring, self.augmentation, self.place
        )

    @torch.no_grad()
    def evaluate(self, batches: EvaluationBatches) -> Evaluation:
        """Predict every row once. All ranks call this, and all get the whole result."""
        self.model.eval()
        parts = []
        sums: dict[str | None, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for batch in batches:
            output = self.forward(batch)
            parts.append(self.objective.predictions(output, batch.rows))
            if batch.labels:
                for name, term in self.objective.terms(output, batch).items():
                    rows = batch.rows if name is None else int(batch.present[name].sum())
                    sums[name] += torch.tensor([float(term), 1], dtype=torch.float64) * (
                        rows if batch.weight else 0
                    )
        totals = {name: self.place.sum(pair).tolist() for name, pair in sums.items()}
        losses = {name: total / rows for name, (total, rows) in totals.items() if rows}
        if losses:
            losses[None] = self.objective.total(losses)

        gathered = batches.loader.gather(parts)
        predictions = {name: gathered[name].double().numpy() for name in self.schema.labels}
        for name, label in self.schema.labels.items():
            if label.form == "number":
                predictions[name] = predictions[name] * label.scale + label.mean
        return Evaluation(predictions, losses)


def _widened(output: Any) -> Any:
    """Losses are computed in float32, whatever precision the model ran in."""
    is_half = isinstance(output, Tensor) and output.dtype == torch.bfloat16
    return output.float() if is_half else output
