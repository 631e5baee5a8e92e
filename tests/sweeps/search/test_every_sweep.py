"""The settings that every sweep has: time, start_with, lag and callbacks."""

import json
import time

import pytest

import feedline as fl
from feedline.errors import ExperimentError
from feedline.sweeps.settings.spaces import SearchSpace
from feedline.tabular.experiment.settings import parse

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("foreground")]

OPTIMIZERS = [{"name": "Adam"}, {"name": "SGD", "momentum": {"uniform": [0, 1]}}]
SPACE = {
    "lr": {"loguniform": [1e-4, 1]},
    "optimizer": {"choice": OPTIMIZERS},
    "sizes": {"layers": {"depth": {"int": [1, 3]}, "width": {"choice": [8, 16]}}},
    "fixed": 3,
}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"lr": 0.01, "fixed": 3}, {"lr": 0.01}),
        ({"momentum": 0.5}, {"optimizer": {"name": "SGD", "momentum": 0.5}}),
        (
            {"optimizer": {"name": "Adam"}, "sizes": [16, 8]},
            {"optimizer": OPTIMIZERS[0], "sizes": [16, 8]},
        ),
    ],
)
def test_a_first_point_has_the_given_values_and_random_others(given, expected):
    space = SearchSpace({"params": SPACE}, seed=0)
    random = space.random_point(4).values["params"]
    assert space.point_with(given, 4).values["params"] == random | expected


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"start_with": [{"lr": 5}]}, r"start_with\.0: The search space holds no point with lr: 5"),
        ({"start_with": [{}, {"rate": 0.01}]}, r"start_with\.1: 'rate' is not searched"),
        ({"time": "soon"}, r"search\.time: Expected a duration such as"),
        ({"trial_timeout": 0}, r"search\.trial_timeout: Expected a duration"),
        ({"lag": 2, "fuse": True}, r"search\.lag rules out"),
    ],
)
def test_a_wrong_setting_is_named(project, search, message):
    with pytest.raises(ExperimentError, match=message):
        fl.tune(project.experiment(search=search))


def test_a_table_starts_with_its_points_and_callbacks_hear_each_epoch_and_the_test(project):
    heard = []
    run = fl.tune(
        project.experiment(search={"control": True}),
        start_with=[{"lr": 0.05}, {"train.optimizer.lr": 0.02}],
        callbacks=[lambda trial, metrics: heard.append((trial, metrics))],
    )
    assert run.trials["train.optimizer.lr"].to_list()[:2] == [0.05, 0.02]
    *epochs, (best, tested) = heard
    rows = [row for trial in run.to_dict()["trials"] for row in trial["history"]]
    assert [{"epoch": len(trial["history"]), **metrics} for trial, metrics in epochs] == rows
    assert (best, tested["test_loss"]) == (run.best, run.best["metrics"]["test_loss"])


def test_when_the_time_is_up_the_best_is_tested_and_the_same_call_goes_on(project):
    def interrupt(trial, metrics):
        if trial["number"] == 1:
            raise KeyboardInterrupt

    def out_of_time():
        """On a machine of any speed, the time is up by the end of the first report."""
        return fl.tune(experiment, out="run", time="0.05s", callbacks=[lambda *_: time.sleep(0.05)])

    experiment = project.experiment()
    whole = fl.tune(experiment, out="whole", time="3h30m").to_dict()
    with pytest.raises(KeyboardInterrupt):
        fl.tune(experiment, out="run", callbacks=[interrupt])
    assert "test_loss" not in fl.Run("run").best["metrics"]
    first = out_of_time()
    assert first.trials["state"].to_list() == ["complete", "unfinished"]
    assert (first.path / "trials/1/checkpoint.safetensors").exists()
    assert "test_loss" in first.best["metrics"]
    assert any(len(out_of_time().trials) == 3 for _ in range(50))
    assert fl.tune(experiment, out="run").to_dict() == whole


def test_time_that_is_up_before_any_trial_is_complete_is_no_error(project, command):
    done = command("tune", project.experiment(), "--out", "run", "--time", "0.000001s")
    assert "3 trials to go" in done.stdout


def test_with_lag_a_long_sweep_is_the_same_for_any_jobs_and_interruptions(
    tmp_path, foreground, monkeypatch
):
    def sweep(out):
        def bowl(trial):
            for step in range(3):
                trial.report(loss=abs(trial.params["x"]) - step)

        options = {"metric": "loss", "mode": "min", "steps": 3, "trials": 50, "lag": 4}
        return fl.sweep(bowl, {"x": {"uniform": [-1, 1]}}, out=tmp_path / out, **options).to_dict()

    for module in ("pruning", "tpe", "optuna_bridge"):  # The first two import it from the last.
        monkeypatch.setattr(f"feedline.sweeps.search.{module}.WINDOW", 8)
    whole = sweep("whole")
    for foreground.jobs, foreground.reports_left in [(4, 31), (2, 22), (3, 17)]:
        with pytest.raises(SystemExit):
            sweep("run")
    assert sweep("run") == whole


def test_callbacks_get_each_history_as_it_was_without_a_copy_of_every_report(tmp_path):
    def function(trial):
        for loss in (3, 1, 2):
            trial.report(loss=loss)

    def meddle(trial, metrics):
        trial["history"].clear(), trial["metrics"].clear(), metrics.clear()

    heard = []
    options = {"metric": "loss", "mode": "min", "trials": 1, "out": tmp_path / "run"}
    run = fl.sweep(function, {}, callbacks=[meddle, lambda t, _: heard.append(t)], **options)
    assert [trial["history"] for trial in heard] == [run.best["history"][:n] for n in (1, 2, 3)]
    assert [trial["metrics"]["loss"] for trial in heard] == [3, 1, 1]
    assert heard[0]["history"][0] is heard[2]["history"][0]


def test_a_callback_that_only_reads_the_history_costs_no_copy_of_it(tmp_path):
    def function(trial):
        for loss in range(50):
            trial.report(loss=loss)

    def read(trial, metrics):
        heard.append((id(trial["history"]), len(trial["history"]), trial["history"][-1]["loss"]))

    heard = []
    options = {"metric": "loss", "mode": "min", "trials": 1, "out": tmp_path / "run"}
    fl.sweep(function, {}, callbacks=[read], **options)
    assert heard == [(heard[0][0], n + 1, n) for n in range(50)]


def test_a_time_alone_is_the_only_limit(project, capsys):
    def interrupt(trial, metrics):
        if trial["number"] == 20:
            raise KeyboardInterrupt

    options = {"metric": "loss", "mode": "min", "sampler": "random", "time": "1h", "out": "run"}
    with pytest.raises(KeyboardInterrupt):
        fl.sweep(lambda trial: 0, {}, callbacks=[interrupt], **options)
    assert len(fl.Run("run").trials) == 21
    assert "Running trials for 1h" in capsys.readouterr().err
    run = fl.sweep(lambda trial: 0, {}, **options | {"time": "0.000001s"})
    assert run.trials["state"].to_list() == ["complete"] * 22
    assert "to go" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("search", "trials"),
    [({}, 100_000), ({"trials": 6}, 6), ({"sampler": "grid"}, 8), ({"control": True}, 6)],
)
def test_a_tables_trials_follow_a_time_in_the_file_or_in_the_call(search, trials):
    data = {"path": "data.csv", "labels": ["kind"]}
    assert parse({"data": data, "search": search | {"time": "1h"}}).trial_count == trials
    experiment = parse({"data": data, "search": search}).with_overrides(seed=1)
    assert experiment.with_overrides(time="1h").trial_count == trials


@pytest.mark.parametrize(
    ("written", "space"),
    [
        ({"min": 1, "max": 5}, {"int": [1, 5]}),
        ({"low": 0.1, "high": 1}, {"uniform": [0.1, 1]}),
        ({"distribution": "log_uniform_values", "min": 0.1, "max": 1}, {"loguniform": [0.1, 1]}),
        ({"values": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"logint": [4, 128]}, {"int": [4, 128]}),
    ],
)
def test_another_tuners_space_is_refused_with_both_spellings(project, written, space):
    def sweep(value):
        params = {"net": {"choice": [{"size": value, "clip": {"min": 0, "max": 1, "by": 2}}]}}
        return fl.sweep(lambda trial: 0, params, metric="loss", mode="min", trials=1, out="run")

    with pytest.raises(ExperimentError, match=r"params\.net\.choice\.0\.size: To search") as caught:
        sweep(written)
    assert json.dumps(space) in str(caught.value)
    assert json.dumps({"choice": [written]}) in str(caught.value)
    assert sweep({"choice": [written]}).best["params"]["net"]["size"] == written


def test_a_tables_model_is_refused_another_tuners_space(project, command):
    experiment = project.experiment(forward="pass", model={"params": {"width": {"values": [4, 8]}}})
    for name in ("check", "tune"):
        assert '{"choice": [4, 8]}' in command(name, experiment, status=2).stderr
