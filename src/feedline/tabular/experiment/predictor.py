"""A run folder's final fit, or else its ensemble or its best trial, applied to new rows."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from feedline.common.formatting import counted
from feedline.errors import ArgumentError, RunError
from feedline.sweeps.runs.observer import Observer
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.encoders.direct import DirectEncoder
from feedline.tabular.encoding.predictions import Remark, predict_encoded, predict_frames
from feedline.tabular.encoding.reading.annotated import as_source
from feedline.tabular.encoding.schema import FINAL
from feedline.tabular.experiment.empty_inputs import EmptyInputs
from feedline.tabular.experiment.ensembling import trained
from feedline.tabular.experiment.final_fit import trained_finals
from feedline.tabular.experiment.manifest import encoders_in
from feedline.tabular.experiment.request import stored_code
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.thresholds import GivenThreshold, given_thresholds
from feedline.tabular.training.batches import evaluated_rows
from feedline.tabular.training.ensemble import Member, load_ensemble
from feedline.tabular.training.trained import TrainedTrial

_VALUES_AT_ONCE = 2**21


class Predictor:
    """Runs the folder's copy of the user's code, and unpickles nothing."""

    def __init__(
        self, results: TableResults, model: Any, device: torch.device, encoders: Sequence[type] = ()
    ) -> None:
        folder, manifest, best = results.folder, results.manifest, results.study.best
        if best is None and not results.remaining:
            raise RunError(
                f"{folder.path} has no complete trial, and so no model. "
                f"To see why: feedline show {folder.path}"
            )
        if best is None:
            raise RunError(
                f"{folder.path} has no complete trial yet, and so no model. "
                f"To continue it: feedline tune {folder.path}"
            )
        self._results, self._best, self._device = results, best.number, device
        self._code = stored_code(folder, manifest, model, encoders)
        self._stand_in = results.stand_in
        self._is_final = results.final_fit == "complete"
        if self._is_final:
            stored = [Encoders.load(encoders_in(folder) / FINAL, self._code)]
            trials = trained_finals(results.study, manifest)
        else:
            stored = self._stored
            shares = results.ensemble.weights if results.ensemble else {best.number: 1.0}
            trials = [trained(results.study, manifest, *member) for member in shares.items()]
        specs, variant = manifest.experiment.data.inputs or {}, trials[0].config.variant
        capped = {name for name, spec in specs.items() if spec.max_categories}
        self._capped = capped | {name for name, option in variant.items() if option in capped}
        self.encoders, trials = self._narrowed(stored, trials)
        schemas = [encoders.schema for encoders in self.encoders]
        self.ensemble = load_ensemble(trials, schemas, self._code, device)
        self._thresholds = results.thresholds
        rules = self.encoders[0].saved.rules
        self._empty = EmptyInputs(manifest, refuses=rules.refuses_empty_inputs)
        # Whole batches, since a row's last bits may depend on the batch that it is in.
        batch = evaluated_rows(self.ensemble.members[0].network.schema, trials[0].config)
        values = batch * max(schemas[0].out_features, 16)
        self._rows = batch * max(_VALUES_AT_ONCE // values, 1)

    def _narrowed(
        self, stored: list[Encoders], trials: list[TrainedTrial]
    ) -> tuple[list[Encoders], list[TrainedTrial]]:
        """Drop the options that none of the trials takes. One that all take gets its plain name."""
        variants = [trial.config.variant for trial in trials]
        if not variants[0]:
            return stored, trials
        agreed = {n: o for n, o in variants[0].items() if all(v[n] == o for v in variants)}
        kept = {option for variant in variants for option in variant.values()}
        rests = ({n: o for n, o in variant.items() if n not in agreed} for variant in variants)
        return (
            [Encoders(each.saved.of_variant(agreed, kept), self._code) for each in stored],
            [
                replace(trial, config=trial.config.model_copy(update={"variant": rest}))
                for trial, rest in zip(trials, rests, strict=True)
            ],
        )

    @cached_property
    def _stored(self) -> list[Encoders]:
        root, folds = encoders_in(self._results.folder), self._results.manifest.folds
        return [Encoders.load(root / str(fold), self._code) for fold in range(folds)]

    @cached_property
    def _alone(self) -> tuple[list[Encoders], list[TrainedTrial]]:
        trial = trained(self._results.study, self._results.manifest, self._best)
        return self._narrowed(self._stored, [trial])

    @property
    def fold_encoders(self) -> list[Encoders]:
        """The best trial's encoders."""
        return self._alone[0]

    @cached_property
    def best(self) -> list[Member]:
        """The best trial's models, one for each fold and repeat."""
        if not self._is_final:  # Every ensemble begins with them.
            return self.ensemble.members[: self._results.manifest.models_per_trial]
        schemas = [encoders.schema for encoders in self.fold_encoders]
        return load_ensemble(self._alone[1], schemas, self._code, self._device).members

    def thresholds(self, given: GivenThreshold) -> dict[str, float]:
        """The run's decision thresholds by label, with the `given` ones in their place."""
        return self._thresholds | given_thresholds(given, self.encoders[0].schema.labels)

    def frames(
        self,
        data: Any,
        observer: Observer,
        *,
        threshold: GivenThreshold = None,
        allow_empty: Sequence[str] = (),
    ) -> Iterator[pl.DataFrame]:
        """The predictions for a file, a data frame or records, a chunk at a time."""

        def tell(text: str) -> None:
            (observer.note if isinstance(text, Remark) else observer.warn)(text)

        thresholds = self.thresholds(threshold)
        self._empty.require_inputs(allow_empty)
        check = partial(self._empty.check, allow_empty, observer)
        if self._stand_in:
            observer.warn(self._stand_in)
        source = self._source(data)
        is_few = isinstance(source, pl.DataFrame) and len(source) <= self.ensemble.few_rows
        if is_few and (rows := self._direct.encode(source)):
            unseen = [
                n for n, k in rows.unknown[0].items() if k + rows.missing.get(n, 0) == len(source)
            ]
            check(rows.missing, unseen, len(source))
            first, model = self.encoders[0], self.ensemble.predict_matrices
            return iter([predict_encoded(first, rows, model, tell, thresholds, self._capped)])
        return predict_frames(
            self.encoders,
            source,
            self.ensemble.predict,
            rows=self._rows,
            progress=observer.progress,
            notice=tell,
            check=check,
            thresholds=thresholds,
            capped=self._capped,
        )

    def inputs(self, data: Any, fold: int) -> torch.Tensor | dict[str, torch.Tensor]:
        """What the best trial's model of a fold takes for these rows."""
        folds = len(self.fold_encoders)
        if not isinstance(fold, int | np.integer) or not 0 <= fold < folds:
            raise ArgumentError(
                f"fold is {fold!r}, but the run has {counted(folds, 'fold')}, numbered from 0."
            )
        network = self.best[fold].network
        rows = self.fold_encoders[fold].transform(self._source(data), labels=False)
        arguments = network.arguments(rows)
        return arguments if network.wiring.by_name else arguments[network.wiring.names[0]]

    @cached_property
    def _direct(self) -> DirectEncoder:
        return DirectEncoder([encoders.saved for encoders in self.encoders])

    def _source(self, data: Any) -> Any:
        if isinstance(data, str | os.PathLike):
            return Path(data).expanduser()
        return as_source(data, self.encoders[0].saved.may_stack)
