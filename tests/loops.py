"""Training loops for the tests of `fl.sweep`. Workers import this by name."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import feedline as fl

EPOCHS = 3
SPACE = {"lr": {"loguniform": [0.01, 0.1]}, "schedule": {"choice": ["top", "before", "after"]}}
EACH_ORDER = [{"schedule": order} for order in SPACE["schedule"]["choice"]]


def data():
    x = torch.linspace(-1, 1, 96).reshape(24, 4)
    return {"x": x, "y": x.sum(1, keepdim=True).sin()}


def moment(*name):
    """Kill the driver, whose id is in DRIVER, and this worker if KILL_AT names this moment."""
    if os.environ.get("KILL_AT") == " ".join(map(str, name)):
        # A worker may be ahead of the driver, which writes its checkpoints.
        while (
            name[1] != "step" and not Path(f"run/trials/{name[0]}/checkpoint.safetensors").exists()
        ):
            time.sleep(0.01)
        os.kill(int(os.environ["DRIVER"]), signal.SIGKILL)
        os.killpg(0, signal.SIGKILL)


def train(trial, data):
    """It has dropout, a scheduler at any of three places, and gradients that outlast a batch."""
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).to(trial.device)
    optimizer = torch.optim.SGD(model.parameters(), trial.params["lr"], momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    loader, sums = fl.Loader(data, global_batch_size=8, shuffle=True), {}
    module = nn.parallel.DistributedDataParallel(model) if fl.topology().world_size > 1 else model
    trial.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, sums=sums)
    order = trial.params["schedule"]
    for epoch in range(trial.step, EPOCHS):
        if order == "top" and epoch:
            scheduler.step()
        sums["loss"], sums["noise"] = 0.0, torch.rand(()).item()
        for batch in loader:
            loss = nn.functional.mse_loss(module(batch["x"]), batch["y"])
            loss.backward()
            if loader.current.step % 2:
                optimizer.step()
                optimizer.zero_grad()
            sums["loss"] += loss.item()
            moment(trial.number, "batch", loader.current.step)
        if order == "before":
            scheduler.step()
        moment(trial.number, "unreported", epoch)
        trial.report(**sums, rate=scheduler.get_last_lr()[0])
        moment(trial.number, "reported", epoch)
        if order == "after":
            scheduler.step()


def bowl(trial):
    """A quick function whose trials differ in how long they take."""
    for step in range(trial.step, 5):
        time.sleep(trial.seed % 7 / 1000)
        moment(trial.number, "step", step)
        trial.report(loss=(trial.params["x"] - 2) ** 2 + 1 / (step + 1))


def stubborn(trial):
    """Its deed is to hang, to exhaust its process, or to do neither."""
    deed, spoiled = trial.params["deed"], Path(f"spoiled-{os.getpid()}")
    if deed == "hang":
        time.sleep(600)
    if deed in ("assert", "memory"):
        spoiled.touch()
    if deed == "memory":
        torch.empty(1 << 60, dtype=torch.uint8)
    if spoiled.exists():
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    return 1.0


def ranked(trial, data):
    deed, rank = trial.params["deed"], fl.topology().rank
    if deed == "train":
        return train(trial, data)
    loader = fl.Loader(data, global_batch_size=8)
    trial.track(loader=loader)
    for _ in range(trial.step, 2):
        rows = sum(len(batch["x"]) for batch in loader)
        if rank == 0 or deed == "all report":
            trial.report(loss=rows + 100 * rank)
    return None
