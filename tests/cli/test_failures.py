"""Streams that cannot take what a real process writes, and settings that stop it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl


def status_and_errors(*arguments, **options):
    options = {"stderr": subprocess.PIPE} | options
    done = subprocess.run([sys.executable, "-m", "feedline", *arguments], check=False, **options)
    return done.returncode, done.stderr


@pytest.fixture
def unread():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.slow
def test_a_sweep_whose_log_has_lost_its_reader_fails_no_trial(project, unread):
    experiment = project.experiment(forward="print('grün')", train={"epochs": 1})
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    options = {"stdout": unread, "stderr": unread, "env": ascii_only}
    assert status_and_errors("tune", experiment, "--out", "run", "--jobs", "1", **options)[0] == 141
    assert set(fl.Run("run").trials["state"]) == {"complete"}


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_results_for_a_full_disk_get_a_message():
    with Path("/dev/full").open("w") as full:
        status, errors = status_and_errors("schema", stdout=full)
    assert (status, errors) == (
        1,
        b"Error: Cannot write the output: No space left on device. Make room.\n",
    )


@pytest.mark.slow
def test_init_writes_utf_8_in_any_locale(project):
    Path("data.csv").write_bytes(Path("data.csv").read_bytes().replace(b"kind", "größe".encode()))
    text = project.run("init", "data.csv", "--label", "price", PYTHONIOENCODING="ascii").stdout
    assert "größe: " in text


def test_a_bad_checkpoint_interval_is_refused(project, command, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "10s")
    assert "is '10s'" in command("tune", project.experiment(), status=2).stderr


def test_show_tells_of_a_sweep_that_stopped_after_its_last_trial(project, command):
    command("tune", project.experiment(train={"epochs": 1}, search={"control": True}), "--out", "r")
    assert "to go" not in command("show", "r").stdout
    entries = Path("r/journal.jsonl").read_text().splitlines(keepends=True)
    # The journal ends with the control's end, the inputs' importances and the test.
    for lost, pending in [(1, "The test of the best trial to go"), (3, "The control to go")]:
        Path("r/journal.jsonl").write_text("".join(entries[:-lost]))
        assert pending in command("show", "r").stdout


def test_a_folder_that_is_moved_during_its_sweep_resumes_in_its_new_place(project, command):
    forward = "if Path('run/journal.jsonl').exists(): Path('run').rename('moved')"
    experiment = project.experiment(forward=forward, train={"epochs": 1})
    assert "moved or deleted" in command("tune", experiment, "--out", "run", status=1).stderr
    assert not Path("run").exists()
    assert "3 complete" in command("tune", "moved").stdout
