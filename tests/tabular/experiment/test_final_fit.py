"""The default model's ensemble, trained once more on all rows."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.errors import RunError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project", "foreground")]

DATA = {"path": "data.csv", "labels": ["kind"], "meta": ["id", "price"]}
BRIEF = {"data": DATA, "train": {"epochs": 4}, "search": {"trials": 2, "folds": 2}}


def before_final_fit(run, copy):
    """The run as a kill just before its final fit would have left it."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("final_fits"))
    lines = Path(run, "journal.jsonl").read_text().splitlines(keepends=True)
    first = next(index for index, line in enumerate(lines) if '"final_fit"' in line)
    Path(copy, "journal.jsonl").write_text("".join(lines[:first]))
    return fl.Run(copy)


def test_predict_learns_from_the_held_out_rows_and_no_score_does(command, capsys):
    """Each code has a level of its own, which a model can know only from rows with that code."""
    codes = np.arange(400) // 10
    level = np.random.default_rng(0).normal(size=40)[codes]
    x = np.random.default_rng(1).normal(size=400)
    frame = pl.DataFrame({"code": [f"c{n}" for n in codes], "x": x, "y": 3 * x + level})
    frame.with_columns(site="code").write_csv("data.csv")
    data = {"path": "data.csv", "labels": ["y"], "inputs": ["code", "x"]}
    data["split"] = {"group": "site", "test": 0.3}
    experiment = {"data": data, "train": {"epochs": 12}, "search": {"trials": 1, "folds": 1}}
    run = fl.tune(experiment, out="run", quiet=True)
    before = before_final_fit("run", "before")
    assert (run.to_dict()["final_fit"], before.to_dict()["final_fit"]) == ("complete", "unfinished")
    assert (before.ensemble, before.best) == (run.ensemble, run.best)
    assert run.model(run.inputs(frame.head(2))).equal(before.model(before.inputs(frame.head(2))))

    def error(run):
        return ((run.predict(frame)["y"] - frame["y"]) ** 2).mean() ** 0.5

    capsys.readouterr()
    final = error(run)
    assert not capsys.readouterr().err
    assert final < 0.7 * error(before)
    assert final < 0.7 * run.ensemble["metrics"]["test_rmse"]
    assert "The final fit of before is unfinished" in capsys.readouterr().err
    assert "The final fit to go" in command("show", "before").stdout
    assert "trained once more, on all rows" in command("show", "run").stdout


def test_it_is_the_same_after_a_kill_damage_or_a_shorter_sweep(tune_here, monkeypatch, capsys):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    whole = tune_here(BRIEF, "whole")
    number = whole[0]["best"]["number"]
    assert Path(f"final_fits/{number}/weights-0.safetensors") in whole[1]

    before_final_fit("whole", "run")
    with pytest.raises(SystemExit):
        tune_here(BRIEF, "run", reports=4)
    assert Path(f"run/final_fits/{number}/checkpoint.safetensors").exists()
    assert tune_here(BRIEF, "run") == whole
    assert "cannot be used" not in capsys.readouterr().err

    Path(f"run/final_fits/{number}/weights-0.safetensors").write_bytes(b"lost")
    with pytest.raises(RunError, match=f"final_fits/{number}/weights-0"):
        fl.Run("run").predict("data.csv")
    assert tune_here(BRIEF, "run") == whole
    assert f"the final fit of trial {number} are damaged" in capsys.readouterr().err

    tune_here(BRIEF, "short", trials=1)
    assert tune_here(BRIEF, "short")[0] == whole[0]
    assert fl.Run("short").predict("data.csv").equals(fl.Run("whole").predict("data.csv"))


def test_a_sweep_that_only_its_time_ends_gets_one():
    experiment = BRIEF | {"search": {"folds": 1}}
    fl.tune(experiment, out="run", trials=1, quiet=True)
    before_final_fit("run", "timed")
    assert fl.tune(experiment, out="timed", time=0.001).to_dict()["final_fit"] == "complete"


def test_with_validate_every_it_ends_at_the_same_point_of_the_schedule(foreground):
    train = {"epochs": 2, "batch_size": 30, "validate_every": 2, "accumulate": 1, "patience": 1}
    run = fl.tune(BRIEF | {"train": train, "search": {"trials": 1, "folds": 1}}, quiet=True)
    losses = [report["val_loss"] for report in run.best["history"]]
    (config,) = foreground.history[-1].payload.configs
    # The trial has 14 steps on its 210 rows, and the final fit 20 on all 300.
    assert config.stop_after == round((np.argmin(losses) + 1) / 7 * 10)


@pytest.mark.parametrize("named", ["test", "validation"])
def test_test_rows_that_the_user_named_are_never_trained_on(named):
    frame = pl.read_csv("data.csv").with_columns(part=np.arange(300) % 5)
    split = {"column": "part", named: [0]} | ({"test": 0.2} if named == "validation" else {})
    experiment = BRIEF | {"data": DATA | {"split": split}, "search": {"trials": 1}}
    run = fl.tune(experiment, data=frame, out="run", quiet=True)
    assert run.to_dict().get("final_fit") == (None if named == "test" else "complete")
    assert Path("run/final_fits").exists() == (named == "validation")


@pytest.mark.parametrize("form", ["column", "files"])
def test_test_rows_that_the_table_names_are_never_trained_on(form):
    frame = pl.read_csv("data.csv")
    if form == "column":
        frame.with_columns(part=pl.Series(["train"] * 250 + ["test"] * 50)).write_csv("named.csv")
    else:
        Path("named").mkdir()
        frame.head(250).write_csv("named/train.csv")
        frame.tail(50).write_csv("named/test.csv")
    path = "named.csv" if form == "column" else "named"
    run = fl.tune(BRIEF, data=path, out="run", trials=1, quiet=True)
    assert "test_loss" in run.ensemble["metrics"]
    assert "final_fit" not in run.to_dict()
    assert not Path("run/final_fits").exists()


def test_after_a_split_by_time_it_learns_from_the_latest_rows():
    """A product with a level of its own appears only at the end, among the test rows."""
    day = np.arange(600)
    product = np.where((day >= 540) & (day % 2 == 0), "new", np.where(day % 3, "old", "other"))
    x = np.random.default_rng(0).normal(size=600)
    columns = {"day": np.datetime64("2020-01-01") + day, "product": product, "x": x}
    frame = pl.DataFrame(columns | {"y": x + 3 * (product == "new")})
    experiment = {"data": {"labels": ["y"]}, "train": {"epochs": 12}}
    run = fl.tune(experiment, data=frame, out="run", trials=1, quiet=True)

    def bias(run):
        return (run.predict(frame)["y"] - frame["y"]).filter(product == "new").mean()

    assert bias(before_final_fit("run", "before")) < -2
    assert abs(bias(run)) < 0.5


def test_if_it_fails_the_fold_models_predict_and_all_say_so(command, monkeypatch):
    from feedline.tabular.experiment import workload

    config = workload.final_config
    wild = {"optimizer": {"name": "SGD", "lr": 1e30}}
    monkeypatch.setattr(workload, "final_config", lambda *a: config(*a).model_copy(update=wild))
    fl.tune(BRIEF, out="run", trials=1, quiet=True)
    assert "The final fit of trial 0 failed" in command("show", "run").stdout
    assert "diverged" in command("predict", "run", "data.csv", "--out", "answers.csv").stderr
    expected = before_final_fit("run", "before").predict("data.csv")
    assert fl.Run("run").predict("data.csv").equals(expected)
