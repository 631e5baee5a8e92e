"""What a function's bytecode says of each place in it: its loops, and what is read from there on.

This works without the source, which a worker lacks for a notebook's function. Values on the
interpreter's stack are rebuilt as `ast` expressions. A value that is computed in a way that is not
modelled here becomes an `ast.Set` of its inputs, and one of two branches becomes an `ast.BoolOp`.
"""

import ast
import dis
import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from feedline.common.bytecode import instructions

NOTHING = ast.Constant(None)
"""A slot of the stack that holds no value of the user's."""

_VARIABLES = ("FAST", "DEREF", "GLOBAL", "NAME", "CLOSURE")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_IDLE = ("NOP", "NOT_TAKEN", "RESUME", "PRECALL", "KW_NAMES", "GET_ITER", "MAKE_CELL")
_ONLY_POP = ("POP_", "STORE_", "DELETE_", "JUMP_", "END_", "COPY_FREE_VARS")
_COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")

Stack = tuple[ast.expr, ...]


class Iteration(ast.expr):
    """The iterator of a running `for` or `yield from`, which the instruction `head` advances."""

    _fields = ("iterable",)

    def __init__(self, iterable: ast.expr, head: int) -> None:
        self.iterable, self.head = iterable, head


@dataclass(frozen=True)
class Loop:
    """The instructions from `head` to `end` are repeated. `line` has the `for` or the `while`."""

    head: int
    end: int
    line: int

    def __contains__(self, index: int) -> bool:
        return self.head <= index <= self.end


@dataclass(frozen=True)
class Assignment:
    index: int
    name: str
    value: ast.expr


class Flow:
    """The analysis of one code object. Places in it are indices into `steps`."""

    def __init__(self, code: CodeType) -> None:
        self.steps = instructions(code)
        self._offsets = [step.offset for step in self.steps]
        self.lines = [(step.positions and step.positions.lineno) or 0 for step in self.steps]
        self._constants = code.co_consts
        self._handlers = self._find_handlers(code)
        self.assignments: list[Assignment] = []
        self.stacks = self._find_stacks()
        """The stack before each instruction."""
        self.loops = self._find_loops()
        self.live = self._find_live(with_suppresses="suppress" in code.co_names)
        """The variables that may be read before they are written, from each instruction on."""

    def index(self, offset: int) -> int:
        """Return the instruction that a frame with this `f_lasti` is running."""
        index = bisect_right(self._offsets, offset) - 1
        return index + (self.steps[index].opname == "PRECALL")

    def ordinal(self, index: int) -> tuple[str, int]:
        """Name an instruction in a way that most edits of the function leave alone."""
        name = self.steps[index].opname
        return name, sum(step.opname == name for step in self.steps[:index])

    def is_for(self, index: int) -> bool:
        return self.steps[index].opname == "FOR_ITER"

    def carried_by(self, loop: Loop) -> frozenset[str]:
        """Return the variables whose values a round of the loop may take from the round before."""
        return self.live[loop.head + self.is_for(loop.head)]

    def is_call(self, index: int) -> bool:
        return self.steps[index].opname in _CALLS

    def collects(self, head: int) -> bool:
        """Whether this `for` belongs to a comprehension, whose items so far no variable holds."""
        loop = next((loop for loop in self.loops if loop.head == head), None)
        return loop is not None and self.steps[loop.end - 1].opname in _COLLECTS

    def ends(self, loop: Loop, index: int) -> bool:
        """Whether the call at `index` is the last thing that a round of the loop does."""
        index += 1
        while index in loop and index != loop.head and not 0 < self.lines[index] <= loop.line:
            if (name := self.steps[index].opname) not in (*_JUMPS, *_IDLE, "POP_TOP"):
                return False
            index = self._target(index) if name in _JUMPS else index + 1
        return index in loop

    def header(self, loop: Loop) -> int:
        """Return the first instruction of the loop's statement."""
        index = loop.head
        while index and self.lines[index - 1] >= loop.line:
            index -= 1
        return index

    def _target(self, index: int) -> int:
        return bisect_left(self._offsets, self.steps[index].argval)

    def _successors(self, index: int) -> Iterator[tuple[int, bool]]:
        step = self.steps[index]
        if step.opname not in (*_JUMPS, *_EXITS) and index + 1 < len(self.steps):
            yield index + 1, False
        if step.opcode in dis.hasjrel:
            yield self._target(index), True

    def _find_handlers(self, code: CodeType) -> dict[int, tuple[int, int, int]]:
        """Return each guarded instruction's handler, and the slots that it keeps and pushes."""
        bytecode: Any = dis.Bytecode(code)
        return {
            index: (bisect_left(self._offsets, entry.target), entry.depth, 1 + entry.lasti)
            for entry in bytecode.exception_entries
            for index in range(*(bisect_left(self._offsets, o) for o in (entry.start, entry.end)))
        }

    def _find_loops(self) -> list[Loop]:
        """Return the loops, with each before those inside it."""
        ends = {
            target: index
            for index in range(len(self.steps))
            for target, _ in self._successors(index)
            if target <= index and self.steps[index].opname != "JUMP_BACKWARD_NO_INTERRUPT"
        }
        loops: list[Loop] = []
        for head, end in sorted(ends.items()):
            line = min(filter(None, self.lines[head : end + 1]), default=0)
            # A `continue` goes to the test above a `while`, and its end to the body below it.
            if loops and loops[-1].line == line and head in loops[-1] and not self.is_for(head):
                loops[-1] = Loop(loops[-1].head, max(end, loops[-1].end), line)
            else:
                loops.append(Loop(head, end, line))
        return loops

    def _find_live(self, *, with_suppresses: bool) -> list[frozenset[str]]:
        count = len(self.steps)
        uses = [_uses(step) for step in self.steps]
        following = [[target for target, _ in self._successors(index)] for index in range(count)]
        for index, (handler, _, _) in self._handlers.items():
            if with_suppresses or self.steps[handler + 1].opname != "WITH_EXCEPT_START":
                following[index].append(handler)
        live, before = [frozenset[str]()] * count, None
        while live != before:
            before = list(live)
            for index in reversed(range(count)):
                names = frozenset[str]().union(*(live[target] for target in following[index]))
                for name, is_read in reversed(uses[index]):
                    names = names | {name} if is_read else names - {name}
                live[index] = names
        return live

    def _find_stacks(self) -> dict[int, Stack]:
        stacks: dict[int, Stack] = {0: ()}
        waiting, done = [0], set[int]()
        while waiting:
            done.add(index := heapq.heappop(waiting))
            stack = stacks[index]
            reached = [
                (to, self._after(index, stack, jump)) for to, jump in self._successors(index)
            ]
            if index in self._handlers:
                handler, kept, pushed = self._handlers[index]
                reached.append((handler, stack[:kept] + (NOTHING,) * pushed))
            for target, after in reached:
                if target not in stacks:
                    stacks[target] = after
                    heapq.heappush(waiting, target)
                elif target not in done:
                    stacks[target] = tuple(map(_either, stacks[target], after))
        return stacks

    def _after(self, index: int, stack: Stack, jump: bool) -> Stack:
        step = self.steps[index]
        name, value = step.opname, step.argval
        effect = dis.stack_effect(step.opcode, step.arg, jump=jump)
        if name in _IDLE:
            return stack
        if name == "LOAD_GLOBAL":  # It may push an empty slot for a call, below its value.
            return (*stack, *(NOTHING,) * (effect - 1), ast.Name(value))
        if variables := _variables(step):
            for variable, is_read in variables:
                if not is_read:
                    self.assignments.append(Assignment(index, variable, stack[-1]))
                stack = (*stack, ast.Name(variable)) if is_read else stack[:-1]
            return stack
        if name == "GET_YIELD_FROM_ITER":  # Its SEND follows the value that is sent.
            return (*stack[:-1], Iteration(stack[-1], index + 2))
        if name == "FOR_ITER":
            stack = (*stack[:-1], Iteration(stack[-1], index))
            return stack[:-1] if effect < 0 else stack + (ast.Set([]),) * effect
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return (*stack, ast.Constant(value))
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            return (*stack[:-1], ast.Attribute(stack[-1], value), *(NOTHING,) * effect)
        if name == "COPY":
            return (*stack, stack[-value])
        if name == "SWAP":
            return (*stack[:-value], stack[-1], *stack[1 - value : -1], stack[-value])
        if name in ("BEFORE_WITH", "LOAD_SPECIAL"):
            return (*stack[:-1], NOTHING, ast.Set([]))
        if name == "PUSH_NULL":
            return (*stack, NOTHING)
        if name.startswith(_ONLY_POP):
            return stack[: max(0, len(stack) + effect)]
        if effect > 0:
            kept = stack[:-1] if name.startswith("UNPACK") else stack
            return kept + (ast.Set([]),) * (len(stack) + effect - len(kept))
        popped = 1 - effect + (value if self.steps[index - 1].opname == "PRECALL" else 0)
        inputs = list(stack[-popped:])
        result = self._call(index, inputs) if name in _CALLS else _result(step, inputs)
        return (*stack[:-popped], result) if stack else stack

    def _call(self, index: int, inputs: list[ast.expr]) -> ast.Call:
        names: Any = ()
        if self.steps[index].opname == "CALL_KW" and isinstance(last := inputs.pop(), ast.Constant):
            names = last.value
        before = self.steps[index - 1 - (self.steps[index - 1].opname == "PRECALL")]
        if before.opname == "KW_NAMES" and before.arg is not None:
            names = self._constants[before.arg]
        function, *values = [*(e for e in inputs[:2] if e is not NOTHING), *inputs[2:]] or inputs
        count = len(values) - len(names)
        return ast.Call(function, values[:count], list(map(ast.keyword, names, values[count:])))


flow_of = lru_cache(maxsize=256)(Flow)


def names_in(*nodes: ast.expr) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _result(step: dis.Instruction, inputs: list[ast.expr]) -> ast.expr:
    if step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]"):
        return ast.Subscript(inputs[0], inputs[1])
    operators = {"+": ast.Add(), "-": ast.Sub(), "*": ast.Mult(), "//": ast.FloorDiv()}
    if step.opname == "BINARY_OP" and (operator := operators.get(step.argrepr.rstrip("="))):
        return ast.BinOp(inputs[0], operator, inputs[1])
    return ast.Set(inputs)


def _either(first: ast.expr, second: ast.expr) -> ast.expr:
    both_iterate = isinstance(first, Iteration) and isinstance(second, Iteration)
    return first if first is second or both_iterate else ast.BoolOp(ast.Or(), [first, second])


def _variables(step: dis.Instruction) -> list[tuple[str, bool]]:
    """Return the variables that an instruction names, in order, and whether it reads each."""
    words = step.opname.split("_")
    if words[0] not in ("LOAD", "STORE") or words[1] not in _VARIABLES:
        return []
    names = step.argval if isinstance(step.argval, tuple) else [step.argval]
    return list(zip(names, (w == "LOAD" for w in words if w in ("LOAD", "STORE")), strict=True))


def _uses(step: dis.Instruction) -> list[tuple[str, bool]]:
    """As `_variables`, with the globals of a function or comprehension that is being defined."""
    if isinstance(code := step.argval, CodeType):
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        inner = (use for each in instructions(code) for use in _uses(each))
        return [(name, True) for name, is_read in inner if is_read and name not in own]
    # An inlined comprehension only sets its variable aside.
    return [] if step.opname == "LOAD_FAST_AND_CLEAR" else _variables(step)
