"""How many trials run at once, and on which devices."""

import pytest

from feedline.errors import RunError
from feedline.sweeps.engines.local import assign_devices
from feedline.sweeps.engines.plan import WorkerPlan, plan_for
from feedline.tabular.experiment.settings import parse

SMALL, WITH_GPUS = {"CPU": 3}, {"CPU": 16, "GPU": 2}


def experiment(trials=100, **resources):
    return parse({"data": {"labels": ["y"]}, "search": {"trials": trials}, "resources": resources})


@pytest.mark.parametrize(
    ("resources", "jobs", "nodes", "plan"),
    [
        ({}, None, [SMALL, SMALL], WorkerPlan(6, 1, 1, 0)),
        ({}, 2, [SMALL, SMALL], WorkerPlan(2, 1, 1, 0)),
        ({"cpus": 2}, None, [SMALL, SMALL], WorkerPlan(2, 1, 2, 0)),
        ({"workers": 4}, None, [SMALL, SMALL], WorkerPlan(1, 4, 1, 0)),
        ({"workers": 4}, 5, [SMALL, SMALL], WorkerPlan(5, 4, 1, 0)),
        ({"workers": 8, "gpus": 1}, 5, [], WorkerPlan(5, 8, 1, 1)),
        ({}, None, [SMALL, WITH_GPUS], WorkerPlan(2, 1, 1, 1)),
        ({"gpus": 0.4}, None, [SMALL, WITH_GPUS], WorkerPlan(4, 1, 1, 0.4)),
        ({"gpus": 0}, None, [{"CPU": 500}], WorkerPlan(100, 1, 1, 0)),
    ],
)
def test_as_many_trials_run_as_were_asked_for_or_else_as_have_room(resources, jobs, nodes, plan):
    assert plan_for(experiment(**resources), jobs, nodes) == plan


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"cpus": 4}, "needs 4 CPUs, for 1 worker, but Ray has 6 CPUs on 2 nodes, with room for 0"),
        ({"gpus": 1}, "needs 1 CPU and 1 GPU, for 1 worker, but Ray has 6 CPUs and 0 GPUs"),
    ],
)
def test_a_worker_that_fits_no_node_is_described(resources, message):
    nodes = [SMALL, SMALL]
    assert message in plan_for(experiment(**resources), None, nodes).shortage(nodes, "Ray")


def devices(gpus, /, **resources):
    plan = plan_for(experiment(6, **resources), None, [{"CPU": 8, "GPU": gpus}])
    return assign_devices(plan, gpus)


@pytest.mark.parametrize(
    ("resources", "machines_gpus", "expected"),
    [
        ({}, 0, [["cpu"]] * 6),
        ({"cpus": 3}, 0, [["cpu"]] * 2),
        ({}, 2, [["cuda:0"], ["cuda:1"]]),
        ({"gpus": 0.5}, 2, [["cuda:0"], ["cuda:1"]] * 2),
        ({"gpus": 0, "cpus": 16}, 2, [["cpu"]]),
        ({"workers": 2}, 4, [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]),
        ({"workers": 2, "gpus": 0.5}, 1, [["cuda:0", "cuda:0"]]),
    ],
)
def test_local_workers_fill_eight_cores_or_the_gpus(resources, machines_gpus, expected):
    assert devices(machines_gpus, **resources) == expected


@pytest.mark.parametrize(
    ("resources", "machines_gpus", "message"),
    [
        ({"gpus": 1}, 0, "finds 0 GPUs"),
        ({"workers": 2}, 1, "2 workers needs a GPU, but torch finds 1"),
        ({"gpus": 2}, 2, "Set it to 1, and resources.workers to 2"),
    ],
)
def test_gpus_that_a_trial_cannot_have_are_refused(resources, machines_gpus, message):
    with pytest.raises(RunError, match=message):
        devices(machines_gpus, **resources)
