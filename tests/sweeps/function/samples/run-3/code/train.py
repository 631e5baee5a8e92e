import random

import torch

import feedline as fl


def load():
    return {"rows": {"x": torch.arange(6.0)}, "scale": 2}


def train(trial, rows, scale):
    loader, counters = fl.Loader(rows, 2, shuffle=True, seed=0), {"sum": 0.0}
    trial.track(loader=loader, counters=counters)
    while loader.epoch < 2:
        for batch in loader:
            counters["sum"] += batch["x"][0].item() * random.random()
        trial.report(score=scale * trial.params["x"] + counters["sum"])
