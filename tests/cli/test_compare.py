import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import polars as pl
import pytest
from places import ROOT

import feedline as fl

SAMPLES = sorted(path.parent for path in (ROOT / "tests").rglob("samples/*/run.json"))


def cells(printed, name):
    """The cells of the last line that starts with `name`."""
    rows = [re.split(r"  +", line.strip()) for line in printed.splitlines()]
    return [row[1:] for row in rows if row[0] == name][-1]


@pytest.fixture
def tune(command, project):
    def tune(out, search=None, **sections):
        search = {"trials": 1} | (search or {})
        command("tune", project.experiment(search=search, **sections), "--out", out)
        run = fl.Run(out)
        return (run.ensemble or run.best)["metrics"]

    return tune


@pytest.mark.slow
def test_two_runs_of_one_split_are_paired(command, tune):
    weak = tune("weak", train={"epochs": 1, "optimizer": {"name": "SGD", "lr": 1e-6}})
    good = tune("good", {"folds": 2}, train={"optimizer": {"name": "Adam", "lr": 0.05}})
    Path("data.csv").unlink()
    printed = command("compare", "weak", "good", "weak").stdout
    assert cells(printed, "train.epochs") == ["1", "3", "1"]
    assert "train.batch_size" not in printed
    assert "'kind' on the 45 test rows that both held out:" in printed
    printed, itself = printed.split("weak against weak")
    *scores, _, better = cells(printed, "accuracy")
    a, b = weak["test_accuracy"], good["test_accuracy"]
    assert list(map(float, scores)) == pytest.approx([a, b, b - a], abs=1e-3)
    assert better == "good"
    assert cells(itself, "accuracy")[2:] == ["0", "0 to 0", "unclear"]


@pytest.mark.slow
def test_a_lower_error_is_better(command, tune):
    data = {"labels": ["price"], "meta": ["id", "kind"]}
    tune("weak", data=data, train={"optimizer": {"name": "SGD", "lr": 1e-6}})
    tune("good", {"folds": 2}, data=data, train={"optimizer": {"name": "Adam", "lr": 0.05}})
    for runs in (["weak", "good"], ["good", "weak"]):
        printed = command("compare", *runs).stdout
        assert cells(printed, "mae")[-1] == cells(printed, "r2")[-1] == "good"


@pytest.mark.slow
def test_runs_of_different_splits_are_paired_on_the_rows_that_both_held_out(command, tune):
    frame = pl.read_csv("data.csv").with_columns(site=pl.int_range(300) % 10)
    frame.with_columns(price=pl.when(pl.col("id") > 9).then("price")).write_csv("data.csv")
    for name, sites in {"one": [0, 1, 2], "two": [2, 3], "cached": [2, 3], "apart": [5]}.items():
        split = {"column": "site", "test": sites}
        tune(name, data={"labels": ["price"], "meta": ["id", "kind"], "split": split})
    printed = command("compare", "one", "two", "cached", "apart").stdout
    assert printed.count("on the 29 test rows that both held out, of their 87 and 58:") == 2
    assert "no test row in common" in printed


def test_the_reason_is_given_if_runs_cannot_be_paired(command, tune):
    tune("first")
    tune("label", data={"labels": ["price"], "meta": ["id", "kind"]})
    tune("untested", data={"split": {"test": 0}})
    Path("data.csv").write_text(Path("data.csv").read_text().replace("red", "blue"))
    tune("edited")
    shutil.copytree("first", "damaged")
    Path("damaged/trials/0/test.safetensors").unlink()
    printed = command("compare", "first", "label", "untested", "edited", "damaged").stdout
    for reason in ("no label in common", "untested has no test rows", "different data", "missing"):
        assert reason in printed
    assert "edited and first differ in their data." in printed
    assert "95%" not in printed


@pytest.mark.parametrize(("one", "other"), list(pairwise(SAMPLES)), ids=lambda path: path.name)
def test_stored_runs_of_every_kind_are_compared(command, one, other):
    shutil.copytree(one, "one")
    shutil.copytree(other, "other")
    printed = command("compare", "one", "other", "one").stdout
    for column, name in enumerate(["one", "other"]):
        run = fl.Run(name)
        for metric, value in (run.ensemble or run.best)["metrics"].items():
            shown = cells(printed.partition(" against ")[0], metric)[column]
            assert shown == "-" if value is None else float(shown) == pytest.approx(value, 1e-3)


@pytest.mark.slow
def test_of_other_code_only_the_parts_that_both_have_are_named(command):
    def one(trial):
        return len(str(trial.params))

    def other(trial):
        return abs(trial.params["x"])

    for function in (one, other):
        space, out = {"x": {"uniform": [0, 1]}}, function.__name__
        fl.sweep(function, space, trials=1, jobs=1, out=out, quiet=True)
    printed = command("compare", "one", "other").stdout
    assert "other and one differ in their code or its values: the function.\n" in printed


def test_a_final_fit_is_not_scored(command):
    shutil.copytree(ROOT / "tests/tabular/experiment/samples/final-run-3", "run")
    shutil.rmtree("run/final_fits")
    tested = json.loads(command("show", "run", "--json").stdout)["ensemble"]["metrics"]
    shown = cells(command("compare", "run", "run").stdout, "roc_auc")[0]
    assert float(shown) == pytest.approx(tested["test_roc_auc"], abs=1e-3)


def test_text_stays_text(command, tune):
    name = "[bold]k\x1b[2J"
    Path("data.csv").write_text(Path("data.csv").read_text().replace("kind", name))
    tune("a\x1b[2J\nb", data={"labels": [name]})
    tune("other", data={"labels": [name, "price"], "meta": ["id"]})
    printed = command("compare", "other", "a\x1b[2J\nb").stdout
    assert "\x1b" not in printed
    assert r"a\x1b[2J\nb against other" in printed
    assert r"[bold]k\x1b[2J" in printed


def test_one_run_is_too_few(command):
    assert "Give two or more" in command("compare", "run", status=2).stderr
