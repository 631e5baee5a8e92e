import json
import pickle
from itertools import chain, islice

import numpy as np
import pytest
import torch
from corpus_fixtures import as_table, global_batches, plain, write_shards
from loader_states import details, meaning
from places import TESTS
from torch.utils.data import TensorDataset

import feedline as fl

SAMPLE = TESTS / "data/loader/samples" / "state-version-3.json"
IDS = {"web": range(23), "code": range(100, 107), "math": range(200, 205)}


def mix(**weights):
    return fl.Mix({name: fl.Table({"id": np.array(IDS[name])}) for name in weights}, weights)


def rows_of(data, steps, state=None, ranks=1, **options):
    options = {"global_batch_size": 10, "repeat": True} | options
    batches, state = global_batches(data, ranks, steps, state, **options)
    return list(chain(*batches)), json.loads(json.dumps(state))


def of_source(name, rows):
    return [row for row in rows if row in IDS[name]]


class Noisy:
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, row):
        return {"id": self.ids[row], "noise": torch.rand(())}


def test_sources_come_in_proportion_and_each_runs_through_its_own_epochs():
    rows, _ = rows_of(mix(web=0.7, code=0.3), 23)
    assert np.ptp(np.cumsum([(row < 100) - 0.7 for row in rows])) < 2
    for name in ("web", "code"):
        size = len(IDS[name])
        epochs = np.reshape(of_source(name, rows)[: 5 * size], (5, size)).tolist()
        assert [sorted(epoch) for epoch in epochs] == [list(IDS[name])] * 5
        assert len(set(map(tuple, epochs))) == 5
    assert rows_of(mix(code=3, web=7), 23)[0] == rows


def test_current_tells_each_rows_source_and_its_number_there():
    data = mix(web=2, code=1, math=0)
    loader = fl.Loader(data, global_batch_size=5, repeat=True, seed=0, rank=1, world_size=2)
    for batch in islice(loader, 20):
        now = loader.current
        told = [IDS[name][row] for name, row in zip(now.sources, now.rows, strict=True)]
        assert told == batch["id"].tolist()
        assert "math" not in now.sources
    next(iter(loader := fl.Loader(as_table(3), 3)))
    assert loader.current.sources is None


@pytest.fixture(params=["columns", "packs", "datasets"])
def mixed(request, tmp_path):
    """A Mix of each kind of source, and a column that tells its rows apart."""
    shards, weights = fl.Shards(write_shards(tmp_path, [43, 0, 3], 5), window=2), {"a": 7, "b": 3}
    if request.param == "columns":
        return fl.Mix({"a": shards, "b": as_table(70).select(range(69, 60, -1))}, weights), "id"
    if request.param == "packs":
        packs = {"a": fl.Pack(shards, "tokens", 6), "b": fl.Pack(as_table(9), "tokens", 6)}
        return fl.Mix(packs, weights), "tokens"
    return fl.Mix({"a": fl.Shards(tmp_path, columns=["id"]), "b": [{"id": -1}]}, weights), "id"


@pytest.mark.slow
def test_batches_are_the_same_with_workers_in_micro_batches_and_after_a_resume(mixed):
    data, column = mixed
    expected, _ = rows_of(data, 12, column=column)
    assert rows_of(data, 12, column=column, num_workers=2)[0] == expected
    assert rows_of(data, 24, column=column, batch_size=5)[0] == expected
    first, state = rows_of(data, 7, ranks=2, column=column)
    assert first + rows_of(data, 5, state, ranks=3, column=column)[0] == expected


def test_each_row_is_that_of_its_source(mixed):
    data, column = mixed
    for batch in islice(loader := fl.Loader(data, 10, shuffle=True, seed=0, repeat=True), 12):
        places = zip(loader.current.sources, loader.current.rows, strict=True)
        expected = [np.asarray(data.sources[name][row][column]).tolist() for name, row in places]
        assert batch[column].tolist() == expected


def test_seek_and_peek():
    loader = fl.Loader(mix(web=7, code=3), 10, shuffle=True, seed=1, repeat=True)
    loader.seek(11)
    assert loader.peek()["id"].tolist() == rows_of(mix(web=7, code=3), 12)[0][110:]
    loader.seek(10**12)
    next(iter(loader))
    assert (loader.current.step, loader.current.sources.count("web")) == (10**12, 7)


def test_a_resume_may_change_the_weights_and_each_source_goes_on_where_it_was():
    first, state = rows_of(mix(web=7, code=3), 4)
    counts = {name: count for name, (*_, count) in details(state)["mix"]["sources"].items()}
    assert counts == {"web": 28, "code": 12}
    changed = mix(web=1, code=3, math=1)
    second, later = rows_of(changed, 6, state, ranks=3)
    assert [len(of_source(name, second)) for name in IDS] == [12, 36, 12]
    for name in IDS:
        own = of_source(name, first + second)
        assert own == rows_of(mix(**{name: 1}), 5)[0][: len(own)]

    part, between = rows_of(changed, 1, state)
    assert rows_of(changed, 5, between) == (second[len(part) :], later)
    loader = fl.Loader(changed, 10, shuffle=True, seed=1, repeat=True)
    loader.load_state_dict(later)
    for each in (loader, pickle.loads(pickle.dumps(loader))):
        assert each.state_dict() == later
        each.seek(0)
        assert [row for batch in islice(each, 10) for row in batch["id"].tolist()] == first + second


def test_a_state_of_version_3_still_resumes():
    state = json.loads(SAMPLE.read_text())
    assert meaning(rows_of(mix(web=1, code=3), 0, state)[1]) == meaning(state)
    assert rows_of(mix(web=1, code=3), 1, state)[0] == [
        105,
        13,
        106,
        100,
        101,
        20,
        105,
        102,
        103,
        19,
    ]


@pytest.mark.parametrize(
    ("data", "change", "message"),
    [
        (mix(web=1), {}, "has the source 'code', but .* give it the weight 0"),
        (
            fl.Mix({"web": range(9), "code": range(7)}, {"web": 1, "code": 1}),
            {},
            "data of the source",
        ),
        (as_table(30), {}, r"order is 'mix\(shuffle\)' in the saved state"),
        (mix(web=1, code=3), {"mix": None}, "damaged: its 'mix' is None"),
        (mix(web=1, code=3), {"offset": 1}, "damaged: its 'mix' is"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(data, change, message):
    with pytest.raises(fl.StateMismatch, match=message):
        rows_of(data, 1, json.loads(SAMPLE.read_text()) | change)


@pytest.mark.filterwarnings("error")
def test_a_cache_passes_through(shared_files):
    def batches(sources, size, **options):
        data = fl.Mix(sources, {"web": 2, "code": 1})
        loader = fl.Loader(data, size, shuffle=True, seed=0, repeat=True, **options)
        return list(chain(*(plain(batch)["noise"] for batch in islice(loader, 60 // size))))

    bare = {name: Noisy(IDS[name]) for name in ("web", "code")}
    with fl.cached(bare["web"]) as web:
        for size in (6, 20):
            assert batches(bare | {"web": web}, size) == batches(bare, 10, seed_rows=True)
        assert (web.stats()["misses"], web.stats()["hits"]) == (40, 40)


def test_long_rows_of_several_types_and_dimensions_are_copied_whole():
    rows = [np.arange(2 * length).reshape(length, 2) for length in (70, 300)]
    sources = {kind: {"x": [row.astype(kind) for row in rows]} for kind in ("int16", "int32")}
    batch = fl.Loader(fl.Mix(sources, dict.fromkeys(sources, 1)), 4, repeat=True).peek()
    unpadded = [x[:n].tolist() for x, n in zip(batch["x"], batch["x_lengths"], strict=True)]
    assert unpadded == [rows[n].tolist() for n in (0, 0, 1, 1)]


def test_integers_of_several_widths_are_mixed_in_the_widest():
    sources = {"a": {"x": np.array([65_535], np.uint16)}, "b": {"x": np.array([-1], np.int32)}}
    batch = fl.Loader(fl.Mix(sources, {"a": 1, "b": 1}), 2, repeat=True).peek()
    assert (batch["x"].tolist(), batch["x"].dtype) == ([65_535, -1], torch.int32)


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (as_table(3), {"wbe": 1}, "weights names 'wbe', which is no source. Did you mean 'web'"),
        (as_table(3), {"web": 1}, "source 'code' has no weight"),
        (as_table(3), {"web": 1, "code": -1}, "weight of 'code' must be a finite number"),
        (as_table(3), {"web": 1, "code": float("nan")}, "weight of 'code' must be a finite"),
        (as_table(3), {"web": 0, "code": 0}, "All the weights are 0"),
        (as_table(3), {"web": 1, "code": 1e-9}, "weight of 'code' is less than"),
        (as_table(3), [1, 1], "weights must be a dict"),
        ([], None, "source 'code' has no rows"),
        (iter([1]), None, "source 'code' is a list_iterator"),
        ({"id": [1]}, None, "differ: 'code' has no column 'tokens', but 'web' has the column"),
        ({"id": [0.5], "tokens": [[1]]}, None, "'code' has the column 'id' as float"),
        (Noisy([1]), None, r"'code' has the columns \['id', 'noise'\], but 'web' has the columns"),
        (TensorDataset(torch.ones(2)), None, "'code' has tuples of 1, but 'web' has the columns"),
    ],
)
def test_bad_sources_and_weights_are_refused(other, weights, message):
    sources, weights = {"web": as_table(5), "code": other}, weights or {"web": 1, "code": 1}
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Loader(fl.Mix(sources, weights), 4, repeat=True).peek()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Pass repeat=True"), ({"repeat": True, "sampler": [0]}, "contradicts a Mix")],
)
def test_a_loader_that_would_end_or_reorder_a_mix_is_refused(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Loader(mix(web=1), 4, **options)
