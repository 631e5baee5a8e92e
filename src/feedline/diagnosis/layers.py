"""Why one of torch's layers refused its input. A rule finds nothing unless it is sure."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from feedline.diagnosis.faults import Call, Fault, count, dtype, has_values, shape

_EXTENTS = {1: "length", 2: "height, width", 3: "depth, height, width"}
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def is_layer(module: nn.Module) -> bool:
    """Return whether its `forward` is torch's own, and does more than call its children in turn."""
    # The class of a scripted module raises when it is asked for `forward`.
    home = getattr(getattr(type(module), "forward", None), "__module__", None) or ""
    return home.startswith("torch.nn.modules.") and not home.endswith(("container", ".module"))


def layer_fault(call: Call) -> Fault | None:
    layer, x = call.target, call.argument(0, "input", "query", "src", "tgt")
    rule = next((rule for kind, rule in _RULES if isinstance(layer, kind)), None)
    if not rule or not isinstance(x, Tensor):
        return None
    return rule(layer, x) or (_hidden_fault(call, x) if isinstance(layer, nn.RNNBase) else None)


def features_fault(
    wanted: int, x: Tensor, rebuild: str, argument: str | None = None
) -> Fault | None:
    """Check the last dimension of `x`. In `rebuild`, `{}` stands for the size to build with."""
    found = x.shape[-1] if x.ndim else 0
    if found == wanted:
        return None
    if x.ndim < 2:
        return Fault(
            f"expects [B, {wanted}], but got {shape(x)}.",
            "Give each row a dimension of features with .unsqueeze(1), or join several columns "
            "with torch.stack([...], dim=1)."
            if wanted == 1
            else "Keep the rows apart: flatten with .flatten(1), squeeze with a dim, and join "
            "columns with torch.stack([...], dim=1).",
        )
    problem = f"expects {count(wanted, 'feature')}, but got {found} in {shape(x)}."
    flat = math.prod(x.shape[1:])
    if flat == wanted:
        fix = f"Flatten each row first: .flatten(1) gives [{len(x)}, {flat}]."
    elif wanted in x.shape[1:]:
        dim = x.shape.index(wanted, 1)
        fix = f"Move dimension {dim} to the end with .movedim({dim}, -1)"
        fix += ", or pool over the other dimensions."
    elif x.ndim == 2 and len(x) == wanted:
        fix = "If the rows are second, join columns with torch.stack([...], dim=1), or transpose."
    else:
        other = (
            f"with {flat} after .flatten(1)"
            if x.ndim > 2
            else f"feed it {count(wanted, 'feature')}"
        )
        return Fault(problem, f"{rebuild.format(found)}, or {other}.", argument)
    return Fault(problem, fix)


def convolution_fault(channels: int, dims: int, x: Tensor) -> Fault | None:
    expects = f"expects [B, {count(channels, 'channel')}, {_EXTENTS[dims]}], but got {shape(x)}"
    if x.ndim == dims + 2:
        return _channels_fault(channels, x, "in_channels", expects)
    if x.ndim == dims + 1 and len(x) == channels:
        return None  # One row without a batch, which torch accepts.
    if x.ndim == dims + 1 and channels == 1:
        fix = "Add the dimension of channels with .unsqueeze(1)."
    elif x.ndim - 2 in _EXTENTS and channels in x.shape[1:]:
        fix = f"Use Conv{x.ndim - 2}d, which takes {x.ndim} dimensions."
    else:
        fix = f"Feed it {dims + 2} dimensions, with the {count(channels, 'channel')} second."
    return Fault(f"{expects}.", fix)


def lookup_fault(size: int, indices: Tensor) -> Fault | None:
    """Check the indices for an embedding with `size` rows."""
    if dtype(indices) not in ("int32", "int64"):
        return Fault(
            f"expects int64 indices, but got {dtype(indices)} {shape(indices)}.",
            "Convert codes with .long(). If the input is one-hot, use nn.Linear instead, or "
            ".argmax(-1).",
        )
    if not has_values(indices):
        return None
    low, high = int(indices.min()), int(indices.max())
    takes = f"has {count(size, 'row')} and takes indices 0 to {size - 1}"
    if low < 0:
        return Fault(f"{takes}, but got {low}.", "Give padding and missing values an index of 0.")
    if high >= size:
        return Fault(
            f"{takes}, but got {high}.",
            f"Build it with a row for every code: num_embeddings of at least {high + 1}.",
            "num_embeddings",
        )
    return None


def _channels_fault(wanted: int, x: Tensor, argument: str, expects: str = "") -> Fault | None:
    if x.ndim < 2 or x.shape[1] == wanted:
        return None
    expects = expects or (
        f"expects {count(wanted, 'channel')} in dimension 1, but got {x.shape[1]} in {shape(x)}"
    )
    if x.ndim > 2 and x.shape[-1] == wanted:
        move = ".transpose(1, 2)" if x.ndim == 3 else ".movedim(-1, 1)"
        return Fault(f"{expects}.", f"The channels are last. Put them second with {move}.")
    fix = f"Build it with {argument}={x.shape[1]}, or feed it {count(wanted, 'channel')}."
    return Fault(f"{expects}.", fix, argument)


def _linear(layer: nn.Linear, x: Tensor) -> Fault | None:
    return features_fault(layer.in_features, x, "Build it with in_features={}", "in_features")


def _convolution(layer: Any, x: Tensor) -> Fault | None:
    dims = len(layer.kernel_size)
    if fault := convolution_fault(layer.in_channels, dims, x):
        return fault
    if layer.transposed or layer.padding == "same":
        return None
    padding = (0,) * dims if isinstance(layer.padding, str) else layer.padding
    return _window_fault(x, layer.kernel_size, layer.dilation, padding)


def _pool(layer: Any, x: Tensor) -> Fault | None:
    dims = next(dims for dims in _EXTENTS if f"{dims}d" in type(layer).__name__)
    if x.ndim - dims not in (1, 2):
        return Fault(f"expects [B, channels, {_EXTENTS[dims]}], but got {shape(x)}.")
    settings = [layer.kernel_size, getattr(layer, "dilation", 1), layer.padding]
    return _window_fault(x, *[[s] * dims if isinstance(s, int) else s for s in settings])


def _window_fault(x: Tensor, kernel: Any, dilation: Any, padding: Any) -> Fault | None:
    for dim, size in enumerate(kernel):
        needed = dilation[dim] * (size - 1) + 1 - 2 * padding[dim]
        if (found := x.shape[dim - len(kernel)]) < needed:
            return Fault(
                f"needs a size of at least {needed} for its kernel, but got {found} in {shape(x)}.",
                "Use a smaller kernel, add padding, or shrink the input less before it.",
            )
    return None


def _norm(layer: Any, x: Tensor) -> Fault | None:
    if fault := _channels_fault(layer.num_features, x, "num_features"):
        return fault
    if isinstance(layer, BATCH_NORMS) and x.ndim > 1 and x.numel() == x.shape[1]:
        return Fault(
            f"got a batch of one row, {shape(x)}, which has no spread to normalise by.",
            "Train on batches of two rows or more (drop_last=True drops a short last one), call "
            "model.eval() to predict, or use LayerNorm.",
        )
    wanted = [2, 3] if isinstance(layer, nn.BatchNorm1d) else [4]
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and x.ndim not in wanted:
        return Fault(
            f"expects {' or '.join(map(str, wanted))} dimensions, but got {shape(x)}.",
            f"Use BatchNorm{max(x.ndim - 2, 1)}d." if 2 <= x.ndim <= 5 else "",
        )
    return None


def _layer_norm(layer: nn.LayerNorm | nn.RMSNorm, x: Tensor) -> Fault | None:
    wanted = list(layer.normalized_shape)
    found = list(x.shape[-len(wanted) :])
    if found == wanted:
        return None
    problem = f"expects a shape that ends in {wanted}, but got {shape(x)}."
    if x.ndim > 2 and list(x.shape[1:2]) == wanted:
        fix = "The channels are second. Put them last with .movedim(1, -1), or use GroupNorm."
        return Fault(problem, fix)
    fix = f"Build it with normalized_shape={found[0] if len(found) == 1 else found}."
    return Fault(problem, fix, "normalized_shape")


def _steps_fault(wanted: int, x: Tensor, argument: str) -> Fault | None:
    """Check that `x` is a sequence of steps, each with `wanted` features."""
    if x.ndim not in (2, 3):
        return Fault(
            f"expects 3 dimensions, with {count(wanted, 'feature')} last, but got {shape(x)}.",
            "Merge all that describes one step with .flatten(2)." if x.ndim > 3 else "",
        )
    if x.shape[-1] == wanted:
        return None
    problem = (
        f"expects {count(wanted, 'feature')} at each step, but got {x.shape[-1]} in {shape(x)}."
    )
    if x.ndim == 3 and x.shape[1] == wanted:
        return Fault(problem, "The features are second. Put them last with .transpose(1, 2).")
    if x.ndim == 2 and wanted == 1:
        return Fault(problem, "Give each step a dimension of features with .unsqueeze(2).")
    fix = f"Build it with {argument}={x.shape[-1]}, or project the input with an nn.Linear."
    return Fault(problem, fix, argument)


def _hidden_fault(call: Call, x: Tensor) -> Fault | None:
    layer, hidden = call.target, call.tensors[1:2]
    if not hidden or x.ndim != 3:
        return None
    rows = x.shape[0 if layer.batch_first else 1]
    states = layer.num_layers * (2 if layer.bidirectional else 1)
    wanted = [states, rows, layer.proj_size or layer.hidden_size]
    if list(hidden[0].shape) == wanted:
        return None
    return Fault(
        f"expects a hidden state {wanted}, but got {shape(hidden[0])}.",
        "It is [layers * directions, B, hidden_size], even with batch_first=True. Leave it out to "
        "start from zeros.",
    )


def _attention(layer: Any, x: Tensor) -> Fault | None:
    if isinstance(layer, nn.MultiheadAttention):
        return _steps_fault(layer.embed_dim, x, "embed_dim")
    return _steps_fault(layer.self_attn.embed_dim, x, "d_model")


_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_RULES: list[tuple[Any, Callable[[Any, Tensor], Fault | None]]] = [
    (nn.Linear, _linear),
    ((nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED), _convolution),
    (_POOLS, _pool),
    (_NORMS, _norm),
    (nn.GroupNorm, lambda layer, x: _channels_fault(layer.num_channels, x, "num_channels")),
    (nn.LayerNorm | nn.RMSNorm, _layer_norm),
    (nn.Embedding | nn.EmbeddingBag, lambda layer, x: lookup_fault(layer.num_embeddings, x)),
    (nn.RNNBase | nn.RNNCellBase, lambda layer, x: _steps_fault(layer.input_size, x, "input_size")),
    (_ATTENTION, _attention),
]
