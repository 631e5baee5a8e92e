"""Loaders without a seed under torchrun. This file is also the script that the ranks run."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import feedline as fl

pytestmark = pytest.mark.slow


def make(first=0, rows=12, **options):
    return fl.Loader(range(first, first + rows), global_batch_size=rows, shuffle=True, **options)


def rows_of(loader):
    return [row for batch in loader for row in batch.tolist()]


def plain(rank):
    return rows_of(make())


def built_anew(rank):
    return [rows_of(make()) for _ in range(2)]


def only_rank_0_builds_one(rank):
    loader = make(rows=18)
    if rank == 0:
        make(rows=18).peek()
        rows_of(make(world_size=1))
    return [rows_of(make(rows=18)), rows_of(loader)]


def built_in_another_order(rank):
    loaders = {}
    for first in (100, 0) if rank else (0, 100):
        loaders[first] = make(first, rows=24)
    return [rows_of(loaders[first]) for first in (0, 100)]


def last_rank_alone_looks(rank):
    loader = make(rows=30)
    if rank == dist.get_world_size() - 1:
        seen = len(loader), loader.state_dict()["seed"], loader.peek().tolist()
    dist.barrier()
    rows = rows_of(loader)
    if rank == dist.get_world_size() - 1:
        assert seen == (1, loader.state_dict()["seed"], rows)
    return rows


def with_a_generator(rank):
    return rows_of(make(generator=torch.Generator().manual_seed(5 + rank)))


def resumed(rank):
    first = make()
    rows_of(first)
    (second := make()).load_state_dict(first.state_dict())
    return rows_of(second)


CASES = [
    plain,
    built_anew,
    only_rank_0_builds_one,
    built_in_another_order,
    last_rank_alone_looks,
    with_a_generator,
    resumed,
]


def run_rank(folder):
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    early = make()
    found = {"without a store": early.state_dict()["seed"]}
    dist.init_process_group("gloo")
    found["built before the group"] = rows_of(early)
    for case in CASES:
        torch.manual_seed(rank)
        found[case.__name__] = case(rank)

    # Each rank is a data-parallel group of its own, as under tensor parallelism.
    own = [dist.new_group([member]) for member in range(world_size)][rank]
    torch.manual_seed(rank)
    found["peers"] = [rows_of(make(group=own)), rows_of(make(rank=0, world_size=1))]
    for pair in ([0, 1], [0, 2], [1, 2]) if world_size == 3 else ():
        group = dist.new_group(pair)
        if rank in pair:
            found[f"pair {pair}"] = rows_of(make(rows=12 + 2 * pair[0], group=group))
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=[2, 3])
def found(request, python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={request.param}"]
    done = subprocess.run(
        [python.path, *launcher, __file__, folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(request.param)]


def joined(parts):
    if isinstance(parts[0][0], list):
        return [joined(each) for each in zip(*parts, strict=True)]
    return [row for part in parts for row in part]


def alone(case):
    torch.manual_seed(0)
    return case(0)


@pytest.mark.parametrize("case", [case for case in CASES if case is not last_rank_alone_looks])
def test_ranks_with_seeds_of_their_own_get_the_rows_of_rank_0_alone(found, case):
    assert joined([each[case.__name__] for each in found]) == alone(case)


def test_one_rank_may_look_while_the_others_wait(found):
    rows = joined([each["last_rank_alone_looks"] for each in found])
    assert rows == alone(lambda _: rows_of(make(rows=30)))


def test_the_seed_is_0_only_until_there_is_a_store(found):
    assert {each["without a store"] for each in found} == {0}
    assert joined([each["built before the group"] for each in found]) == alone(plain)


def test_ranks_in_one_data_parallel_position_get_the_same_rows(found):
    assert [each["peers"] for each in found] == [alone(built_anew)] * len(found)


def test_groups_agree_with_or_without_rank_0(found):
    for pair in ([0, 1], [0, 2], [1, 2]) if len(found) == 3 else ():
        rows = joined([found[rank][f"pair {pair}"] for rank in pair])
        assert rows != sorted(rows) == list(range(12 + 2 * pair[0]))


if __name__ == "__main__":
    run_rank(sys.argv[1])
