import re
import runpy
from itertools import islice

import pytest
import torch
from launching import run, torchrun
from places import EXAMPLES

import feedline as fl

pytestmark = pytest.mark.slow


def test_fsdp_resumes_on_a_mesh_of_another_shape_with_the_losses_of_a_plain_loop(
    python, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = "fsdp_mesh.py"
    output = run(python, [*torchrun(script, 4), "run", "--tp=2", "--stop-at=6"], tmp_path)
    output += run(python, [*torchrun(script, 3), "run"], tmp_path)

    model, data = runpy.run_path(str(EXAMPLES / script))["build"]()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.03), []
    loader = fl.Loader(data, global_batch_size=32, shuffle=True, repeat=True, device="cpu")
    for batch in islice(loader, 20):
        (loss := torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    found = list(map(float, re.findall(r"^step \d+ loss (\S+)$", output, re.MULTILINE)))
    assert found == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0] / 2
    assert fl.read_loader_state(tmp_path / "run/step-00000020") == loader.state_dict()
