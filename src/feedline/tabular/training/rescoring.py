"""The loss of a prediction that no single model made, such as the mean of several.

A loss takes a model's outputs, so the prediction is turned back into outputs that would give it.
What it leaves open, such as the level of the logits or a dict's further entries, is taken from one
trained network, whose loss function is used.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from feedline.data.table import Table
from feedline.tabular.training.batches import Batch
from feedline.tabular.training.model import outputs_by_label, with_outputs
from feedline.tabular.training.network import Network
from feedline.tabular.training.objective import LabelLoss, normalised, one_against_rest

_TINY = torch.finfo(torch.float32).tiny
_BELOW_ONE = 1 - torch.finfo(torch.float64).eps


class Rescorer:
    """Gives the losses that `network` would have on `table`, had it predicted something else."""

    def __init__(self, network: Network, table: Table) -> None:
        self._network, self._batches = network, network.batches(table)
        self._kept: list[tuple[Batch, Any]] | None = None

    def losses(self, predictions: Mapping[str, NDArray[Any]]) -> dict[str | None, float]:
        """Return the loss of each label, and the total under the key None."""
        return self.losses_of_each({name: each[None] for name, each in predictions.items()})[0]

    @torch.no_grad()
    def losses_of_each(
        self, predictions: Mapping[str, NDArray[Any]]
    ) -> list[dict[str | None, float]]:
        """Return the losses of each of several predictions, which are stacked for each label."""
        objective, start = self._network.objective, 0
        sums: dict[str | None, Tensor] = {}
        counts: Counter[str | None] = Counter()
        for batch, output in self._passes():
            rows = slice(start, start := start + batch.rows)
            own = outputs_by_label(output, objective.labels, batch.rows)
            stacked = [
                outputs_for(loss, torch.from_numpy(predictions[name][:, rows]), own[name])
                for name, loss in objective.losses.items()
            ]
            terms = [
                objective.terms(with_outputs(output, dict(zip(own, parts, strict=True))), batch)
                for parts in zip(*stacked, strict=True)
            ]
            for name in terms[0]:
                count = batch.rows if name is None else int(batch.present[name].sum())
                values = torch.stack([each[name] for each in terms]).double()
                sums[name] = sums.get(name, 0) + values * count
                counts[name] += count
        means = {name: (sums[name] / count).tolist() for name, count in counts.items() if count}
        each = (dict(zip(means, row, strict=True)) for row in zip(*means.values(), strict=True))
        return [losses | {None: objective.total(losses)} for losses in each]

    def _passes(self) -> Iterator[tuple[Batch, Any]]:
        network = self._network
        passes = ((batch, network.forward(batch)) for batch in self._batches)
        if network.objective.custom:  # It may read what `forward` has just left in the model.
            return passes
        if self._kept is None:
            self._kept = [(batch._replace(arguments={}), output) for batch, output in passes]
        return iter(self._kept)


def outputs_for(loss: LabelLoss, predictions: Tensor, own: Tensor) -> Tensor:
    """Return outputs that give each of the stacked `predictions`, at the level of `own`."""
    label, values = loss.label, predictions.to(own.device)
    if label.form == "number":
        values = (values - label.mean) / label.scale
        if loss.adapter.prediction is torch.exp:
            values = values.clamp(min=_TINY).log()
        elif loss.adapter.prediction is torch.sigmoid:
            values = values.clamp(_TINY, _BELOW_ONE).logit()
    elif label.form == "multilabel":
        if loss.adapter.prediction is torch.sigmoid:
            values = values.clamp(_TINY, _BELOW_ONE).logit()
    elif own.shape[1] == 1:
        values = values[..., 1:]
        if loss.adapter.prediction is not normalised:
            values = values.clamp(_TINY, _BELOW_ONE).logit()
    elif loss.adapter.prediction is normalised:
        values = (values * own.double().sum(-1, keepdim=True)).clamp(max=1)
    elif loss.adapter.prediction is one_against_rest:
        highest = own.double().amax(-1, keepdim=True).sigmoid()
        values = (values / values.amax(-1, keepdim=True) * highest).clamp(_TINY, _BELOW_ONE).logit()
    else:
        values = values.clamp(min=_TINY).log() + own.double().logsumexp(-1, keepdim=True)
    return values.to(own.dtype)
