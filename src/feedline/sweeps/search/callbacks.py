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
        self._histories: dict[TrialRecord, list[dict[str, Any]]] = {}
        """The running trials' numbered reports. Each is made once, and not for every call."""

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        history = self._histories.setdefault(record, [])
        del history[len(record.history) - 1 :]  # A retry replaces reports.
        history += record.numbered_history(len(history))
        if len(history) > self._shown.setdefault(record, len(history)) and record.is_ranked:
            self._shown[record] = len(history)
            self.call(record, record.history[-1])

    def ended(self, record: TrialRecord, study: Study) -> None:
        self.advanced(record, None)
        del self._shown[record], self._histories[record]

    def call(self, record: TrialRecord, metrics: Metrics) -> None:
        summary = self._results.summary(record)
        history = self._histories.get(record) or record.numbered_history()
        for function in self._functions:
            function(copy.deepcopy(summary) | {"history": history.copy()}, dict(metrics))
