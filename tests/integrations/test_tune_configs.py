"""What the trainable works out before any worker starts."""

import numpy as np
import pytest
from ray.tune.search.variant_generator import generate_variants

from feedline.errors import ArgumentError, ExperimentError
from feedline.integrations.ray_tune.trial import configured, search_space
from feedline.tabular.experiment.settings import parse


def experiment(**sections):
    return parse({"data": {"labels": ["y"]}, "search": {"trials": 100}} | sections)


NESTED = {
    "model": {
        "class": "model.py:Net",
        "params": {
            "sizes": {"layers": {"depth": {"int": [1, 3]}, "width": {"choice": [8, 16]}}},
            "heads": {"int": [1, 2]},
        },
    },
    "train": {
        "optimizer": {
            "choice": [
                {"name": "SGD", "lr": 0.1, "momentum": {"uniform": [0.5, 0.9]}},
                {"name": "Adam", "lr": {"loguniform": [1e-4, 1e-2]}},
            ]
        },
        "augment": {"x": [{"name": "noise", "std": {"uniform": [0, 1]}}]},
    },
}


def test_tunes_draws_from_the_search_space_cover_the_experiments_and_settle_it():
    nested = experiment(**NESTED)
    space = search_space(nested)
    assert list(space) == [
        "model.params.sizes",
        "model.params.heads",
        "train.optimizer",
        "train.augment.x.0.std",
    ]
    random = np.random.default_rng(0)
    configs = [next(generate_variants(space, random_state=random))[1] for _ in range(60)]
    points = [configured(nested, config).space.corner_points() for config in configs]
    assert {len(corners) for corners in points} == {1}
    models, trains = zip(
        *[(point.values["model.params"], point.values["train"]) for [point] in points], strict=True
    )
    assert {model["heads"] for model in models} == {1, 2}
    assert {len(model["sizes"]) for model in models} == {1, 2, 3}
    assert [8, 16] in [model["sizes"] for model in models]
    assert [train["optimizer"] for train in trains] == [c["train.optimizer"] for c in configs]
    assert {train["optimizer"]["name"] for train in trains} == {"SGD", "Adam"}


def test_a_config_may_set_what_the_experiment_leaves_out():
    config = {"train.optimizer.eps": 0.1, "train.optimizer": {"name": "Adam"}, "train.clip": 2}
    point = configured(experiment(**NESTED), config).space.corner_points()[0]
    assert (point.values["train"]["optimizer"], point.values["train"]["clip"]) == (
        {"name": "Adam", "eps": 0.1},
        2,
    )
    assert config["train.optimizer"] == {"name": "Adam"}


def test_a_mistake_in_a_config_is_refused():
    with pytest.raises(ArgumentError, match=r"Did you mean 'train\.batch_size'"):
        configured(experiment(), {"train.batchsize": 8})
    with pytest.raises(ExperimentError, match="batch_size"):
        configured(experiment(), {"train.batch_size": -1})
