import copy
import pickle
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_fixtures import Noisy, Plain, bare_rows, computed, rows_of
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

import feedline as fl
from feedline.errors import ArgumentError, DataError

pytestmark = [
    pytest.mark.usefixtures("shared_files"),
    pytest.mark.filterwarnings("error:.*fl.cached"),
]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def test_a_row_is_computed_once_in_each_epoch_at_any_batch_size_and_world_size(log):
    data = fl.cached(Noisy(Plain(log)))
    for size in (8, 8, 7, 1):
        assert rows_of(data, size) == bare_rows()
    for rank in range(3):
        options = {"batch_size": None, "global_batch_size": 9, "rank": rank, "world_size": 3}
        assert rows_of(data, **options) == bare_rows(**options)
    assert len(computed(log)) == 80
    assert data.stats() | {"bytes": 0} == {"hits": 4 * 80, "misses": 80, "bytes": 0}


def test_loaders_of_another_seed_or_order_get_their_own_rows():
    data = fl.cached(Noisy(Plain()))
    for options in ({}, {"seed": 1}, {"shuffle": False}, {"sampler": [3, 3, 1], "shuffle": False}):
        assert rows_of(data, **options) == bare_rows(**options)


def test_a_collate_function_draws_the_same_after_hits_and_misses():
    def collate(samples):
        return {"x": torch.stack([sample["x"] for sample in samples]) + torch.rand(())}

    for dataset, static in ((Noisy(Plain()), False), (Plain(), True)):
        expected = rows_of(dataset, collate_fn=collate, seed_rows=True)
        data = fl.cached(dataset, static=static)
        assert rows_of(data, collate_fn=collate) == rows_of(data, collate_fn=collate) == expected


def test_subsets_and_concatenations_pass_the_cache_through(log):
    def wrapped(first, last):
        parts = [Subset(first, torch.arange(5, 25)), Noisy(Plain(rows=4)), last]
        return Subset(ConcatDataset(parts), [-1, *range(0, 60, 2)])

    data = wrapped(fl.cached(Noisy(Plain(log))), fl.cached(Plain(), static=True))
    expected = rows_of(wrapped(Noisy(Plain()), Plain()), seed_rows=True)
    assert rows_of(data) == rows_of(data, 5) == expected
    assert len(computed(log)) == 20


def test_forked_workers_use_one_store(log):
    data = fl.cached(Noisy(fl.cached(Plain(log), static=True)))
    assert data.stats()["misses"] == 0  # The parent has the files open when it forks.
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    assert rows_of(data, **options) == rows_of(data, 5) == bare_rows()
    assert data.stats()["hits"] == 80
    assert 40 <= len(computed(log)) <= 44


@pytest.mark.parametrize("limit", [0, "20kB"])
def test_rows_beyond_the_limit_are_computed_and_not_kept(limit):
    data = fl.cached(Noisy(Plain(width=200)), limit=limit)
    assert rows_of(data) == rows_of(data) == rows_of(Noisy(Plain(width=200)), seed_rows=True)
    assert data.stats()["hits"] < 80
    assert data.stats()["bytes"] <= 20_000


def test_a_limit_that_holds_some_rows_serves_those():
    data = fl.cached(Plain(width=10_000), static=True, limit="400KiB")
    rows_of(data, epochs=3)
    assert 10 <= data.stats()["hits"] <= 20
    assert data.stats()["bytes"] <= 400 * 1024


@pytest.mark.parametrize("name", ["index", "rows"])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "noise"])
def test_a_damaged_store_changes_nothing_and_heals(shared_files, name, damage):
    data, generator = fl.cached(Noisy(Plain())), np.random.default_rng(0)
    rows_of(data)
    [path] = shared_files(f"*.{name}")
    content = np.fromfile(path, np.uint8)
    if damage == "flip":
        content[generator.choice(np.flatnonzero(content), 60)] ^= 0x81
    elif damage == "noise":
        content = generator.integers(0, 256, len(content), np.uint8)
    else:
        content = content[: len(content) // 2 if damage == "cut" else 0]
    path.write_bytes(content.tobytes())
    assert rows_of(data) == bare_rows()
    misses = data.stats()["misses"]
    assert rows_of(data) == bare_rows()
    assert data.stats()["misses"] == misses


def test_without_a_place_for_the_store_rows_are_computed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_SHARED_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="has no store"):
        data = fl.cached(Noisy(Plain()))
    assert rows_of(data) == bare_rows()
    assert data.stats() == {"hits": 0, "misses": 0, "bytes": 0}


def test_a_changed_attribute_gives_rows_of_its_own_at_any_depth():
    data = fl.cached(Noisy(fl.cached(Plain(), static=True)))
    other = pickle.loads(pickle.dumps(data))
    other.inner.width = 5
    for _ in range(2):
        assert rows_of(data) == bare_rows()
        assert rows_of(other) == rows_of(Noisy(Plain(width=5)), seed_rows=True)
    other.inner.width = 3
    assert rows_of(other) == bare_rows()
    assert data.stats()["misses"] == 160


def test_an_attribute_that_is_set_within_a_pass_spoils_no_row():
    data = fl.cached(Noisy(Plain()))
    batches = iter(fl.Loader(data, 8, shuffle=True))
    next(batches)
    data.inner.width = 5
    assert next(batches)["x"].shape == (8, 5)
    data.inner.width = 3
    assert rows_of(data) == bare_rows()


class Shifted(Plain):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def __getitem__(self, index):
        return {"x": torch.tensor([float(index + self.shift[0])])}


def test_a_change_in_place_is_seen_at_the_next_pass():
    shift = [0]
    data = fl.cached(Noisy(fl.cached(Shifted(shift), static=True)))
    loader = fl.Loader(data, 40)
    before = next(iter(loader))["x"]
    shift[0] = 100
    loader.seek(0)
    assert (next(iter(loader))["x"] - before).mean().round() == 100


def test_a_copy_has_its_own_attributes_and_the_same_store():
    data = fl.cached(Plain(), static=True)
    for other in (copy.copy(data), copy.deepcopy(data)):
        other[0]
        other.width = 5
        assert (len(other[0]["x"]), len(data[0]["x"])) == (5, 3)
    assert data.stats()["misses"] == 2


def test_a_static_row_is_computed_once_under_any_reader(log):
    data = fl.cached(Plain(log), static=True)
    expected = [batch["x"].tolist() for batch in DataLoader(Plain(), 8)]
    assert [batch["x"].tolist() for batch in DataLoader(data, 8)] == expected
    assert rows_of(data, seed=3) == rows_of(Plain(), seed=3)
    assert rows_of(Noisy(data)) == rows_of(Noisy(Plain()))
    assert data[np.int64(3)]["index"] == data[torch.tensor(3)]["index"] == 3
    assert len(computed(log)) == 40 + 2  # Two are read twice, to see that they are not random.


class Drawing(Plain):
    """It draws, but its rows do not depend on that."""

    def __getitem__(self, index):
        random.random(), np.random.rand(), torch.rand(1)
        return super().__getitem__(index)


def test_a_static_hit_and_a_miss_leave_the_same_draws_to_the_dataset_around():
    data = Noisy(fl.cached(Drawing(), static=True))
    assert rows_of(data) == rows_of(data) == rows_of(Noisy(Plain()))


def test_a_background_thread_takes_back_no_draws_of_the_main_one():
    inside, drawn = threading.Semaphore(0), threading.Semaphore(0)

    class Waiting(Plain):
        def __getitem__(self, index):
            inside.release()
            return drawn.acquire()

    data = fl.cached(Waiting(), static=True)
    thread = threading.Thread(target=data.__getitem__, args=(0,))
    thread.start()
    inside.acquire()
    first = torch.rand(4)
    drawn.release(2)
    thread.join()
    assert not torch.equal(torch.rand(4), first)


@pytest.mark.parametrize(
    "draw",
    [
        lambda index: random.random(),
        lambda index: np.random.default_rng().random(),
        lambda index: np.random.rand() if index == 30 else 0,
        lambda index: torch.rand(1) if index == 30 else 0,
    ],
)
def test_a_random_dataset_is_refused_as_static(draw):
    class Random(Plain):
        def __getitem__(self, index):
            return draw(index)

    data = fl.cached(Random(), static=True)
    for _ in range(2):
        with pytest.raises(DataError, match=r"Row 3?0 of the Random differed.*Leave static out"):
            [data[index] for index in range(40)]


def test_other_readers_read_straight_through_and_warn_once():
    data = fl.cached(Plain())
    with pytest.warns(UserWarning, match="without its rows' seeds") as caught:
        rows = rows_of(Noisy(data)), len(list(DataLoader(data, 8)))
    assert rows == (rows_of(Noisy(Plain())), 5)
    assert sum("fl.cached" in str(warning.message) for warning in caught) == 1
    assert data.stats()["misses"] == 0


def test_a_look_at_some_rows_gives_no_warning():
    data = fl.cached(Plain())
    assert [data[index]["index"] for index in range(40)] == list(range(40))
    assert len(next(iter(DataLoader(data, 8)))["x"]) == 8


def test_a_pass_in_a_foreign_thread_stores_no_per_epoch_row():
    data = fl.cached(Noisy(fl.cached(Plain(), static=True)))
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="num_workers=1") as caught:
        assert len(pool.submit(list, fl.Loader(data, 8)).result()) == 5
    assert len(caught) == 1
    assert (data.stats()["misses"], data.inner.stats()["misses"]) == (0, 40)


def test_a_row_belongs_to_the_caller():
    rows = [torch.zeros(3)]
    data = fl.cached(rows, static=True)
    for _ in range(3):
        assert data[0].add_(1).tolist() == [1, 1, 1]


def test_keys_need_not_be_numbers():
    class Named:
        def __getitem__(self, key):
            return {"x": torch.tensor([len(key), random.random()])}

    data, options = fl.cached(Named()), {"sampler": ["a", "bc", ("d", 1, 2)], "shuffle": False}
    expected = rows_of(Named(), seed_rows=True, **options)
    assert rows_of(data, **options) == rows_of(data, **options) == expected
    assert data.stats()["hits"] == 6


def test_a_table_gives_the_batches_that_it_gives_alone():
    table = fl.Table({"x": [[1], [2, 3]]})
    assert rows_of(fl.cached(table)) == rows_of(table)


def test_a_failing_row_is_named_and_can_be_tried_again(tmp_path):
    class Files(Plain):
        def __getitem__(self, index):
            return (tmp_path / f"{index}.jpg").read_bytes()

    data = fl.cached(Files(), static=True)
    with pytest.raises(FileNotFoundError, match=r"(?s)7\.jpg.*row 7 of the Files"):
        data[7]
    (tmp_path / "7.jpg").write_bytes(b"mended")
    assert data[7] == b"mended"


def test_the_store_ends_with_its_owner(shared_files):
    data = fl.cached(Noisy(Plain()))
    borrowed = pickle.loads(pickle.dumps(data))
    pickle.loads(pickle.dumps(data)).close()
    bound = fl.with_parameters(rows_of, dataset=data)
    del data
    assert bound() == bare_rows()
    assert len(shared_files("*.rows")) == 1
    bound.close()
    assert shared_files() == []
    with pytest.warns(UserWarning, match="has no store.*is gone"):
        assert rows_of(borrowed) == bare_rows()


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (iter([1]), {}, "got a list_iterator"),
        ({"x": [1]}, {}, "got a dict"),
        ([1], {"static": "yes"}, "static must be True or False, not 'yes'"),
        ([1], {"limit": "much"}, "not 'much'"),
        ([1], {"limit": -1}, "not -1"),
        ([1], {"folder": 3}, "folder must be a path"),
        ([1], {"folder": __file__}, "cannot be used"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises(ArgumentError, match=message):
        fl.cached(dataset, **options)


def test_the_digest_sees_what_rows_may_depend_on():
    import pandas as pd

    from feedline.common.identity import identify

    def variants(n):
        return [
            nn.Sequential(nn.Dropout(n / 10)),
            lambda x: x * n,
            pd.DataFrame({"path": ["a", "b"], "label": [0, n]}),
            [*range(5000), n],
            [(Path(f"{n}/{row}"), row) for row in range(5000)],
            np.full(1 << 22, n),
            torch.full((1 << 22,), n),
            re.compile(str(n)),
            (torch.float32, torch.int8)[n - 1],
            [threading.Lock(), np.random.default_rng(n)],
        ]

    def digests(n):
        return [identify(dataset=Shifted(value)).digest for value in variants(n)]

    assert digests(1) == digests(1)
    assert len({*digests(1), *digests(2)}) == 2 * len(variants(1))
