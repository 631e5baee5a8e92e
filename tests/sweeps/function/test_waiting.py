"""What a sweep records of its trials' waiting for data."""

import time
from pathlib import Path

import pytest

import feedline as fl
from feedline.cli.runs import open_run
from feedline.report import render


class Rows:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 5

    def __getitem__(self, row):
        time.sleep(self.seconds)
        return row


def train(trial):
    loader = fl.Loader(Rows(trial.params["read"]), 1)
    for epoch in range(2):
        for _ in loader:
            time.sleep(trial.params["model"])
        trial.report(loss=1 / (epoch + 1))


@pytest.mark.slow
def test_show_and_the_report_give_the_advice_only_where_trials_wait(command):
    options = {"metric": "loss", "mode": "min", "trials": 1, "quiet": True}
    fl.sweep(train, {"read": 0.04, "model": 0}, out="reads", **options)
    fl.sweep(train, {"read": 0, "model": 0.04}, out="computes", **options)

    [trial] = open_run(Path("reads")).study.trials.values()
    waited, seconds = trial.waiting
    assert 0.4 <= waited <= seconds
    for text in (command("show", "reads").output, render(open_run(Path("reads")))):
        assert "The trials waited for data" in text
        assert "Trial 0 waits for data" in text
        assert "Wrap the dataset in fl.cached" in text
    assert "waited" not in command("show", "computes").output
    assert "Waiting for data" in render(open_run(Path("computes")))
    assert fl.Run("reads").best["history"] == fl.Run("computes").best["history"]
    assert "wait" not in command("show", "reads", "--json").output
