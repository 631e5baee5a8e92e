"""The examples of docs/sweeps/sweep.md, run as they stand there."""

import re
from pathlib import Path

import pytest
from places import DOCS
from tensorboardX.proto.event_pb2 import Event

import feedline as fl

PAGE = (DOCS / "sweeps/sweep.md").read_text()
LOOP, TENSORBOARD, MLFLOW = re.findall(r"(?s)```python\n(.*?)```", PAGE)
[FILE] = re.findall(r"(?s)```yaml\n(.*?)```", PAGE)


def executed(source):
    variables = {"__name__": "__main__"}
    exec(source, variables)
    return variables


def test_the_loop_learns_and_has_a_report(command):
    run = executed(LOOP)["run"]
    assert (run.best["params"]["width"], run.best["metrics"]["error"] < 0.2) == (8, True)
    assert run.state("model")["0.weight"].shape == (8, 8)
    command("report", run.path)
    page = (run.path / "report.html").read_text()
    sections = re.findall(r'<section id="(\w+)"', page)
    assert sections == ["best", "importance", "trials", "curves", "parameters", "time", "reproduce"]


def test_the_experiment_file_runs(command):
    load = "def load():\n    return {'data': torch.ones(1000, 8)}\n"
    Path("train.py").write_text(LOOP.partition("data = torch")[0] + load)
    Path("sweep.yaml").write_text(FILE)
    assert "Best by error" in command("tune", "sweep.yaml").stdout


@pytest.mark.slow
def test_tensorboard_and_mlflow_get_each_epoch_and_the_test(project, foreground, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    page = executed(TENSORBOARD + MLFLOW)
    callbacks = [page["to_tensorboard"], page["to_mlflow"]]
    best = fl.tune(project.experiment(search={"trials": 2}), callbacks=callbacks).best
    page["writer"].close()

    [file] = Path("logs").iterdir()
    content, scalars = file.read_bytes(), {}
    while content:  # A record is its length in eight bytes, then the event between two checksums.
        size = int.from_bytes(content[:8], "little")
        for value in Event.FromString(content[12 : 12 + size]).summary.value:
            scalars.setdefault(value.tag, []).append(value.simple_value)
        content = content[16 + size :]
    losses, tested = [row["val_loss"] for row in best["history"]], best["metrics"]["test_loss"]
    assert scalars[f"val_loss/trial_{best['number']}"] == pytest.approx(losses)
    assert scalars[f"test_loss/trial_{best['number']}"] == pytest.approx([tested])

    client, run = page["client"], page["runs"][best["number"]]
    assert [metric.value for metric in client.get_metric_history(run, "val_loss")] == losses
    assert client.get_run(run).data.metrics["test_loss"] == tested
    assert client.get_run(run).data.params.keys() == best["params"].keys()
