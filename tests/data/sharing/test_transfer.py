"""Shared objects on a cluster of two nodes."""

import os

import numpy as np
import psutil
import pytest
import ray

import feedline as fl
from feedline.data.sharing import transfer
from feedline.errors import SharingError

pytestmark = pytest.mark.usefixtures("ray_cluster", "by_value")

# Several chunks, and a short one at the end.
COUNT = (3 * transfer.CHUNK_BYTES + 1000) // 8


def file_behind(array):
    """The device and the inode of the file that an array is mapped from."""
    with open("/proc/self/maps") as regions:  # noqa: PTH123
        for addresses, _, _, device, inode, *_ in map(str.split, regions):
            start, stop = (int(end, 16) for end in addresses.split("-"))
            if start <= array.ctypes.data < stop:
                return device, int(inode)
    return None


def read_and_spoil(handle):
    values = handle.get()
    seen = {"intact": np.array_equal(values, np.arange(COUNT)), "file": file_behind(values)}
    values[::1000] = -1
    return seen | {"pid": os.getpid()}


@ray.remote(num_cpus=0)
class Worker:
    def call(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module")
def far(ray_cluster, by_value):
    """Two processes on the node that does not own the objects."""
    return [Worker.options(resources={"far": 1}).remote() for _ in range(2)]


def couriers(handle):
    """The live actors that bring this object to other nodes, by the name of their kind."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"] for actor in actors if handle._location.name in actor["name"]]
    return {name.split("-")[0]: ray.get_actor(name, transfer.NAMESPACE) for name in names}


def test_each_node_holds_one_copy_until_the_owner_closes_it(far, eventually):
    with fl.share(np.arange(COUNT)) as handle:
        near = Worker.options(resources={"head": 1}).remote()
        here = ray.get(near.call.remote(read_and_spoil, handle))
        assert (here["intact"], here["file"]) == (True, file_behind(handle.get()))
        assert couriers(handle) == {}

        there = ray.get([worker.call.remote(read_and_spoil, handle) for worker in far * 2])
        assert all(seen["intact"] for seen in there)
        assert len({seen["pid"] for seen in there}) == 2
        [copy] = {seen["file"] for seen in there}
        assert copy != here["file"]
        pids = ray.get(
            [
                actor.__ray_call__.remote(lambda _: os.getpid())
                for actor in couriers(handle).values()
            ]
        )
        assert len(pids) == 2
    with pytest.raises(SharingError, match="is gone"):
        ray.get(far[0].call.remote(read_and_spoil, handle))
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_table_needs_no_shared_file_system_and_a_lost_copy_is_fetched_again(far, tmp_path):
    def read(table):
        return table.fingerprint, table["id"]

    fl.Table({"y": range(3), "id": list("abc")}).save(tmp_path / "table")
    table = fl.Table.open(tmp_path / "table").select([2, 0])
    with fl.with_parameters(read, table=table) as bound:
        (tmp_path / "table").unlink()
        assert ray.get(far[0].call.remote(bound)) == (table.fingerprint, ["c", "a"])
        ray.kill(couriers(bound._handle)["Mirror"])
        assert ray.get(far[1].call.remote(bound)) == (table.fingerprint, ["c", "a"])
