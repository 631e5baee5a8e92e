"""The objects that a trial tracks: what can be tracked, and their state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from feedline.errors import ModelError
from feedline.training.checkpoint import pack


def require_trackable(name: str, obj: object) -> None:
    methods = ("state_dict", "load_state_dict")
    has_state = not isinstance(obj, type) and all(callable(getattr(obj, m, None)) for m in methods)
    if not has_state and not isinstance(obj, dict):
        is_loader = isinstance(obj, torch.utils.data.DataLoader)
        raise ModelError(
            f"trial.track got {name} of type {type(obj).__name__}, which has no state_dict and "
            "load_state_dict. "
            + (
                "Use fl.Loader in its place, or leave it out and call trial.checkpoint()."
                if is_loader
                else f"Keep numbers and tensors in a dict, and track that: state={{{name!r}: ...}}."
            )
        )


def is_plain(obj: object) -> bool:
    return isinstance(obj, dict) and not hasattr(obj, "state_dict")


def state_of(obj: Any) -> Any:
    return obj if is_plain(obj) else obj.state_dict()


def packed(objects: Mapping[str, Any]) -> bytes:
    return pack({name: state_of(obj) for name, obj in objects.items()})


def own_state(obj: Any) -> Any:
    """What each rank keeps for itself in a checkpoint, beside rank 0's `state_of`."""
    if isinstance(obj, nn.Module):
        return {
            "training": [module.training for module in obj.modules()],
            "requires_grad": [parameter.requires_grad for parameter in obj.parameters()],
            "grads": [parameter.grad for parameter in obj.parameters()],
        }
    if is_plain(obj):
        moved = [k for k, value in obj.items() if isinstance(value, Tensor) and not value.is_cpu]
        return {"items": obj, "on_device": moved}
    return None


def restore(obj: Any, state: Any, own: Any, device: torch.device) -> None:
    if is_plain(obj):
        obj.clear()
        obj.update(own["items"])
        obj.update({key: obj[key].to(device) for key in own["on_device"]})
        return
    obj.load_state_dict(state)
    if isinstance(obj, nn.Module):
        for module, training in zip(obj.modules(), own["training"], strict=True):
            module.training = training
        saved = zip(obj.parameters(), own["requires_grad"], own["grads"], strict=True)
        for parameter, requires_grad, grad in saved:
            parameter.requires_grad_(requires_grad)
            parameter.grad = None if grad is None else grad.to(parameter.device)
