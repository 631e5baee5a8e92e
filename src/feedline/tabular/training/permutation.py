"""Permutation importance: how far a score falls when one input's values come from other rows.

Each fold's model is run on its own validation rows. The work is bounded: a long table is sampled,
and a wide one is shuffled in groups of inputs, of which only the most important are divided.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.data.order import derive_seed
from feedline.data.table import Table
from feedline.data.table.table import storage
from feedline.tabular.encoding.schema import Fold, Label
from feedline.tabular.training.batches import Batch, evaluated_rows
from feedline.tabular.training.findings import InputImportance, ShuffledInputs
from feedline.tabular.training.network import Network
from feedline.tabular.training.scores import label_metrics, truth_of

_MOST_GROUPS = 64
_MOST_PASSES = 160
_PARTS = 4
"""A group is divided into so many."""
_FEWEST_ROWS, _MOST_ROWS = 256, 4096
_MOST_VALUES = 2**24
_MOST_LABELS = 8
_MOST_KEPT = 20


def permutation_importance(
    networks: Sequence[Network], folds: Sequence[Fold]
) -> dict[str, InputImportance]:
    """Return the most important inputs of each label, given one trained network for each fold."""
    config, schema = networks[0].config, folds[0].schema
    names = list(schema.inputs)
    labels = sorted(
        schema.labels.values(), key=lambda label: not config.metric.startswith(f"val_{label.name}_")
    )[:_MOST_LABELS]
    # All passes together predict about as many rows as the trial has trained on.
    trained = config.epochs * sum(len(fold.train) for fold in folds)
    passes = len(names) if len(names) <= _MOST_GROUPS else _MOST_PASSES
    rows = min(trained // passes, _MOST_VALUES // schema.in_features, _MOST_ROWS)
    per_fold = math.ceil(max(rows, _FEWEST_ROWS) / len(folds))
    samples = [
        _Sample(network, fold.validation, per_fold, derive_seed(config.seed, "importance", index))
        for index, (network, fold) in enumerate(zip(networks, folds, strict=True))
    ]
    truths = {
        label.name: np.concatenate([sample.truth[label.name] for sample in samples])
        for label in labels
    }

    def scores(shuffled: range) -> dict[str, float]:
        answers = [sample.predict(shuffled) for sample in samples]
        found = {}
        for label in labels:
            predicted = np.concatenate([each[label.name] for each in answers])
            value = label_metrics(label, truths[label.name], predicted)[_metric(label)]
            if value is not None and math.isfinite(value):
                found[label.name] = value
        return found

    intact = scores(range(0))
    falls: dict[range, dict[str, float]] = {}
    groups, used = _divided(range(len(names)), _MOST_GROUPS), 0
    while groups and (used := used + len(groups)) <= _MOST_PASSES:
        for group in groups:
            found = scores(group)
            falls[group] = {name: intact[name] - found[name] for name in intact if name in found}
        wide = [group for group in falls if len(group) > 1]
        if not wide or used + _PARTS > _MOST_PASSES:
            break
        del falls[chosen := max(wide, key=lambda group: max(falls[group].values(), default=0))]
        groups = _divided(chosen, _PARTS)

    def ranked(label: str) -> list[ShuffledInputs]:
        known = [group for group in falls if label in falls[group]]
        return [
            ShuffledInputs(names[group[0]], names[group[-1]], len(group), falls[group][label])
            for group in sorted(known, key=lambda group: -falls[group][label])[:_MOST_KEPT]
        ]

    distinct = sum(sample.distinct for sample in samples)
    return {
        label.name: InputImportance(
            _metric(label), intact[label.name], distinct, ranked(label.name)
        )
        for label in labels
        if label.name in intact
    }


def _metric(label: Label) -> str:
    if label.form == "number":
        return "r2"
    return "accuracy" if label.form == "category" and label.positive is None else "roc_auc"


def _divided(inputs: range, most: int) -> list[range]:
    """Return at most `most` parts of about equal size.

    >>> _divided(range(2, 7), 2), _divided(range(2), 4)
    ([range(2, 4), range(4, 7)], [range(0, 1), range(1, 2)])
    """
    parts = min(most, len(inputs))
    cuts = (len(inputs) * part // parts for part in range(parts + 1))
    return [inputs[start:stop] for start, stop in pairwise(cuts)]


class _Sample:
    """Some rows of a table as a network's arguments, and other rows to take an input from."""

    def __init__(self, network: Network, table: Table, rows: int, seed: int) -> None:
        # RandomState, unlike Generator, keeps its stream from one NumPy version to the next.
        random = np.random.RandomState(seed % 2**32)
        self.distinct = min(rows, len(table))
        # The rows of a small table are used several times, each time with other values.
        rounds = min(rows // self.distinct, 4)
        order = _rare_class_first(table, network, random.permutation(len(table)))
        own = np.tile(order[: self.distinct], rounds)
        others = [random.permutation(len(table))[: self.distinct] for _ in range(rounds)]
        both = _copied(table, np.concatenate([own, *others]))
        self._network, self._rows = network, len(own)
        self._arguments = network.arguments(both)
        self._starts = [0, *accumulate(c.width for c in network.wiring.schema.inputs.values())]
        self._present, self.truth = {}, {}
        for name, label in network.schema.labels.items():
            self._present[name], self.truth[name] = truth_of(both.select(slice(len(own))), label)

    @torch.no_grad()
    def predict(self, shuffled: range) -> dict[str, NDArray[Any]]:
        """Predict the rows that have each label, with the inputs at these positions shuffled."""
        network, parts = self._network, []
        for batch in self._batches(shuffled):
            parts.append(network.objective.predictions(network.forward(batch), batch.rows))
        answers = {}
        for name, label in network.schema.labels.items():
            values = torch.cat([part[name] for part in parts]).double().numpy(force=True)
            answers[name] = (values * label.scale + label.mean)[self._present[name]]
        return answers

    def _batches(self, shuffled: range) -> Iterator[Batch]:
        network, wiring = self._network, self._network.wiring
        inputs = list(wiring.schema.inputs.values())
        columns = slice(self._starts[shuffled.start], self._starts[shuffled.stop])
        names = wiring.names_from(inputs[shuffled.start : shuffled.stop]) if wiring.by_name else ()
        size = evaluated_rows(network.schema, network.config)
        for start in range(0, self._rows, size):
            arguments, rows = {}, min(size, self._rows - start)
            for name, tensor in self._arguments.items():
                own, others = tensor[start:][:rows], tensor[self._rows + start :][:rows]
                # A copy, since a model may write into its argument, as in `x += bias`.
                arguments[name] = (others if name in names else own).clone()
                if not wiring.by_name:
                    arguments[name][:, columns] = others[:, columns]
            yield Batch(rows, arguments, {}, {})


def _rare_class_first(table: Table, network: Network, order: NDArray[Any]) -> NDArray[Any]:
    """Let two classes take turns, so that a sample has both. ROC AUC ignores their shares."""
    label, *others = network.schema.labels.values()
    if others or label.positive is None:
        return order
    classes = np.asarray(table[label.name])[order]
    turns = np.where(classes, np.cumsum(classes), np.cumsum(1 - classes))
    return order[np.argsort(turns, kind="stable")]


def _copied(table: Table, rows: NDArray[Any]) -> Table:
    """Unlike a selection, a copy lets the numbers of a wide table be packed."""
    columns, selected = storage(table)
    places = rows if selected is None else selected[rows]
    return Table({name: column.take(places) for name, column in columns.items()}, copy=False)
