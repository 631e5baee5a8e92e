"""Each framework's example, stopped mid-epoch and resumed on more ranks, then on fewer."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
from itertools import islice

import numpy as np
import pytest
import torch
from places import EXAMPLES
from torch.nn.functional import cross_entropy, mse_loss

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

ROWS, STEPS_PER_EPOCH = 97, 7
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}


def command(script, ranks):
    if script.startswith(("lightning", "fabric")):
        return [EXAMPLES / script, f"--devices={ranks}"]
    if script.startswith("accelerate") and ranks == 1:
        return [EXAMPLES / script]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", *loopback]
    return [*launcher, f"--nproc-per-node={ranks}", EXAMPLES / script]


def run(python, arguments, folder):
    with subprocess.Popen(
        [python.path, *arguments],
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            output, errors = process.communicate(timeout=180)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, errors
    return output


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


def test_the_language_model_resumes_on_other_ranks_to_the_weights_of_a_plain_loop(
    tmp_path, monkeypatch, python
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "torchrun_language_model.py"
    output = run(python, [*command(script, 2), "run", "--stop-at=7"], tmp_path)
    output += run(python, [*command(script, 3), "run"], tmp_path)

    # One process, which takes each global batch whole.
    example, folder = runpy.run_path(EXAMPLES / script), tmp_path / "run"
    corpora = {"web": fl.Shards(folder / "web"), "code": fl.Table.open(folder / "code.table")}
    packs = {name: fl.Pack(data, "tokens", 24, separator=0) for name, data in corpora.items()}
    options = {"shuffle": True, "seed": 0, "repeat": True, "transform": example["with_labels"]}
    loader = fl.Loader(fl.Mix(packs, {"web": 7, "code": 3}), 20, device="cpu", **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = example["LanguageModel"]()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for batch in islice(loader, 30):
        logits = model(batch["tokens"], batch["tokens_positions"])
        losses.append(cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()

    printed = list(map(float, re.findall(r"^step \d+ loss (.*)$", output, re.MULTILINE)))
    assert printed == pytest.approx([loss.item() for loss in losses], abs=1e-4)
    assert printed[-1] < printed[0] / 2
    saved = torch.load(folder / "last.pt")["model"]
    torch.testing.assert_close(saved, model.state_dict(), atol=1e-3, rtol=0)
