"""Giving a model the rows of an `fl.Pack`, so that each example attends only to itself."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DataCollatorWithPadding, Trainer, default_data_collator
from transformers.trainer_utils import RemoveColumnsCollator

from feedline.data.corpus.packing import IGNORED, LABELS
from feedline.errors import ModelError

_PROBED_TOKENS = 8
_LEAST_LEAK = 1e-5
"""A change that is a smaller fraction of the largest output is taken for rounding."""


def packed_column(batch: Any) -> str | None:
    """Return the name of the column that has `<name>_positions` of its shape beside it."""
    for name in batch if isinstance(batch, Mapping) else ():
        shape = getattr(batch.get(f"{name}_positions"), "shape", None)
        if shape and shape == getattr(batch[name], "shape", None):
            return str(name)
    return None


@dataclass(frozen=True)
class PackCollator:
    """The Trainer's collator, except that packed rows keep their positions and are not padded."""

    plain: Any

    def __call__(self, rows: Any) -> Any:
        if not isinstance(rows, list) or (name := packed_column(rows[0])) is None:
            return self.plain(rows)
        collate = self.plain
        if isinstance(collate, RemoveColumnsCollator):
            kept = {name, f"{name}_positions", *collate.signature_columns}
            rows = [{key: row[key] for key in row if key in kept} for row in rows]
            collate = collate.data_collator
        return (default_data_collator if type(collate) is DataCollatorWithPadding else collate)(
            rows
        )


class PackedInputs:
    """Turns a packed batch into a model's arguments. Any other batch is left as it is."""

    def __init__(self) -> None:
        self._verified: type | None = None

    def __call__(self, trainer: Trainer, wrapped: nn.Module, batch: Any) -> Any:
        if (name := packed_column(batch)) is None:
            return batch
        model: Any = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
        parameters = inspect.signature(model.forward).parameters
        has_own_loss = type(trainer).compute_loss is not Trainer.compute_loss
        takes_positions = "input_ids" in parameters and "position_ids" in parameters
        if f"{name}_positions" in parameters or (
            has_own_loss and not (takes_positions and name == "input_ids")
        ):
            return batch  # The user's own code reads the columns.
        if not takes_positions:
            raise _cannot_separate(model, name, "takes no input_ids with position_ids")
        ids, positions = batch[name].long(), batch[f"{name}_positions"].long()
        inputs = {key: batch[key] for key in batch if has_own_loss or key in parameters}
        inputs |= {key: batch[key] for key in trainer.label_names if key in batch}
        # transformers finds the examples by their positions only if there is no mask.
        inputs.pop("attention_mask", None)
        inputs |= _arguments(model, parameters, ids, positions)
        labels = batch.get(LABELS, ids if LABELS in parameters and not has_own_loss else None)
        if labels is not None and labels.shape == ids.shape:
            inputs[LABELS] = labels.long()
            if LABELS not in batch or _is_causal(model):  # No token leads up to these.
                inputs[LABELS] = inputs[LABELS].masked_fill(positions == 0, IGNORED)
        if self._verified is not type(model):
            if _leaks(wrapped, model, parameters, ids.to(trainer.args.device)):
                raise _cannot_separate(model, name, "lets one example of a row affect the next")
            self._verified = type(model)
        return inputs


def _arguments(
    model: Any, parameters: Collection[str], ids: Tensor, positions: Tensor
) -> dict[str, Any]:
    arguments: dict[str, Any] = {"input_ids": ids, "position_ids": positions}
    if "use_cache" in parameters:  # With a cache, too, the positions would be disregarded.
        arguments["use_cache"] = False
    if "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", "")):
        # Flash attention reads the positions only in a batch of one row.
        starts = (positions.flatten() == 0).nonzero().flatten()
        bounds = torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
        arguments |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds)
        arguments |= dict.fromkeys(("max_length_q", "max_length_k"), int(bounds.diff().max()))
    return arguments


def _is_causal(model: Any) -> bool:
    return bool(hasattr(model, "can_generate") and model.can_generate())


def _leaks(wrapped: nn.Module, model: Any, parameters: Collection[str], ids: Tensor) -> bool:
    """Try whether changing the first example of a row changes the output for the second.

    Another row stays as it is, and shows how much rounding differs, as in a mixture of experts.
    """
    half = max(min(_PROBED_TOKENS, ids.shape[1]) // 2, 1)
    tokens, places = torch.unique(ids), torch.arange(2 * half, device=ids.device)

    def second_examples(shift: int) -> Tensor:
        rows = tokens[torch.stack([places + shift * (places < half), places]) % len(tokens)]
        inputs = _arguments(model, parameters, rows, (places % half).repeat(2, 1))
        if LABELS in parameters and not hasattr(model, "can_generate"):  # It may need them.
            inputs[LABELS] = rows.masked_fill(places <= half, IGNORED)
        outputs = wrapped(**inputs)
        while not isinstance(outputs, Tensor):
            named = outputs if isinstance(outputs, Mapping) else dict(enumerate(outputs))
            outputs = named.get("logits", next(iter(named.values())))
        return outputs[:, half:] if outputs.ndim > 2 else outputs

    modes = {module: module.training for module in wrapped.modules()}
    wrapped.eval()
    try:
        with torch.no_grad():
            before, after = second_examples(0), second_examples(1)
    finally:
        for module, mode in modes.items():
            module.training = mode
    change = (after - before).abs()
    rounding = max(_LEAST_LEAK, 2 * torch.finfo(before.dtype).eps) * before.abs().max()
    if before.ndim > 1:
        rounding = rounding + 10 * change[1].max()
    return bool(change.max() > rounding)


def _cannot_separate(model: Any, name: str, reason: str) -> ModelError:
    return ModelError(
        f"{type(model).__name__} {reason}, so it cannot keep the examples of a packed row apart. "
        "Use the examples without fl.Pack. Or, to let them attend to each other, leave "
        f"'{name}_positions' out of the batch in a collator or the loader's transform."
    )
