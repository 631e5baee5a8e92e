"""The user's callbacks: plain functions on any engine, and Ray Tune's on Ray."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

from feedline.errors import ArgumentError
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import Study, TrialRecord

Callback = Callable[[dict[str, Any], Metrics], object]


def sorted_callbacks(callbacks: Any) -> tuple[list[Callback], list[Any]]:
    """The functions among `callbacks`, and those that are Ray Tune's."""
    tunes = sys.modules["ray.tune"].Callback if "ray.tune" in sys.modules else ()
    given = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    functions = [callback for callback in given if not isinstance(callback, tunes)]
    for function in functions:
        if not callable(function) or isinstance(function, type):
            raise ArgumentError(
                f"callbacks holds {function!r}. Give instances of ray.tune.Callback, as in "
                "callbacks=[TBXLoggerCallback()], or functions of (trial, metrics)."
            )
    return functions, [callback for callback in given if isinstance(callback, tunes)]


class FunctionCallbacks:
    """A listener that calls the functions once for each report, also if a retry repeats it."""

    def __init__(self, functions: Sequence[Callback], results: Results) -> None:
        self._functions, self._results = functions, results
        self._shown: dict[TrialRecord, int] = {}

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        shown = self._shown.setdefault(record, len(record.history))
        if len(record.history) > shown and record.is_ranked:
            self._shown[record] = len(record.history)
            self.call(record, record.history[-1])

    def ended(self, record: TrialRecord, study: Study) -> None:
        self.advanced(record, None)
        del self._shown[record]

    def call(self, record: TrialRecord, metrics: Metrics) -> None:
        for function in self._functions:
            function(copy.deepcopy(self._results.trial(record)), dict(metrics))
