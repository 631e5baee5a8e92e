"""Train with Lightning, stop in the middle of an epoch, and go on with another number of ranks.

    python examples/lightning_resume.py checkpoints --devices 2 --stop-at 3
    python examples/lightning_resume.py checkpoints --devices 3

Lightning finds the loader's `state_dict` and puts it in its own checkpoints.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import mse_loss

import feedline as fl

EPOCHS = 2


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        now = self.trainer.train_dataloader.current
        rows = fl.all_gather(now.rows.tolist())
        self.print(f"epoch {now.epoch} step {now.step} rows by rank {rows}")
        # The weight makes up for ranks with unequal shares, and is 0 for a filler row.
        return mse_loss(self.linear(batch["x"]), batch["y"]) * now.weight

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


def train(folder: Path, stop_at: int | None, devices: int) -> None:
    torch.manual_seed(0)
    x = torch.randn(97, 4)
    data = fl.Table({"x": x, "y": x.sum(1, keepdim=True)})
    # Lightning moves the batches itself.
    loader = fl.Loader(data, global_batch_size=16, shuffle=True, seed=0, device="cpu")
    model = Regression()

    # Only a checkpoint that is taken by steps or by time has Lightning's own place in the epoch.
    saver = ModelCheckpoint(folder, "last", every_n_train_steps=1, enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= devices else "cpu",
        devices=devices,
        max_epochs=EPOCHS,
        max_steps=stop_at or -1,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    checkpoint = folder / "last.ckpt"
    trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.print(f"loss {mse_loss(model.linear(x), x.sum(1, keepdim=True)):.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--stop-at", type=int, help="stop once this many steps are done")
    parser.add_argument("--devices", type=int, default=1, help="the number of ranks")
    train(**vars(parser.parse_args()))
