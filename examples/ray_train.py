"""Train data-parallel with Ray Train. All workers on a machine read one copy of the data.

    python examples/ray_train.py results --workers 2
    python examples/ray_train.py /mnt/shared/results --workers 8 --gpus --address auto

Any number of workers takes the same steps, and ends at the same loss.
"""

import argparse
import tempfile
from pathlib import Path

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model
from torch.nn.functional import mse_loss

import feedline as fl
from feedline.sharing.private_ray import private_ray

EPOCHS = 2


def train(config: dict, data: fl.Table) -> None:
    # The loader finds its rank and its device, so it needs no prepare_data_loader.
    loader = fl.Loader(data, global_batch_size=16, shuffle=True, seed=0)
    torch.manual_seed(0)
    network = torch.nn.Linear(4, 1)
    model = prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            # The weight makes up for ranks with unequal shares, and is 0 for a filler row.
            (mse_loss(model(batch["x"]), batch["y"]) * loader.current.weight).backward()
            optimizer.step()

    # Ray keeps only rank 0's metrics, so they are computed from all ranks' rows.
    evaluation = fl.Loader(data, batch_size=16)
    with torch.no_grad():
        errors = evaluation.gather([network(batch["x"]) - batch["y"] for batch in evaluation])
    metrics = {"loss": errors.square().mean().item(), "rows": len(errors)}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if fl.topology().rank == 0:
            torch.save(network.state_dict(), Path(folder, "model.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def main(folder: Path, workers: int, gpus: bool) -> None:
    x = torch.randn(97, 4, generator=torch.Generator().manual_seed(0))
    with fl.with_parameters(train, data=fl.Table({"x": x, "y": x.sum(1, keepdim=True)})) as loop:
        result = TorchTrainer(
            loop,
            train_loop_config={"lr": 0.02},
            scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=gpus),
            run_config=ray.train.RunConfig(storage_path=str(folder.resolve())),
        ).fit()
    print(f"loss {result.metrics['loss']:.6f} over {result.metrics['rows']} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where Ray keeps the checkpoint")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", action="store_true", help="give each worker a GPU")
    parser.add_argument("--address", help="a Ray cluster (default: a private instance)")
    arguments = parser.parse_args()
    with (
        ray.init(arguments.address)
        if arguments.address
        else private_ray(num_cpus=arguments.workers)
    ):
        main(arguments.folder, arguments.workers, arguments.gpus)
