"""Why the user's function raised, with the shapes that `fl.explain` gives where it can."""

import inspect
import traceback
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from feedline.diagnosis.context import uncompiled
from feedline.diagnosis.faults import Call
from feedline.diagnosis.lines import line_of, located
from feedline.diagnosis.report import Report, module_calls, quote, report
from feedline.diagnosis.tracer import Tracer
from feedline.errors import FeedlineError
from feedline.sweeps.engines.health import is_out_of_memory


def reason_for(error: Exception, device: torch.device) -> str:
    line = line_of(error)
    if isinstance(error, FeedlineError):
        return located(str(error), line)
    if is_out_of_memory(error):
        advice = "Use a smaller batch or model, or fewer jobs."
        return located(f"Memory ran out on {device}. {advice} {quote(error)}", line)
    # A traceback does not show an operation's arguments. The same call under a tracer does.
    is_users = line is not None and "raise " in line.text
    if type(error) in (RuntimeError, IndexError, ValueError) and not is_users:
        with suppress(Exception):  # The call's arguments may be anything at all.
            if (call := _failed_call(error)) and (found := _traced(call)) and found.fault.fix:
                return str(replace(found, line=line))
    return report(error, subject="The trial").paragraph()


def _failed_call(error: Exception) -> Call | None:
    """Return the outermost module that was running, or else a function such as a loss."""
    for call in module_calls(error):
        # A second call of this wrapper would wait for the other ranks.
        if not isinstance(call.target, nn.parallel.DistributedDataParallel):
            return call
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(nn.functional):
            arguments = tuple(frame.f_locals[name] for name in inspect.getargs(frame.f_code).args)
            return Call(getattr(nn.functional, frame.f_code.co_name), arguments, {})
    return None


def _traced(call: Call) -> Report | None:
    tracer = Tracer(call.target if isinstance(call.target, nn.Module) else nn.Module())
    try:
        with uncompiled(), tracer.running():
            call.target(*call.args, **call.kwargs)
    except Exception as error:
        return report(error, tracer)
    return None
