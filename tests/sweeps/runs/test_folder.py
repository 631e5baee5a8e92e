"""Run folders that are damaged, or replaced under their sweep."""

import shutil
from pathlib import Path

import pytest

from feedline.errors import WorkFailed
from feedline.sweeps.runs.folder import RunFolder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content.rstrip(b"\0")[:-8].ljust(len(content), b"\0"))


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")


@pytest.mark.parametrize("new_run_has_begun", [False, True])
def test_a_sweep_leaves_a_new_run_in_its_place_alone(project, new_run_has_begun):
    old, new = RunFolder(Path("run")), RunFolder(Path("run"))
    holding = old.locked()
    holding.__enter__()
    old.write_metadata({})
    shutil.rmtree("run")
    with new.locked():
        new.write({new.code / "model.py": b"", new.root / ".file.partial": b""})
        if new_run_has_begun:
            new.write_metadata({"new": True})
        before = contents("run")
        for write in (lambda: old.append([{}]), lambda: old.keep_checkpoints([])):
            with pytest.raises(WorkFailed, match="moved or deleted"):
                write()
        with pytest.raises(WorkFailed, match="moved or deleted"):
            holding.__exit__(None, None, None)
        assert contents("run") == before


def test_a_running_sweep_stops_when_another_run_takes_its_place(project, command):
    forward = """
    if Path("other").exists() and Path("run/journal.jsonl").exists():
        __import__("shutil").rmtree("run")
        Path("other").rename("run")
    """
    experiment = project.experiment(forward=forward, train={"epochs": 1})
    command("tune", experiment, "--out", "other", "--trials", 1, "--seed", 5)
    before = [content for _, content in sorted(contents("other").items())]
    assert "moved or deleted" in command("tune", experiment, "--out", "run", status=1).stderr
    assert [content for _, content in sorted(contents("run").items())] == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "warning"),
    [("journal", "ahead of the journal"), ("checkpoint", "checksum"), ("start", "")],
)
def test_a_checkpoint_that_cannot_be_trusted_costs_only_time(
    project, command, tune_here, outcome, every_step, foreground, damage, warning
):
    experiment = project.experiment(search={"trials": 1})
    with pytest.raises(SystemExit):
        tune_here(experiment, "run", reports=18)
    journal = Path("run/journal.jsonl")
    if damage == "checkpoint":
        zero_the_end(Path("run/trials/0/checkpoint.safetensors"))
    else:
        journal.write_text("".join(journal.read_text().splitlines(True)[: 2 * bool(warning)]))
    assert warning in command("tune", "run").stderr
    assert bool(foreground.history[-1].checkpoints) == bool(warning)
    assert outcome("run") == tune_here(experiment, "whole")


@pytest.mark.slow
def test_tune_mends_the_best_trials_files_and_clears_old_checkpoints(project, command, outcome):
    command("tune", project.experiment(search={"pruner": "asha", "folds": 2}), "--out", "run")
    whole = outcome("run")
    best = Path("run/trials", str(whole[0]["best"]["number"]))
    predict = ["predict", "run", "data.csv", "--out", "p.csv"]
    for damage, name, reader in [
        (zero_the_end, "weights-1.safetensors", predict),
        (Path.unlink, "weights-0.safetensors", predict),
        (zero_the_end, "test.safetensors", ["report", "run"]),
    ]:
        damage(best / name)
        (best / "checkpoint.safetensors").touch()
        message = command(*reader, status=2).stderr
        assert str(best / name) in message
        assert message.endswith("feedline tune run\n")
        command("tune", "run")
        assert outcome("run") == whole
        assert not list(Path("run").rglob("checkpoint.*"))
        command(*reader)
