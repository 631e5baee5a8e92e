"""The loader and the Table inside real Ray Train workers and Tune trials, and on Ray Data."""

import json
import os
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.data
import ray.train
import torch
from ray import tune
from ray.train.torch import TorchConfig, TorchTrainer

import feedline as fl
from feedline.data.loader.sources import ray_data

pytestmark = pytest.mark.usefixtures("ray_instance", "by_value")

ROWS = 10


def row(number):
    return {
        "n": number,
        "text": "é" * number,
        "image": np.full((2, 3), number, np.uint8),
        "tokens": list(range(number % 4)),
        # Ray types each block by itself: the first as fixed in shape, the second as varying,
        # and the third as fixed in another shape.
        "frames": np.full(([2, 2, 2, 2, 1, 3, 2, 4, 4, 4][number], 2), number, np.float32),
    }


@pytest.fixture(scope="module")
def dataset(ray_instance):
    context = ray.data.DataContext.get_current()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context, "enable_progress_bars", False)
        patch.setattr(context.execution_options, "preserve_order", True)
        parts = [range(4), range(4, 7), range(7, ROWS)]
        blocks = [ray.data.from_items([*map(row, part)], override_num_blocks=1) for part in parts]
        yield blocks[0].union(*blocks[1:]).materialize()


@pytest.fixture(scope="module")
def table():
    return fl.Table.from_dataset([*map(row, range(ROWS))])


def listed(batch):
    return {name: part.tolist() if torch.is_tensor(part) else part for name, part in batch.items()}


def test_from_ray_gives_the_table_of_the_same_rows(dataset, table):
    made = fl.Table.from_ray(dataset)
    assert (repr(made), made.fingerprint) == (repr(table), table.fingerprint)


@pytest.mark.parametrize("batch_size", [2, 4, 16])
def test_a_ray_dataset_gives_the_batches_of_a_table(dataset, table, batch_size):
    options = {"dtypes": {"n": torch.float32}, "pad_values": {"tokens": -1}}
    loader = fl.Loader(dataset, batch_size, **options)
    batches = list(loader)
    assert [*map(listed, batches)] == [*map(listed, fl.Loader(table, batch_size, **options))]
    assert (batches[0]["n"].dtype, batches[0]["image"].dtype) == (torch.float32, torch.uint8)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_read_block_by_block_it_resumes_and_ragged_stays_ragged(dataset, table, monkeypatch, steps):
    monkeypatch.setattr(ray_data, "_JOINED_ROWS", 1)
    first, second = (fl.Loader(dataset, 2) for _ in range(2))
    batches = list(islice(first, steps))
    second.load_state_dict(first.state_dict())
    batches += second
    expected = [*map(listed, fl.Loader(table, 2))]
    for batch in expected[:2]:  # The first block gives no sign that this column is ragged.
        del batch["frames_lengths"]
    assert [*map(listed, batches)] == expected


def test_a_column_with_a_pad_value_is_ragged_from_the_first_block(dataset, table, monkeypatch):
    monkeypatch.setattr(ray_data, "_JOINED_ROWS", 1)
    found, expected = (fl.Loader(data, 2, pad_values={"frames": -1}) for data in (dataset, table))
    assert [*map(listed, found)] == [*map(listed, expected)]


@pytest.mark.parametrize("size", [4, 25])
def test_repeat_gives_the_full_batches_of_a_table(dataset, table, size):
    def noise(batch, rng):
        return batch | {"noise": rng.normal(size)}

    first, second, expected = (
        fl.Loader(data, size, repeat=True, transform=noise, seed=0)
        for data in (dataset, dataset, table)
    )
    batches = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    batches += islice(second, 2)
    assert [*map(listed, batches)] == [*map(listed, islice(expected, 5))]
    assert (second.epoch, second.current.step) == (expected.epoch, 4)


def test_a_ray_dataset_is_run_with_its_order_preserved(dataset, monkeypatch):
    options, run, seen = dataset.context.execution_options, dataset.iter_batches, []

    def watched(**arguments):
        for block in run(**arguments):
            seen.append(options.preserve_order)
            yield block

    monkeypatch.setattr(options, "preserve_order", False)
    monkeypatch.setattr(dataset, "iter_batches", watched)
    list(fl.Loader(dataset, 4))
    fl.Table.from_ray(dataset)
    assert (seen, options.preserve_order) == ([True] * 4, False)


def test_a_ray_dataset_without_rows_keeps_its_columns():
    empty = ray.data.from_arrow(pa.table({"n": [1], "text": ["a"]})[:0])
    assert list(fl.Loader(empty, 2)) == []
    assert repr(fl.Table.from_ray(empty)) == "Table(0 rows; n: int64, text: str)"


@pytest.mark.parametrize("bind", [fl.with_parameters, tune.with_parameters], ids=["fl", "tune"])
def test_a_trial_that_holds_every_cpu_reads_a_materialized_dataset(bind, dataset, tmp_path):
    def trial(config, data):
        batches = [batch["n"].tolist() for batch in fl.Loader(data, 6)]
        return {"rows": [batches, fl.Table.from_ray(data)["n"].tolist()]}

    [result] = tune.Tuner(
        tune.with_resources(bind(trial, data=dataset), {"cpu": ray.cluster_resources()["CPU"]}),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert result.metrics["rows"] == [[[*range(6)], [*range(6, ROWS)]], [*range(ROWS)]]


def test_tune_trials_in_one_actor_have_the_same_default_seed(tmp_path):
    def trial(config):
        with warnings.catch_warnings(action="error"):
            loader = fl.Loader(range(3), shuffle=True, collate_fn=lambda _: torch.rand(()).item())
            draws = sum(loader)
        tune.report({"draws": draws, "pid": os.getpid()})

    results = tune.Tuner(
        trial,
        tune_config=tune.TuneConfig(num_samples=2, max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=tmp_path, verbose=0),
    ).fit()
    first, second = ((result.metrics["draws"], result.metrics["pid"]) for result in results)
    assert first == second


def test_a_tune_trial_is_one_rank_on_the_device_that_it_was_given(tmp_path):
    def trial(config):
        place = fl.topology()
        device = fl.Loader({"n": np.arange(3)}).device
        return {"seen": [place.rank, place.world_size, str(place.device), str(device)]}

    grid = tune.Tuner(
        tune.with_resources(trial, lambda config: tune.PlacementGroupFactory([config["bundle"]])),
        param_space={"bundle": tune.grid_search([{"CPU": 1}, {"CPU": 1, "GPU": 0.5}])},
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert [result.metrics["seen"] for result in grid] == [
        [0, 1, "cpu", "cpu"],
        [0, 1, "cuda:0", "cuda:0"],
    ]


@pytest.fixture(scope="module")
def ranks(dataset, table, tmp_path_factory):
    """What each of two Ray Train workers saw. Their GPUs are make-believe, so none is used."""
    folder = tmp_path_factory.mktemp("train")

    def work(table):
        place = fl.topology()
        torch.manual_seed(place.rank)
        loader = fl.Loader(table, global_batch_size=3, shuffle=True, device="cpu")
        numbers = [batch["n"] for batch in loader]
        shard = ray.train.get_dataset_shard("train")
        from_shard = fl.Loader(shard, batch_size=2, dtypes={"n": torch.float32}, device="cpu")
        seen = {
            "place": [place.rank, place.world_size, place.local_rank, str(place.device)],
            "device": str(fl.Loader(table).device),
            "numbers": [batch.tolist() for batch in numbers],
            "gathered": loader.gather(numbers).tolist(),
            "shard": [[*map(listed, from_shard)] for _ in range(2)],
            "kept": fl.Table.from_ray(shard)["n"].tolist(),
        }
        (folder / f"{place.rank}.json").write_text(json.dumps(seen))

    TorchTrainer(
        fl.with_parameters(work, table=table),
        datasets={"train": dataset},
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=True),
        run_config=ray.train.RunConfig(storage_path=str(folder)),
    ).fit()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_ray_train_workers_find_their_ranks_and_devices(ranks):
    assert [seen["place"] for seen in ranks] == [[0, 2, 0, "cuda:0"], [1, 2, 1, "cuda:1"]]
    assert [seen["device"] for seen in ranks] == ["cuda:0", "cuda:1"]


def test_ray_train_workers_split_the_batches_of_one_process(ranks, table):
    torch.manual_seed(0)
    whole = [batch["n"].tolist() for batch in fl.Loader(table, 3, shuffle=True)]
    first, second = (seen["numbers"] for seen in ranks)
    assert [left + right for left, right in zip(first, second, strict=True)][:-1] == whole[:-1]
    assert first[-1] == whole[-1]  # The other rank has a filler.
    assert [seen["gathered"] for seen in ranks] == [list(range(ROWS))] * 2


@pytest.mark.parametrize("epoch", [0, 1])
def test_shards_are_not_split_again_and_keep_text_and_ragged_rows(ranks, epoch):
    numbers = []
    for seen in ranks:
        assert [len(batch["n"]) for batch in seen["shard"][epoch]] == [2, 2, 1]
        for batch in seen["shard"][epoch]:
            for place, number in enumerate(batch["n"]):
                expected = row(int(number))
                assert batch["text"][place] == expected["text"]
                for name in ("tokens", "frames"):
                    length = batch[f"{name}_lengths"][place]
                    assert np.array_equal(batch[name][place][:length], expected[name])
                numbers.append(number)
    assert sorted(numbers) == list(range(ROWS))


def test_from_ray_keeps_a_workers_shard(ranks):
    assert sorted(ranks[0]["kept"] + ranks[1]["kept"]) == list(range(ROWS))
