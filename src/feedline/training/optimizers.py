"""Any optimizer of torch behind one small interface, and learning-rate schedules."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from feedline.errors import ExperimentError, ModelError, suggest
from feedline.training.config import TrialConfig

_OPTIMIZERS: dict[str, Any] = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
}


_KERNELS = {"Adam": "_fused_adam_", "AdamW": "_fused_adamw_"}


class Optimizer(Protocol):
    def step(self, backward: Callable[[], Tensor], rate: float) -> Tensor:
        """Update the parameters at `rate` times the learning rate, and return the loss.

        `backward` sets the gradients anew and returns the loss. L-BFGS calls it several times.
        """

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def build_optimizer(config: TrialConfig, parameters: Sequence[Tensor]) -> Optimizer:
    name, keywords = optimizer_settings(config)
    if not parameters:
        raise ModelError(
            "The model has no parameter to train. Keep its layers in attributes or in an "
            "nn.ModuleList, not in a plain list, and leave some of them unfrozen."
        )
    try:
        if DirectAdam.serves(name, keywords, parameters):
            return DirectAdam(name, keywords, parameters)
        return TorchOptimizer(name, keywords, parameters)
    except (TypeError, ValueError) as error:
        raise ExperimentError(f"train.optimizer: {name} refuses its settings: {error}") from error


def optimizer_settings(config: TrialConfig) -> tuple[str, dict[str, Any]]:
    """The optimizer's name, and those of the recipe's keywords that are meant for it."""
    keywords = dict(config.optimizer)
    name = keywords.pop("name")
    known = {
        key for choice in (name, *config.optimizer_names) for key in optimizer_defaults(choice)
    }
    takes = optimizer_defaults(name)
    for key in keywords.keys() - known:
        raise ExperimentError(
            f"train.optimizer.{key}: {name} takes no {key!r}. {suggest(key, takes)}"
        )
    return name, {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in keywords.items()
        if key in takes
    }


def optimizer_defaults(name: str) -> dict[str, Any]:
    if name not in _OPTIMIZERS:
        raise ExperimentError(
            f"train.optimizer: torch.optim has no {name!r}. {suggest(name, _OPTIMIZERS)}"
        )
    parameters = inspect.signature(_OPTIMIZERS[name]).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key != "params"}


class TorchOptimizer:
    def __init__(self, name: str, keywords: Mapping[str, Any], parameters: Sequence[Tensor]):
        # Muon takes matrices only, and is meant to leave the other parameters to AdamW.
        own = [p for p in parameters if name != "Muon" or p.ndim == 2]
        self._optimizers = [_OPTIMIZERS[name](own, **keywords)]
        if name == "Muon" and (others := [p for p in parameters if p.ndim != 2]):
            self._optimizers.append(torch.optim.AdamW(others, self._optimizers[0].defaults["lr"]))
        self._lr = self._optimizers[0].defaults["lr"]

    def step(self, backward: Callable[[], Tensor], rate: float) -> Tensor:
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._lr * rate
        loss: Tensor = self._optimizers[0].step(backward)
        for optimizer in self._optimizers[1:]:
            optimizer.step()
        return loss

    def state_dict(self) -> Any:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state_dict(self, state: Any) -> None:
        for optimizer, saved in zip(self._optimizers, state, strict=True):
            # The recipe's settings hold, which a scheduler such as PBT changes between checkpoints.
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(saved | {"param_groups": groups})


class DirectAdam:
    """Adam and AdamW through torch's fused kernel, with the results of `Adam(fused=True)`.

    torch's optimizer classes import its compiler, which takes longer than many a whole trial,
    and their bookkeeping costs a small model more than the update itself.
    """

    @staticmethod
    def serves(name: str, keywords: Mapping[str, Any], parameters: Sequence[Tensor]) -> bool:
        return (
            hasattr(torch, _KERNELS.get(name, ""))
            and len({(p.device, p.dtype) for p in parameters}) == 1
            and keywords.keys() <= {"lr", "betas", "eps", "weight_decay"}
            and all(
                p.is_floating_point() and p.is_contiguous() and p.device.type in ("cpu", "cuda")
                for p in parameters
            )
        )

    def __init__(self, name: str, keywords: Mapping[str, Any], parameters: Sequence[Tensor]):
        settings = optimizer_defaults(name) | dict(keywords)
        beta1, beta2 = settings["betas"]
        for key in ("lr", "eps", "weight_decay"):
            if not isinstance(settings[key], int | float) or not settings[key] >= 0:
                raise ValueError(f"{key} is {settings[key]!r}, and must be a number, 0 or more.")
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError(f"betas are {beta1} and {beta2}, and must be 0 or more, below 1.")
        self._lr = float(settings["lr"])
        self._keywords: dict[str, Any] = {
            "beta1": beta1,
            "beta2": beta2,
            "eps": settings["eps"],
            "weight_decay": settings["weight_decay"],
            "amsgrad": False,
            "maximize": False,
        }
        self._kernel = getattr(torch, _KERNELS[name])
        self._parameters = list(parameters)
        self._steps = torch.zeros(len(parameters), dtype=torch.float32, device=parameters[0].device)
        self._one = torch.ones_like(self._steps)
        self._state = {
            "exp_avg": [torch.zeros_like(p) for p in parameters],
            "exp_avg_sq": [torch.zeros_like(p) for p in parameters],
            "step": list(self._steps),  # Views, so that one operation advances them all.
        }

    def step(self, backward: Callable[[], Tensor], rate: float) -> Tensor:
        loss = backward()
        lists: list[Any] = [
            self._parameters,
            [p.grad for p in self._parameters],
            *self._state.values(),
        ]
        used = [index for index, gradient in enumerate(lists[1]) if gradient is not None]
        if len(used) < len(self._parameters):
            lists = [[tensors[index] for index in used] for tensors in lists]
            self._steps[used] += 1
        else:
            self._steps += self._one
        *values, steps = lists
        with torch.no_grad():
            self._kernel(*values, [], steps, lr=self._lr * rate, **self._keywords)
        return loss

    def state_dict(self) -> Any:
        return self._state

    def load_state_dict(self, state: Any) -> None:
        for key, tensors in self._state.items():
            for tensor, saved in zip(tensors, state[key], strict=True):
                tensor.copy_(saved)


def scheduled_rate(schedule: str, step: int, steps: int) -> float:
    """The learning rate at `step` of `steps`, as a share of the optimizer's `lr`.

    The curves are those of torch's CosineAnnealingLR and OneCycleLR at their defaults. As
    functions of the step alone, they have no state to save.
    """
    if schedule == "none":
        return 1.0
    if schedule == "cosine":
        return _anneal(1, 0, step / steps)
    start, peak_step = 1 / 25, 0.3 * steps - 1
    if step < peak_step:
        return _anneal(start, 1, step / peak_step)
    return _anneal(1, start / 1e4, (step - peak_step) / (steps - 1 - peak_step))


def _anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2
