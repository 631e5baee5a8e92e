"""The Ray examples, run as their docstrings say. Each starts a private instance."""

import re
import subprocess
import sys

import pytest
import torch
from places import EXAMPLES
from torch.nn.functional import mse_loss

import feedline as fl

pytestmark = [pytest.mark.usefixtures("ray_folder", "preloaded"), pytest.mark.slow]


def run(script, folder, *arguments):
    command = [sys.executable, EXAMPLES / script, "results", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_tune_example_finds_the_learning_rate_that_converges(tmp_path):
    output = run("ray_tune.py", tmp_path)
    assert float(re.search(r"best of 3: lr 0\.1 val_loss (\S+)", output)[1]) < 1e-4


def test_the_train_example_on_two_workers_ends_where_one_plain_loop_does(tmp_path):
    output = run("ray_train.py", tmp_path, "--workers=2")

    x = torch.randn(97, 4, generator=torch.Generator().manual_seed(0))
    y = x.sum(1, keepdim=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    loader = fl.Loader({"x": x, "y": y}, batch_size=16, shuffle=True, seed=0)
    for batch in (*loader, *loader):
        optimizer.zero_grad()
        mse_loss(model(batch["x"]), batch["y"]).backward()
        optimizer.step()

    loss = float(re.search(r"loss (\S+) over 97 rows", output)[1])
    assert loss == pytest.approx(mse_loss(model(x), y).item(), abs=1e-5)
    [checkpoint] = tmp_path.glob("results/*/*/model.pt")
    torch.testing.assert_close(torch.load(checkpoint), model.state_dict())
