"""The default model: an MLP on embeddings of numbers and categories."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from feedline.tabular.encoding.schema import Schema
from feedline.tabular.training.embeddings import NumberEmbeddings
from feedline.tabular.training.mlp import apply_dropout, hidden_sizes

_MOST_NUMBERS = 256
"""More than these get no embeddings, which would cost more than all the layers."""
_LONGEST_EMBEDDED_VECTOR = 16
"""The parts of a date count as numbers. The pixels of an image do not."""
_MOST_ONE_HOT_CODES = 48
_CATEGORY_EMBEDDING = 12
_REDUNDANT_FROM = 32
"""So many values in a row, as in a sequence, can stand in for each other, and so get dropout."""
_FULL_RATE_UP_TO = 256
"""Adam moves a unit in proportion to its number of inputs, so more than these are scaled down."""
_SCALE_RATE = 5
"""The inputs' scales learn this many times as fast as other weights."""


class Tabular(nn.Module):
    """Embeds the input matrix's columns, scales them, and passes them through ReLU layers.

    Run folders hold its weights by name, so what it computes from them is a stored format.
    Between the layers, rows are the last dimension, so that each operation runs along a batch.
    """

    stackable = True
    """`forward` also takes `[members, rows, features]`, if each tensor of the model has that first
    dimension. The models of all `folds` have tensors of the same shapes."""
    columns: Tensor

    def __init__(
        self,
        schema: Schema,
        folds: Sequence[Schema] = (),
        width: int | Sequence[int] = 128,
        depth: int | None = None,
        dropout: float = 0.1,
        bins: int = 24,
        frequency: float = 8.0,
    ) -> None:
        super().__init__()
        self.in_features = max(each.in_features for each in (schema, *folds))
        """The columns of the widest fold's matrix. Those beyond the model's own are ignored."""
        groups = _column_groups(schema, folds)
        self._group_sizes = [len(group) for group in groups]
        self.register_buffer("columns", torch.tensor([c for group in groups for c in group]))
        numbers, plain, *categories = self._group_sizes
        self.numbers = NumberEmbeddings(numbers, bins, frequency) if numbers else None
        self.categories = nn.ParameterList(
            torch.zeros(_CATEGORY_EMBEDDING, codes) for codes in categories
        )
        embedded = self.numbers.out_features if self.numbers else 0
        features = embedded + plain + _CATEGORY_EMBEDDING * len(categories)
        self.scale = nn.Parameter(torch.zeros(features))
        sizes = [features, *hidden_sizes(width, depth), schema.out_features]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.dropout = dropout
        unembedded = _values_in_a_row(next(iter(folds), schema)) - numbers
        self._drops_inputs = unembedded >= _REDUNDANT_FROM
        self._gain = _FULL_RATE_UP_TO / max(unembedded, _FULL_RATE_UP_TO)
        with torch.no_grad():
            self.get_parameter("layers.0.weight").div_(self._gain)
            self.get_parameter(f"layers.{len(sizes) - 2}.bias").copy_(_prior_outputs(schema))

    def fit(self, matrix: Tensor) -> None:
        """Fit the numbers' scaling and bins from a sample of the training rows."""
        if self.numbers:
            self.numbers.fit(matrix.T[self.columns[: self._group_sizes[0]].cpu()])

    def forward(self, features: Tensor) -> Tensor:
        if features.ndim != self.columns.ndim + 1:  # Like nn.Linear, it takes any batch shape.
            outputs = self.forward(features.reshape(-1, features.shape[-1]))
            return outputs.reshape(*features.shape[:-1], -1)
        columns = self.columns[..., None].expand(*self.columns.shape, features.shape[-2])
        gathered = features.mT.gather(-2, columns)
        numbers, plain, *categories = torch.split(gathered, self._group_sizes, -2)
        parts = self.numbers(numbers) if self.numbers else []
        parts += [table @ hot for table, hot in zip(self.categories, categories, strict=True)]
        values = torch.cat([*parts, self._dropped(plain) if self._drops_inputs else plain], -2)
        values = values * (self._gain * (1 + _SCALE_RATE * self.scale))[..., None]
        for index, layer in enumerate(self.layers):
            values = _linear(layer, self._dropped(values.relu_()) if index else values)
        return values.mT

    def _dropped(self, values: Tensor) -> Tensor:
        if not (self.dropout and self.training):
            return values
        return apply_dropout(values, self.dropout, stacked=values.ndim == 3)


def _linear(layer: Any, values: Tensor) -> Tensor:
    if values.ndim == 2:
        return torch.addmm(layer.bias[:, None], layer.weight, values)
    if values.shape[-1] < 16:  # MKL takes up to 8 times as long unless each row is in one piece.
        values = values.mT.clone(memory_format=torch.contiguous_format).mT
    return torch.baddbmm(layer.bias[..., None], layer.weight, values)


def _values_in_a_row(schema: Schema) -> int:
    """Count a row's values, with a category or a letter as one."""
    return sum(
        1 if column.form == "category" else column.size // max(len(column.alphabet), 1)
        for column in schema.inputs.values()
    )


def _column_groups(schema: Schema, folds: Sequence[Schema]) -> list[list[int]]:
    """Return the matrix's columns of the numbers, of plain inputs, and of each large category.

    A group that is larger in another fold repeats its first column to reach that size.
    """
    schemas = [schema, *folds]
    sizes = {name: max(each.inputs[name].size for each in schemas) for name in schema.inputs}
    longest = {"number": 1, "vector": _LONGEST_EMBEDDED_VECTOR}
    numeric = {n for n, column in schema.inputs.items() if sizes[n] <= longest.get(column.form, 0)}
    if sum(sizes[name] for name in numeric) > _MOST_NUMBERS:
        numeric = set()

    def groups_of(schema: Schema) -> list[list[int]]:
        numbers, plain, categories = list[int](), list[int](), list[list[int]]()
        starts = accumulate((column.width for column in schema.inputs.values()), initial=0)
        for (name, column), start in zip(schema.inputs.items(), starts, strict=False):
            own = range(start, start + column.size)
            if column.form == "category" and sizes[name] > _MOST_ONE_HOT_CODES:
                categories.append(list(own))
            else:
                (numbers if name in numeric else plain).extend(own)
            plain.extend(range(own.stop, start + column.width))
        return [numbers, plain, *categories]

    return [
        own + (own[:1] or [0]) * (max(map(len, others), default=0) - len(own))
        for own, *others in zip(*map(groups_of, schemas), strict=True)
    ]


def _prior_outputs(schema: Schema) -> Tensor:
    """Return the outputs that predict the classes' shares, or a standardised number's mean."""
    outputs: list[float] = []
    for label in schema.labels.values():
        if label.form == "multilabel":
            pairs = zip(label.counts, label.zeros, strict=True)
            outputs += [math.log((ones + 1) / (zeros + 1)) for ones, zeros in pairs]
            continue
        logits = [math.log(count + 1) for count in label.counts or [0] * label.size]
        outputs += [logit - max(logits) for logit in logits]
    return torch.tensor(outputs)
