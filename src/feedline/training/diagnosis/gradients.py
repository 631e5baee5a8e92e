"""Parameters that training would never change."""

from collections.abc import Iterable

from torch import Tensor, nn

from feedline.training.diagnosis.faults import Fault, listing
from feedline.training.diagnosis.lines import Line, at, current_line


class Gradients:
    """Notes which parameters have had a gradient in any backward pass, be it one of zeros."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._passes = 0
        self._reached: set[int] = set()
        self._ran: set[int] = set()
        self._strays: dict[tuple[str, Line | None], list[Tensor]] = {}

    def note_call(self, module: nn.Module) -> None:
        self._ran.add(id(module))

    def note_stray(self, module: nn.Module) -> None:
        """Note a call, from the model's `forward`, of a module that is none of its children."""
        trainable: list[Tensor] = [p for p in module.parameters(recurse=False) if p.requires_grad]
        if trainable and not {*map(id, trainable)} <= {*map(id, self._model.parameters())}:
            self._strays[type(module).__name__, current_line()] = trainable

    def note_backward(self) -> None:
        self._passes += 1
        self._reached.update(id(p) for p in self._model.parameters() if p.grad is not None)

    def fault(self) -> Fault | None:
        for (kind, line), parameters in self._strays.items():
            if any(p.is_leaf and p.grad is not None for p in parameters):
                return Fault(
                    f"The {kind} that is called{at(line)} is no part of the model, so its "
                    "parameters are never trained, moved or saved.",
                    "Build it in __init__, and keep it in an attribute or an nn.ModuleList.",
                )
        idle = [
            name
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad and id(parameter) not in self._reached
        ]
        if not self._passes or not idle:
            return None
        unused = self._never_called(idle)
        if unused:
            fix = f"forward never calls {listing(unused)}. Call it, or remove it from the model."
        else:
            fix = "The loss does not depend on it. Look for .detach(), .item(), argmax, no_grad or "
            fix += "a result that is dropped."
        return Fault(
            f"No gradient reaches {listing(idle)}, so training changes nothing there.",
            f"{fix} If that is meant, freeze it with .requires_grad_(False).",
        )

    def _never_called(self, parameters: Iterable[str]) -> list[str]:
        paths = dict.fromkeys(name.rpartition(".")[0] for name in parameters)
        owners = {path: self._model.get_submodule(path) for path in paths if path}
        return [
            path
            for path, owner in owners.items()
            if id(owner) not in self._ran and type(owner).forward is not nn.Module.forward
        ]
