"""Failures that are not the trial's fault: a resume retries them, and several stop the sweep."""

import errno
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.errors import WorkFailed

X = {"x": {"uniform": [0, 1]}}


def states(path="run"):
    return fl.Run(path).trials["state"].to_list()


def read_disk(number, since):
    if number >= since and Path("unplugged").exists():
        raise OSError(errno.EIO, "Input/output error")


def test_a_lost_disk_stops_the_sweep_and_the_resume_gives_the_undisturbed_result(
    sweep, foreground, monkeypatch
):
    def train(trial):
        loader = fl.Loader(torch.arange(4.0), 2)
        trial.track(loader=loader)
        for epoch in range(trial.step, 2):
            for _ in loader:
                read_disk(trial.number * epoch, since=2)
            trial.report(loss=trial.params["x"] - epoch)

    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    options = {"trials": 10, "sampler": "random"}
    whole = sweep(train, X, out="whole", **options).to_dict()
    Path("unplugged").touch()
    with pytest.raises(WorkFailed, match=r"(?s)5 trials in a row.*Input/output error.*again"):
        sweep(train, X, **options)
    assert states() == ["complete"] * 2 + ["failed"] * 5
    Path("unplugged").unlink()
    foreground.history.clear()
    assert sweep(train, X, **options).to_dict() == whole
    assert [bool(job.checkpoints) for job in foreground.history] == [True] * 5 + [False] * 3
    assert not list(Path("run").rglob("traceback.txt"))


def wrapped():
    try:
        Path("missing").read_text()
    except OSError as error:
        raise ValueError("no data") from error


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "is_retried"),
    [
        (wrapped, True),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), True),
        (raising(RuntimeError("CUDA error: uncorrectable ECC error encountered")), True),
        (raising(RuntimeError("CUDA error: device-side assert triggered")), False),
        (raising(KeyError("width")), False),
    ],
)
def test_a_finished_sweep_retries_only_what_the_machine_failed(sweep, capsys, fail, is_retried):
    def train(trial):
        if trial.number == 1 and Path("broken").exists():
            fail()
        return -trial.number

    Path("broken").touch()
    assert sweep(train, trials=2).best["number"] == 0
    assert ("the best trial may be missing" in capsys.readouterr().err) == is_retried
    Path("broken").unlink()
    assert sweep(train, trials=2).best["number"] == is_retried


def test_points_that_always_run_out_of_memory_do_not_block_the_sweep(sweep):
    def train(trial):
        if 1 <= trial.number <= 8:
            raise MemoryError
        return 1

    with pytest.raises(WorkFailed, match="5 trials in a row"):
        sweep(train, X, trials=11, sampler="random")
    for _ in range(2):
        sweep(train, X, trials=11, sampler="random")
        assert states() == ["complete"] + ["failed"] * 8 + ["complete"] * 2


def test_failures_that_one_value_explains_do_not_stop_the_sweep(sweep):
    def train(trial):
        if trial.params["batch"] == 4096:
            raise MemoryError
        return 1

    space = {"batch": {"choice": [8, 4096, 16]}, "x": {"choice": list(range(6))}}
    sweep(train, space, trials=18, sampler="grid")
    assert states() == ["complete"] * 6 + ["failed"] * 6 + ["complete"] * 6


def test_with_lag_retries_wait_for_the_trials_that_they_depend_on(sweep, foreground):
    def train(trial):
        read_disk(trial.number, since=6)
        for step in range(3):
            trial.report(loss=trial.params["x"] - step)

    options = {"trials": 14, "sampler": "random", "pruner": "median", "steps": 3, "lag": 2}
    whole = sweep(train, X, out="whole", **options).to_dict()
    Path("unplugged").touch()
    with pytest.raises(WorkFailed, match="in a row"):
        sweep(train, X, **options)
    Path("unplugged").unlink()
    foreground.jobs = 5
    assert sweep(train, X, **options).to_dict() == whole


def test_a_table_retries_a_trial_whose_disk_was_gone(project, foreground):
    forward = """
    if self.training and len(x) > 10 and Path("unplugged").exists():
        Path("unplugged").unlink()
        raise OSError("The disk is gone")
    """
    experiment = project.experiment(forward=forward)
    whole = fl.tune(experiment, out="whole").to_dict()
    Path("unplugged").touch()
    assert fl.tune(experiment, out="run").trials["state"][0] == "failed"
    assert (
        fl.tune(experiment, out="run").to_dict()["trials"][0]["history"]
        == (whole["trials"][0]["history"])
    )
