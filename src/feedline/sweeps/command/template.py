"""A command with placeholders. It is split first and filled in later, so a value stays whole."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedline.sweeps.settings.spaces import entries

OF_THE_TRIAL = FOLDER, NUMBER, SEED = "trial.folder", "trial.number", "trial.seed"

_NAME = r"[^\W\d][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def split(command: str | Sequence[str]) -> list[str]:
    r"""Return the arguments, by a shell's rules for quotes. A list is taken as it is.

    >>> split("run --name 'a b' \\\n  --lr={lr}")
    ['run', '--name', 'a b', '--lr={lr}']
    """
    if isinstance(command, str):
        return shlex.split(command.replace("\\\n", ""))
    return list(command)


def placeholders(arguments: Sequence[str]) -> list[str]:
    return [name for text in arguments for _, name in _PLACEHOLDER.findall(text) if name]


def named_values(params: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value by its dotted name, and so each part of a mapping or a list."""
    for key, value in entries(params):
        yield f"{prefix}{key}", value
        yield from named_values(value, f"{prefix}{key}.")


def filled(arguments: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Put in the values: text as it is, and others as JSON. An argument that lacks one is dropped.

    >>> filled(["{a}", "{{a}}={b}", "--c={c}", '{"d": 1}'], {"a": "{b}; x", "b": [True]})
    ['{b}; x', '{a}=[true]', '{"d": 1}']
    """

    def text(match: re.Match[str]) -> str:
        value = match[1] or values[match[2]]
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    kept = (each for each in arguments if values.keys() >= {*placeholders([each])})
    return [_PLACEHOLDER.sub(text, each) for each in kept]
