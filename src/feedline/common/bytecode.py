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
        blocks, variables, attributes, imports = [], {}, set[str](), set[str]()
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
        for code in nested(function.__code__):
            constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
            blocks.append((code.co_code, [code.co_names, code.co_varnames, constants]))
            attributes.update(code.co_names)
            steps = instructions(code)
            imports.update(_imported(steps, function.__globals__.get("__package__")))
            if {"import_module", "__import__"}.intersection(code.co_names):
                imports.update(text for text in constants if _is_module_name(text))
            for step in steps:
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
                    variables.setdefault(step.argval, function.__globals__.get(step.argval))
        return cls(blocks, variables, sorted(attributes), imports)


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
