"""Run folders of every format, each with a best trial and with checkpoints.

The samples never change. A new format gets new ones beside them.
"""

import json
import shutil
from pathlib import Path

import pytest

import feedline as fl

SAMPLES = Path(__file__).with_name("samples")
EXPECTED = {
    name: expected
    for path in sorted(SAMPLES.glob("expected*.json"))
    for name, expected in json.loads(path.read_text()).items()
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_shows_predicts_reports_and_resumes(command, project, foreground, name):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    before = contents(name)
    run, expected = fl.Run(name), EXPECTED[name]
    assert run.to_dict() == expected["shown"] | {"positive": {"kind": "Yes"}}
    predicted = run.predict("data.csv")["kind_Yes"].head(5).to_list()
    assert predicted == pytest.approx(expected["predicted"], rel=1e-4)
    command("report", name, "--out", "report.html")
    command("replay", name, "--trial", 0)
    assert contents(name) == before

    assert "cannot be used" not in command("tune", name).stderr
    assert foreground.history[0].checkpoints
    losses = fl.Run(name).trials["val_loss"].to_list()
    assert losses == pytest.approx(expected["resumed"], rel=1e-4)
    assert json.loads(Path(name, "run.json").read_text())["format"] == 3
