"""What a rule of the diagnosis is given, what it finds, and the notation that all of them use."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from feedline.diagnosis.lines import SourceLine
from feedline.errors import ModelError

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "eq": "=="}
_ALIASES = {
    "rsub": "sub",
    "subtract": "sub",
    "multiply": "mul",
    "rdiv": "div",
    "truediv": "div",
    "rmatmul": "matmul",
    "concat": "cat",
    "concatenate": "cat",
    "getitem": "indexing",
    "setitem": "indexing",
}
_TRANSPOSING = (Tensor.T, Tensor.mT)


@dataclass(frozen=True)
class Fault:
    problem: str
    """The problem is whole sentences. A rule about one call leaves out its subject, that call."""
    fix: str = ""
    argument: str | None = None
    """The argument of the layer's constructor that the fix changes, if it changes one."""

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}".strip()

    def about(self, subject: str) -> "Fault":
        return replace(self, problem=f"{subject} {self.problem}")


class SilentMistake(ModelError):
    """torch would have let this fault pass. Without a `line`, its traceback tells where."""

    def __init__(self, fault: Fault, line: SourceLine | None = None) -> None:
        super().__init__(str(fault))
        self.fault, self.line = fault, line


@dataclass(frozen=True)
class Call:
    """A call of a module or of one of torch's functions."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The name is the same for all spellings, such as `a -= b` and `torch.sub(a, b)`."""
        name = getattr(self.target, "__name__", "").strip("_")
        if name == "get" and getattr(self.target, "__self__", None) in _TRANSPOSING:
            return "transpose"
        return _ALIASES.get(name, name)

    @property
    def title(self) -> str:
        """The title spells the operation as the user may have written it."""
        spelled = getattr(self.target, "__name__", "")
        for prefix, module in [("torch", torch), ("F", torch.nn.functional)]:
            if vars(module).get(spelled) is self.target:
                return f"{prefix}.{spelled}"
        return f"'{_OPERATORS[self.name]}'" if self.name in _OPERATORS else self.name

    @property
    def is_in_place(self) -> bool:
        spelled = getattr(self.target, "__name__", "")
        if spelled.startswith("__"):
            return spelled == "__setitem__"  # `x += y` arrives as `add_`.
        return spelled.endswith("_") or bool(self.kwargs.get("inplace"))

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in([self.args, self.kwargs]))

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def has_values(tensor: Tensor) -> bool:
    """Return whether the values can be read, unlike on the meta device or inside `torch.vmap`."""
    try:
        return bool(tensor.data_ptr()) and not tensor.is_nested
    except RuntimeError:
        return False


def shape(tensor: Tensor) -> str:
    return "[nested]" if tensor.is_nested else str(list(tensor.shape))


def dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def sketch(value: object) -> str:
    """Describe the shapes in a value, with the dtype where it is not float32.

    >>> sketch((torch.zeros(2, 3), {"ids": torch.arange(2)}, None))
    '([2, 3], {ids: [2] int64}, None)'
    """
    if isinstance(value, Tensor):
        if torch.nn.parameter.is_lazy(value):
            return "[lazy]"
        return shape(value) if value.dtype == torch.float32 else f"{shape(value)} {dtype(value)}"
    if isinstance(value, dict):
        return f"{{{listing(f'{key}: {sketch(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"({listing(map(sketch, value))})"
    return repr(value) if isinstance(value, int | float | None) else type(value).__name__


def listing(items: Iterable[str], most: int = 6) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"
