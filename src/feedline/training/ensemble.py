"""A finished trial's models, one for each fold and repeat, answering as one."""

from collections.abc import Sequence

import numpy as np

from feedline.encoding.schema import Schema
from feedline.errors import ModelError, RunError
from feedline.table import Table
from feedline.training.checkpoint import unpack
from feedline.training.generators import borrowed_generators
from feedline.training.network import Evaluation, Network
from feedline.training.place import Place
from feedline.training.recipe import Recipe
from feedline.usercode import Code


class Ensemble:
    def __init__(
        self,
        recipe: Recipe,
        schemas: Sequence[Schema],
        weights: Sequence[bytes],
        code: Code,
        place: Place,
    ) -> None:
        self._folds = [fold for fold, _ in recipe.members(len(schemas))]
        with borrowed_generators(place.device):
            self.networks = [Network(recipe, schemas[fold], code, place) for fold in self._folds]
        for network, content in zip(self.networks, weights, strict=True):
            try:
                network.model.eval().load_state_dict(unpack(content))
            except RunError as error:
                raise RunError(
                    f"A weights file of trial {recipe.number} cannot be used: {error}. "
                    "Restore it from a copy of the run folder, or run the sweep again."
                ) from error
            except RuntimeError as error:
                raise ModelError(
                    f"{type(network.model).__name__} is not the model that was tuned. {error}"
                ) from error

    def evaluate(self, tables: Sequence[Table]) -> Evaluation:
        """The models' mean predictions and losses, given the rows as each fold encodes them."""
        results = [
            network.evaluate(network.batches(tables[fold]))
            for network, fold in zip(self.networks, self._folds, strict=True)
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
