"""The calls of Optuna's trial, as a worker carries them out.

The driver picks each value and keeps it in the journal, so a trial that asks again after a resume
gets the same one. Optuna is imported on use, since most functions do not need it.
"""

import math
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from feedline.errors import FeedlineError, ModelError
from feedline.sweeps.runs.suggestion import Parameter

_LONGEST_TEXT = 1000


class Suggestions:
    """Asks the driver for each parameter once, unless the space has given it in `params`."""

    def __init__(self, params: dict[str, Any], ask: Callable[[Parameter], Any]) -> None:
        self._params, self._ask = params, ask
        self._asked: dict[str, Parameter] = {}
        self._process, self._lock = os.getpid(), threading.Lock()
        self.values: dict[str, Any] = {}
        """What the function has got so far."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process knows the values so far, and cannot ask for more."""
        return vars(self) | {"_ask": None, "_process": None, "_lock": nullcontext()}

    def real(self, name: str, low: float, high: float, step: float | None, log: bool) -> float:
        from optuna.distributions import FloatDistribution

        checked = FloatDistribution(low, high, log=log, step=step)
        if not math.isfinite(checked.high - checked.low):
            raise ModelError(f"The range of {name!r} is {low} to {high}. Give finite ends.")
        kind = "loguniform" if log else "uniform"
        space: dict[str, Any] = {kind: [checked.low, checked.high]}
        space |= {} if step is None else {"step": checked.step}
        value: float = self._value(name, space, float)
        return value

    def integer(self, name: str, low: int, high: int, step: int, log: bool) -> int:
        from optuna.distributions import IntDistribution

        checked = IntDistribution(low, high, log=log, step=step)
        space: dict[str, Any] = {"int": [checked.low, checked.high]}
        space |= {"log": True} if log else {} if step == 1 else {"step": checked.step}
        value: int = self._value(name, space, int)
        return value

    def option(self, name: str, choices: Sequence[Any]) -> Any:
        if not (options := list(choices)):
            raise ModelError(f"{name!r} has nothing to choose from. List at least one value.")
        return self._value(name, {"choice": _labels_of(options)}, options.__getitem__)

    def _value(self, name: str, space: dict[str, Any], value_of: Callable[[Any], Any]) -> Any:
        """`value_of` turns a pick into the value."""
        if not isinstance(name, str):
            raise ModelError(f"A parameter's name is {name!r}. Give its name first, as text.")
        parameter = Parameter(name, space)
        with self._lock:
            if name not in self._asked:
                if name in self._params:
                    self.values[name] = self._given(parameter, value_of)
                else:
                    self.values[name] = value_of(self._pick(parameter))
                self._asked[name] = parameter
        if (first := self._asked[name]).key != parameter.key:
            raise ModelError(
                f"The trial asks for {name!r} from {first.space}, and then from {space}. "
                "Give each parameter a name of its own."
            )
        return self.values[name]

    def _given(self, parameter: Parameter, value_of: Callable[[Any], Any]) -> Any:
        """Return the space's value. It need not be among those that the function offers."""
        given = self._params[parameter.name]
        if (labels := parameter.space.get("choice")) is not None:
            return value_of(labels.index(given)) if given in labels else given
        if not isinstance(given, int | float) or value_of(given) != given:
            raise ModelError(
                f"The space gives {parameter.name!r} the value {given!r}, but the function asks "
                f"for it from {parameter.space}. Give it numbers of that type."
            )
        return value_of(given)

    def _pick(self, parameter: Parameter) -> Any:
        if os.getpid() != self._process:
            raise ModelError(
                f"A process that the trial started asks for {parameter.name!r}. Ask for it in "
                "the function itself, before that process starts."
            )
        if isinstance(answer := self._ask(parameter), FeedlineError):
            raise answer
        return answer


def _labels_of(options: Sequence[Any]) -> list[Any]:
    """Return the options as the journal keeps them. Objects with one text get their index too.

    >>> _labels_of([lambda: 1, lambda: 2, dict, "same", "same"])
    ['<lambda> #0', '<lambda> #1', 'dict', 'same', 'same']
    """
    labels: list[Any] = as_json(options)
    counts = Counter(map(repr, labels))
    for index, (label, option) in enumerate(zip(labels, options, strict=True)):
        if counts[repr(label)] > 1 and isinstance(label, str) and not isinstance(option, str):
            labels[index] = f"{label} #{index}"
    return labels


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
