"""Loaders on a mesh of two by two ranks. This file is also the script that the ranks run."""

import json
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import feedline as fl

pytestmark = pytest.mark.slow


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return {"id": row, "noise": torch.rand(())}


def add_draw(batch, rng):
    return batch | {"draw": rng.normal(batch["id"].shape)}


def make(size=4, **options):
    return fl.Loader(Noisy(), global_batch_size=size, shuffle=True, transform=add_draw, **options)


def take(batches, steps):
    return [{key: each.tolist() for key, each in batch.items()} for batch in islice(batches, steps)]


def run_rank(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(rank := dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    first = make(group=mesh["dp"])
    found = {"first": take(first, 3), "ranks": fl.all_gather(rank, group=mesh["dp"])}
    found["topology"] = fl.topology(mesh["dp"]).rank, fl.topology(mesh["dp"]).world_size
    found["seed=None"] = take(make(group=mesh["dp"], seed=None), 3)

    # The ranks check each other at the end of a loop that has moved, and replayed a change.
    larger = make(10, group=mesh["dp"], count=lambda batch: len(batch["id"]))
    larger.load_state_dict(state := first.state_dict())
    found["larger"] = take(batches := iter(larger), 2)
    larger.load_state_dict(state)
    found["rolled back"] = take(batches, 2)
    larger.seek(1)
    found["replayed"] = take(batches, 99)
    with pytest.raises(fl.FeedlineError, match=r'shape \(2, 2\).*mesh\["dp"\]'):
        make(group=mesh)
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def found(python, tmp_path_factory):
    from launching import run, torchrun

    run(python, [*torchrun(__file__, 4), folder := tmp_path_factory.mktemp("mesh")], folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


def test_tensor_parallel_peers_get_the_same_rows_and_draws_from_a_drawn_seed(found):
    for key in ("first", "seed=None", "replayed"):
        assert found[0][key] == found[1][key] != found[2][key] == found[3][key]


def test_a_mesh_names_the_ranks_that_share_the_data(found):
    assert [each["ranks"] for each in found] == [[0, 2], [1, 3]] * 2
    assert [each["topology"] for each in found] == [[0, 2], [0, 2], [1, 2], [1, 2]]


def test_all_ranks_move_inside_their_loops(found):
    for each in found:
        assert each["rolled back"] == each["larger"]
        assert each["replayed"][:4] == each["first"][1:] + each["larger"]
    batches = [batch for each in found[::2] for batch in each["first"][:1] + each["replayed"]]
    assert sorted(row for batch in batches for row in batch["id"]) == list(range(40))


if __name__ == "__main__":
    run_rank(sys.argv[1])
