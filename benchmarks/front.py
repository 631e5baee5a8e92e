"""What pruning saves with two metrics, and how much of the front it keeps.

    python benchmarks/front.py [--sampler tpe] [--seeds 5] [--first-seed 0] [--synthetic]

An MLP learns scikit-learn's digits, and is judged by its accuracy and its number of parameters.
The hypervolume is the area that the front covers above an accuracy of 0.8, over the logarithm of
the sizes up to the largest. The synthetic task is harder, so its area begins at 0.5.
"""

import argparse
import math
import tempfile

import torch
from sklearn.datasets import load_digits, make_classification
from torch import nn

import feedline as fl

TRIALS, EPOCHS, WIDEST = 60, 27, 128
SPACE = {"width": {"int": [2, WIDEST], "log": True}, "lr": {"loguniform": [1e-4, 0.3]}}


def size_of(width):
    return 65 * width + 10 * (width + 1)


def train(trial, x, y):
    width = trial.params["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"])
    for _ in range(EPOCHS):
        for rows in torch.randperm(1200).split(150):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        accuracy = (model(x[1200:]).argmax(1) == y[1200:]).float().mean()
        trial.report(accuracy=accuracy, size=size_of(width))


def hypervolume(front, lowest):
    area, right = 0, math.log(size_of(WIDEST))
    for metrics in (trial["metrics"] for trial in front):  # The largest comes first.
        left = math.log(metrics["size"])
        area, right = area + max(metrics["accuracy"] - lowest, 0) * (right - left), left
    return area


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sampler", choices=["tpe", "random"], default="tpe")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--synthetic", action="store_true")
    arguments = parser.parse_args()
    data, scale, lowest = load_digits(return_X_y=True), 16, 0.8
    if arguments.synthetic:
        shape = {"n_informative": 12, "n_redundant": 20, "n_classes": 10, "class_sep": 2}
        data, scale, lowest = make_classification(1800, 64, **shape, random_state=0), 4, 0.5
    x, y = map(torch.tensor, data)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    function = fl.with_parameters(train, x=x[order].float() / scale, y=y[order])
    search = {"metric": ["accuracy", "size"], "mode": ["max", "min"], "steps": EPOCHS}
    search |= {"trials": TRIALS, "sampler": arguments.sampler, "jobs": 1, "quiet": True}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            whole, pruned = (
                fl.sweep(function, SPACE, seed=seed, pruner=name, out=f"{folder}/{name}", **search)
                for name in ("none", "asha")
            )
        saved = 1 - pruned.trials["steps"].sum() / whole.trials["steps"].sum()
        kept = hypervolume(pruned.front, lowest) / hypervolume(whole.front, lowest)
        print(f"seed {seed}: {saved:.1%} of the steps saved, {kept:.1%} of the hypervolume kept")


if __name__ == "__main__":
    main()
