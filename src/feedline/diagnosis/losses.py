"""Mistakes where an output meets its label: those that torch raises, and those it lets pass."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from feedline.diagnosis.faults import Call, Fault, count, dtype, has_values, shape, sketch
from feedline.diagnosis.lines import at, current_line

CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
_BINARY = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
LOSSES = CLASS_LOSSES | _DISTANCES | _BINARY | {"gaussian_nll_loss", "kl_div"}
_ARITHMETIC = {"add", "sub", "mul", "div", "eq", "ne", "where", "maximum", "minimum", "xlogy"}

# Autograd's names for the steps that pass values on unchanged, and for those that end in logits.
_REARRANGING = (
    *("Alias", "Clone", "Index", "Permute", "Reshape", "Select", "Slice", "Split", "Squeeze"),
    *("TBackward", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View"),
)
_AFFINE = ("Addmm", "MmBackward", "Convolution")
_SQUASHING = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}
_SIGMOIDS = ("Sigmoid", "Hardsigmoid", "Reciprocal", "Softmax")
_COMBINING = ("AddB", "Amax", "Clamp", "DivB", "Max", "Mean", "MulB", "Rsub", "SumB")
_SIGMOID_READERS = ("Sigmoid", "LogSigmoid", "BinaryCrossEntropyWithLogits", "SoftMarginLoss")


def failed_loss_fault(call: Call) -> Fault | None:
    """Say why a loss function raised."""
    for given in call.args[:2]:
        if isinstance(given, dict):
            return Fault(
                f"needs tensors, but got a dict, {sketch(given)}.",
                f"Pick one of its entries, as with [{next(iter(given))!r}].",
            )
    output, target = call.tensors[:2]
    got = f"got the output {shape(output)} and the target {shape(target)}"
    if call.name in CLASS_LOSSES:
        return _classes_fault(call, got)
    if output.shape != target.shape:
        fix = "Give the last layer one output for each value of the target."
        if output.numel() == target.numel():
            fix = _squeezing(output, target) or "Give the output the target's shape."
        return Fault(f"needs two tensors of one shape, but {got}.", fix)
    if not target.is_floating_point():
        return Fault(f"needs a float target, but got {dtype(target)}.", "Convert it with .float().")
    if call.name == "binary_cross_entropy" and not _are_shares(output):
        return Fault(
            "needs probabilities, but got an output outside 0 to 1.",
            "Use BCEWithLogitsLoss, which takes logits.",
        )
    return None


def _classes_fault(call: Call, got: str) -> Fault | None:
    logits, target = call.tensors[:2]
    if logits.ndim < 2 or logits.shape == target.shape:
        if not target.is_floating_point() and logits.ndim > 1:
            return Fault(
                f"needs class indices [B] or float probabilities, but {got} {dtype(target)}.",
                "Turn a one-hot target into indices with .argmax(1).",
            )
        return Fault(f"needs logits [B, classes], but {got}.", "Give it one output for each class.")
    if target.shape != (len(logits), *logits.shape[2:]):
        fix = "Keep the rows as the first dimension of both, and pool the output's other ones."
        if target.shape == (len(logits), 1):
            fix = "Drop the target's last dimension with .squeeze(1)."
        elif target.shape == logits.shape[:-1]:
            fix = "The classes are last. Put them second with .movedim(-1, 1)."
        elif target.ndim == logits.ndim == 2 and len(target) == len(logits):
            fix = f"Give the last layer {count(target.shape[1], 'output')}."
        return Fault(f"needs logits [B, classes] and class indices [B], but {got}.", fix)
    if dtype(target) not in ("int64", "uint8"):
        return Fault(
            f"needs int64 class indices, but got a {dtype(target)} target.",
            "Convert the target with .long().",
        )
    return class_range_fault(call)


def class_range_fault(call: Call) -> Fault | None:
    logits, target = call.tensors[:2]
    if target.is_floating_point() or logits.ndim < 2 or not has_values(target):
        return None
    classes, ignored = logits.shape[1], call.argument(4, "ignore_index", default=-100)
    target = target.long()
    if not len(wrong := target[(target != ignored) & ((target < 0) | (target >= classes))]):
        return None
    found = int(wrong.max())
    fix = f"Give the last layer at least {found + 1} outputs, or number the classes from 0."
    return Fault(
        f"got logits {shape(logits)} for {count(classes, 'class')}, but the target holds the "
        f"class {found}.",
        fix if found > 0 else f"Number the classes from 0, or set ignore_index={found}.",
    )


def note_squashing(call: Call, result: Tensor) -> None:
    """Remember where a softmax or a sigmoid is, in case its result reaches a loss."""
    if call.name in _SQUASHING.values() and result.grad_fn is not None:
        metadata: Any = result.grad_fn.metadata
        metadata["feedline.line"] = current_line()


def silent_loss_fault(call: Call) -> Fault | None:
    """Find what makes a loss function compute something else than was meant."""
    output = call.tensors[0]
    if call.name in CLASS_LOSSES and output.ndim == 2 and output.shape[1] == 1 < len(output):
        return Fault(
            f"got logits {shape(output)} for a single class, so it has nothing to tell apart.",
            "Give the last layer one output for each class, or use BCEWithLogitsLoss.",
        )
    if call.name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        if squashing := squashing_of(output):
            return Fault(
                f"needs raw logits, but got the result of {squashing}. Squashing them twice "
                "flattens the gradients, so the model learns slowly or not at all.",
                "Remove that step from training, and apply it only to read probabilities.",
            )
    elif call.name == "nll_loss" and call.kwargs.get("reduction") != "none":
        is_raw = (maker := _maker(output)) is not None and maker.name().startswith(_AFFINE)
        if found := squashing_of(output) or (is_raw and "a linear layer"):
            return Fault(
                f"needs log-probabilities, but got the result of {found}.",
                "End the model in log_softmax, or give its raw logits to CrossEntropyLoss.",
            )
    return None


def squashing_of(output: Tensor) -> str | None:
    """Name the softmax or sigmoid that made `output`, with its line where that is known."""
    maker = _maker(output)
    if maker is not None and maker.name().startswith("Clamp"):  # As before a logarithm.
        maker = _before_rearranging(maker.next_functions[0][0])
    if maker is not None and maker.name() in _SQUASHING:
        return f"a {_SQUASHING[maker.name()]}{at(maker.metadata.get('feedline.line'))}"
    # A softmax that was written out shows in the values, given enough of them to rule out chance.
    if output.ndim != 2 or len(output) < 4 or not has_values(output):
        return None
    values = output.detach()
    sums_to_one = bool(((values.sum(1) - 1).abs() < 1e-5).all())
    if sums_to_one and _are_shares(values) and len(torch.unique(values)) > len(values):
        return "a softmax (each row sums to 1)"
    return None


def is_read_by_sigmoid(output: Tensor, loss: Tensor) -> bool:
    """Return whether `loss` puts the values of `output` through a sigmoid, and not a softmax."""
    readers = _readers(output, loss)
    has_softmax = any("Softmax" in name for name in readers)
    return not has_softmax and any(name.startswith(_SIGMOID_READERS) for name in readers)


def is_read_as_probabilities(output: Tensor, loss: Tensor) -> bool:
    readers = _readers(output, loss) & {"BinaryCrossEntropyBackward0", "LogBackward0"}
    return bool(readers) and _are_shares(output)


def combines_sigmoids(output: Tensor, *, among_others: bool = False) -> bool:
    """Return whether `output` holds probabilities that were averaged, scaled or joined.

    With `among_others`, they may be part of a tensor that also holds something else.
    """

    @cache
    def is_squashed(node: Any) -> bool:
        if (node := _before_rearranging(node)) is None or node.name().startswith(_SIGMOIDS):
            return node is not None
        joins = node.name().startswith(("CatB", "StackB"))
        if not (joins or node.name().startswith(_COMBINING)):
            return False
        sources = (is_squashed(source) for source, _ in node.next_functions if source is not None)
        return any(sources) if joins and among_others else all(sources)

    return _are_shares(output) and is_squashed(output.grad_fn)


def is_logarithm(output: Tensor) -> bool:
    maker = _maker(output)
    is_log = maker is not None and maker.name().startswith(("LogB", "LogSigmoid", "LogSoftmax"))
    return is_log and bool((output <= 0).all())


def _readers(output: Tensor, loss: Tensor) -> set[str]:
    """Name the steps on the way to `loss` that take the values of `output`."""
    maker, readers = _maker(output), set()
    waiting = [loss.grad_fn] if maker and loss.grad_fn else []
    seen: set[object] = set()
    while waiting:
        node = waiting.pop()
        sources = {source for source, _ in node.next_functions if source is not None}
        if any(_before_rearranging(source) is maker for source in sources):
            readers.add(node.name())
        waiting += sources - seen - {maker}
        seen |= sources
    return readers


def broadcast_fault(call: Call, output: Tensor, other: Tensor, is_whole: bool) -> Fault | None:
    """Return a fault if `call` pairs every row of `output` with every row of `other`.

    A square `output` counts only if it `is_whole`, just as the model returned it: one that was
    computed from that may well compare rows on purpose.
    """
    if call.name not in _ARITHMETIC | LOSSES - CLASS_LOSSES - _BINARY or not other.ndim:
        return None
    rows = len(other)
    shapes = {tuple(output.shape), tuple(other.shape)}
    if rows > 1 and shapes == {(rows,), (rows, 1)}:
        fix = f"{_squeezing(output, other)} If all pairs are meant, index [{rows}] with [None]."
    elif rows > 1 and output.shape == (rows, rows) and other.ndim == 1 and is_whole:
        if call.name not in _DISTANCES | {"sub"}:
            return None
        fix = "Return one value for each row. Look for [B, 1] meeting [B] inside the model."
    else:
        return None
    return Fault(
        f"broadcasts the output {shape(output)} against {shape(other)} to [{rows}, {rows}], which "
        "pairs each row with every other row's value.",
        fix,
    )


def _squeezing(output: Tensor, target: Tensor) -> str | None:
    if output.shape == (*target.shape, 1):
        return "Drop the output's last dimension with .squeeze(-1)."
    if target.shape == (*output.shape, 1):
        return f"Drop the last dimension of {shape(target)} with .squeeze(-1)."
    return None


def _are_shares(values: Tensor) -> bool:
    return bool(torch.logical_and(values >= 0, values <= 1).all())


def _maker(output: Tensor) -> Any:
    """Return the node of the autograd graph that computed the values of `output`."""
    return _before_rearranging(output.grad_fn)


def _before_rearranging(node: Any) -> Any:
    while node is not None and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    return node
