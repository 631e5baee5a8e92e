"""The diagnosis for a training loop that the user owns."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from feedline.diagnosis.faults import SilentMistake
from feedline.diagnosis.report import module_calls, report
from feedline.diagnosis.tracer import Tracer
from feedline.errors import ArgumentError, FeedlineError, ModelError


@contextmanager
def explain(model: nn.Module) -> Iterator[None]:
    """Turn a failure of `model`, its loss or its backward pass into a ModelError that explains it.

    The original error is its `__cause__`. Mistakes that torch lets pass raise too: an output that
    broadcasts against its target, a softmax before a cross-entropy, a loss that is not finite.
    Parameters that no backward pass in the block has reached get a warning at its end, since a
    later step may yet reach them. Errors that have nothing to do with tensors pass unchanged.

    Each operation is slower inside it, and compiled models run uncompiled. It sees the calling
    thread only, and changes nothing in the model.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(16, 1))
    >>> with explain(model):  # doctest: +ELLIPSIS
    ...     model(torch.zeros(5, 4))
    Traceback (most recent call last):
    feedline.errors.ModelError: ... layer 1 (Linear) expects 16 features, but got 8 in [5, 8].
    ...
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"explain needs an instance of torch.nn.Module, but got {model!r:.60}. "
            "Write `with feedline.explain(model):` around the code that calls the model."
        )
    tracer = Tracer(model)
    try:
        with uncompiled(), tracer.running():
            yield
    except SilentMistake as error:
        raise ModelError(str(report(error, tracer))) from None
    except (FeedlineError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not module_calls(error) and not tracer.failed_call(error):
            raise
        raise ModelError(str(report(error, tracer))) from error
    if fault := tracer.gradients.fault():
        warnings.warn(str(fault), stacklevel=3)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code as written. Only a program that has loaded the compiler can have any."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* when there are global hooks on modules")
        yield
