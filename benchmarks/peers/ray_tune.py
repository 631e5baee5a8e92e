"""Ray Tune, as usually written or by an expert: python ray_tune.py DATA usual|expert"""

import sys
from pathlib import Path

import torch
import workload
from ray import cloudpickle, tune
from torch import nn
from torch.utils.data import DataLoader, Dataset

from feedline.sharing.private_ray import private_ray


class NamedColumns(Dataset):
    def __init__(self, x, y):
        self.columns = {f"x{index}": torch.tensor(column) for index, column in enumerate(x.T)}
        self.labels = torch.tensor(y)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.columns.items()}, self.labels[row]


def usual(config, train, validation):
    model = workload.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])

    def loss_of(columns, labels):
        return nn.functional.cross_entropy(model(torch.stack([*columns.values()], 1)), labels)

    for _ in range(workload.EPOCHS):
        for batch in DataLoader(train, workload.BATCH, shuffle=True):
            optimizer.zero_grad()
            loss_of(*batch).backward()
            optimizer.step()
        with torch.no_grad():
            losses = [loss_of(*batch).item() for batch in DataLoader(validation, workload.BATCH)]
        tune.report({"loss": sum(losses) / len(losses)})


def expert(config, data):
    for loss in workload.epochs_by_hand(data, config["lr"]):
        tune.report({"loss": loss})


def main(path, style):
    data = workload.load(path)
    cloudpickle.register_pickle_by_value(workload)
    with private_ray():
        if style == "expert":
            trainable = tune.with_parameters(expert, data=data)
        else:
            train, validation = (NamedColumns(*part) for part in data)
            trainable = tune.with_parameters(usual, train=train, validation=validation)
        results = tune.Tuner(
            trainable,
            param_space={"lr": tune.loguniform(workload.LOWEST_RATE, workload.HIGHEST_RATE)},
            tune_config=tune.TuneConfig(
                num_samples=workload.TRIALS, reuse_actors=style == "expert"
            ),
            run_config=tune.RunConfig(storage_path=str(Path("results").absolute()), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]
    print(results.get_best_result("loss", "min").metrics["loss"])


if __name__ == "__main__":
    main(*sys.argv[1:])
