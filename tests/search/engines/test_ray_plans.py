"""What the ray engine and the trainable work out before any worker starts."""

import numpy as np
import pytest
from ray.tune.search.variant_generator import generate_variants

from feedline.errors import ArgumentError, ExperimentError, RunError
from feedline.experiment.settings import parse
from feedline.integrations.ray_tune.configs import configured, search_space
from feedline.search.engines.ray.cluster import Plan, plan_for

SMALL, WITH_GPUS = {"CPU": 3}, {"CPU": 16, "GPU": 2}


def experiment(**sections):
    return parse({"data": {"labels": ["y"]}, "search": {"trials": 100}} | sections)


@pytest.mark.parametrize(
    ("resources", "jobs", "nodes", "plan"),
    [
        ({}, None, [SMALL, SMALL], Plan(6, 1, 1, 0)),
        ({}, 2, [SMALL, SMALL], Plan(2, 1, 1, 0)),
        ({"cpus": 2}, None, [SMALL, SMALL], Plan(2, 1, 2, 0)),
        ({"workers": 4}, 5, [SMALL, SMALL], Plan(1, 4, 1, 0)),
        ({}, None, [SMALL, WITH_GPUS], Plan(2, 1, 1, 1)),
        ({"gpus": 0.4}, None, [SMALL, WITH_GPUS], Plan(4, 1, 1, 0.4)),
        ({"gpus": 0}, None, [{"CPU": 500}], Plan(100, 1, 1, 0)),
    ],
)
def test_no_more_trials_run_than_have_room_for_all_their_workers(resources, jobs, nodes, plan):
    assert plan_for(experiment(resources=resources), jobs, nodes) == plan


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"cpus": 4}, "needs 4 CPUs, for 1 worker, but Ray has 6 CPUs on 2 nodes, with room for 0"),
        ({"gpus": 1}, "needs 1 CPU and 1 GPU, for 1 worker, but Ray has 6 CPUs and 0 GPUs"),
        ({"gpus": 2}, "Set it to 1, and resources.workers to 2"),
    ],
)
def test_a_worker_that_fits_no_node_is_refused(resources, message):
    with pytest.raises(RunError, match=message):
        plan_for(experiment(resources=resources), None, [SMALL, SMALL], kinds=[SMALL])


def test_a_cluster_that_autoscales_may_be_asked_for_more_than_it_has():
    wanted = experiment(resources={"workers": 8})
    assert plan_for(wanted, None, [SMALL], kinds=[WITH_GPUS]) == Plan(1, 8, 1, 1)
    assert plan_for(wanted, 5, [SMALL], kinds=[WITH_GPUS]) == Plan(5, 8, 1, 1)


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
