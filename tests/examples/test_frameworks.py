"""Each framework's example, stopped mid-epoch and resumed on more ranks, then on fewer."""

import json
import re

import numpy as np
import pytest
import torch
from launching import run, torchrun
from places import EXAMPLES
from torch.nn.functional import mse_loss

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

ROWS, STEPS_PER_EPOCH = 97, 7


def command(script, ranks):
    if script.startswith(("lightning", "fabric")):
        return [EXAMPLES / script, f"--devices={ranks}"]
    if script.startswith("accelerate") and ranks == 1:
        return [EXAMPLES / script]
    return torchrun(script, ranks)


def steps_in(output):
    found = re.findall(r"^epoch (\d+) step (\d+) rows by rank (.*)$", output, re.MULTILINE)
    return [(int(epoch), int(step), json.loads(rows)) for epoch, step, rows in found]


def uninterrupted():
    """The examples' training in one plain loop: each step's rows, and the final loss."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x, model = torch.randn(ROWS, 4), torch.nn.Linear(4, 1)
    y = x.sum(1, keepdim=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    loader = fl.Loader({"row": torch.arange(ROWS)}, global_batch_size=16, shuffle=True, seed=0)
    batches = [batch["row"].tolist() for _ in range(2) for batch in loader]
    for rows in batches:
        optimizer.zero_grad()
        mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return batches, mse_loss(model(x), y).item()


@pytest.mark.parametrize(
    ("script", "sizes"),
    [
        ("torchrun_ddp.py", (2, 3, 1)),
        ("accelerate_resume.py", (1, 2, 1)),
        ("lightning_resume.py", (1, 2, 1)),
        ("fabric_resume.py", (1, 2, 1)),
    ],
)
@pytest.mark.parametrize("gpus", ["", pytest.param("0", marks=pytest.mark.gpu)], ids=["CPU", "GPU"])
def test_a_run_resumed_on_more_then_fewer_ranks_is_the_uninterrupted_run(
    script, sizes, gpus, tmp_path, monkeypatch, python, frameworks_python
):
    python = python if script.startswith("torchrun") else frameworks_python
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    steps = []
    for ranks, stop in zip(sizes, (["--stop-at=3"], ["--stop-at=9"], []), strict=True):
        output = run(python, [*command(script, ranks), "checkpoints", *stop], tmp_path)
        steps += steps_in(output)

    assert [len(by_rank) for _, _, by_rank in steps] == np.repeat(sizes, [3, 6, 5]).tolist()
    assert [(epoch, step) for epoch, step, _ in steps] == [
        (step // STEPS_PER_EPOCH, step) for step in range(2 * STEPS_PER_EPOCH)
    ]
    batches = [[row for rows in by_rank for row in rows] for _, _, by_rank in steps]
    for epoch in (batches[:STEPS_PER_EPOCH], batches[STEPS_PER_EPOCH:]):
        assert sorted(row for batch in epoch for row in batch) == list(range(ROWS))
    expected_batches, expected_loss = uninterrupted()
    assert batches == expected_batches
    assert float(re.search(r"^loss (.*)$", output, re.MULTILINE)[1]) == pytest.approx(
        expected_loss, abs=1e-5
    )
