import threading

import pytest
import torch.distributed as dist

from feedline.data.loader.store import GroupStore, group_store


class Group:
    """One rank's view of a group, over a real store."""

    def __init__(self, store, rank):
        self.store, self.rank = dist.PrefixStore("group", store), rank

    def get_group_store(self):
        return self.store


@pytest.fixture(params=["tcp", "file"])
def server(request, tmp_path):
    if request.param == "file":
        return dist.FileStore(str(tmp_path / "store"))
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def start(server, monkeypatch):
    """Start a rank of two, and return its store."""
    monkeypatch.setattr(dist, "get_rank", lambda group: group.rank)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_backend", lambda group: "gloo")
    groups = []

    def start(rank):
        groups.append(Group(server, rank))
        return GroupStore(groups[-1])

    return start


def read(store, key):
    return store.wait([key], 0).get(key)


def test_without_a_group_there_is_no_store():
    assert group_store() is None


def test_a_rank_waits_for_what_another_posts_and_no_longer_than_it_may(start):
    first, second = start(0), start(1)
    assert read(second, "seed") is None
    threading.Timer(0.01, first.post, ("seed", {"value": 7})).start()
    assert second.wait(["seed"], 60) == {"seed": {"value": 7}}
    assert second.wait(["seed", "never"], 0.01) == {"seed": {"value": 7}}


def test_a_key_goes_once_all_ranks_have_released_it(start, server):
    first, second = start(0), start(1)
    assert (read(first, "seed"), read(second, "seed")) == (None, None)
    before = server.num_keys()
    first.post("seed", 7)
    first.release("seed")
    assert read(second, "seed") == 7
    second.release("seed")
    assert read(first, "seed") is None
    assert server.num_keys() == before or isinstance(server, dist.FileStore)


def test_a_restarted_job_does_not_see_the_posts_of_its_last_attempt(start):
    start(0).post("seed", 1)
    assert read(start(1), "seed") == 1
    second = start(1)
    assert read(second, "seed") is None
    start(0).post("seed", 2)
    assert read(second, "seed") == 2


def test_a_rank_that_had_not_come_before_the_restart_joins_the_others(start):
    start(0).post("first", 1)
    second = start(1)
    second.post("second", 2)
    first = start(0)
    first.post("third", 3)
    assert second.wait(["third"], 60) == {"third": 3}
    assert (read(first, "first"), read(first, "second")) == (None, 2)
