"""Which line of the user's code is behind a call or an error."""

import inspect
import linecache
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from types import FrameType

import torch

import feedline

_BENEATH_THE_USER = [Path(torch.__file__).parent, Path(__file__).parent]


@dataclass(frozen=True)
class SourceLine:
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def text(self) -> str:
        """The text is the source as it is now, and is empty if there is no such file."""
        linecache.checkcache(self.file)
        return linecache.getline(self.file, self.number).strip()


def line_of(error: BaseException) -> SourceLine | None:
    """Return the innermost line of the user's code that `error` came through."""
    return _first_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def current_line() -> SourceLine | None:
    """Return the innermost running line of the user's code, short of whatever called feedline."""
    # The caller is a hook of feedline's, which the user's code has triggered.
    frames = islice(traceback.walk_stack(inspect.currentframe()), 2, None)
    return _first_of_user(
        takewhile(lambda f: _owner(f[0].f_code.co_filename) != "feedline", frames)
    )


def at(line: SourceLine | None) -> str:
    return f" at {line}" if line else ""


def located(text: str, line: SourceLine | None) -> str:
    return f"{line}: {text}" if line else text


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> SourceLine | None:
    """Return the user's first line. An installed package counts only if there is no other."""
    installed = None
    for frame, number in frames:
        file = frame.f_code.co_filename
        if (owner := _owner(file)) == "user":
            return SourceLine(file, number)
        if owner == "package" and not installed:
            installed = SourceLine(file, number)
    return installed


@cache
def _owner(file: str) -> str:
    path = Path(file)
    if file.startswith("<frozen") or any(map(path.is_relative_to, _BENEATH_THE_USER)):
        return "framework"
    if path.is_relative_to(Path(feedline.__file__).parent):
        return "feedline"
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return "package"
    return "framework" if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"
