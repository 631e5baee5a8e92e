"""Tune a learning rate with Ray Tune. All trials on a machine read one copy of the data.

python examples/ray_tune.py results
python examples/ray_tune.py /mnt/shared/results --address auto    # on a running cluster
"""

import argparse
from pathlib import Path

import ray
import torch
from ray import tune
from torch.nn.functional import mse_loss

import feedline as fl
from feedline.sharing.private_ray import private_ray

EPOCHS = 3


def train(config: dict, training: fl.Table, validation: fl.Table) -> None:
    # The device is the trial's GPU if Tune gave it one.
    loader = fl.Loader(training, batch_size=32, shuffle=True)
    evaluation = fl.Loader(validation, batch_size=128)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to(loader.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
        with torch.no_grad():
            errors = evaluation.gather([model(batch["x"]) - batch["y"] for batch in evaluation])
        tune.report({"val_loss": errors.square().mean().item()})


def main(folder: Path) -> None:
    x = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0))
    table = fl.Table({"x": x, "y": x.sum(1, keepdim=True)})
    # The two selections refer to the same columns, which are stored once.
    training, validation = table.select(slice(800)), table.select(slice(800, None))
    with fl.with_parameters(train, training=training, validation=validation) as trainable:
        results = tune.Tuner(
            trainable,
            param_space={"lr": tune.grid_search([0.0001, 0.003, 0.1])},
            tune_config=tune.TuneConfig(
                metric="val_loss", mode="min", max_concurrent_trials=2, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=str(folder.resolve()), verbose=0),
        ).fit()
    if results.errors:  # fit() returns normally even if trials have failed.
        raise results.errors[0]
    best = results.get_best_result()
    print(f"best of {len(results)}: lr {best.config['lr']} val_loss {best.metrics['val_loss']:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where Ray keeps the results")
    parser.add_argument("--address", help="a Ray cluster (default: a private instance)")
    arguments = parser.parse_args()
    with ray.init(arguments.address) if arguments.address else private_ray():
        main(arguments.folder)
