"""What a function's bytecode says that it does and uses. Its source may be gone."""

import dis
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Self


@dataclass(frozen=True)
class FunctionCode:
    """A function's code, with that of the functions and comprehensions inside it."""

    blocks: list[tuple[bytes, list[Any]]]
    """The instructions of each, with their names and constants."""
    variables: dict[str, Any]
    """The globals and the enclosing functions' variables that it reads."""
    attributes: list[str]
    """The names that it may look up on a module."""
    imports: set[str]
    """The names that its import statements give, in full. Those after `from` may be modules too."""

    @classmethod
    def of(cls, function: FunctionType) -> Self:
        code, namespace, variables = function.__code__, function.__globals__, {}
        blocks, names, attributes, imports = _read(code, namespace.get("__package__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
        for name in names:
            variables.setdefault(name, namespace.get(name))
        return cls(blocks, variables, attributes, imports)


@lru_cache(maxsize=1024)
def _read(outer: CodeType, package: str | None) -> tuple[Any, list[str], list[str], set[str]]:
    """Return the code's blocks, its globals' names, its attributes and its imports."""
    blocks, names, attributes, imports = [], list[str](), set[str](), set[str]()
    for code in nested(outer):
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        blocks.append((code.co_code, [code.co_names, code.co_varnames, constants]))
        attributes.update(code.co_names)
        steps = instructions(code)
        imports.update(_imported(steps, package))
        if {"import_module", "__import__"}.intersection(code.co_names):
            imports.update(text for text in constants if _is_module_name(text))
        names += [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return blocks, [n for n in names if not n.startswith("__")], sorted(attributes), imports


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    """They are cached, since a trial needs those of its helpers at each checkpoint."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from nested(value)


def _is_module_name(text: Any) -> bool:
    return isinstance(text, str) and all(map(str.isidentifier, text.split(".")))


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[str]:
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # It is relative, and outside any package.
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from [name, *(f"{name}.{member}" for member in members.argval or ())]
