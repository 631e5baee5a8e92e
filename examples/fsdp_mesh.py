"""Train with FSDP2 and tensor parallelism, and resume on a mesh of another shape.

    torchrun --nproc-per-node 4 examples/fsdp_mesh.py checkpoints --tp 2 --stop-at 6
    torchrun --nproc-per-node 3 examples/fsdp_mesh.py checkpoints --tp 1

The first run has two data-parallel positions of two ranks each, and the second has three of one.
torch.distributed.checkpoint saves the model, the optimizer and the loader together. The run ends
at the same weights however it is cut up, within rounding error.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import feedline as fl


def build():
    """Return the model and the data, which are the same on all ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 6))
    noisy, clean = torch.randn(300, 6), torch.randn(40, 6)
    sources = {
        "noisy": {"x": noisy, "y": noisy.flip(1) + 0.3 * torch.randn_like(noisy)},
        "clean": {"x": clean, "y": clean.flip(1)},
    }
    annealing = [(0, {"noisy": 9, "clean": 1}), (400, {"noisy": 1, "clean": 1})]
    return model, fl.Mix(sources, annealing)


def train(args, device_type):
    shape = dist.get_world_size() // args.tp, args.tp
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=("dp", "tp"))
    model, data = build()
    # The ranks of one data-parallel position get the same rows.
    loader = fl.Loader(data, global_batch_size=32, shuffle=True, repeat=True, group=mesh["dp"])
    model.to(loader.device)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

    def everything():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    # A checkpoint's metadata is written last, so one that has it is complete.
    if saved := sorted(args.folder.glob("step-*/.metadata")):
        dcp.load(state := everything(), checkpoint_id=saved[-1].parent)  # It restores the loader.
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    for batch in loader:
        if (now := loader.current).step >= args.stop_at:
            break
        loss = nn.functional.mse_loss(model(batch["x"]), batch["y"]) * now.weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses = fl.all_gather(loss.item(), group=mesh["dp"])
        if dist.get_rank() == 0:
            print(f"step {now.step} loss {sum(losses) / len(losses):.6f}")
        if (done := now.step + 1) % 100 == 0 or done == args.stop_at:
            dcp.save(everything(), checkpoint_id=args.folder / f"step-{done:08d}")


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="where the checkpoints are kept")
parser.add_argument("--tp", type=int, default=1, help="the number of tensor-parallel ranks")
parser.add_argument("--stop-at", type=int, default=20, help="stop after this many steps in all")

if __name__ == "__main__":
    arguments = parser.parse_args()
    # NCCL needs a GPU for each rank. With fewer, all train on the CPU.
    if gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(fl.topology().device)
    dist.init_process_group("nccl" if gpus else "gloo")
    train(arguments, "cuda" if gpus else "cpu")
    dist.barrier()
    dist.destroy_process_group()
