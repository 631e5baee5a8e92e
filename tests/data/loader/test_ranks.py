import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Left to DDP, this import keeps gloo alive, which can abort the exit.
from torch.nn.parallel import DistributedDataParallel

import feedline as fl
from feedline.data.loader.ranks import ray_device


def launch(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def test_outside_a_launcher_there_is_one_process_on_the_cpu():
    found = fl.topology()
    assert (found.rank, found.world_size, found.local_rank, found.device.type) == (0, 1, 0, "cpu")
    assert fl.all_gather("mine") == ["mine"]


def test_torchruns_variables_are_read_on_use(monkeypatch):
    loader, alone = (fl.Loader(range(12), 2, device="cpu", world_size=n) for n in (None, 1))
    loader.seek(1)
    assert len(loader) == 6
    launch(monkeypatch, RANK=2, WORLD_SIZE=3, LOCAL_RANK=0)
    assert (fl.topology().rank, fl.topology().local_rank) == (2, 0)
    assert (len(loader), len(alone)) == (2, 6)
    assert [batch.tolist() for batch in loader] == [[10, 11]]


def test_the_local_rank_picks_the_accelerator_unless_a_device_is_given(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    assert fl.Loader([0]).device == torch.device("cpu")
    launch(monkeypatch, RANK=6, WORLD_SIZE=8, LOCAL_RANK=2)
    assert fl.Loader([0]).device == torch.device("cuda:2")
    assert fl.Loader([0], device="meta").device == torch.device("meta")


@pytest.fixture
def four_gpus(monkeypatch):
    """This process is rank 5 of 8 in a make-believe NCCL group. It gathers its current device."""
    state = SimpleNamespace(current=0, backend="cuda:nccl")

    @contextmanager
    def device_index(index):
        before, state.current = state.current, index
        yield
        state.current = before

    def all_gather_object(gathered, *_):
        gathered[:] = [state.current] * len(gathered)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: state.current)
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda *_: 5)
    monkeypatch.setattr(dist, "get_world_size", lambda *_: 8)
    monkeypatch.setattr(dist, "get_backend_config", lambda: state.backend)
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    return state


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_RANK": 1, "SLURM_PROCID": 1, "SLURM_LOCALID": 0},
        {"SLURM_PROCID": 5, "SLURM_LOCALID": 1},
        {"OMPI_COMM_WORLD_RANK": 5, "OMPI_COMM_WORLD_LOCAL_RANK": 1, "SLURM_LOCALID": 0},
        {"PMI_RANK": 5, "MPI_LOCALRANKID": 1},
        {"MV2_COMM_WORLD_RANK": 5, "MV2_COMM_WORLD_LOCAL_RANK": 1},
    ],
    ids=["torchrun in Slurm", "srun", "Open MPI in Slurm", "MPICH", "MVAPICH"],
)
def test_each_launchers_local_rank_picks_the_gpu_and_gathers_on_it(
    monkeypatch, four_gpus, variables
):
    launch(monkeypatch, **variables)
    assert (fl.topology().local_rank, fl.topology().device) == (1, torch.device("cuda:1"))
    assert (fl.all_gather(None), four_gpus.current) == ([1] * 8, 0)
    four_gpus.current = 3  # The program's own choice stands.
    assert fl.all_gather(None) == [3] * 8
    four_gpus.backend = "cpu:gloo,cuda:gloo"
    assert fl.topology().device == torch.device("cpu")


@pytest.mark.parametrize("inherited", [{}, {"SLURM_PROCID": 0, "SLURM_LOCALID": 0}])
def test_a_spawned_rank_uses_its_current_gpu(monkeypatch, four_gpus, inherited):
    launch(monkeypatch, **inherited)
    four_gpus.current = 2
    assert fl.topology().device == torch.device("cuda:2")


def test_a_spawned_rank_uses_the_gpu_that_its_group_is_bound_to(monkeypatch, four_gpus):
    launch(monkeypatch)
    world = SimpleNamespace(bound_device_id=torch.device("cuda:1"))
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=world))
    assert (fl.topology().device, fl.all_gather(None)) == (torch.device("cuda:1"), [1] * 8)


def test_a_lone_task_of_a_scheduler_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    launch(monkeypatch, SLURM_PROCID=0, SLURM_LOCALID=0)
    assert fl.topology().device == torch.device("cpu")


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3"}, 0),
        ({"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, 0),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, 1),
        ({"CUDA_VISIBLE_DEVICES": ""}, 3),
    ],
)
def test_rays_gpu_is_counted_among_the_visible_ones(monkeypatch, variables, index):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get_gpu_ids=lambda: [3]))
    launch(monkeypatch, **variables)
    assert ray_device() == torch.device("cuda", index)


@pytest.mark.parametrize(("rank", "message"), [(2, "RANK=2 and WORLD_SIZE=2"), ("x", "RANK='x'")])
def test_bad_variables_are_named(monkeypatch, rank, message):
    launch(monkeypatch, RANK=rank, WORLD_SIZE=2)
    with pytest.raises(fl.FeedlineError, match=message):
        fl.topology()


def train(wrap):
    generator = torch.Generator().manual_seed(0)
    data = {
        "x": torch.randn(97, 4, generator=generator),
        "y": torch.randn(97, 1, generator=generator),
    }

    def noisy(batch, rng):
        return batch | {"x": batch["x"] + rng.normal(batch["x"].shape) / 10}

    loader = fl.Loader(data, global_batch_size=16, shuffle=True, transform=noisy, seed=0)
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(4, 1))
    for batch in (batch for _ in range(2) for batch in loader):
        model.zero_grad()
        ((model(batch["x"]) - batch["y"]).square().mean() * loader.current.weight).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()


def token_gradients(wrap=None, **options):
    """Return each global batch's gradient of a loss that is a mean over tokens."""
    tokens = [[(row * place) % 7 + 1 for place in range(1 + row**2 % 13)] for row in range(23)]
    loader = fl.Loader(
        fl.Table({"x": tokens}), global_batch_size=11, shuffle=True, seed=1, **options
    )
    torch.manual_seed(0)
    model = torch.nn.Embedding(8, 1)
    wrapped, found = wrap(model) if wrap else model, []
    for batch in loader:
        with wrapped.no_sync() if wrap and not loader.current.sync else nullcontext():
            loss = wrapped(batch["x"])[batch["x"] > 0].square().mean()
            (loss * loader.current.weight).backward()
        if loader.current.sync:
            found += model.weight.grad.flatten().tolist()
            model.zero_grad()
    return found


def tokens_of(batch):
    return batch["x_lengths"].sum()


def steps_that_work():
    loader = fl.Loader(range(18), 1, global_batch_size=6, count=lambda b: 1 / (b.item() != 8))
    batches, found = iter(loader), []
    for _ in range(5):
        try:
            next(batches)
            found.append(loader.current.step)
        except (ZeroDivisionError, fl.FeedlineError) as error:
            found.append(type(error).__name__)
    return found


def gathered(loader):
    return loader.gather(list(loader)).tolist()


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    early = fl.Loader(range(9), 1)
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=3, rank=rank)
    pair = dist.new_group([0, 2])
    own = range(10 * rank, 11 * rank + 1)
    found = {
        "topology": fl.all_gather((fl.topology().rank, fl.topology().device.type, len(early))),
        "weights": train(DistributedDataParallel),
        "gathered": {
            (rows, even): gathered(
                fl.Loader(range(rows), None, True, global_batch_size=16, even=even)
            )
            for rows in (2, 31, 32, 33)
            for even in (True, False)
        },
        "tokens": token_gradients(DistributedDataParallel, batch_size=3, count=tokens_of),
        "failed count": steps_that_work(),
        "micro-batches": gathered(fl.Loader(range(23), 2, True, global_batch_size=7)),
        "drawn seed": fl.Loader([0], generator=torch.Generator().manual_seed(rank)).state_dict(),
        "own rows": gathered(fl.Loader(own, 2, shuffle=True, sharded=True)),
        "iterable": gathered(fl.Loader(iter(range(7)), 2)),
    }
    if rank != 1:
        loader = fl.Loader(range(5), 3, group=pair)
        found["pair"] = loader.peek().tolist(), gathered(loader)
        wrap = partial(DistributedDataParallel, process_group=pair)
        found["tokens of 2"] = token_gradients(wrap, batch_size=5, count=tokens_of, group=pair)
    try:
        early.gather(list(early)[rank == 1 :])
    except fl.FeedlineError as error:
        found["error"] = str(error)
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig, python):
    """What each of three real processes found."""
    store = (tmp_path_factory.mktemp("gloo") / "store").as_uri()
    with pytest.MonkeyPatch.context() as patch, python.as_executable():
        patch.syspath_prepend(pytestconfig.rootpath)
        with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
            return list(pool.map(run_rank, range(3), [store] * 3))


def test_a_group_started_after_the_loader_is_found(ranks):
    assert [found["topology"] for found in ranks] == [[(r, "cpu", 3) for r in range(3)]] * 3


def test_3_ranks_reach_the_weights_of_1(ranks):
    expected = pytest.approx(train(lambda model: model), abs=1e-6)
    assert [found["weights"] for found in ranks] == [expected] * 3


@pytest.mark.parametrize("rows", [2, 31, 32, 33])
@pytest.mark.parametrize("even", [True, False])
def test_every_rank_gathers_each_row_once_in_order(ranks, rows, even):
    assert [found["gathered"][rows, even] for found in ranks] == [list(range(rows))] * 3


def test_a_mean_over_tokens_has_one_gradient_on_1_2_and_3_ranks(ranks):
    expected = pytest.approx(token_gradients(), abs=1e-6)
    assert token_gradients(batch_size=4) != expected
    assert token_gradients(batch_size=4, count=tokens_of) == expected
    assert [ranks[rank]["tokens of 2"] for rank in (0, 2)] == [expected] * 2
    assert [found["tokens"] for found in ranks] == [expected] * 3


def test_all_ranks_leave_out_a_step_that_one_cannot_count(ranks):
    errors = ["DataError", "ZeroDivisionError", "DataError"]
    assert [found["failed count"] for found in ranks] == [[0, 0, error, 2, 2] for error in errors]


def test_micro_batches_are_gathered(ranks):
    assert [found["micro-batches"] for found in ranks] == [list(range(23))] * 3


def test_ranks_agree_on_the_seed_that_rank_0_drew(ranks):
    seed = fl.Loader([0], generator=torch.Generator().manual_seed(0)).state_dict()["seed"]
    assert [found["drawn seed"]["seed"] for found in ranks] == [seed] * 3


def test_shards_and_iterables_are_gathered_too(ranks):
    assert [found["own rows"] for found in ranks] == [[0, 10, 11, 20, 21, 22]] * 3
    assert [found["iterable"] for found in ranks] == [list(range(7))] * 3


def test_a_group_names_the_ranks_that_share_the_data(ranks):
    assert [ranks[r]["pair"] for r in (0, 2)] == [
        (rows, [0, 1, 2, 3, 4]) for rows in ([0, 1, 2], [3, 4])
    ]


def test_a_mistake_on_one_rank_raises_on_all(ranks):
    assert all("On rank 1: gather got 2 entries" in found["error"] for found in ranks)
