"""Why a layer or an operation refused the kind, device or dtype of what it got."""

import re

import numpy as np
from torch import Tensor, nn

from feedline.diagnosis.faults import Call, Fault, dtype, listing, shape, sketch

_ABOUT_DEVICES = re.compile(r"device|cuda|cpu|mps|meta\b", re.IGNORECASE)
_ABOUT_DTYPES = re.compile(r"dtype|\btype\b|not implemented for '")


def operand_fault(call: Call, error: BaseException) -> Fault | None:
    """Mixed devices or dtypes are often allowed, so they count only if torch's message agrees."""
    is_module = isinstance(call.target, nn.Module)
    weights: list[Tensor] = list(call.target.parameters()) if is_module else []
    return (
        (is_module and _kind_fault(call))
        or (_ABOUT_DEVICES.search(str(error)) and _device_fault(call.tensors, weights))
        or (_ABOUT_DTYPES.search(str(error)) and _dtype_fault(call.tensors, weights))
        or None
    )


def _kind_fault(call: Call) -> Fault | None:
    if not call.args or isinstance(x := call.args[0], Tensor | nn.utils.rnn.PackedSequence):
        return None
    if isinstance(x, tuple):
        fix = "LSTM, GRU, attention and max(dim) return several tensors. Take one, as with [0]."
    elif isinstance(x, np.ndarray):
        fix = "Convert it with torch.as_tensor(array, dtype=torch.float32)."
    elif isinstance(x, dict | list):
        fix = "Pick one of its tensors, or join them with torch.cat or torch.stack."
    else:
        fix = "Check that the step before it returns its result." if x is None else ""
    kind = "None" if x is None else f"a value of type {type(x).__name__}"
    if isinstance(x, tuple | list | dict):
        kind = f"a {type(x).__name__}, {sketch(x)}"
    return Fault(f"expects a tensor, but got {kind}.", fix)


def _device_fault(inputs: list[Tensor], weights: list[Tensor]) -> Fault | None:
    inputs = [x for x in inputs if x.ndim or x.device.type != "cpu"]  # Such a scalar mixes freely.
    if len({x.device for x in inputs + weights}) < 2:
        return None
    found = listing(f"{shape(x)} on {x.device}" for x in inputs)
    if len({x.device for x in inputs}) == 1 and weights:
        weight = next(weight for weight in weights if weight.device != inputs[0].device)
        return Fault(
            f"has its weights on {weight.device}, but got {found}.",
            "Move the model and the batch with .to(device). A layer in a plain list is left "
            "behind: keep it in an nn.ModuleList.",
        )
    return Fault(
        f"needs its tensors on one device, but got {found}.",
        "Create new tensors with device=x.device, and keep a module's constants with "
        "register_buffer, so that they move with it.",
    )


def _dtype_fault(inputs: list[Tensor], weights: list[Tensor]) -> Fault | None:
    if not inputs:
        return None
    if weights and inputs[0].dtype != weights[0].dtype:
        x, weight = inputs[0], weights[0]
        fix = _conversion(weight)
        if dtype(x) == "int64":
            fix += " If it holds the codes of a category, pass them through an nn.Embedding."
        return Fault(f"has {dtype(weight)} weights, but got {dtype(x)} {shape(x)}.", fix)
    found = listing(f"{dtype(x)} {shape(x)}" for x in inputs)
    if not any(x.is_floating_point() or x.is_complex() for x in inputs):
        return Fault(f"needs floating-point values, but got {found}.", "Convert with .float().")
    if len({x.dtype for x in inputs}) > 1:
        floats = [x for x in inputs if x.is_floating_point()] or inputs
        wanted = next((x for x in floats if x.requires_grad), floats[0])
        odd = next(x for x in inputs if x.dtype != wanted.dtype)
        return Fault(
            f"needs its tensors in one dtype, but got {found}.",
            _conversion(wanted, f"the {dtype(odd)} one"),
        )
    return None


def _conversion(wanted: Tensor, what: str = "the input") -> str:
    method = ".float()" if dtype(wanted) == "float32" else f".to({wanted.dtype})"
    return f"Convert {what} with {method}."
