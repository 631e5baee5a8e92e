"""From an error, and what was seen before it, to the message that the user reads."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from feedline.diagnosis.faults import (
    Call,
    Fault,
    SilentMistake,
    listing,
    sketch,
    tensors_in,
)
from feedline.diagnosis.layers import is_layer, layer_fault
from feedline.diagnosis.lines import SourceLine, line_of, located
from feedline.diagnosis.losses import LOSSES, failed_loss_fault
from feedline.diagnosis.operands import operand_fault
from feedline.diagnosis.operations import operation_fault
from feedline.diagnosis.tracer import TraceEntry, Tracer, paths_in

_LONGEST_QUOTE = 400


@dataclass(frozen=True)
class Report:
    fault: Fault
    line: SourceLine | None = None
    steps: tuple[TraceEntry, ...] = ()
    omitted: int = 0
    """The number of steps that came before `steps`."""
    culprit: Call | None = None
    """The layer or operation that failed, or else the module around it."""
    given: str = ""
    """The inputs from which the first step started."""

    @property
    def headline(self) -> str:
        return located(self.fault.problem, self.line)

    def paragraph(self) -> str:
        return f"{self.headline} {self.fault.fix}".strip()

    def __str__(self) -> str:
        lines = [self.headline]
        if self.line and self.line.text:
            lines.append(f"    {self.line.text}")
        if self.steps:
            lines += [f"Shapes so far{', ' if self.given else ''}{self.given}:", *self._table()]
        if self.fault.fix:
            lines.append(f"Likely fix: {self.fault.fix}")
        return "\n".join(lines)

    def _table(self) -> Iterator[str]:
        if self.omitted:
            yield f"    ({self.omitted} earlier steps)"
        locations = [str(step.where or "") for step in self.steps]
        first, second = max(map(len, locations)), max(len(step.what) for step in self.steps)
        for location, step in zip(locations, self.steps, strict=True):
            yield f"    {location:{first}}  {step.what:{second}}  {step.inputs} -> {step.output}"


def report(error: Exception, tracer: Tracer | None = None, subject: str = "The code") -> Report:
    """Explain `error`. Without a tracer, the traceback shows layers but no operations."""
    calls = module_calls(error)
    model = tracer.model if tracer else calls[0].target if calls else nn.Module()
    is_wrapped = not tracer and isinstance(model, nn.parallel.DistributedDataParallel)
    paths = paths_in(model.get_submodule("module") if is_wrapped else model)
    module = calls[-1] if calls else None
    layer = module if module and is_layer(module.target) else None
    operation = tracer.failed_call(error) if tracer else None
    culprit = layer or operation or module

    line = (tracer and tracer.overwrites.line_behind(error)) or line_of(error)
    if isinstance(error, SilentMistake):
        fault, line = error.fault, error.line or line
    else:
        if tracer and operation and (not layer or operation.name in LOSSES):
            subject = tracer.subject(operation)
            subject += f" in {_title(module.target, paths)}" if module and not layer else ""
        elif module:
            subject = _title(module.target, paths)
        fault = _fault(error, layer, operation, culprit).about(subject)

    if tracer is None:
        return Report(fault, line, culprit=culprit)
    steps = list(tracer.steps)
    if layer and id(layer.target) in paths:
        got = listing(map(sketch, [*layer.args, *tensors_in(layer.kwargs)]))
        steps.append(TraceEntry(type(layer.target).__name__, paths[id(layer.target)], got, "fails"))
    elif operation and module and not layer:
        got = listing(map(sketch, operation.tensors))
        steps.append(TraceEntry(operation.title, line, got, "fails"))
    return Report(fault, line, tuple(steps), tracer.step_count - len(tracer.steps), culprit)


def module_calls(error: BaseException) -> list[Call]:
    """Return the modules that were running when `error` was raised, outermost first."""
    return [
        Call(frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"])
        for frame, _ in traceback.walk_tb(error.__traceback__)
        # Unlike `forward`, this private frame still holds the arguments as they were passed.
        if frame.f_code.co_qualname == "Module._call_impl"
        and {"self", "args", "kwargs"} <= set(frame.f_locals)
    ]


def quote(error: BaseException) -> str:
    """Return the error's type and message, as one line of bounded length."""
    text = " ".join(str(error).split())
    text = text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _fault(
    error: Exception, layer: Call | None, operation: Call | None, culprit: Call | None
) -> Fault:
    """Return the first fault that a rule finds, or else the error in torch's own words."""
    rules: list[Callable[[], Any]] = [
        lambda: layer and layer_fault(layer),
        lambda: operation and operation.name in LOSSES and failed_loss_fault(operation),
        lambda: operation and not layer and operation_fault(operation, error),
        lambda: layer and operand_fault(layer, error),
        lambda: operation and operand_fault(operation, error),
        lambda: operation and operation_fault(operation, error),
    ]
    for rule in rules:
        # Rules read the arguments of a call that failed, so those may be anything at all.
        with suppress(Exception):
            if isinstance(fault := rule(), Fault):
                return fault
    got = f" on {listing(map(sketch, culprit.tensors))}" if culprit and culprit.tensors else ""
    return Fault(f"failed{got} with {quote(error).rstrip('.')}.")


def _title(module: nn.Module, paths: dict[int, str]) -> str:
    kind = type(module).__name__
    if path := paths.get(id(module)):
        return f"layer {path} ({kind})" if path[0].isdigit() else f"{path} ({kind})"
    return kind if is_layer(module) else f"{kind}.forward"
