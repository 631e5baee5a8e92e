"""Any optimizer of torch behind one small interface, and learning-rate schedules."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.adam import adam

from feedline.errors import ExperimentError, ModelError, suggest
from feedline.tabular.training.config import TrialConfig

_OPTIMIZERS: dict[str, Any] = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
}


class Optimizer(Protocol):
    def step(self, backward: Callable[[], Tensor], rate: float) -> Tensor:
        """Update the parameters at `rate` times the learning rate, and return the loss.

        `backward` recomputes the gradients and returns the loss. L-BFGS calls it several times.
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
        raise ExperimentError.at(
            "train.optimizer", f"{name} refuses its settings: {error}"
        ) from error


def optimizer_step(
    config: TrialConfig,
    optimizer: Optimizer,
    parameters: Sequence[Tensor],
    backward: Callable[[], Tensor],
    rate: float,
) -> Tensor:
    """Take `optimizer.step(backward, rate)`, with the gradients treated as `config` says."""

    def closure() -> Tensor:
        loss = backward()
        if config.clip is not None:
            torch.nn.utils.clip_grad_norm_(parameters, config.clip)
        return loss

    return optimizer.step(closure, rate)


def optimizer_settings(config: TrialConfig) -> tuple[str, dict[str, Any]]:
    """Return the optimizer's name, and those of the configured keywords that are meant for it."""
    keywords = dict(config.optimizer)
    name = keywords.pop("name")
    known = {
        key for choice in (name, *config.optimizer_names) for key in optimizer_defaults(choice)
    }
    takes = optimizer_defaults(name)
    if key := next((key for key in keywords if key not in known), None):
        raise ExperimentError.at(
            f"train.optimizer.{key}", f"{name} takes no {key!r}. {suggest(key, takes)}"
        )
    return name, {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in keywords.items()
        if key in takes
    }


def optimizer_defaults(name: str) -> dict[str, Any]:
    if name not in _OPTIMIZERS:
        raise ExperimentError.at(
            "train.optimizer", f"torch.optim has no {name!r}. {suggest(name, _OPTIMIZERS)}"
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
            # The config's settings hold, which a scheduler such as PBT changes between checkpoints.
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict(saved | {"param_groups": groups})


class DirectAdam:
    """Runs Adam or AdamW through torch's fused kernel, with the results of `Adam(fused=True)`.

    torch's optimizer classes import its compiler, which takes longer than many a whole trial,
    and their bookkeeping costs a small model more than the update itself.
    """

    @staticmethod
    def serves(name: str, keywords: Mapping[str, Any], parameters: Sequence[Tensor]) -> bool:
        return (
            name in ("Adam", "AdamW")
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
        self._keywords = {key: settings[key] for key in ("eps", "weight_decay")}
        self._keywords |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False}
        self._update, self._counts_steps = _fused_adam(decoupled=name == "AdamW")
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
        gradients = [p.grad for p in self._parameters]
        lists: list[Any] = [self._parameters, gradients, *self._state.values()]
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if len(used) < len(gradients):
            lists = [[tensors[index] for index in used] for tensors in lists]
            if not self._counts_steps:
                self._steps[used] += 1
        elif not self._counts_steps:
            self._steps += self._one
        *values, steps = lists
        with torch.no_grad():
            self._update(*values, [], steps, lr=self._lr * rate, **self._keywords)
        return loss

    def state_dict(self) -> Any:
        return self._state

    def load_state_dict(self, state: Any) -> None:
        for key, tensors in self._state.items():
            for tensor, saved in zip(tensors, state[key], strict=True):
                tensor.copy_(saved)


@cache
def _fused_adam(decoupled: bool) -> tuple[Callable[..., None], bool]:
    """Return torch's fused Adam update, and whether it advances the step counts itself.

    The public function costs 60 µs more than the private kernel behind it, which adds 18% to a
    small MLP's whole step on a CPU. So the kernel is used wherever it gives the same result.
    """

    def updated(update: Callable[..., None], step: float) -> list[list[Tensor]]:
        values = [[torch.tensor([value], device="cpu")] for value in (1.0, 0.5, 0.25, 0.125)]
        steps = [torch.tensor(step, dtype=torch.float32, device="cpu")]
        numbers = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.3}
        update(*values, [], steps, **numbers, amsgrad=False, maximize=False)
        return [*values, steps]

    public = partial(adam, fused=True, decoupled_weight_decay=decoupled)
    with suppress(AttributeError, TypeError, RuntimeError):
        kernel = getattr(torch, "_fused_adamw_" if decoupled else "_fused_adam_")
        if updated(kernel, step=2) == updated(public, step=1):
            return kernel, False
    return public, True


def scheduled_rate(schedule: str, step: int, steps: int, warmup: float = 0) -> float:
    """Return the learning rate at `step` of `steps`, as a share of the optimizer's `lr`.

    The curves are those of transformers' schedules with warmup, and of torch's OneCycleLR, which
    has a rise of its own. As functions of the step alone, they have no state to save.
    """
    rising = math.ceil(warmup * steps if warmup < 1 else warmup)
    if schedule == "one_cycle":
        start, peak_step = 1 / 25, (rising or 0.3 * steps) - 1
        if step < peak_step:
            return _anneal(start, 1, step / peak_step)
        return _anneal(1, start / 1e4, (step - peak_step) / (steps - 1 - peak_step or 1))
    if step < rising:
        return step / rising
    if schedule == "none":
        return 1.0
    progress = (step - rising) / max(steps - rising, 1)
    return max(1 - progress, 0) if schedule == "linear" else _anneal(1, 0, progress)


def _anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2
