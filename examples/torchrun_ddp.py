"""Train with DDP, stop in the middle of an epoch, and go on with another number of ranks.

    torchrun --nproc-per-node 2 examples/torchrun_ddp.py checkpoints --stop-at 3
    torchrun --nproc-per-node 3 examples/torchrun_ddp.py checkpoints

However the run is cut up, it takes the same steps and ends at the same loss.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Left to DDP, this import keeps gloo alive, which can abort the exit.
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import feedline as fl

EPOCHS = 2


def train(folder: Path, stop_at: int | None) -> None:
    torch.manual_seed(0)
    x = torch.randn(97, 4)
    data = fl.Table({"x": x, "y": x.sum(1, keepdim=True)})
    loader = fl.Loader(data, global_batch_size=16, shuffle=True, seed=0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(loader.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)

    checkpoint = folder / "last.pt"
    stateful = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            stateful[name].load_state_dict(state)

    first = dist.get_rank() == 0
    while loader.epoch < EPOCHS:
        for batch in loader:
            now = loader.current
            optimizer.zero_grad()
            # The weight makes up for ranks with unequal shares, and is 0 for a filler row.
            (mse_loss(model(batch["x"]), batch["y"]) * now.weight).backward()
            optimizer.step()

            rows = fl.all_gather(now.rows.tolist())
            if first:
                print(f"epoch {now.epoch} step {now.step} rows by rank {rows}")
                # The loader's state is the same on all ranks, so one of them saves it.
                folder.mkdir(parents=True, exist_ok=True)
                states = {name: part.state_dict() for name, part in stateful.items()}
                torch.save(states, folder / "unfinished.pt")
                (folder / "unfinished.pt").replace(checkpoint)
            if now.step + 1 == stop_at:
                return

    evaluation = fl.Loader(data, batch_size=16)
    with torch.no_grad():
        predictions = evaluation.gather([model(batch["x"]) for batch in evaluation])
    if first:
        print(f"loss {mse_loss(predictions, x.sum(1, keepdim=True)):.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--stop-at", type=int, help="stop once this many steps are done")
    arguments = parser.parse_args()
    # NCCL needs a GPU for each rank. With fewer, all train on the CPU.
    if gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(fl.topology().device)
    dist.init_process_group("nccl" if gpus else "gloo")
    train(arguments.folder, arguments.stop_at)
    dist.destroy_process_group()
