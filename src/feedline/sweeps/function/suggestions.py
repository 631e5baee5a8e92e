"""The calls of Optuna's trial, as a worker carries them out.

The driver picks each value and keeps it in the journal, so a trial that asks again after a resume
gets the same one. Optuna is imported on use, since most functions do not need it.
"""

import math
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline.errors import FeedlineError, ModelError
from feedline.sweeps.runs.suggestion import Parameter

_LONGEST_TEXT = 1000


class Suggestions:
    """Adds each value that the function asks for to `params`, unless the space has given it."""

    def __init__(self, params: dict[str, Any], ask: Callable[[Parameter], Any]) -> None:
        self._params, self._ask = params, ask
        self._asked: dict[str, tuple[Parameter, Any]] = {}
        self._process, self._lock = os.getpid(), threading.Lock()
        self.is_used = False

    def real(self, name: str, low: float, high: float, step: float | None, log: bool) -> float:
        from optuna.distributions import FloatDistribution

        checked = FloatDistribution(low, high, log=log, step=step)
        if not math.isfinite(checked.high - checked.low):
            raise ModelError(f"The range of {name!r} is {low} to {high}. Give finite ends.")
        space = {"loguniform" if log else "uniform": [checked.low, checked.high]}
        return float(self._value(name, space if step is None else space | {"step": checked.step}))

    def integer(self, name: str, low: int, high: int, step: int, log: bool) -> int:
        from optuna.distributions import IntDistribution

        checked = IntDistribution(low, high, log=log, step=step)
        space: dict[str, Any] = {"int": [checked.low, checked.high]}
        space |= {"log": True} if log else {} if step == 1 else {"step": checked.step}
        return int(self._value(name, space))

    def option(self, name: str, choices: Sequence[Any]) -> Any:
        if not (options := list(choices)):
            raise ModelError(f"{name!r} has nothing to choose from. List at least one value.")
        return self._value(name, {"choice": as_json(options)}, options)

    def _value(self, name: str, space: dict[str, Any], options: Sequence[Any] = ()) -> Any:
        if not isinstance(name, str):
            raise ModelError(f"A parameter's name is {name!r}. Give its name first, as text.")
        parameter, self.is_used = Parameter(name, space), True
        with self._lock:
            if name not in self._asked:
                if name in self._params:
                    given, labels = self._params[name], space.get("choice", ())
                    return options[labels.index(given)] if given in labels else given
                pick = self._pick(parameter)
                self._params[name] = options[pick] if options else pick
                self._asked[name] = parameter, self._params[name]
        first, value = self._asked[name]
        if first.key != parameter.key:
            raise ModelError(
                f"The trial asks for {name!r} from {first.space}, and then from {space}. "
                "Give each parameter a name of its own."
            )
        return value

    def _pick(self, parameter: Parameter) -> Any:
        if os.getpid() != self._process:
            raise ModelError(
                f"A process that the trial started asks for {parameter.name!r}. Ask for it in "
                "the function itself, before that process starts."
            )
        if isinstance(answer := self._ask(parameter), FeedlineError):
            raise answer
        return answer


def is_pruning(error: BaseException) -> bool:
    """Whether this is Optuna's exception by which a function gives up its trial."""
    return "optuna" in sys.modules and isinstance(error, sys.modules["optuna"].TrialPruned)


def as_json(value: Any) -> Any:
    """Return a value as the journal keeps it. What JSON cannot hold is described in words.

    >>> as_json({1: (0.5, math.inf), "layer": dict, "other": object()})
    {'1': [0.5, 'inf'], 'layer': 'dict', 'other': '<object object>'}
    """
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_json, value))
    if isinstance(value, set | frozenset):  # Its order differs between processes.
        return sorted(map(as_json, value), key=repr)
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    text = str(getattr(value, "__name__", value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)[:_LONGEST_TEXT]
