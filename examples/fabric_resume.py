"""Train with Fabric, stop in the middle of an epoch, and go on with another number of ranks.

    python examples/fabric_resume.py checkpoints --devices 2 --stop-at 3
    python examples/fabric_resume.py checkpoints --devices 3

The loader does not go through `setup_dataloaders`, which takes only a DataLoader.
"""

import argparse
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch.nn.functional import mse_loss

import feedline as fl

EPOCHS = 2


def train(folder: Path, stop_at: int | None, devices: int) -> None:
    accelerator = "cuda" if torch.cuda.device_count() >= devices else "cpu"
    fabric = Fabric(accelerator=accelerator, devices=devices)
    fabric.launch()
    torch.manual_seed(0)
    x = torch.randn(97, 4)
    data = fl.Table({"x": x, "y": x.sum(1, keepdim=True)})
    loader = fl.Loader(data, global_batch_size=16, shuffle=True, seed=0, device=fabric.device)
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.5))

    checkpoint, state = folder / "last.ckpt", {"model": model, "sgd": optimizer, "loader": loader}
    if checkpoint.exists():
        fabric.load(checkpoint, state)

    while loader.epoch < EPOCHS:
        for batch in loader:
            now = loader.current
            optimizer.zero_grad()
            # The weight makes up for ranks with unequal shares, and is 0 for a filler row.
            fabric.backward(mse_loss(model(batch["x"]), batch["y"]) * now.weight)
            optimizer.step()

            rows = fl.all_gather(now.rows.tolist())
            fabric.print(f"epoch {now.epoch} step {now.step} rows by rank {rows}")
            fabric.save(checkpoint, state)
            if now.step + 1 == stop_at:
                return

    evaluation = fl.Loader(data, batch_size=16, device=fabric.device)
    with torch.no_grad():
        predictions = evaluation.gather([model(batch["x"]) for batch in evaluation])
    fabric.print(f"loss {mse_loss(predictions, x.sum(1, keepdim=True)):.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--stop-at", type=int, help="stop once this many steps are done")
    parser.add_argument("--devices", type=int, default=1, help="the number of ranks")
    train(**vars(parser.parse_args()))
