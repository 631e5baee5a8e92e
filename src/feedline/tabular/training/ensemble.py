"""The weighted mean prediction of finished trials' models, one for each fold and repeat."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.common.generators import borrowed_generators, seed_generators
from feedline.common.usercode import Code
from feedline.data.order import derive_seed
from feedline.data.table import Table
from feedline.diagnosis.report import report
from feedline.errors import FeedlineError, ModelError, RunError, WorkFailed
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.runs.checkpoint import unpack
from feedline.tabular.encoding.schema import Schema
from feedline.tabular.training.few_rows import FewRows, most_rows
from feedline.tabular.training.network import Evaluation, Network
from feedline.tabular.training.trained import TrainedTrial
from feedline.tabular.training.variants import table_of

Answers = dict[str, NDArray[Any]]
"""Each label has probabilities `[N, classes]`, or values `[N]` in its own units."""


@dataclass(frozen=True)
class Member:
    """A trained network, the fold whose encoders feed it, and its share of the prediction."""

    network: Network
    fold: int
    weight: float
    stored: Schema
    """The schema of that fold's tables, which may hold the options of other variants too."""

    def table(self, tables: Sequence[Table]) -> Table:
        """Return the table of its fold, with the inputs of its variant."""
        return table_of(self.network.config.variant, tables[self.fold], self.stored)

    def evaluate(self, tables: Sequence[Table]) -> Evaluation:
        return self.network.evaluate(self.network.batches(self.table(tables)))


class Ensemble:
    """Predicts the weighted mean of its members' predictions. Their weights sum to 1."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)
        has_options = any(member.network.config.variant for member in members)
        self.few_rows = 0 if has_options else most_rows([member.network for member in members])
        """So many rows need no loader."""
        first = members[0].network
        self._seed, self._device = derive_seed(first.config.seed, "prediction"), first.dist.device
        # Equal weights become ones, which leave a plain mean's rounding as it is.
        self._weights = np.array([member.weight for member in members])
        self._weights /= self._weights.max()

    def predict(self, tables: Sequence[Table]) -> Answers:
        """Return the mean predictions for the same rows, as each fold encodes them."""
        if len(tables[0]) > self.few_rows:
            return self.evaluate(tables).predictions
        return self.predict_matrices(self._few.matrices(tables))

    def predict_matrices(self, matrices: NDArray[Any] | torch.Tensor) -> Answers:
        """Return them for up to `few_rows` rows, as input matrices `[folds, rows, features]`."""
        with _explained() if self._few.is_pure else self.running():
            each = self._few.predict_each(torch.as_tensor(matrices))
        return {name: self._mean(values) for name, values in each.items()}

    def evaluate(self, tables: Sequence[Table]) -> Evaluation:
        """Return the mean predictions, and the means of the members' own losses."""
        sums: dict[str, Any] = {}
        losses = []
        with self.running():
            # A running sum, since many members' predictions of many classes would fill the memory.
            for member, weight in zip(self.members, self._weights, strict=True):
                result = member.evaluate(tables)
                losses.append(result.losses)
                for name, values in result.predictions.items():
                    sums[name] = sums.get(name, 0) + weight * values
        return Evaluation(
            {name: total / self._weights.sum() for name, total in sums.items()},
            {name: float(self._mean([each[name] for each in losses])) for name in losses[0]},
        )

    def evaluate_each(self, tables: Sequence[Table]) -> list[Evaluation]:
        with self.running():
            return [member.evaluate(tables) for member in self.members]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within the block, the models draw the same every time, and their errors are explained."""
        with borrowed_generators(self._device), _explained():
            seed_generators(self._seed, self._device)
            yield

    @cached_property
    def _few(self) -> FewRows:
        return FewRows([m.network for m in self.members], [m.fold for m in self.members])

    def _mean(self, values: Any) -> NDArray[Any]:
        return np.asarray(np.average(values, axis=0, weights=self._weights))


def load_ensemble(
    trials: Sequence[TrainedTrial], schemas: Sequence[Schema], code: Code, device: torch.device
) -> Ensemble:
    """Build the trials' models, one for each fold and repeat, which split their trial's share."""
    members, dist = [], DistributedContext(device)
    for trial in trials:
        own = [schema.of_variant(trial.config.variant) for schema in schemas]
        for member, content in zip(trial.config.members(len(schemas)), trial.weights, strict=True):
            # The weights lack what a constructor draws into a plain attribute, so it draws again.
            with borrowed_generators(device), _explained():
                network = Network(trial.config, own[member[0]], code, dist, member, own)
            _load(network, content)
            share = trial.share / len(trial.weights)
            members.append(Member(network, member[0], share, schemas[member[0]]))
    return Ensemble(members)


def _load(network: Network, content: bytes) -> None:
    try:
        network.model.eval().load_state_dict(unpack(content))
    except RunError as error:
        raise RunError(
            f"A weights file of trial {network.config.number} cannot be used: {error}. "
            "Restore it from a copy of the run folder, or run the sweep again."
        ) from error
    except RuntimeError as error:
        raise ModelError(
            f"{type(network.model).__name__} is not the model that was tuned. {error}"
        ) from error


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except Exception as error:
        found = report(error, subject="The tuned model").paragraph()
        raise WorkFailed(found) from error
