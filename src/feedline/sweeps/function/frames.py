"""The running frames of the user's function: their variables, and what their loops iterate over."""

import ast
import inspect
import itertools
import operator
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from types import BuiltinFunctionType, FrameType, GeneratorType
from typing import Any

from feedline.data.loader.loader import Loader
from feedline.data.loader.passes import LoaderIterator
from feedline.sweeps.function.flow import Assignment, Iteration, Loop, flow_of, names_in

CLOCKS = (
    *(time.time, time.monotonic, time.perf_counter, time.process_time),
    *(time.time_ns, time.monotonic_ns, time.perf_counter_ns, datetime.now),
)
UNKNOWN: Any = object()
"""Stands for a value that cannot be found without running the user's code."""

_BARS = ("tqdm.", "rich.progress.")
# These only pass a call or a batch on.
_PASS_THROUGH = (*_BARS, "feedline.", "contextlib.", "torch.utils._contextlib.", "torch.amp.")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class CountingLoop:
    """A loop whose variable shows its position, as over a `range`. `limits` decide its end."""

    start: ast.expr
    step: ast.expr
    limits: tuple[ast.expr, ...] = ()


@dataclass(frozen=True)
class TakesBatches:
    """A loop that takes one batch from the watched loader in each round."""

    is_plain: bool
    """Whether the loader's position is all of its state, which is not so under `enumerate`."""
    is_pass: bool
    """Whether it begins and ends with a pass, unlike a loop over an iterator made earlier."""


def running_frames() -> Iterator[FrameType]:
    """Yield the frames of the swept function and of what it has called, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        module = _module_of(frame)
        if module == "feedline.sweeps.function.runner.":
            return
        if not module.startswith(_PASS_THROUGH):
            yield frame
        frame = frame.f_back


def readable_frames() -> "list[Frame]":
    """Return the running frames, innermost first, or none if some bytecode is not understood."""
    with suppress(LookupError):
        return [Frame(frame) for frame in running_frames()]
    return []


def is_called_by_integration() -> bool:
    """Whether the trial's method was called by one of feedline's callbacks for a framework."""
    frame = inspect.currentframe()
    while frame is not None and _module_of(frame).startswith("feedline.sweeps."):
        frame = frame.f_back
    return frame is not None and _module_of(frame).startswith("feedline.integrations.")


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


class Frame:
    """One running call. Looking at it runs none of the user's code, and changes no variable."""

    def __init__(self, frame: FrameType) -> None:
        self.id, self.code, self.flow = id(frame), frame.f_code, flow_of(frame.f_code)
        self.index = self.flow.index(frame.f_lasti)
        self.own = {*self.code.co_varnames, *self.code.co_cellvars}
        self.locals, self.globals = dict(frame.f_locals), frame.f_globals
        self._builtins = frame.f_builtins
        self.is_generator = bool(self.code.co_flags & inspect.CO_GENERATOR)
        self.loops = [loop for loop in self.flow.loops if self.index in loop]
        *self.pending, self.running = self.flow.stacks[self.index + 1]
        """The values that wait on its stack, and the one that is being computed."""

    def line(self, index: int | None = None) -> str:
        number = self.flow.lines[self.index if index is None else index]
        return f"{Path(self.code.co_filename).name}:{number}"

    def variable(self, name: str) -> Any:
        if name in self.own or name in self.code.co_freevars:
            return self.locals.get(name, UNKNOWN)
        return self.globals.get(name, self._builtins.get(name, UNKNOWN))

    def assignments(self, loop: Loop) -> list[Assignment]:
        return [assignment for assignment in self.flow.assignments if assignment.index in loop]

    def targets(self, loop: Iteration) -> list[str]:
        """Return the variables that a `for` assigns."""
        is_target = ("STORE_", "UNPACK_")
        after = range(loop.head + 1, len(self.flow.steps))
        end = next(i for i in after if not self.flow.steps[i].opname.startswith(is_target))
        return [
            assignment.name
            for assignment in self.flow.assignments
            if loop.head < assignment.index < end
        ]

    def definition(self, name: str, before: int) -> Assignment | None:
        """Return the last assignment to a variable above an instruction."""
        found = (s for s in self.flow.assignments if s.name == name and s.index < before)
        return max(found, key=lambda assignment: assignment.index, default=None)

    @cached_property
    def timers(self) -> set[str]:
        """The variables that are computed from nothing but clocks, such as a sum of durations."""

        def inputs(node: ast.expr) -> Iterator[Any]:
            match node:
                case ast.Call(function, []) if any(self.value(function) == c for c in CLOCKS):
                    yield CLOCKS
                case ast.Name(name):
                    yield name
                case ast.BinOp(left, _, right):
                    yield from (*inputs(left), *inputs(right))
                case _ if not isinstance(node, ast.Constant):
                    yield UNKNOWN

        sources: dict[str, set[Any]] = {}
        for assignment in self.flow.assignments:
            sources.setdefault(assignment.name, set()).update(inputs(assignment.value))
        found: set[Any] = {CLOCKS}
        while more := {
            name
            for name, used in sources.items()
            if name not in found and used & found and used <= found | {name}
        }:
            found |= more
        return found - {CLOCKS}

    def value(self, node: ast.expr) -> Any:
        """Return the present value of a variable, or of its attribute or item."""
        return self._evaluate(node, None)

    def resumed_value(self, node: ast.expr, index: int) -> Any:
        """Return what a call that resumed from here would compute at an earlier instruction."""
        return self._evaluate(node, index)

    def _evaluate(self, node: ast.expr, index: int | None) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                value = self.variable(name)
                if index is None or not isinstance(value, int | float) or name not in self.own:
                    return value
                if (assignment := self.definition(name, index)) is None:
                    return UNKNOWN  # The caller may have computed it from the trial's position.
                if any(assignment.index == loop.head + 1 for loop in self.loops):
                    return value
                return self._evaluate(assignment.value, assignment.index)
            case ast.Attribute(owner, name):
                return _attribute(self._evaluate(owner, index), name)
            case ast.Subscript(owner, key):
                items = self._evaluate(owner, index)
                with suppress(LookupError, TypeError):
                    if type(items) in (dict, list, tuple):
                        return items[self._evaluate(key, index)]
            case ast.BinOp(left, op, right):
                operands = [self._evaluate(side, index) for side in (left, right)]
                with suppress(ArithmeticError):
                    if all(isinstance(each, int | float) for each in operands):
                        return _OPERATORS[type(op)](*operands)
            case ast.Call(function, arguments):
                called, values = self.value(function), [self._evaluate(a, index) for a in arguments]
                is_lookup = getattr(called, "__qualname__", None) == "dict.get"
                is_pure = is_lookup or any(called is f for f in (int, float, min, max, len))
                with suppress(TypeError, ValueError):
                    if is_pure and all(isinstance(v, int | float | str | Loader) for v in values):
                        return called(*values)
        return UNKNOWN

    def is_builtin(self, node: ast.expr) -> bool:
        """Whether a callable is written in C, so that no frame shows what it holds."""
        called = self.value(node)
        return isinstance(called, BuiltinFunctionType | type) and not inspect.isfunction(
            getattr(called, "__init__", None)
        )

    def source(self, node: ast.expr, loader: Loader | None) -> CountingLoop | TakesBatches | None:
        """Say what a loop over this expression does, or return None if that is unknown."""
        match node:
            case ast.Constant(items) if _are_distinct(items):
                return CountingLoop(ast.Subscript(node, ast.Constant(0)), ast.Set([]))
            case ast.BoolOp(_, [first, second]):
                one, other = self.source(first, loader), self.source(second, loader)
                if not (isinstance(one, TakesBatches) and isinstance(other, TakesBatches)):
                    return None
                # A plain loop can resume anywhere, so the other branch decides.
                return other if one.is_plain else one if other.is_plain or one == other else None
            case ast.Call(function, arguments):
                return self._source_of_call(function, arguments, loader)
        value = self.value(node)
        if is_bar(type(value)):
            value = getattr(value, "iterable", None)
        if isinstance(value, range):
            assignment = (
                self.definition(node.id, self.index) if isinstance(node, ast.Name) else None
            )
            if assignment is not None and isinstance(assignment.value, ast.Call):
                return self.source(assignment.value, loader)
            return CountingLoop(ast.Set([]), ast.Constant(value.step))
        if loader is not None and value is loader:
            return TakesBatches(is_plain=True, is_pass=True)
        if is_feeding(value, loader):  # A comprehension gets its iterator as ".0".
            return TakesBatches(is_plain=True, is_pass=names_in(node) == {".0"})
        return None

    def _source_of_call(
        self, function: ast.expr, arguments: list[ast.expr], loader: Loader | None
    ) -> CountingLoop | TakesBatches | None:
        called, zero, one = self.value(function), ast.Constant(0), ast.Constant(1)
        if called is itertools.count:
            return CountingLoop([*arguments, zero][0], [*arguments[1:], one][0])
        if inspect.isgeneratorfunction(called) and not is_bar(called):
            return TakesBatches(is_plain=True, is_pass=False)  # Its own frame shows the rest.
        if not arguments:
            return None
        if called is range or (is_bar(called) and called.__name__.endswith("range")):
            start, *limits = arguments if len(arguments) > 1 else [zero, *arguments]
            within = {ast.dump(each) for limit in limits for each in ast.walk(limit)}
            if not isinstance(start, ast.Constant) and ast.dump(start) in within:
                return None  # Its end moves with its start.
            return CountingLoop(start, [*limits, one][1] if limits else one, tuple(limits))
        if called is iter or is_bar(called):
            return self.source(arguments[0], loader)
        inner: CountingLoop | TakesBatches | None
        if called is zip:
            sources = [self.source(argument, loader) for argument in arguments]
            others = [a for a, s in zip(arguments, sources, strict=True) if s is None]
            first = next((s for s in sources if not isinstance(s, CountingLoop)), None)
            inner = first if all(isinstance(self.value(a), Loader) for a in others) else None
        elif called is enumerate or called is itertools.islice or isinstance(function, ast.Set):
            inner = self.source(arguments[0], loader)  # The last of these is a comprehension.
        else:
            return None
        return (
            TakesBatches(is_plain=False, is_pass=inner.is_pass)
            if isinstance(inner, TakesBatches)
            else None
        )


def is_feeding(value: Any, loader: Loader | None) -> bool:
    """Whether it is the loader's iterator, or a generator that is asking for this batch."""
    if isinstance(value, LoaderIterator):
        return value.loader is loader
    return isinstance(value, GeneratorType) and value.gi_running


def is_trial(value: Any) -> bool:
    """Whether it is an `fl.Trial`, whose module imports this one."""
    return type(value).__module__ == "feedline.sweeps.function.trial"


def _are_distinct(items: Any) -> bool:
    return isinstance(items, tuple) and len(set(items)) == len(items)


def is_bar(kind: Any) -> bool:
    return f"{getattr(kind, '__module__', '')}.".startswith(_BARS)


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN:
        return UNKNOWN
    found = inspect.getattr_static(owner, name, UNKNOWN)
    is_ours = type(owner).__module__.startswith("feedline.")
    if isinstance(found, property | cached_property) and not is_ours:
        return UNKNOWN
    return UNKNOWN if found is UNKNOWN else getattr(owner, name, UNKNOWN)
