"""Which attributes and keys a function can read of a variable, as far as its bytecode proves.

A lookup is the chain that follows the variable's name, such as `(".optimizer", "['rate']")`. The
empty chain means that the code may read all of it.
"""

import argparse
import dis
import inspect
from ast import literal_eval
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from feedline.common.bytecode import instructions, nested
from feedline.common.usercode import is_users

Lookups = set[tuple[str, ...]]
WHOLE: Lookups = {()}

_REFLECTION = {
    *("eval", "exec", "globals", "locals", "vars", "_getframe", "currentframe", "f_locals"),
    *("save_hyperparameters", "store_attr"),  # Lightning and fastai read their caller's arguments.
}
_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_CLASSDEREF", "LOAD_FROM_")
_PUSHES = (*_LOADS[:4], "LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("PRECALL", "CALL", "CALL_KW")
_SUBSCRIPTS = (("BINARY_SUBSCR", ""), ("BINARY_OP", "[]"))
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_DEEPEST_CALL = 8


def lookups_of(function: FunctionType, name: str, depth: int = 0) -> Lookups:
    """Return what `function` looks up on a variable, also in the functions that it passes it to."""
    found: Lookups = set()
    for code in nested(function.__code__):
        if not _REFLECTION.isdisjoint(code.co_names):
            return WHOLE
        steps = instructions(code)
        for index, step in enumerate(steps):
            if name not in (loaded := _loaded(step)):
                continue
            if name not in loaded[:-1] and (chain := tuple(_chain(steps, index + 1))):
                found.add(chain)
            elif depth < _DEEPEST_CALL and (taker := _taker(function, code, index, name)):
                found |= lookups_of(*taker, depth + 1) or WHOLE
            else:
                return WHOLE
            if () in found:  # So a recursive function is not read for every chain of calls.
                return WHOLE
    return found


def parameter_lookups(function: Any, name: str) -> Lookups:
    """Return what any callable looks up on the argument that it gets by this keyword."""
    if isinstance(function, FunctionType) and is_users(function):
        code = function.__code__
        if name in code.co_varnames[code.co_posonlyargcount :][: _keywords(code)]:
            return lookups_of(function, name) or WHOLE
    return WHOLE


def split(value: Any, lookups: Lookups) -> dict[str, tuple[Any, Lookups]] | None:
    """Return what each first lookup finds, with those that follow it. None if any may run code."""
    parts = {}
    for first in sorted({chain[0] if chain else "" for chain in lookups}):
        if (
            first.startswith("[")
            and type(value) is dict
            and (key := literal_eval(first)[0]) in value
        ):
            part = value[key]
        elif first.startswith(".") and _is_stored_in(value, first[1:]):
            part = vars(value)[first[1:]]
        else:
            return None
        parts[first] = part, after(first, lookups)
    return parts or None


def after(first: str, lookups: Lookups) -> Lookups:
    """Return the lookups on what the lookup `first` finds."""
    rest = {chain[1:] for chain in lookups if chain[:1] == (first,)}
    return rest if rest and () not in lookups else WHOLE


def _is_stored_in(value: Any, name: str) -> bool:
    kind: Any = type(value)
    if kind not in (argparse.Namespace, SimpleNamespace) and not (
        is_users(kind) and kind.__getattribute__ is object.__getattribute__
    ):
        return False
    is_descriptor = inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
    return not (is_descriptor or isinstance(value, type)) and name in getattr(value, "__dict__", ())


def _keywords(code: CodeType) -> int:
    return code.co_argcount + code.co_kwonlyargcount - code.co_posonlyargcount


def _loaded(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may store or load one variable and load another."""
    if step.opname == "STORE_FAST_LOAD_FAST":
        return tuple(step.argval[1:])
    if not step.opname.startswith(_LOADS):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _chain(steps: Sequence[dis.Instruction], index: int) -> Iterator[str]:
    while True:
        step = steps[index]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield f".{step.argval}"
        elif step.opname == "LOAD_CONST" and type(step.argval) is str:
            index += 1
            if (steps[index].opname, steps[index].argrepr) not in _SUBSCRIPTS:
                return
            yield f"[{step.argval!r}]"
        else:
            return
        index += 1


def _taker(
    function: FunctionType, code: CodeType, index: int, name: str
) -> tuple[FunctionType, str] | None:
    """Return the user's global function, and its parameter, that gets what is loaded at `index`."""
    steps = instructions(code)
    if _loaded(steps[index]).count(name) > 1:
        return None
    for start in reversed(range(index)):
        if steps[start].opcode in _JUMPS or steps[start + 1].is_jump_target:
            return None
        if steps[start].opname != "LOAD_GLOBAL" or not (steps[start].arg or 0) & 1:
            continue
        if (argument := _argument(code, start, index, name)) is None:
            continue
        callee, first = function.__globals__.get(steps[start].argval), 0
        if type(callee) is type and inspect.getattr_static(callee, "__new__") is object.__new__:
            callee, first = inspect.getattr_static(callee, "__init__"), 1
        if not (isinstance(callee, FunctionType) and is_users(callee)):
            return None
        taken = callee.__code__
        if isinstance(argument, str):
            keywords = taken.co_varnames[taken.co_posonlyargcount :][: _keywords(taken)]
            return (callee, argument) if argument in keywords else None
        is_named = first + argument < taken.co_argcount
        return (callee, taken.co_varnames[first + argument]) if is_named else None
    return None


def _argument(code: CodeType, start: int, index: int, name: str) -> int | str | None:
    """Return a variable's place or keyword, if the callable loaded at `start` gets it as it is."""
    steps, height, place = instructions(code), 0, None
    for at in range(start + 1, len(steps)):
        step, before = steps[at], steps[at - 1]
        if step.opname in _CALLS and height - (step.opname == "CALL_KW") == step.arg:
            has_names = before.opname == "KW_NAMES" or step.opname == "CALL_KW"
            names = code.co_consts[before.arg or 0] if has_names else ()
            arguments: list[int | str] = [*range(step.arg - len(names)), *names]
            return None if place is None else arguments[place]
        if step.opcode in _JUMPS or step.is_jump_target:
            return None
        if step.opname == "KW_NAMES":
            continue
        if at == index + 1 and height == (place or 0) + 1 and not step.opname.startswith(_PUSHES):
            return None
        height += dis.stack_effect(step.opcode, step.arg)
        if at == index:
            place = height - len(_loaded(step)) + _loaded(step).index(name)
        elif height <= (-1 if place is None else place + 1):
            return None
    return None
