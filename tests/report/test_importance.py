import math
import random

import pytest

from feedline.report.importance import importance_of

RATE = {"loguniform": [1e-4, 1e-1]}
MOMENTUM = {"name": "SGD", "momentum": {"uniform": [0, 0.9]}}
SPACE = {
    "model": {
        "class": "net.py:Net",
        "params": {
            "layers": {"layers": {"depth": {"int": [1, 3]}, "width": {"int": [8, 64]}}},
            "act": {"choice": ["relu", "tanh", None]},
        },
    },
    "train": {
        "optimizer": {"choice": ["Adam", MOMENTUM]},
        "clip": {"choice": [None, {"loguniform": [0.1, 10]}]},
        "augment": {"dna": [{"name": "mask", "probability": {"uniform": [0, 1]}}]},
    },
}


def rate_run(made_run):
    model = {"params": {"width": {"choice": [8, 16]}, "dropout": {"uniform": [0, 0.5]}}}
    return made_run(model=model, train={"optimizer": {"lr": RATE}})


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("act", lambda p: p["model.params.act"] != "tanh"),
        ("layers (length)", lambda p: len(p["model.params.layers"])),
        ("layers (mean)", lambda p: sum(p["model.params.layers"]) / len(p["model.params.layers"])),
        ("augment.dna.0.probability", lambda p: p["train.augment.dna.0.probability"]),
        ("momentum", lambda p: p.get("train.optimizer.momentum", 0.45)),
        ("clip (value)", lambda p: math.log(p["train.clip"] or 1)),
    ],
)
def test_the_parameter_that_decides_the_score_is_found_whatever_its_kind(made_run, name, loss):
    noise = random.Random(0)
    run = made_run(**SPACE).trials(150, lambda p: loss(p) + 0.01 * noise.random(), epochs=1)
    importance = importance_of(run.results)
    assert importance.parameters[0].name == importance.contrasts[0].name == name
    assert sum(importance.shares) == pytest.approx(1)


def test_scores_that_are_noise_name_no_parameter(made_run):
    noise = random.Random(0)
    importance = importance_of(made_run(**SPACE).trials(100, lambda _: noise.random()).results)
    assert importance.shares
    assert not importance.contrasts


@pytest.mark.parametrize(
    ("effect", "named"),
    [(0, {"dropout"}), (0.02, {"dropout", "width"}), (-0.002, {"dropout"})],
    ids=["idle", "helpful", "harmful"],
)
def test_a_value_that_only_came_along_with_good_ones_is_not_named(made_run, effect, named):
    chance = random.Random(0)

    def state(params):
        """As under TPE, most trials with a low dropout have the same width."""
        together = (params["model.params.dropout"] < 0.25) == (params["model.params.width"] == 8)
        return "complete" if together or chance.random() < 0.3 else "unfinished"

    def loss(params):
        return params["model.params.dropout"] + effect * params["model.params.width"]

    importance = importance_of(rate_run(made_run).trials(200, loss, state, epochs=1).results)
    assert {contrast.name for contrast in importance.contrasts} == named


def test_a_choice_is_named_after_a_parameter_that_only_one_of_its_options_has(made_run):
    run = made_run(train={"optimizer": {"choice": ["Adam", MOMENTUM]}})
    run.trials(100, lambda p: p.get("train.optimizer.momentum", 0.7), epochs=1)
    named = [contrast.name for contrast in importance_of(run.results).contrasts]
    assert named == ["momentum", "optimizer"]


def test_the_contrast_gives_the_median_of_the_best_and_the_worst_value(made_run):
    run = rate_run(made_run).trials(30, lambda p: p["model.params.width"])
    [contrast] = importance_of(run.results).contrasts
    assert (contrast.best.title, contrast.best.median) == ("8", 8)
    assert (contrast.worst.title, contrast.worst.median) == ("16", 16)


def test_failures_count_against_the_values_that_cause_them(made_run):
    def state(params):
        return "failed" if params["train.optimizer.lr"] > 3e-3 else "complete"

    importance = importance_of(rate_run(made_run).trials(40, state=state).results)
    assert importance.parameters[0].log
    assert (importance.contrasts[0].name, importance.contrasts[0].worst.median) == ("lr", None)


def test_a_few_good_trials_among_equal_ones_are_told_apart(made_run):
    run = rate_run(made_run).trials(80, lambda p: float(p["model.params.dropout"] > 0.06))
    assert importance_of(run.results).parameters[0].name == "dropout"


@pytest.mark.parametrize(("trials", "loss"), [(3, lambda p: p["train.optimizer.lr"]), (30, len)])
def test_three_trials_or_equal_scores_give_no_shares(made_run, trials, loss):
    assert importance_of(rate_run(made_run).trials(trials, loss).results).shares == []
