"""Noticing that a dataset has changed, and telling the user's changes from the dataset's own."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from feedline.common.generators import is_foreground
from feedline.common.reach import LONG, Namespace, Reach

_MOST_WATCHED = 512
_UNSET = object()


@dataclass
class _Assigned:
    attributes: dict[str, Any]
    name: str
    first: Any
    last: Any
    count: int = 0


class Changes:
    """Watches the variables that are nearest to a dataset, at a cost of microseconds."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._namespaces: list[Namespace] = []
        self._values: list[Any] = []
        self._copies: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._assigned: dict[tuple[int, str], _Assigned] = {}
        self.aliases: dict[str, str] = {}
        """For a digest that the dataset's lazy loading has led to, the one that it had before."""

    def watch(self) -> None:
        reach, size, self._namespaces = Reach([self._dataset]), 0, []
        for namespace in reach.namespaces:
            if type(namespace) is not tuple and (size := size + len(namespace) + 1) < _MOST_WATCHED:
                self._namespaces.append(namespace)
        self._values = list(chain(*self._namespaces))
        watched = [reach.attributes.get(id(each)) for each in self._namespaces]
        self._copies = [(each, each.copy()) for each in watched if each is not None]

    def has_any(self) -> bool:
        values = list(chain(*self._namespaces))
        return len(values) != len(self._values) or any(map(operator.is_not, values, self._values))

    def accept(self) -> None:
        """Take the changes so far for the dataset's own, which it made while it computed rows."""
        for attributes, before in self._copies:
            for name, value in tuple(attributes.items()):
                if (old := before.get(name, _UNSET)) is not value:
                    own = self._assigned.get(place := (id(attributes), name))
                    if own is None or own.last is not old:
                        own = self._assigned[place] = _Assigned(attributes, name, old, value)
                    own.last, own.count, before[name] = value, own.count + 1, value
        self._namespaces = [each for each in self._namespaces if len(each) <= LONG]
        self._values = list(chain(*self._namespaces))

    @contextmanager
    def without_scratch(self) -> Iterator[None]:
        """For a block, undo the attributes that the dataset keeps assigning as it computes rows.

        Those are counters, or the parameters that a transform drew last. If they counted, a trial
        that computes rows would have other keys in its next pass than one that finds them.
        """
        scratch = [
            own
            for own in (self._assigned.values() if is_foreground() else ())
            if own.count > 1 and own.attributes.get(own.name) is own.last
        ]
        try:
            for own in scratch:
                if own.first is _UNSET:
                    del own.attributes[own.name]
                else:
                    own.attributes[own.name] = own.first
            yield
        finally:
            for own in scratch:
                own.attributes[own.name] = own.last
