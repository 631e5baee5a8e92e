"""A real NCCL group. It has one rank, since NCCL's ranks share no GPU."""

import pytest
import torch
import torch.distributed as dist

import feedline as fl
from feedline.data.loader.ranks import gather_objects

pytestmark = pytest.mark.gpu


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def test_a_group_without_a_launcher_trains_and_gathers_on_the_gpu(nccl):
    x = torch.arange(20.0).view(10, 2)
    loader = fl.Loader({"x": x}, 4, shuffle=True)
    assert loader.device == torch.device("cuda:0")
    layer = torch.nn.Linear(2, 1).to(loader.device)
    model, outputs = torch.nn.parallel.DistributedDataParallel(layer), []
    for batch in loader:
        outputs.append(model(batch["x"]))
        outputs[-1].sum().backward()
    assert layer.weight.grad.tolist() == [[90, 100]]
    torch.testing.assert_close(loader.gather(outputs), layer(x.cuda()).cpu())
    # A lone rank's `gather` needs no collective, so this makes the call that several ranks make.
    assert gather_objects({"rows": [1, 2]}, None) == [{"rows": [1, 2]}]
