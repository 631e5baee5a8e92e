"""The user's callbacks: plain functions on any engine, and Ray Tune's on Ray."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
        self._histories: dict[TrialRecord, _History] = {}

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        self._histories.setdefault(record, _History()).follow(record)
        count = len(record.history)
        if count > self._shown.setdefault(record, count) and record.is_ranked:
            self._shown[record] = count
            self.call(record, record.history[-1])

    def ended(self, record: TrialRecord, study: Study) -> None:
        self.advanced(record, None)
        del self._shown[record], self._histories[record]

    def call(self, record: TrialRecord, metrics: Metrics) -> None:
        summary, history = self._results.summary(record), self._histories.get(record, _History())
        history.follow(record)
        for function in self._functions:
            with history.lent():
                function(copy.deepcopy(summary) | {"history": history.copy}, dict(metrics))


class _History:
    """A running trial's numbered reports, with a copy for callbacks that grows along with them.

    Callbacks expect a plain list of their own, and a new one for each call would take quadratic
    time. So it is replaced only after a callback has kept it or changed it.
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self.copy: list[dict[str, Any]] = []

    def follow(self, record: TrialRecord) -> None:
        known = max(0, min(len(self._rows), len(record.history) - 1))  # A retry replaces reports.
        self._rows[known:] = self.copy[known:] = record.numbered_history(known)

    @contextmanager
    def lent(self) -> Iterator[None]:
        holders = sys.getrefcount(self.copy)
        yield
        outlines = [(len(rows), rows[:1], rows[-2:]) for rows in (self.copy, self._rows)]
        if sys.getrefcount(self.copy) > holders or outlines[0] != outlines[1]:
            self.copy = self._rows.copy()
