"""A trial whose model is sharded over two real ranks by FSDP2."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

X = torch.linspace(-1, 1, 96).reshape(24, 4)


def net():
    """Its shards are uneven, and one rank has no part of the last layer."""
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, 1))


def train(trial):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, mesh = net(), init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    loader = fl.Loader({"x": X}, global_batch_size=8, shuffle=True)
    if trial.params["tracks"]:
        trial.track(model=model, optimizer=optimizer, loader=loader)
    for epoch in range(trial.step, 3):
        for batch in loader:
            die_if_asked(loader.current.step)
            (model(batch["x"]) - batch["x"][:, :1]).square().mean().backward()
            if loader.current.step % 2:  # So some gradients outlast a batch, and an evaluation.
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            trial.report(loss=(model.eval()(X) - X[:, :1]).square().mean(), order=epoch % 2)
        model.train()


def die_if_asked(step):
    if fl.topology().rank:
        with Path("steps").open("a") as steps:
            steps.write(str(step))
        if Path(f"die-{step}").exists():
            Path(f"die-{step}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def test_it_resumes_exactly_after_kills_and_keeps_its_whole_weights(tmp_path, monkeypatch, outcome):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    options = {"metric": "order", "mode": "max", "sampler": "grid", "jobs": 1}
    options["resources"] = {"workers": 2, "gpus": 0}
    whole = fl.sweep(train, {"tracks": {"choice": [True, False]}}, out="whole", **options)
    tracked, untracked = (trial["history"] for trial in whole.to_dict()["trials"])
    assert tracked == untracked
    (model := net()).load_state_dict(whole.state("model"))
    loss = (model.eval()(X) - X[:, :1]).square().mean().item()
    assert loss == pytest.approx(tracked[1]["loss"])

    Path("steps").unlink()
    for step in (1, 7):  # Before the optimizer has a state, and with gradients that are pending.
        Path(f"die-{step}").touch()
    fl.sweep(train, {"tracks": {"choice": [True, False]}}, out="run", **options)
    assert outcome("run") == outcome("whole")
    assert Path("steps").read_text().count("3") == 2
