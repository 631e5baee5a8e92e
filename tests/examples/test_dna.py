import runpy
import shutil
from pathlib import Path

import pytest
from places import EXAMPLES

import feedline as fl
from feedline.tabular.experiment.settings import load

EXAMPLE = EXAMPLES / "dna"


@pytest.fixture
def experiment(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    runpy.run_path("generate.py")["main"](Path("sequences.csv"))
    return "experiment.yaml"


@pytest.mark.slow
def test_long_patterns_find_the_motif_and_the_control_does_not(command, experiment):
    command("check", experiment)
    command("tune", experiment, "--out", "run")
    results = fl.Run("run").to_dict()
    assert results["best"]["params"]["model.params.length"] == 12
    assert results["best"]["metrics"]["test_roc_auc"] > 0.97
    assert results["control"]["metrics"]["val_roc_auc"] < 0.7


@pytest.mark.slow
def test_masking_every_letter_leaves_chance(foreground, experiment):
    settings = load(experiment).experiment.to_dict()
    settings["model"]["params"]["length"] = 12
    mask = {"name": "mask", "probability": {"choice": [0.05, 1.0]}}
    settings["train"]["augment"] = {"sequence": [mask]}
    settings["search"]["control"] = False
    some, all_letters = fl.tune(settings, out="run").trials["val_accuracy"]
    assert some > 0.9
    assert all_letters < 0.6
