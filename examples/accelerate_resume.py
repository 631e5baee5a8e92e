"""Train with Accelerate, stop in the middle of an epoch, and go on with another number of ranks.

    torchrun --nproc-per-node 2 examples/accelerate_resume.py checkpoints --stop-at 3
    torchrun --nproc-per-node 3 examples/accelerate_resume.py checkpoints

The loader needs neither `prepare` nor `skip_first_batches`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed.nn  # Left to DDP, this import keeps gloo alive, which can abort the exit.
from accelerate import Accelerator
from torch.nn.functional import mse_loss

import feedline as fl

EPOCHS = 2


def train(accelerator: Accelerator, folder: Path, stop_at: int | None) -> None:
    torch.manual_seed(0)
    x = torch.randn(97, 4)
    data = fl.Table({"x": x, "y": x.sum(1, keepdim=True)})
    loader = fl.Loader(data, global_batch_size=16, shuffle=True, seed=0, device=accelerator.device)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    # An existing script may keep the loader in this call: it comes back as it is.
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    accelerator.register_for_checkpointing(loader)
    if (folder / "last").exists():
        accelerator.load_state(folder / "last")

    while loader.epoch < EPOCHS:
        for batch in loader:
            now = loader.current
            optimizer.zero_grad()
            # The weight makes up for ranks with unequal shares, and is 0 for a filler row.
            accelerator.backward(mse_loss(model(batch["x"]), batch["y"]) * now.weight)
            optimizer.step()

            rows = fl.all_gather(now.rows.tolist())
            accelerator.print(f"epoch {now.epoch} step {now.step} rows by rank {rows}")
            accelerator.save_state(folder / "last")
            if now.step + 1 == stop_at:
                return

    evaluation = fl.Loader(data, batch_size=16, device=accelerator.device)
    with torch.no_grad():
        predictions = evaluation.gather([model(batch["x"]) for batch in evaluation])
    accelerator.print(f"loss {mse_loss(predictions, x.sum(1, keepdim=True)):.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--stop-at", type=int, help="stop once this many steps are done")
    arguments = parser.parse_args()
    # NCCL needs a GPU for each rank. With fewer, all train on the CPU.
    gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # Without cpu=True, Accelerate would run CPU processes as unconnected copies.
    accelerator = Accelerator(cpu=not gpus)
    train(accelerator, arguments.folder, arguments.stop_at)
    accelerator.end_training()
