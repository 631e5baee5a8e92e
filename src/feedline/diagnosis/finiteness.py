"""Where a value that is NaN or infinite began."""

import math
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from feedline.diagnosis.faults import Call, Fault, has_values, shape
from feedline.diagnosis.lines import at, current_line

_FIXES = {
    ("log", "log2", "log10", "log1p"): "Keep its input above 0, or use log_softmax or logsigmoid.",
    ("sqrt", "rsqrt", "pow"): "Keep its input above 0, as with .clamp(min=1e-8).",
    ("div", "reciprocal"): "Keep the divisor away from 0, as with .clamp(min=1e-8).",
    ("exp",): "Bound its input with .clamp, or use softmax, softplus or logsumexp.",
    ("softmax", "log_softmax"): "Leave at least one entry of each row unmasked.",
    ("mean", "std", "var"): "It has too few values. Divide a sum by a count clamped to 1.",
}


class Finiteness:
    """Follows such values from call to call. They may be harmless, as -inf is before a softmax."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._causes: Any = WeakIdKeyDictionary()

    def follow(self, call: Call, result: Tensor) -> None:
        if not (state := state_of(result)):
            self._causes.pop(result, None)
            return
        spoiled = [
            x for x in call.tensors if x in self._causes or (x is not result and state_of(x))
        ]
        spoiled.sort(key=lambda x: state_of(x) != "NaN")
        step = f"{call.title}{at(current_line())}"
        fix = next((fix for names, fix in _FIXES.items() if call.name in names), "")
        if not spoiled:
            cause = Fault(f"It began with {step}, which made {state} values of finite ones.", fix)
        else:
            cause = self._causes.get(spoiled[0]) or self._given(spoiled[0], step)
            if state != state_of(spoiled[0]):
                cause = Fault(f"{cause.problem} Then {step} made them NaN.", cause.fix or fix)
        self._causes[result] = cause

    def fault(self, loss: Tensor, subject: str = "The loss") -> Fault | None:
        if not (state := state_of(loss)):
            return None
        cause = self._causes.get(loss, Fault(""))
        return Fault(f"{subject} is {state}. {cause.problem}".strip(), cause.fix)

    def _given(self, tensor: Tensor, step: str) -> Fault:
        state = state_of(tensor)
        for name, parameter in self._model.named_parameters():
            if parameter is tensor:
                return Fault(
                    f"The parameter {name} already held {state} values.",
                    "Check how it is initialised. If it has been trained, lower the learning rate "
                    "or clip the gradients.",
                )
        return Fault(
            f"A tensor {shape(tensor)} already held {state} values when it reached {step}.",
            "Look for missing or infinite values in the data, and fill or drop them.",
        )


def state_of(tensor: Tensor) -> str | None:
    """Return 'NaN' or 'infinite' if any value is, and None if all are finite or unreadable."""
    if not tensor.is_floating_point() or tensor.element_size() < 2 or not has_values(tensor):
        return None
    values = tensor.detach()
    # A sum is the quickest test, but may itself overflow.
    if math.isfinite(values.sum()) or values.isfinite().all():
        return None
    return "NaN" if values.isnan().any() else "infinite"
