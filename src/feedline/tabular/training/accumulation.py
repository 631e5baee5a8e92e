"""One step's rows as micro-batches, whose losses add up to the loss of them all."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from feedline.tabular.training.batches import Batch
from feedline.tabular.training.model import outputs_by_label
from feedline.tabular.training.objective import TrialLoss


def micro_batches(batch: Batch, size: int) -> list[Batch]:
    """Split `batch` evenly into parts of `size` rows at most, but leave BatchNorm no lone row."""
    count = math.ceil(batch.rows / size)
    if size > 1:
        count = max(min(count, batch.rows // 2), 1)
    parts = []
    for index in range(count):
        start, stop = batch.rows * index // count, batch.rows * (index + 1) // count
        # Copies, since a model may write into its input.
        arguments = {name: values[start:stop].clone() for name, values in batch.arguments.items()}
        labels = {name: values[start:stop] for name, values in batch.labels.items()}
        present = {name: values[start:stop] for name, values in batch.present.items()}
        parts.append(Batch(stop - start, arguments, labels, present, batch.weight))
    return parts


def partial_terms(
    objective: TrialLoss, output: Any, part: Batch, whole: Batch
) -> dict[str | None, Tensor]:
    """Return what the micro-batch `part` adds to each term of the loss on `whole`."""
    terms = objective.terms(output, part)
    for name, term in terms.items():
        if own := _denominator(objective, name, part):
            terms[name] = term * (own / _denominator(objective, name, whole))
        elif name is not None:  # The mean over nothing may be nan, and so its gradient.
            terms[name] = outputs_by_label(output, objective.labels, part.rows)[name].sum() * 0
    return terms


def _denominator(objective: TrialLoss, label: str | None, batch: Batch) -> float:
    """Return what a term's mean divides by: the rows with its label, or their class weights."""
    if label is None:
        return batch.rows
    criterion, present = objective.losses[label].criterion, batch.present[label]
    if not isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        return float(present.sum())
    classes = batch.labels[label][present]
    classes = classes[classes != criterion.ignore_index]
    if criterion.weight is None:
        return len(classes)
    return float(torch.sum(criterion.weight[classes]))
