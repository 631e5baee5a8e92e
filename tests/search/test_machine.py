import os

import pytest

from feedline.errors import RunError
from feedline.experiment.settings import parse
from feedline.search.engines.local import assign_devices
from feedline.search.machine import usable_cpus, usable_memory


def system(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_cores_are_limited_by_affinity_and_quota(tmp_path, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(12)), raising=False)
    assert usable_cpus(system(tmp_path, membership, files)) == cpus


def test_memory_is_limited_by_the_control_group(tmp_path):
    assert usable_memory(system(tmp_path, "0::/job", {"job/memory.max": "4096"})) == 4096


def experiment(**resources):
    return parse({"data": {"labels": ["y"]}, "search": {"trials": 6}, "resources": resources})


@pytest.mark.parametrize(
    ("resources", "gpus", "devices"),
    [
        ({}, 0, ["cpu"] * 6),
        ({"cpus": 3}, 0, ["cpu"] * 2),
        ({}, 2, ["cuda:0", "cuda:1"]),
        ({"gpus": 0.5}, 2, ["cuda:0", "cuda:1"] * 2),
        ({"gpus": 0, "cpus": 16}, 2, ["cpu"]),
    ],
)
def test_workers_fill_eight_cores_or_the_gpus(resources, gpus, devices):
    assert assign_devices(None, experiment(**resources), 8, gpus) == devices


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(RunError, match="finds 0 GPUs"):
        assign_devices(None, experiment(gpus=1), 8, 0)
