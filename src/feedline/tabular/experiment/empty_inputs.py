"""New rows that lack an input on which the models could always count."""

from collections.abc import Collection, Mapping

from feedline.errors import ArgumentError, DataError, abridged, suggest
from feedline.sweeps.runs.observer import Observer
from feedline.tabular.experiment.manifest import TableManifest

_RARELY = 0.05
_FEWEST_REFUSED = 10
"""Fewer rows may all lack a value by chance."""


class EmptyInputs:
    """Compares the gaps of new rows with those in the summary of the training data."""

    def __init__(self, manifest: TableManifest, *, refuses: bool) -> None:
        summary, specs = manifest.summary, manifest.experiment.data.inputs or {}
        self._refuses, self._rows = refuses, sum(summary["rows"].values())
        column_of = manifest.experiment.data.column_of
        inputs = [(column_of(c["name"]), c) for c in summary["columns"] if c["role"] == "input"]
        self._gaps = {name: column["missing"] for name, column in inputs}
        # Under max_categories, the models have learnt what an unseen class means.
        self._closed = {name for name, column in inputs if column["type"] == "category"}
        self._closed -= {column_of(name) for name, spec in specs.items() if spec.max_categories}

    def require_inputs(self, allowed: Collection[str]) -> None:
        for name in allowed:
            if name not in self._gaps:
                raise ArgumentError(
                    f"{name!r} is allowed to be empty, but is no input of the run. "
                    f"{suggest(name, self._gaps)}"
                )

    def check(
        self,
        allowed: Collection[str],
        observer: Observer,
        gaps: Mapping[str, int],
        unseen: Collection[str],
        rows: int,
    ) -> None:
        """Refuse an input that is wholly empty and never was, and warn of one that is mostly so.

        An input whose classes are all `unseen` tells the models as little as an empty one.
        """
        lacking = [
            name
            for name, count in gaps.items()
            if count > max(rows / 2, 1) and name not in allowed
            if self._gaps[name] < _RARELY * self._rows
        ]
        empty = [name for name in lacking if gaps[name] == rows and not self._gaps[name]]
        unknown = [
            name
            for name in unseen
            if name in self._closed and name not in allowed and gaps.get(name, 0) < rows
        ]
        if (names := empty or unknown) and self._refuses and rows >= _FEWEST_REFUSED:
            where = abridged(list(map(repr, names)))
            found, fix = (
                (f"a value in {where}, though every training row had one", "Fill in the values")
                if empty
                else (f"a class of {where} that occurs in training", "Spell them as in training")
            )
            raise DataError(
                f"None of the {rows:,} rows has {found}, so the predictions would be worse than "
                f"the run's scores say. {fix}, or tune without that input. To predict anyway, "
                f"pass --allow-empty {names[0]!r}, or allow_empty={names[:8]} in Python."
            )
        if lacking:
            where = abridged([f"{gaps[name]:,} lack {name!r}" for name in lacking])
            observer.warn(
                f"Of the {rows:,} rows, {where}. Few or no training rows did, so these "
                "predictions may be worse than the run's scores say."
            )
