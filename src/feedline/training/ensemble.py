"""The mean prediction of a finished trial's models, one for each fold and repeat."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from feedline.encoding.schema import Schema
from feedline.errors import FeedlineError, ModelError, RunError, WorkFailed
from feedline.generators import borrowed_generators, seed_generators
from feedline.loading.distributed import DistributedContext
from feedline.order import derive_seed
from feedline.table import Table
from feedline.training.checkpoint import unpack
from feedline.training.config import TrialConfig
from feedline.training.diagnosis.report import report
from feedline.training.network import Evaluation, Network
from feedline.usercode import Code


@dataclass(frozen=True)
class Member:
    """A trained network, the fold whose encoders feed it, and its share of the prediction."""

    network: Network
    fold: int
    weight: float


def load_members(
    config: TrialConfig,
    schemas: Sequence[Schema],
    weights: Sequence[bytes],
    code: Code,
    dist: DistributedContext,
    share: float = 1.0,
) -> list[Member]:
    """Return a finished trial's models, one for each fold and repeat, which split `share`."""
    members = []
    for member, content in zip(config.members(len(schemas)), weights, strict=True):
        # The weights lack what a constructor draws into a plain attribute, so it must draw again.
        with borrowed_generators(dist.device), _explained():
            network = Network(config, schemas[member[0]], code, dist, member)
        try:
            network.model.eval().load_state_dict(unpack(content))
        except RunError as error:
            raise RunError(
                f"A weights file of trial {config.number} cannot be used: {error}. "
                "Restore it from a copy of the run folder, or run the sweep again."
            ) from error
        except RuntimeError as error:
            raise ModelError(
                f"{type(network.model).__name__} is not the model that was tuned. {error}"
            ) from error
        members.append(Member(network, member[0], share / len(weights)))
    return members


class Ensemble:
    """Predicts the weighted mean of its members' predictions. Their weights sum to 1."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)
        first = members[0].network
        self._seed, self._device = derive_seed(first.config.seed, "prediction"), first.dist.device

    def evaluate(self, tables: Sequence[Table]) -> Evaluation:
        """Return the mean predictions and losses. `tables` has the rows as each fold encodes."""
        with borrowed_generators(self._device), _explained():
            seed_generators(self._seed, self._device)  # For a model that draws in evaluation too.
            results = [
                member.network.evaluate(member.network.batches(tables[member.fold]))
                for member in self.members
            ]
        return Evaluation(
            {
                name: np.mean([result.predictions[name] for result in results], axis=0)
                for name in results[0].predictions
            },
            {
                name: float(np.mean([result.losses[name] for result in results]))
                for name in results[0].losses
            },
        )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except Exception as error:
        found = report(error, subject="The tuned model").paragraph()
        raise WorkFailed(found) from error
