"""Why a tensor operation or a backward pass failed. A rule finds nothing unless it is sure."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor

from feedline.diagnosis.faults import (
    Call,
    Fault,
    count,
    dtype,
    has_values,
    listing,
    shape,
)
from feedline.diagnosis.layers import convolution_fault, features_fault, lookup_fault
from feedline.diagnosis.lines import SourceLine, current_line

_NO_BROADCAST = re.compile(r"must match the (existing )?size|broadcast")
_CHANGED = re.compile(r"inplace operation: \[\S+ (\[.*?\])\](?:.*? of ([A-Z]\w*))?")
_NO_DIMENSION = re.compile(r"Dimension out of range .* but got (-?\d+)")


def operation_fault(call: Call, error: BaseException) -> Fault | None:
    if call.name in ("backward", "grad"):
        return _backward(call, str(error))
    if call.name in _RULES and (fault := _RULES[call.name](call)):
        return fault
    if _NO_BROADCAST.search(str(error)) and call.name != "indexing":
        return _broadcast(call)
    if missing := _NO_DIMENSION.search(str(error)):
        x = call.tensors[0]
        return Fault(
            f"names dimension {missing[1]}, but {shape(x)} has {count(x.ndim, 'dimension')}.",
            "Dimensions count from 0. See where an earlier step dropped one, as squeeze() and "
            "reductions do.",
        )
    return None


def _cat(call: Call) -> Fault | None:
    parts, dim = call.argument(0, "tensors"), call.argument(1, "dim", "axis", default=0)
    got = f"got {listing(map(shape, parts))}"
    ndims = {part.ndim for part in parts}
    if ndims == {1} and dim not in (0, -1):
        return Fault(
            f"joins along dimension {dim}, but {got}, which have only dimension 0.",
            "Use torch.stack([...], dim=1), which makes each of them a column.",
        )
    if len(ndims) > 1:
        fixes = {
            "Turn [B] into [B, 1] with .unsqueeze(1).": 1 in ndims,
            "Turn [B, m, n] into [B, m * n] with .flatten(1).": max(ndims) > 2,
            "Join single values with torch.stack.": 0 in ndims,
        }
        fix = " ".join(text for text, applies in fixes.items() if applies)
        return Fault(f"needs tensors with equally many dimensions, but {got}.", fix)
    (ndim,), unequal = ndims, _unequal_dimensions(parts)
    if not -ndim <= dim < ndim or unequal in ([], [dim % ndim]):
        return None
    fix = "Flatten each with .flatten(1) and join along dim=1, or pool them to one size."
    if len(unequal) == 1:
        fix = f"They differ only in dimension {unequal[0]}: join along dim={unequal[0]}."
    if 0 in unequal:
        fix = "Their numbers of rows differ. See where one of them lost its rows, or fixed them."
    return Fault(f"needs equal sizes outside dimension {dim}, but {got}.", fix)


def _stack(call: Call) -> Fault | None:
    parts = call.argument(0, "tensors")
    if len({part.shape for part in parts}) < 2:
        return None
    fix = "To set them side by side, make each [B, n] with .reshape(len(x), -1), then torch.cat"
    fix += "([...], dim=1)."
    if len({part.ndim for part in parts}) == 1 and len(unequal := _unequal_dimensions(parts)) == 1:
        fix = f"Use torch.cat([...], dim={unequal[0]}), which joins different sizes."
        if unequal == [0]:
            fix = "Join them with torch.cat, or pad them to one length with pad_sequence."
    return Fault(f"needs tensors of one shape, but got {listing(map(shape, parts))}.", fix)


def _unequal_dimensions(parts: Sequence[Tensor]) -> list[int]:
    return [dim for dim in range(parts[0].ndim) if len({part.shape[dim] for part in parts}) > 1]


def _reshape(call: Call) -> Fault | None:
    x, given = call.args[0], call.args[1:] or tuple(call.kwargs.values())
    sizes = list(given[0] if isinstance(given[0], Sequence) else given)
    if sizes.count(-1) > 1 or not all(isinstance(size, int) for size in sizes):
        return None
    known = math.prod(size for size in sizes if size != -1)
    if known == x.numel() or (-1 in sizes and known and x.numel() % known == 0):
        return Fault(
            f"cannot show {shape(x)} as {sizes}, since a transpose or a slice has left its values "
            "out of order in memory.",
            "Use .reshape instead, which copies where it must.",
        )
    row = math.prod(x.shape[1:])
    fix = f"Each of its {count(len(x), 'row')} has {count(row, 'value')}. "
    if sizes[0] in (-1, len(x)):
        fix += f"Use .flatten(1) for [{len(x)}, {row}], or sizes that multiply to {row}."
    else:
        fix += f"Take the number of rows from the tensor, as len(x), in place of {sizes[0]}."
    holds = f"a multiple of {known}" if -1 in sizes else str(known)
    return Fault(f"cannot make {sizes} ({holds} values) of {shape(x)} ({x.numel()} values).", fix)


def _matmul(call: Call) -> Fault | None:
    a, b = call.tensors[:2]
    got = f"got {shape(a)} and {shape(b)}"
    wanted = {"mm": 2, "bmm": 3, "dot": 1}.get(call.name)
    if wanted and (a.ndim, b.ndim) != (wanted, wanted):
        return Fault(
            f"takes two tensors of {count(wanted, 'dimension')}, but {got}.",
            "Use '@', which takes any number of dimensions.",
        )
    inner = b.shape[-min(b.ndim, 2)]
    if a.shape[-1] == inner:
        if _broadcasts(a.shape[:-2], b.shape[:-2]):
            return None
        return Fault(f"needs the sizes before the last two dimensions to agree, but {got}.")
    fix = f"Give the second {count(a.shape[-1], 'row')}, or the first {count(inner, 'column')}."
    if a.shape[-1] == b.shape[-1]:
        fix = "Transpose the second, with .mT."
    elif a.ndim > 1 and a.shape[-2] == inner:
        fix = "Transpose the first, with .mT."
    return Fault(f"needs equal inner sizes, but {got}: {a.shape[-1]} is not {inner}.", fix)


def _einsum(call: Call) -> Fault | None:
    terms = call.args[0].replace(" ", "").partition("->")[0].split(",")
    seen: dict[str, tuple[int, Tensor]] = {}
    for term, x in zip(terms, call.tensors, strict=True):
        if "." in term:
            continue
        if len(term) != x.ndim:
            return Fault(
                f"names {count(len(term), 'dimension')} in {term!r}, but got {shape(x)}.",
                "Give each dimension one letter.",
            )
        for letter, size in zip(term, x.shape, strict=True):
            known, first = seen.setdefault(letter, (size, x))
            if not _broadcasts([known], [size]):
                return Fault(
                    f"needs one size for each letter, but {letter!r} is {known} in {shape(first)} "
                    f"and {size} in {shape(x)}.",
                    "Put the letters in the order of the dimensions, or make the sizes equal.",
                )
    return None


def _broadcasts(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _broadcast(call: Call) -> Fault | None:
    for a, b in combinations(call.tensors, 2):
        if _broadcasts(a.shape, b.shape):
            continue
        dim = next(
            d for d in range(-1, -a.ndim - 1, -1) if not _broadcasts(a.shape[d:], b.shape[d:])
        )
        short, long = sorted([a, b], key=Tensor.dim)
        fix = "Make them equal. For a skip connection, project one side with an nn.Linear."
        if short.shape == long.shape[: short.ndim]:
            index = ", ".join(["...", *["None"] * (long.ndim - short.ndim)])
            fix = f"Shapes line up from the right. Index {shape(short)} with [{index}]."
        elif short.shape == (long.shape[0], *long.shape[2:]):
            fix = f"Shapes line up from the right. Give {shape(short)} an .unsqueeze(1)."
        elif sorted(a.shape) == sorted(b.shape):
            fix = "They have the same sizes in another order. Transpose one of them."
        elif a.ndim == b.ndim == -dim:
            fix = "Their numbers of rows differ. Take the number from the batch, as len(x)."
        return Fault(
            f"cannot combine {shape(a)} with {shape(b)}: in dimension {dim}, {a.shape[dim]} is "
            f"not {b.shape[dim]}.",
            fix,
        )
    return None


def _indexing(call: Call) -> Fault | None:
    x, key = call.args[:2]
    indices = [index for index in (key if isinstance(key, tuple) else [key]) if index is not None]
    if any(isinstance(index, str) for index in indices):
        return Fault(f"needs a dict to look up {key!r}, but got a tensor, {shape(x)}.")
    spans = [i.ndim if _is_mask(i) else int(i is not Ellipsis) for i in indices]
    if sum(spans) > x.ndim:
        return Fault(
            f"names {count(sum(spans), 'dimension')}, but {shape(x)} has {x.ndim}.",
            "Leave an index out, or see where an earlier step dropped a dimension.",
        )
    dim = 0
    for index, span in zip(indices, spans, strict=True):
        if _is_mask(index) and index.shape != x.shape[dim : dim + span]:
            wanted = list(x.shape[dim : dim + span])
            return Fault(f"{shape(x)} needs a mask of {wanted}, but got {shape(index)}.")
        picks = isinstance(index, int | list | Tensor) and not _is_mask(index)
        if picks and (fault := _index_fault(x, dim, torch.as_tensor(index))):
            return fault
        dim += x.ndim - sum(spans) if index is Ellipsis else span
    return None


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _index_fault(x: Tensor, dim: int, index: Tensor) -> Fault | None:
    if index.is_floating_point():
        return Fault(f"needs whole numbers, but got {dtype(index)}.", "Convert with .long().")
    size = x.shape[dim]
    if has_values(index) and len(wrong := index[(index < -size) | (index >= size)]):
        return Fault(
            f"asks for position {int(wrong[0])} in dimension {dim} of {shape(x)}.",
            f"Positions there run from 0 to {size - 1}, and -1 is the last.",
        )
    return None


def _permute(call: Call) -> Fault | None:
    x, order = call.args[0], call.args[1:] or tuple(call.kwargs.values())
    named = len(order[0] if isinstance(order[0], Sequence) else order)
    if named == x.ndim:
        return None
    return Fault(
        f"names {count(named, 'dimension')}, but {shape(x)} has {x.ndim}.",
        "Name each dimension once, or see where an earlier step changed their number.",
    )


def _one_hot(call: Call) -> Fault | None:
    codes, classes = call.tensors[0], call.argument(1, "num_classes", default=-1)
    if codes.dtype != torch.int64:
        return Fault(f"expects int64 codes, but got {dtype(codes)}.", "Convert with .long().")
    if 0 <= classes <= (high := int(codes.max())):
        return Fault(
            f"takes codes 0 to {classes - 1}, but got {high}.",
            f"Set num_classes to the number of codes, at least {high + 1}.",
        )
    return None


def _linear(call: Call) -> Fault | None:
    x, weight = call.tensors[:2]
    return features_fault(weight.shape[-1], x, f"Make its weight [{len(weight)}, {{}}]")


def _convolution(call: Call) -> Fault | None:
    x, weight = call.tensors[:2]
    channels = weight.shape[1] * call.argument(6, "groups", default=1)
    return convolution_fault(channels, weight.ndim - 2, x)


_RULES: dict[str, Callable[[Call], Fault | None]] = {
    "cat": _cat,
    "stack": _stack,
    **dict.fromkeys(["view", "reshape"], _reshape),
    **dict.fromkeys(["matmul", "mm", "bmm", "dot"], _matmul),
    "einsum": _einsum,
    "indexing": _indexing,
    "permute": _permute,
    "one_hot": _one_hot,
    "linear": _linear,
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    "embedding": lambda call: lookup_fault(len(call.tensors[1]), call.tensors[0]),
}


def _backward(call: Call, message: str) -> Fault | None:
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
    """Records where tensors change in place. Autograd names one only by its shape and maker."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], SourceLine | None] = {}

    def note(self, call: Call, tensor: Tensor) -> None:
        """Record `call`, which is about to run on `tensor`."""
        if call.is_in_place and tensor.grad_fn is not None:
            self._lines[shape(tensor), _plain(tensor.grad_fn.name())] = current_line()

    def line_behind(self, error: Exception) -> SourceLine | None:
        changed = _CHANGED.search(str(error))
        return self._lines.get((changed[1], _plain(changed[2] or ""))) if changed else None


def _plain(node: str) -> str:
    return node.partition("Backward")[0]
