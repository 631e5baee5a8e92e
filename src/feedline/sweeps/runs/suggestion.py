"""A parameter that a trial's function has asked for while it ran."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedline.sweeps.settings.spaces import Choice, Dimension, dimension_of


@dataclass(frozen=True)
class Parameter:
    name: str
    space: dict[str, Any]
    """One range or choice, as an experiment file writes it. A choice lists JSON values."""

    @cached_property
    def dimension(self) -> Dimension:
        return dimension_of(self.space)

    @cached_property
    def key(self) -> str:
        """What samplers know it by. It stays the same if only a range's ends or step change."""
        dimension = self.dimension
        scale = self.space["choice"] if isinstance(dimension, Choice) else dimension.log
        return json.dumps([self.name, type(dimension).__name__, scale])


@dataclass(frozen=True)
class Suggestion:
    parameter: Parameter
    pick: Any
    """The number from the range, or the index of the option."""

    @property
    def value(self) -> Any:
        options = self.parameter.space.get("choice")
        return self.pick if options is None else options[self.pick]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.parameter.name, "space": self.parameter.space, "pick": self.pick}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Suggestion":
        return cls(Parameter(values["name"], values["space"]), values["pick"])
