"""Why a backward pass failed."""

import re

from torch import Tensor

from feedline.training.diagnosis.faults import Call, Fault, shape
from feedline.training.diagnosis.lines import Line, current_line

_CHANGED = re.compile(r"inplace operation: \[\S+ (\[.*?\])\](?:.*? of ([A-Z]\w*))?")


def backward_fault(call: Call, message: str) -> Fault | None:
    if "only for scalar outputs" in message:
        return Fault(
            f"needs a loss of one value, but got {shape(call.tensors[0])}.",
            "Reduce the loss with .mean().",
        )
    if "does not require grad" in message:
        return Fault(
            "got a loss that depends on no trainable parameter.",
            "Look for .detach(), .item(), argmax, torch.tensor(...) or no_grad between the "
            "parameters and the loss.",
        )
    if "second time" in message:
        return Fault(
            "reached a tensor from an earlier step, whose graph has been freed.",
            "Call .detach() on whatever is carried from step to step, such as a hidden state.",
        )
    if changed := _CHANGED.search(message):
        maker = f", the result of {_plain(changed[2])}," if changed[2] else ""
        return Fault(
            f"needs a tensor {changed[1]}{maker} that was changed in place after its use.",
            "Write x = x + y for x += y, and leave out inplace=True.",
        )
    return None


class Overwrites:
    """Where tensors were changed in place. Autograd names one by its shape and its maker only."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], Line | None] = {}

    def note(self, call: Call, tensor: Tensor) -> None:
        """Note `call`, which is about to run on `tensor`."""
        if call.is_in_place and tensor.grad_fn is not None:
            self._lines[shape(tensor), _plain(tensor.grad_fn.name())] = current_line()

    def line_behind(self, error: Exception) -> Line | None:
        changed = _CHANGED.search(str(error))
        return self._lines.get((changed[1], _plain(changed[2] or ""))) if changed else None


def _plain(node: str) -> str:
    return node.partition("Backward")[0]
