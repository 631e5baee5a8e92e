"""Predictions for a few rows, which take less time than a loader for each model needs to start.

Models of one shape run as one batched product if their class is `stackable`: once all its tensors
are stacked, its `forward` takes `[models, rows, features]`, with narrower matrices padded on the
right. In evaluation, such a model's output depends on its input and its tensors alone.
"""

import copy
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from feedline.data.table import Table
from feedline.tabular.training.batches import Batch, evaluated_rows
from feedline.tabular.training.network import Network

_MOST_ROWS = 64


class _Call(NamedTuple):
    """One `forward`, of a network's own model or of the `stacked` ones that are like it."""

    network: Network
    folds: Tensor
    stacked: nn.Module | None = None


class FewRows:
    """Runs each of the `networks` on the input matrix of its fold."""

    def __init__(self, networks: Sequence[Network], folds: Sequence[int]) -> None:
        self._networks, self._by_fold = networks, dict(zip(folds, networks, strict=True))
        self.is_pure = all(_is_stackable(network.model) for network in networks)
        """No model draws a random number, or keeps a tensor that it makes."""
        groups: dict[Hashable, list[int]] = {}
        for index, network in enumerate(networks):
            groups.setdefault(_likeness(network), []).append(index)
        self._calls = [
            _Call(
                networks[group[0]],
                torch.tensor([folds[index] for index in group], device=networks[0].dist.device),
                _stacked([networks[index].model for index in group]) if group[1:] else None,
            )
            for group in groups.values()
        ]
        self._order = np.argsort([*chain(*groups.values())])
        self._units = {
            name: np.array(
                [(n.schema.labels[name].scale, n.schema.labels[name].mean) for n in networks]
            ).T[..., None]
            for name, label in networks[0].schema.labels.items()
            if label.form == "number"
        }

    def matrices(self, tables: Sequence[Table]) -> Tensor:
        """Return `[folds, rows, features]` for the same rows, as each fold encodes them."""
        own = [self._by_fold[fold].arguments(table) for fold, table in enumerate(tables)]
        columns = [matrix.T for arguments in own for matrix in arguments.values()]
        return nn.utils.rnn.pad_sequence(columns).permute(1, 2, 0)

    def predict_each(self, matrices: Tensor) -> dict[str, NDArray[Any]]:
        """Return each label's probabilities or own units, as `[networks, rows, ...]`."""
        with torch.inference_mode() if self.is_pure else torch.no_grad():
            return self._predict_each(matrices)

    def _predict_each(self, matrices: Tensor) -> dict[str, NDArray[Any]]:
        rows, parts = matrices.shape[1], []
        matrices = matrices.to(self._networks[0].dist.device).contiguous()
        for network, folds, stacked in self._calls:
            # Each gets a copy, since a model may write into its argument, as in `x += bias`.
            if stacked is None:
                matrix = matrices[folds[0], :, : network.schema.in_features].clone()
                if network.model.training:
                    network.model.eval()
            else:
                matrix = matrices.index_select(0, folds)
            output = network.forward(Batch(rows, {"matrix": matrix}, {}, {}), stacked)
            output = output if stacked is None else output.flatten(0, 1)
            parts.append(network.objective.predictions(output, len(folds) * rows))
        answers = {}
        for name in parts[0]:
            joined = torch.unflatten(torch.cat([part[name] for part in parts]), 0, (-1, rows))
            answers[name] = joined.double().numpy(force=True)[self._order]
        for name, (scale, mean) in self._units.items():
            answers[name] = answers[name] * scale + mean
        return answers


def most_rows(networks: Sequence[Network]) -> int:
    """Return how many rows are few, or 0 unless all these networks take the whole input matrix."""
    for network in networks:
        steps = chain.from_iterable(network.config.augment.values())
        if (
            network.wiring.by_name
            or network.wiring.shaped
            or any(s["name"] == "crop" for s in steps)
        ):
            return 0
    return min(_MOST_ROWS, *(evaluated_rows(n.schema, n.config) for n in networks))


def _likeness(network: Network) -> Hashable:
    """Return a key that networks share if they can run as one."""
    model, config = network.model, network.config
    if not _is_stackable(model):
        return network
    shapes = tuple(tensor.shape for tensor in _tensors(model))
    return repr((model, config.loss)), shapes, config.precision


def _is_stackable(model: nn.Module) -> bool:
    # A subclass may have a `forward` of its own, and so must say it again.
    return vars(type(model)).get("stackable") is True


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers())


def _stacked(models: Sequence[nn.Module]) -> nn.Module:
    stacked = copy.deepcopy(models[0]).eval().requires_grad_(False)
    for own, *parts in zip(_tensors(stacked), *map(_tensors, models), strict=True):
        own.data = torch.stack(parts).detach()
    return stacked
