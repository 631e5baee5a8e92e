"""Tracing a model's run: its layers, its tensor operations, and what becomes of its output."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from feedline.diagnosis import losses
from feedline.diagnosis.faults import Call, Fault, SilentMistake, sketch, tensors_in
from feedline.diagnosis.finiteness import Finiteness
from feedline.diagnosis.gradients import Gradients
from feedline.diagnosis.layers import is_layer, lookup_fault
from feedline.diagnosis.lines import SourceLine, current_line
from feedline.diagnosis.operations import Overwrites

_STEPS_KEPT = 12


class TraceEntry(NamedTuple):
    """An entry is a layer with its path, or an operation that changed a shape, with its line."""

    what: str
    where: str | SourceLine | None
    inputs: str
    output: str
    operation: str | None = None
    """The operation's `Call.name`."""


class Origin(NamedTuple):
    """Says what a tensor was computed from."""

    output: bool = False
    labels: frozenset[str] = frozenset()
    whole: bool = False
    """Whether it is the model's output itself."""


class Tracer(TorchFunctionMode):
    """Sees this thread's calls while `running`, and raises SilentMistake from a mistaken one.

    Its hooks are torch's global ones, so the model is not touched and can be copied or saved.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.steps: deque[TraceEntry] = deque(maxlen=_STEPS_KEPT)
        """The latest steps since the model was last called."""
        self.step_count = 0
        self.line: SourceLine | None = None
        """The line at which the model computed its latest tensor."""
        self.finiteness = Finiteness(model)
        self.gradients = Gradients(model)
        self.overwrites = Overwrites()
        self._paths = paths_in(model)
        self._stack: list[tuple[nn.Module, str]] = []
        self._origins: Any = WeakIdKeyDictionary()
        self._thread = threading.get_ident()
        self._paused = False
        self._failure: tuple[Exception, Call] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            self,
        ):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let tensor operations pass unchecked. Calls of modules are still recorded."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def mark_label(self, name: str, tensor: Tensor) -> None:
        """Let messages name the label whose values, or whose mask, `tensor` holds."""
        self._origins[tensor] = Origin(labels=frozenset([name]))

    def failed_call(self, error: Exception) -> Call | None:
        """Return the operation that raised `error`, if it was the latest to raise."""
        return self._failure[1] if self._failure and self._failure[0] is error else None

    def subject(self, call: Call) -> str:
        """Return the call's title, with the label that it is about."""
        labels = () if call.name == "backward" else self._origin(call.tensors).labels
        return f"For the label {min(labels)!r}, {call.title}" if len(labels) == 1 else call.title

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() != self._thread:
            return
        if module is self.model:
            self.steps.clear()
            self.step_count = 0
        elif id(module) not in self._paths and self._in_model():
            self.gradients.note_stray(module)
        self.gradients.note_call(module)
        self._stack.append((module, _sketch_all(args) if is_layer(module) else ""))

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if threading.get_ident() != self._thread or not self._stack:
            return
        _, inputs = self._stack.pop()
        is_own = id(module) in self._paths
        if output is None or not (is_own or self._in_model()):
            return
        if is_layer(module) and not self._in_layer():
            path = self._paths.get(id(module))
            self._record(TraceEntry(type(module).__name__, path, inputs, sketch(output)))
        if not self._in_model():
            for tensor in tensors_in(output):
                self._origins[tensor] = self._origin([tensor])._replace(output=True, whole=True)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if (name := call.name) == "get" or self._paused:  # "get" reads an attribute, as the shape.
            return func(*args, **call.kwargs)
        tensors = call.tensors
        if fault := self._fault_ahead(call, tensors):
            raise SilentMistake(fault)
        if tensors:
            self.overwrites.note(call, tensors[0])
        try:
            result = func(*args, **call.kwargs)
        except Exception as error:
            self._failure = error, call
            raise
        if name == "backward":
            self.gradients.note_backward()
        elif tensors and not name.endswith(("empty", "empty_like")):
            self._follow(call, tensors, result)
        return result

    def _fault_ahead(self, call: Call, tensors: list[Tensor]) -> Fault | None:
        if call.name == "backward":
            return self.finiteness.fault(tensors[0])
        if len(tensors) < 2 or any(tensor.is_nested for tensor in tensors):
            return None
        fault = None
        # An index out of range on a GPU ends the process's use of it, and leaves nothing to read.
        if call.name == "embedding" and not tensors[0].is_cpu:
            fault = lookup_fault(len(tensors[1]), tensors[0])
        elif call.name in losses.CLASS_LOSSES and not tensors[0].is_cpu:
            fault = losses.class_range_fault(call)
        if call.name in losses.LOSSES:
            fault = fault or losses.silent_loss_fault(call)
        fault = fault or self._broadcast_fault(call, *tensors[:2])
        return fault and fault.about(self.subject(call))

    def _broadcast_fault(self, call: Call, output: Tensor, other: Tensor) -> Fault | None:
        if call.name not in losses.LOSSES:
            if self._in_model():
                return None
            first, second = self._origin([output]), self._origin([other])
            # Outputs that meet each other, or labels that do, are compared in pairs on purpose.
            if first == second or not (first.output or second.output):
                return None
            if not first.output or (first.labels and second.output):
                output, other = other, output
        is_whole = self._origins.get(output, Origin()).whole
        return losses.broadcast_fault(call, output, other, is_whole)

    def _follow(self, call: Call, tensors: list[Tensor], result: Any) -> None:
        borrows_form = call.name == "to" or call.name.endswith("_as")
        origin, in_model = self._origin(tensors[:1] if borrows_form else tensors), self._in_model()
        for tensor in tensors_in(result):
            if origin != Origin():
                self._origins[tensor] = origin
            if in_model or tensor.grad_fn is not None:
                self.finiteness.follow(call, tensor)
                losses.note_squashing(call, tensor)
        if not in_model or not isinstance(result, Tensor):
            return
        self.line = current_line()
        if self._in_layer():
            return
        if result.is_nested or tensors[0].is_nested or result.shape != tensors[0].shape:
            shapes = _sketch_all(tensors), sketch(result)
            self._record(TraceEntry(call.title, self.line, *shapes, call.name))

    def _origin(self, tensors: list[Tensor]) -> Origin:
        known = [self._origins[tensor] for tensor in tensors if tensor in self._origins]
        labels = frozenset(label for origin in known for label in origin.labels)
        return Origin(any(origin.output for origin in known), labels)

    def _record(self, step: TraceEntry) -> None:
        self.steps.append(step)
        self.step_count += 1

    def _in_model(self) -> bool:
        return any(id(module) in self._paths for module, _ in self._stack)

    def _in_layer(self) -> bool:
        return any(is_layer(module) for module, _ in self._stack)


def paths_in(model: nn.Module) -> dict[int, str]:
    """Return the path of each of the model's modules, by id. The model's own is empty."""
    return {id(module): path for path, module in model.named_modules()}


def _sketch_all(values: Any) -> str:
    return sketch(tuple(values))[1:-1]
