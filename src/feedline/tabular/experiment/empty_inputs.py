"""New rows that lack an input on which the models could always count."""

from collections.abc import Collection, Mapping
from typing import Any

from feedline.errors import ArgumentError, DataError, abridged, suggest
from feedline.sweeps.runs.observer import Observer

_RARELY = 0.05
_FEWEST_REFUSED = 10
"""Fewer rows may all lack a value by chance."""


class EmptyInputs:
    """Compares the gaps of new rows with those in the `summary` of the training data."""

    def __init__(self, summary: Mapping[str, Any], *, refuses: bool) -> None:
        self._refuses, self._rows = refuses, sum(summary["rows"].values())
        self._gaps = {c["name"]: c["missing"] for c in summary["columns"] if c["role"] == "input"}

    def require_inputs(self, allowed: Collection[str]) -> None:
        for name in allowed:
            if name not in self._gaps:
                raise ArgumentError(
                    f"{name!r} is allowed to be empty, but is no input of the run. "
                    f"{suggest(name, self._gaps)}"
                )

    def check(
        self, allowed: Collection[str], observer: Observer, gaps: Mapping[str, int], rows: int
    ) -> None:
        """Refuse an input that is wholly empty and never was, and warn of one that is mostly so."""
        lacking = [
            name
            for name, count in gaps.items()
            if count > max(rows / 2, 1) and name not in allowed
            if self._gaps[name] < _RARELY * self._rows
        ]
        empty = [name for name in lacking if gaps[name] == rows and not self._gaps[name]]
        if empty and self._refuses and rows >= _FEWEST_REFUSED:
            raise DataError(
                f"None of the {rows:,} rows has a value in {abridged(list(map(repr, empty)))}, "
                "though every training row had one, so the predictions would be worse than the "
                "run's scores say. Fill in the values, or tune without that input. To predict "
                f"anyway, pass --allow-empty {empty[0]!r}, or allow_empty={empty[:8]} in Python."
            )
        if lacking:
            where = abridged([f"{gaps[name]:,} lack {name!r}" for name in lacking])
            observer.warn(
                f"Of the {rows:,} rows, {where}. Few or no training rows did, so these "
                "predictions may be worse than the run's scores say."
            )
