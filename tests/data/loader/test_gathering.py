from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler

import feedline as fl

TABLE = fl.Table(
    {"row": np.arange(7), "id": list("abcdefg"), "tokens": [[1] * (1 + i) for i in range(7)]}
)


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"order": fl.Bucketed("tokens")}, {"sampler": RandomSampler(TABLE)}],
)
def test_results_come_detached_in_the_order_of_the_dataset(options):
    loader, weight = fl.Loader(TABLE, 3, **options), torch.ones(1, requires_grad=True)
    for _ in range(2):
        found = loader.gather(
            {"id": b["id"], "both": (b["row"] * weight, b["row"].numpy())} for b in loader
        )
        assert found["id"] == TABLE["id"]
        assert [part.tolist() for part in found["both"]] == [list(range(7))] * 2
        assert not found["both"][0].requires_grad


def test_a_loop_that_stops_at_the_last_batch_is_whole():
    loader = fl.Loader(TABLE, 3)
    assert loader.gather([batch["id"] for batch in islice(loader, len(loader))]) == TABLE["id"]


def test_different_widths_need_a_pad_value():
    loader = fl.Loader(TABLE, 3)
    outputs = [batch["tokens"] for batch in loader]
    with pytest.raises(fl.FeedlineError, match=r"\(3,\) and \(7,\).*pad_value="):
        loader.gather(outputs)
    assert loader.gather(outputs, pad_value=-1)[1].tolist() == [1, 1, 0, -1, -1, -1, -1]


def test_each_key_may_have_a_pad_value_of_its_own():
    loader = fl.Loader(TABLE, 3)
    outputs = [
        {"a": b["tokens"], "pair": (b["tokens"], b["tokens"]), "id": b["id"]} for b in loader
    ]
    found = loader.gather(outputs, pad_value={"a": -100, "pair": {0: 5, 1: 6}})
    assert [part[0, -1] for part in (found["a"], *found["pair"])] == [-100, 5, 6]
    for pads, message in [
        ({"a": 0}, r"\['pair'\]\[0\] have rows"),
        ({"par": 0}, "Did you mean 'pair'"),
        ({"a": {"b": 0}}, "Pass one number"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            loader.gather(outputs, pad_value=pads)


@pytest.mark.parametrize(
    ("options", "outputs", "message"),
    [
        ({}, lambda loader: [], "none has ended"),
        ({"repeat": True}, lambda loader: list(islice(loader, 9)), "repeat=True"),
        ({}, lambda loader: list(islice(loader, 2)), "stopped after 2 steps"),
        ({}, lambda loader: loader.seek(1) or list(loader), "began at step 1"),
        ({}, lambda loader: list(loader)[1:], "2 entries for a pass of 3 steps"),
        ({}, lambda loader: [batch.sum() for batch in loader], r"shape \(\), but.* 3 rows"),
        ({"drop_last": True}, list, "left out 1 and repeated 0"),
        ({"order": fl.Weighted([1] + [0] * 6)}, list, "left out 6 and repeated 6"),
        ({"sampler": list(range(7)) * 3}, list, "repeated rows"),
    ],
)
def test_anything_but_each_row_once_is_refused(options, outputs, message):
    loader = fl.Loader(range(7), 3, **options)
    with pytest.raises(fl.FeedlineError, match=message):
        loader.gather(outputs(loader))


def test_several_ranks_need_a_process_group():
    loader = fl.Loader(range(7), 3, rank=0, world_size=2)
    with pytest.raises(fl.FeedlineError, match="init_process_group"):
        loader.gather(list(loader))


def test_the_text_of_tuple_samples_is_gathered_as_torch_collates_it():
    loader = fl.Loader(list(enumerate("abc")), 2, shuffle=True)
    assert loader.gather([names for _, names in loader]) == ["a", "b", "c"]
