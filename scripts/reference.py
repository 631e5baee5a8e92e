"""Print docs/reference.md, from the signatures and docstrings of the public names and commands.

Run it with `make reference`. Annotations are left out, because they name internal types.
"""

import enum
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from typer.main import get_command

from feedline.cli.app import app

MODULES = {
    "feedline": "fl.",
    "feedline.samplers": "samplers.",
    "feedline.table": "",
    "feedline.sharing.private_ray": "",
    "feedline.integrations.lightning": "",
    "feedline.integrations.transformers": "",
}
"""Each public module, and the prefix with which the docs write its names."""

INTRODUCTION = """\
# Reference

This page lists every public name and command. `make reference` generates it from the source, so
edit the docstrings and not this file. `fl` stands for `import feedline as fl`. A default of `...`
means that leaving the argument out differs from any value that you could pass."""


def signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = str(inspect.Signature(parameters))
    for parameter in parameters:
        if isinstance(parameter.default, enum.Enum):
            text = text.replace(repr(parameter.default), "...")
    return name + text


def call(name: str, function: Any) -> str:
    lines = textwrap.fill(signature(name, function), 96, subsequent_indent="    ")
    return f"```text\n{lines}\n```"


def paragraphs(docstring: str | None) -> Iterator[str]:
    """Yield a docstring as Markdown. Its doctests are left out, since they use internal imports."""
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, entries = paragraph.partition("\n")
        if title in ("Args:", "Attributes:"):
            yield re.sub(r"(?m)^    (\w+):", r"- `\1`:", entries).replace("\n        ", "\n  ")
        elif paragraph and not title.startswith(">>>"):
            yield paragraph


def members(cls: type) -> Iterator[str]:
    """Yield a list item for each public method and property that feedline documents on `cls`."""
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("feedline")]
    for name in sorted({name for base in own for name in vars(base) if name[0] != "_"}):
        member = getattr(cls, name)
        if (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            title = name if isinstance(member, property) else signature(name, member)
            text = f"- `{title}`: {' '.join(paragraphs(member.__doc__))}"
            yield "\n  ".join(text.splitlines())


def described(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    is_class = inspect.isclass(value)
    if not is_class:
        yield call(name, value)
    elif inspect.isfunction(value.__init__) and not issubclass(value, Exception):
        yield call(name, value.__init__)
    yield from paragraphs(value.__doc__)
    if is_class and (listed := "\n".join(members(value))):
        yield listed


def commands(name: str, command: Any) -> Iterator[str]:
    yield f"### `{name}`"
    yield from paragraphs(command.help)
    rows = []
    for parameter in command.params:
        flags = [flag for flag in parameter.opts if flag.startswith("-")]
        written = " ".join([*flags, parameter.metavar or ""]).strip()
        rows.append(f"- `{written}`: {parameter.help}")
    if rows:
        yield "\n".join(rows)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def page() -> str:
    parts, seen = [INTRODUCTION], {}
    for path, prefix in MODULES.items():
        module = import_module(path)
        parts.append(f"## `{path}`")
        for name in module.__all__:
            if (value := getattr(module, name)) in seen:
                parts.append(f"`{name}` is `{seen[value]}`.")
            elif not inspect.ismodule(value):
                seen[value] = prefix + name
                parts.extend(described(prefix + name, value))
    parts += ["## Commands", *commands("feedline", get_command(app))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
