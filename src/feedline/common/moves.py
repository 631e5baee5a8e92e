"""Telling from a few of its paths where a dataset has been moved or copied to.

A run stores some anchors: paths among the texts that `identify` met, each with its position. The
texts at those positions in a later call show which folders have taken the place of which.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from posixpath import dirname, splitext

from feedline.common.named_files import LONGEST_PATH
from feedline.common.reads import absolute, stamp_of

_FIRST_ANCHORS, _MOST_ANCHORS = 100, 400


@dataclass(frozen=True)
class Moves:
    """Renames paths. Of the keys that a path begins with, the longest is replaced by its value."""

    prefixes: Mapping[str, str]

    def __call__(self, path: str) -> str:
        prefix = self.prefix_of(path)
        return path if prefix is None else self.prefixes[prefix] + path[len(prefix) :]

    def prefix_of(self, path: str) -> str | None:
        while path and path not in self.prefixes:
            path = path.rpartition("/")[0]
        return path or None

    @classmethod
    def between(cls, pairs: Iterable[tuple[str, str]]) -> "Moves":
        """Return moves that turn the first path of each pair into the second, and those near it."""
        pairs, prefixes = list(pairs), dict[str, str]()
        for source, target in pairs:
            if source != target:
                prefixes.setdefault(*without_common_end(source, target))
        moves = cls(prefixes)
        for source, target in pairs:  # Some paths beside a moved folder have stayed.
            if moves(source) != target:
                is_file = bool(splitext(source)[1]) and splitext(source)[1] == splitext(target)[1]
                if is_file and dirname(source) not in prefixes:
                    prefixes[dirname(source)] = dirname(target)
        for source, target in sorted(pairs):  # A folder comes before what is in it.
            if moves(source) != target:
                prefixes[source] = target
        return moves


class Whereabouts:
    """Where the files that a run has recorded are now.

    `pairs` are its anchors, each with today's text. `before` and `now` name the other folders that
    code may build paths from, with "." for the working folder.
    """

    def __init__(
        self, pairs: Sequence[tuple[str, str]], before: Mapping[str, str], now: Mapping[str, str]
    ) -> None:
        self._pairs, self._here = pairs, now["."]
        # A bare word may be a label, which only happens to be a folder's name too.
        paths = [(old, new) for old, new in pairs if old != new or {*old.strip("./")} & {*"./"}]
        paths = [(_full(old, before["."]), _full(new, self._here)) for old, new in paths]
        places = [(path, now.get(name, path)) for name, path in before.items()]
        self._anchored = Moves(dict(paths))
        self._guesses = [Moves.between(paths), *(Moves({a: b}) for a, b in places if a != b)]
        self._back = Moves.between((new, old) for old, new in paths)

    def is_certain(self, path: str) -> bool:
        return path in self._anchored.prefixes

    def candidates(self, path: str) -> list[str]:
        return [new for guess in self._guesses if (new := guess(path)) != path]

    def find(self, path: str) -> str:
        if (new := self._anchored(path)) != path or self.is_certain(path):
            return new
        return next(filter(stamp_of, self.candidates(path)), path)

    def originals(self, paths: Sequence[str]) -> Sequence[str]:
        return list(map(self._back, paths)) if self._back.prefixes else paths

    def way_back(self, compared: Iterable[str]) -> Moves | None:
        """Return what turns today's texts into the run's, where a file in them was `compared`."""
        back = Moves.between((new, old) for old, new in self._pairs).prefixes
        if not back:
            return None
        folders = {f"{path.rpartition('/')[0]}/" for path in compared}

        def is_proven(prefix: str) -> bool:
            path = _full(prefix, self._here)
            return any(folder.startswith(f"{path}/") for folder in folders)

        return Moves({new: old if is_proven(new) else new for new, old in back.items()})


def _full(text: str, here: str) -> str:
    return absolute(os.path.join(here, os.path.expanduser(text)))  # noqa: PTH111, PTH118


def anchors_in(texts: Sequence[str]) -> dict[int, str]:
    """Choose the first paths, and one from each folder, or from each of the folders above those."""
    tops = {".", "..", "~"}  # Any other text may be a secret, and a run stores its anchors.
    for folder, prefix in ((".", ""), ("/", "/")):
        with suppress(OSError):
            tops.update(prefix + name for name in os.listdir(folder))  # noqa: PTH208
    first: list[int] = []
    folders: dict[str, int] = {}
    for index, text in enumerate(texts):
        folder = text.rpartition("/")[0]
        if folder in folders and len(first) == _FIRST_ANCHORS:
            continue
        if len(text) <= LONGEST_PATH and text[:1] + text[1:].partition("/")[0] in tops:
            folders.setdefault(folder, index)
            if len(first) < _FIRST_ANCHORS:
                first.append(index)
    depth = max((folder.count("/") for folder in folders), default=0)
    while len(folders) > _MOST_ANCHORS and depth:
        above: dict[str, int] = {}
        for folder, index in folders.items():
            above.setdefault(dirname(folder) if folder.count("/") == depth else folder, index)
        folders, depth = above, depth - 1
    return {index: texts[index] for index in sorted({*first, *[*folders.values()][:_MOST_ANCHORS]})}


def moved_anchors(anchors: Mapping[int, str], texts: Sequence[str]) -> list[tuple[str, str]]:
    """Pair each anchor with the text that has its place now, unless that has another name.

    The name of a file may be its label, and so may that of one folder among several.
    """
    pairs = [(old, texts[index]) for index, old in anchors.items() if index < len(texts)]
    return [pair for pair in pairs if pair[1] and not _is_renamed(*pair, anchors.values())]


def _is_renamed(old: str, new: str, anchors: Iterable[str]) -> bool:
    source, target = without_common_end(old, new)
    if source.rpartition("/")[2] == target.rpartition("/")[2]:
        return False
    if source == old:
        return os.path.isfile(new)  # noqa: PTH113
    kind = dirname(source), old.count("/"), splitext(old)[1]
    return bool(kind[2]) and any(
        not other.startswith(f"{source}/")
        and other.startswith(f"{kind[0]}/" if kind[0] else "")
        and (other.count("/"), splitext(other)[1]) == kind[1:]
        for other in anchors
    )


def without_common_end(one: str, other: str) -> tuple[str, str]:
    """
    >>> without_common_end("/home/me/data/a.jpg", "/ssd/data/a.jpg")
    ('/home/me', '/ssd')
    >>> without_common_end("data/a.jpg", "/ssd/data/a.jpg")
    ('data', '/ssd/data')
    """
    while True:
        (head, _, name), (other_head, _, other_name) = one.rpartition("/"), other.rpartition("/")
        if name != other_name or not (head and other_head):
            return one, other
        one, other = head, other_head
