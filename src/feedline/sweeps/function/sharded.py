"""The state of models and optimizers that are sharded over a trial's ranks, as by FSDP2.

It is stored whole, so it reads like that of any other model. Gathering it is a collective call.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def is_sharded(obj: object) -> bool:
    if "torch.distributed.tensor" not in sys.modules:  # It is slow to import.
        return False
    if isinstance(obj, nn.Module):
        # After a forward pass alone, FSDP may hold the whole parameters in place of the shards.
        return bool(_fsdp_modules(obj)) or any(map(_is_distributed, obj.parameters()))
    return isinstance(obj, Optimizer) and any(map(_is_distributed, _parameters(obj)))


def whole_state(obj: nn.Module | Optimizer) -> dict[str, Any]:
    """Gather the state on rank 0. All ranks must call this, and the others get no tensors."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    if isinstance(obj, nn.Module):
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return get_model_state_dict(obj, options=options)
    # torch's functions for optimizers are not exact. They give a new optimizer a state by taking a
    # step, which Adam counts, and they drop the state of parameters that are frozen for a while.
    state = obj.state_dict()
    gathered = {
        index: {name: _gathered(value) for name, value in values.items()}
        for index, values in sorted(state["state"].items())
    }
    return state | {"state": gathered}


def load_whole_state(obj: nn.Module | Optimizer, state: dict[str, Any]) -> None:
    """Give this rank its shards of the state that `whole_state` returned on rank 0."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    if isinstance(obj, nn.Module):
        reshard(obj)
        set_model_state_dict(obj, state, options=StateDictOptions(full_state_dict=True))
        return
    parameters = list(_parameters(obj))
    shards = {
        index: {name: _shard(value, parameters[index]) for name, value in values.items()}
        for index, values in state["state"].items()
    }
    obj.load_state_dict(state | {"state": shards})


def reshard(model: nn.Module) -> None:
    """Have `model.parameters()` give the shards, which are what holds the gradients."""
    for module in _fsdp_modules(model):
        module.reshard()


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if _is_distributed(tensor) else tensor


def gradient_for(parameter: Any, local: Tensor) -> Tensor:
    """Return the gradient of which `local` is this rank's part."""
    if not _is_distributed(parameter):
        return local.to(parameter.device)
    gradient = torch.empty_like(parameter)
    with torch.no_grad():
        local_part(gradient).copy_(local)
    return gradient


def _gathered(value: Any) -> Any:
    if not _is_distributed(value):
        return value
    whole = value.full_tensor()
    return whole.cpu() if torch.distributed.get_rank() == 0 else None


def _shard(value: Any, parameter: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    if not (_is_distributed(parameter) and isinstance(value, Tensor) and value.ndim):
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _is_distributed(value: object) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(value, tensors.DTensor)


def _fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)] if fsdp else []


def _parameters(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
