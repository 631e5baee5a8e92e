from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import feedline as fl

Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: (torch.full((2,), i), i),
        lambda i: {"x": np.full(3, i / 2), "nested": {"name": f"row {i}", "flag": i > 2}},
        lambda i: Point(i, [0.5, i]),
        lambda i: (i / 2 if i % 2 else i, {"name": str(i), "n": i}, str(i)),
        str,
    ],
)
def test_samples_are_collated_as_by_torch(sample):
    dataset = [sample(i) for i in range(5)]
    assert repr(list(fl.Loader(dataset, 2))) == repr(list(DataLoader(dataset, 2)))


def test_getitems_is_asked_once_for_each_batch():
    asked = []

    class Batched(list):
        def __getitems__(self, rows):
            asked.append(rows)
            return [self[row] for row in rows]

    assert list(fl.Loader(Batched("abc"), 2, collate_fn="".join)) == ["ab", "c"]
    assert asked == [[0, 1], [2]]


def test_dtypes_name_the_parts_of_a_sample():
    x, y = fl.Loader([(1, 2)], dtypes={0: torch.half}).peek()
    assert (x.dtype, y.dtype) == (torch.half, torch.int64)
    assert fl.Loader([Point(1, 2)], dtypes={"y": torch.half}).peek().y.dtype == torch.half


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"image": torch.zeros(3, 5)}, r"\['image'\].*\(3, 4\) in rows 0, 2.*\(3, 5\) in row 1"),
        ({"image": None}, r"\['image'\].*NoneType in row 1"),
        ({"picture": torch.zeros(3, 4)}, r"keys \['picture'\] in row 1"),
    ],
)
def test_samples_that_cannot_be_stacked_are_named(odd, message):
    usual = {"image": torch.zeros(3, 4)}
    with pytest.raises(fl.FeedlineError, match=message):
        list(fl.Loader([usual, odd, usual], 3))


def test_a_hugging_face_dataset_works_with_a_padding_collator():
    datasets, transformers = map(pytest.importorskip, ("datasets", "transformers"))
    from tokenizers import Tokenizer, models

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]")),
        pad_token="[PAD]",
    )
    collate = transformers.DataCollatorWithPadding(tokenizer)
    ids = [[1] * (1 + row % 3) for row in range(6)]
    dataset = datasets.Dataset.from_dict({"input_ids": ids, "label": range(6)})
    found = list(fl.Loader(dataset, 4, collate_fn=collate))
    assert repr(found) == repr(list(DataLoader(dataset, 4, collate_fn=collate)))

    order = fl.Bucketed("input_ids")
    assert all(
        b["attention_mask"].all() for b in fl.Loader(dataset, 2, order=order, collate_fn=collate)
    )
    moved = fl.Loader(
        dataset, 4, collate_fn=collate, device="meta", dtypes={"labels": "half"}
    ).peek()
    assert type(moved) is type(found[0])
    assert (moved["input_ids"].is_meta, moved["labels"].dtype) == (True, torch.half)
