import runpy
import shutil
from pathlib import Path

import polars as pl
import pytest
from places import EXAMPLES

import feedline as fl
from feedline.tabular.experiment.settings import load

EXAMPLE = EXAMPLES / "dna"


@pytest.fixture
def experiment(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    runpy.run_path("generate.py")["main"](Path())
    return "experiment.yaml"


@pytest.mark.slow
def test_only_the_long_window_sees_the_far_motif_and_the_control_sees_none(command, experiment):
    command("check", experiment)
    command("tune", experiment, "--out", "run")
    run = fl.Run("run")
    results = run.to_dict()
    assert results["best"]["params"]["data.inputs.window.length"] == 150
    assert results["best"]["metrics"]["test_roc_auc"] > 0.97
    assert results["control"]["metrics"]["val_roc_auc"] < 0.6
    short = run.trials.filter(pl.col("data.inputs.window.length") == 50)
    assert short["val_roc_auc"].to_list() == pytest.approx([(1 + 1 + 0.5) / 3] * 4, abs=0.04)


@pytest.mark.slow
def test_masking_every_letter_leaves_chance(foreground, experiment):
    settings = load(experiment).experiment.to_dict()
    settings["data"]["inputs"]["window"]["length"] = 150
    settings["model"]["params"] = {"motifs": 24, "width": 12}
    mask = {"name": "mask", "probability": {"choice": [0.05, 1.0]}}
    settings["train"]["augment"] = {"window": [mask]}
    settings["search"]["control"] = False
    some, all_letters = fl.tune(settings, out="run").trials["val_roc_auc"]
    assert some > 0.9
    assert all_letters < 0.6
