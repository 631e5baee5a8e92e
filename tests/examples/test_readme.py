"""The README's examples, run as they stand there."""

import re
from pathlib import Path

README = (Path(__file__).parents[2] / "README.md").read_text()
SWEEP, LOOP = re.findall(r"(?s)```python\n(.*?)```", README)


def executed(source):
    variables = {"__name__": "__main__"}
    exec(source, variables)
    return variables


def test_the_sweep_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = executed(SWEEP)["run"]
    assert len(run.trials) == 8
    assert run.best["metrics"]["error"] < 0.1


def test_the_loop_trains_on_the_loaders_device():
    names = executed(LOOP)
    assert names["loader"].epoch == 10
    assert names["batch"]["x"].device.type == names["device"]
