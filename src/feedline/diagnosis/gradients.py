"""Parameters that training would never change."""

from collections.abc import Iterator

from torch import Tensor, nn

from feedline.diagnosis.faults import Fault, listing
from feedline.diagnosis.layers import is_layer
from feedline.diagnosis.lines import SourceLine, at, current_line

_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
_IF_MEANT = "If that is meant, freeze it with .requires_grad_(False)."


class Gradients:
    """Notes which parameters have had a gradient in any backward pass, be it one of zeros."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._passes = 0
        self._reached: set[int] = set()
        self._ran: set[int] = set()
        self._strays: dict[tuple[str, SourceLine | None], list[Tensor]] = {}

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

    def idle(self) -> list[str]:
        """Return the trainable parameters that no pass has reached so far."""
        return [
            name
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad and id(parameter) not in self._reached
        ]

    def fault(self) -> Fault | None:
        if stray := self._stray_fault():
            return stray
        if not self._passes or not (idle := self.idle()):
            return None
        unused = self._unused()
        if patterns := [path for path in unused if self._is_pattern(path)]:
            fix = f"{patterns[0]} is only the pattern of a stack's layers, which are copies of it. "
            fix += "Keep it in a local variable."
        elif unused:
            fix = f"forward never calls {listing(unused)}. Call it, or remove it. {_IF_MEANT}"
        else:
            fix = "Look for .detach(), .item(), argmax, no_grad or a dropped result on the way to "
            fix += f"the loss. {_IF_MEANT}"
        return Fault(f"No gradient reaches {listing(idle, 4)}, so nothing is learned there.", fix)

    def may_be_harmless(self) -> bool:
        """Return whether all that is idle is a stack's pattern, or a branch that no row took."""
        spare = [p for p in self._unused() if self._is_pattern(p) or self._is_alternative(p)]
        prefixes = tuple(f"{path}." for path in spare)
        return not self._stray_fault() and all(name.startswith(prefixes) for name in self.idle())

    def _stray_fault(self) -> Fault | None:
        for (kind, line), parameters in self._strays.items():
            if any(p.is_leaf and p.grad is not None for p in parameters):
                return Fault(
                    f"The {kind} that is called{at(line)} is no part of the model, so its "
                    "parameters are never trained, moved or saved.",
                    "Build it in __init__, and keep it in an attribute or an nn.ModuleList.",
                )
        return None

    def _unused(self) -> list[str]:
        """Return the outermost modules that hold idle parameters and were never called."""
        idle = self.idle()
        uncalled = self._uncalled(self._model, "")
        return [path for path in uncalled if any(name.startswith(f"{path}.") for name in idle)]

    def _uncalled(self, parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            is_callable = getattr(type(child), "forward", None) is not nn.Module.forward
            if is_callable and not any(id(module) in self._ran for module in child.modules()):
                yield prefix + name
            elif not is_layer(child):  # Attention uses its children's weights without a call.
                yield from self._uncalled(child, f"{prefix}{name}.")

    def _is_pattern(self, path: str) -> bool:
        kind = type(self._model.get_submodule(path))
        stacks = (module for module in self._model.modules() if isinstance(module, _STACKS))
        return any(type(layer) is kind for stack in stacks for layer in stack.layers)

    def _is_alternative(self, path: str) -> bool:
        parent = self._model.get_submodule(path.rpartition(".")[0])
        is_collection = isinstance(parent, nn.ModuleList | nn.ModuleDict)
        return is_collection and any(id(other) in self._ran for other in parent.children())
