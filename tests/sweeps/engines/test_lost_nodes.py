"""What a sweep makes of nodes that leave. test_ray_cluster.py takes real ones away."""

from pathlib import Path

import pytest
from inline_engine import WorkerKilled

import feedline as fl
from feedline.errors import WorkFailed
from feedline.sweeps.engines.backend import NODE_LEFT
from feedline.tabular.experiment.runner import TableRunner

pytestmark = pytest.mark.usefixtures("project", "foreground")


def preempted_at_every_step(trial):
    trial.track(state={})
    for step in range(trial.step, 12):
        if not (mark := Path(f"lost-{step}")).exists():
            mark.mkdir()
            raise WorkerKilled(NODE_LEFT)
        trial.report(value=step)
        trial.checkpoint()


def test_a_trial_that_takes_checkpoints_outlasts_any_number_of_nodes(monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    assert len(fl.sweep(preempted_at_every_step, trials=1, out="run").best["history"]) == 12


def test_a_trial_that_loses_ten_nodes_without_a_checkpoint_fails(monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "1000")
    with pytest.raises(WorkFailed, match=r"died 10 times \(its node left"):
        fl.sweep(preempted_at_every_step, trials=1, out="run")


def test_another_worker_tests_the_best_trial_if_the_first_has_lost_its_node(project, monkeypatch):
    def leave_once(*arguments):
        monkeypatch.setattr(TableRunner, "test", test)
        raise WorkerKilled(NODE_LEFT)

    test = TableRunner.test
    monkeypatch.setattr(TableRunner, "test", leave_once)
    assert "test_loss" in fl.tune(project.experiment(search={"trials": 1})).best["metrics"]
    assert TableRunner.test is test
