"""Nested tensors and plain values as one safetensors file, so that loading unpickles nothing.

The nesting is JSON in the file's metadata. Tensors are named by their path, which makes a packed
`state_dict` an ordinary safetensors file that any reader opens.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from feedline.errors import ModelError
from feedline.sweeps.runs import checksums


def pack(tree: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def describe(node: Any, path: str) -> Any:
        if isinstance(node, Tensor | np.ndarray):
            # A copy, since safetensors refuses tensors that share memory, as tied weights do.
            dense = torch.as_tensor(node).detach().to_dense()
            tensors[path] = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor" if isinstance(node, Tensor) else "array": path}
        prefix = f"{path}/" if path else ""
        if isinstance(node, Mapping):
            pairs = [[describe(key, path), describe(node[key], f"{prefix}{key}")] for key in node]
            # MultiStepLR needs its milestones back as a Counter.
            return {"dict": pairs} | ({"counter": True} if isinstance(node, Counter) else {})
        if isinstance(node, list | tuple):
            items = [describe(item, f"{prefix}{index}") for index, item in enumerate(node)]
            return items if isinstance(node, list) else {"tuple": items}
        if (
            isinstance(node, np.generic) and node.dtype.kind in "biuf"
        ):  # Its type sets the rounding.
            return {"number": node.item(), "dtype": node.dtype.name}
        if node is None or isinstance(node, int | float | str):
            return node
        if isinstance(node, np.generic):
            return node.item()
        raise ModelError(
            f"The state holds a {type(node).__name__} at {path!r}, which cannot be saved "
            "without pickling. Keep tensors, numbers, text, lists and dicts there."
        )

    metadata = checksums.metadata(tree=describe(tree, ""))
    return checksums.sealed(safetensors.torch.save(tensors, metadata=metadata))


def unpack(content: bytes) -> Any:
    """Return the tree that `pack` was given, with its tensors on the CPU."""

    def build(node: Any) -> Any:
        match node:
            case {"tensor": path}:
                return tensors[path]
            case {"array": path}:
                return tensors[path].numpy()
            case {"number": number, "dtype": dtype}:
                return np.dtype(dtype).type(number)
            case {"dict": items}:
                built = {build(key): build(item) for key, item in items}
                return Counter(built) if "counter" in node else built
            case {"tuple": items}:
                return tuple(map(build, items))
            case list():
                return list(map(build, node))
        return node

    stored = checksums.verified(content)
    try:
        tensors = safetensors.torch.load(content)
        return build(stored["tree"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise checksums.Damaged(f"it is cut short or damaged ({error})") from error
