"""The ranks and the devices that workers find in their environment."""

import os
from unittest.mock import patch

import pytest

from feedline.common.usercode import Code
from feedline.sweeps.engines.environment import Placement, join_ranks, stand_alone
from feedline.sweeps.engines.local import LocalBackend
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.engines.worker import WorkerSpec
from feedline.sweeps.runs.observer import Observer

RUNNER = "environment_runner:EnvironmentRunner"
VISIBLE = "CUDA_VISIBLE_DEVICES"
LEVELS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


class SecondSlot(LocalBackend):
    """Its one group is that of the second job."""

    def start(self, slot):
        return super().start(1)


def ranks_of(backend, plan):
    with WorkerPool(backend, WorkerPlan(1, plan.workers)) as pool:
        pool.provide(None, Code())
        return pool.call("describe")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "gpus", "visible", "devices"),
    [
        (1, 0, "", ["cpu"]),
        (1, 1, "5", ["cuda:0"]),
        (2, 0.5, "6,GPU-7", ["cuda:0", "cuda:1"]),  # A whole GPU each would need NCCL.
    ],
)
def test_a_local_trial_sees_only_its_own_gpus(
    preloaded, monkeypatch, workers, gpus, visible, devices
):
    for name, value in {VISIBLE: "4,5,6,GPU-7", "RANK": "3", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    plan = WorkerPlan(2, workers, gpus=gpus)
    ranks = ranks_of(SecondSlot(WorkerSpec(RUNNER, plan), gpus=4), plan)
    assert [(rank[VISIBLE], rank["device"]) for rank in ranks] == [(visible, d) for d in devices]
    # CUDA is first used when the variable is final.
    assert [rank["selected"] for rank in ranks] == [
        [(visible, index)] if gpus else [] for index in range(workers)
    ]
    if workers == 1:
        assert ranks[0].keys().isdisjoint([*LEVELS, "MASTER_PORT"])
    else:
        assert ["".join(rank[name] for name in LEVELS) for rank in ranks] == ["02020", "12120"]
        [(address, port)] = {(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}
        assert (address, port != "1") == ("127.0.0.1", True)


def test_the_ray_actors_of_a_node_see_each_others_gpus(ray_instance):
    from feedline.sweeps.engines.ray.backend import RayBackend

    plan = WorkerPlan(workers=2, gpus=0.75)
    first, second = ranks_of(RayBackend(WorkerSpec(RUNNER, plan), Observer()), plan)
    assert first[VISIBLE] == second[VISIBLE] in ("0,1", "1,0")
    assert (first["device"], second["device"]) == ("cuda:0", "cuda:1")
    assert ["".join(rank[n] for n in LEVELS) for rank in (first, second)] == ["02020", "12120"]


def test_each_rank_finds_its_gpu_at_its_local_rank_on_any_placement():
    ranks = [Placement(*pair) for pair in ["a3", "b0", "a3", "a1", "b2"]]
    levels = []
    for rank, own in enumerate(ranks):
        with patch.dict(os.environ):
            index = join_ranks(rank, ranks, ("a", 1))
            visible = os.environ[VISIBLE].split(",")
            assert sorted(visible) == {"a": ["1", "3"], "b": ["0", "2"]}[own.host]
            assert visible[index] == visible[int(os.environ["LOCAL_RANK"]) % 2] == own.gpu
            levels.append("".join(os.environ[name] for name in LEVELS))
    assert levels == ["05030", "15021", "25130", "35230", "45121"]


def test_the_variable_of_amd_is_narrowed_too():
    with patch.dict(os.environ, HIP_VISIBLE_DEVICES="2,3", CUDA_VISIBLE_DEVICES="0,1,2,3"):
        assert stand_alone(1) == os.environ["HIP_VISIBLE_DEVICES"] == os.environ[VISIBLE] == "3"
