"""Many models of one shape, held as the rows of one."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from feedline.diagnosis.lines import line_of, located

EVERY_ROW = slice(None)

T = TypeVar("T")


class NotFusable(Exception):
    """These trials must be trained one by one, and the message says why."""


def why_not_fusable(error: Exception) -> str:
    """Return the error's first sentence, with the line of the user's model that raised it."""
    if isinstance(error, NotFusable):
        return str(error)
    sentence = re.split(r"(?<!e\.g)\.\s|\n", str(error).strip())[0].rstrip(".")
    return located(sentence or type(error).__name__, line_of(error))


class _Host(nn.Module):
    """Lets `functional_call` run any code that uses the model, such as its own loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any], Any], data: Any) -> Any:
        return function(data)


def layout(model: nn.Module) -> list[tuple[str, torch.Size]]:
    """Return the names and shapes of the tensors. Models can share a stack if they are equal."""
    return [(name, tensor.shape) for name, tensor in _tensors(model).items()]


def plain_attributes(model: nn.Module, kind: Any) -> dict[str, Any]:
    """Return the values of this kind that a model holds outside its parameters and buffers."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, kind) and name != "training"
    }


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(_Host(model).named_parameters()) | dict(_Host(model).named_buffers())


class Stack:
    """Holds each model's parameters and buffers as a row, and runs the first model's code."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._host = _Host(models[0])
        members = [_tensors(model) for model in models]
        first = members[0]
        self._shapes = {name: value.shape for name, value in first.items() if value.requires_grad}
        if len({first[name].dtype for name in self._shapes}) > 1:
            raise NotFusable("its parameters have several dtypes")
        names = {id(tensor): name for name, tensor in first.items()}
        saved = models[0].state_dict(keep_vars=True)
        if not all(id(value) in names for value in saved.values()):
            raise NotFusable("its state_dict holds more than parameters and buffers")
        self._saved = {key: names[id(value)] for key, value in saved.items()}
        self._unused: list[int] | None = None
        self._tied = len(set(self._saved.values())) < len(self._saved)
        with torch.no_grad():
            self.hold(
                torch.stack([torch.cat([m[n].flatten() for n in self._shapes]) for m in members]),
                {n: torch.stack([m[n] for m in members]) for n in first if n not in self._shapes},
            )

    def hold(self, weights: Tensor, buffers: dict[str, Tensor]) -> None:
        """Take these rows in place of the present ones."""
        self.weights = weights
        """The trainable parameters, as `[members, values]`."""
        self.buffers = buffers
        self._leaves = {
            name: view.detach().requires_grad_() for name, view in self._views(weights).items()
        }

    def _views(self, weights: Tensor) -> dict[str, Tensor]:
        pieces = torch.split(weights, [shape.numel() for shape in self._shapes.values()], dim=-1)
        return {
            name: piece.view(weights.shape[:-1] + shape)
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def map(self, function: Callable[[Any], T], data: Any = None, rows: slice = EVERY_ROW) -> T:
        """Call `function(data)` with the first model as each of `rows`, and stack the results.

        The tensors of `data`, if there is any, have an entry for each member. All members get the
        same random draws, so that what one learns does not depend on the others.
        """
        if rows == EVERY_ROW:
            return self._map(function, data, self._leaves | self.buffers)
        # Copies, since BatchNorm under vmap does not write its statistics into a strided view.
        buffers = {name: buffer[rows].clone() for name, buffer in self.buffers.items()}
        leaves = {name: leaf[rows] for name, leaf in self._leaves.items()}
        result = self._map(function, data, leaves | buffers)
        for name, buffer in buffers.items():
            self.buffers[name][rows] = buffer
        return result

    def forward(self, matrices: Tensor, rows: slice = EVERY_ROW) -> Tensor:
        """Return the outputs of a `stackable` model, which needs no vmap, as each of `rows`."""
        tensors = self._leaves | self.buffers
        if rows != EVERY_ROW:
            tensors = {name: tensor[rows] for name, tensor in tensors.items()}
        arguments = self._host.model, matrices
        outputs: Tensor = torch.func.functional_call(
            self._host, tensors, arguments, tie_weights=False
        )
        return outputs

    def _map(self, function: Callable[[Any], T], data: Any, tensors: dict[str, Tensor]) -> T:
        def call(data: Any, *values: Tensor) -> Any:
            member = dict(zip(tensors, values, strict=True))
            arguments = function, data
            result = torch.func.functional_call(
                self._host, member, arguments, tie_weights=self._tied
            )
            # What the model assigns to a buffer lands in `member`, and would be lost with it.
            for name, value in zip(tensors, values, strict=True):
                if member[name] is not value:
                    raise NotFusable(
                        f"it assigns to {name.removeprefix('model.')}, where it could use copy_"
                    )
            return result

        dims = (None if data is None else 0, *[0] * len(tensors))
        # CUDA's fused attention kernels cannot give all members the same dropout mask.
        with sdpa_kernel(SDPBackend.MATH) if self.weights.is_cuda else nullcontext():
            result: T = torch.func.vmap(call, dims, randomness="same")(data, *tensors.values())
        return result

    def gradients(self, losses: Tensor) -> Tensor:
        """Return each member's gradient of its own loss, shaped like `weights`."""
        leaves = list(self._leaves.values())
        # The sum's gradient is 1 for each loss, even if another is NaN. Passing those ones instead
        # would make torch import SymPy.
        found = list(torch.autograd.grad(losses.sum(), leaves, allow_unused=True))
        # torch's optimizers pass over a parameter without a gradient, but not over one of zeros.
        unused = [index for index, gradient in enumerate(found) if gradient is None]
        if self._unused not in (None, unused):
            raise NotFusable("it uses some parameters in some steps only")
        self._unused = unused
        for index in unused:
            found[index] = torch.zeros_like(leaves[index])
        return torch.cat([gradient.reshape(len(losses), -1) for gradient in found], dim=1)

    def state_dict(self, row: int) -> dict[str, Tensor]:
        """Return a copy of one member's state, as its own model would give it."""
        tensors = self._views(self.weights[row].clone())
        tensors |= {name: buffer[row].clone() for name, buffer in self.buffers.items()}
        return {key: tensors[name] for key, name in self._saved.items()}


def combine_rows(combine: Callable[[list[Tensor]], Tensor], trees: Sequence[Any]) -> Any:
    """Combine the tensors of trees of one form. What has no rows is copied from the first."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: combine_rows(combine, [tree[key] for tree in trees]) for key in first}
    if isinstance(first, list):
        return [combine_rows(combine, items) for items in zip(*trees, strict=True)]
    return (
        combine(list(trees)) if isinstance(first, Tensor) and first.ndim else copy.deepcopy(first)
    )
