"""Padding is never taken for a target, or for a token to attend to."""

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.data.loader.seeds import TrialSeeds

ROWS = [[5, 6, 7], [8]]


def table(dtype="int64"):
    rows = [np.array(row, dtype) for row in ROWS]
    return fl.Table({"ids": ROWS, "labels": rows, "attention_mask": [[1, 1, 1], [1]]})


@pytest.mark.parametrize(
    ("stored", "cast", "pad", "dtype"),
    [
        ("int8", None, -100, torch.int8),
        ("int64", None, -100, torch.int64),
        ("uint8", None, -100, torch.int64),
        ("uint64", None, -100, torch.int64),
        ("uint16", "int32", -100, torch.int32),
        ("float32", "int64", -100, torch.int64),
        ("float32", None, 0, torch.float32),
        ("uint8", "float32", 0, torch.float32),
        ("bool", None, 0, torch.bool),
    ],
)
def test_labels_that_are_classes_are_padded_with_the_ignored_target(stored, cast, pad, dtype):
    labels = fl.Loader(table(stored), 2, dtypes=cast and {"labels": cast}).peek()["labels"]
    assert (labels[1, 1:].tolist(), labels.dtype) == ([pad, pad], dtype)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, [0, -100, 0]),
        (2, [2, -100, 0]),
        (-1, [-1, -1, 0]),
        ({"ids": 2}, [2, -100, 0]),
        ({"labels": 0, "attention_mask": 1}, [0, 0, 1]),
    ],
    ids=str,
)
def test_a_padding_id_reaches_labels_and_masks_only_by_name(given, expected):
    batch = fl.Loader(table(), 2, pad_values=given, lengths=False).peek()
    assert [column[1, -1].item() for column in batch.values()] == expected


@pytest.mark.parametrize("given", [None, 2])
def test_a_run_of_an_earlier_release_pads_all_columns_alike(given):
    with TrialSeeds(None).applied():
        batch = fl.Loader(table(), 2, pad_values=given, lengths=False).peek()
    assert [column[1, -1].item() for column in batch.values()] == [given or 0] * 3


def test_labels_that_are_cast_to_an_unsigned_type_need_a_value():
    with pytest.raises(fl.FeedlineError, match=r"-100.*torch.uint8.*pad_values="):
        fl.Loader(table(), 2, dtypes={"labels": "uint8"})


@pytest.mark.parametrize("kind", ["table", "workers", "shards", "mix"])
def test_the_loss_is_that_of_the_unpadded_examples(kind, tmp_path):
    data = table("uint16")
    if kind == "shards":
        data.save(tmp_path / "saved")
        data = fl.Shards(str(tmp_path / "saved"))
    data = fl.Mix({"a": data}, weights={"a": 1}) if kind == "mix" else data
    batch = next(iter(fl.Loader(data, 2, repeat=True, num_workers=int(kind == "workers"))))
    model, ids = torch.nn.Embedding(9, 9), torch.tensor([5, 6, 7, 8])
    loss = torch.nn.functional.cross_entropy(model(batch["ids"]).mT, batch["labels"])
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(model(ids), ids))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize("given", [2, {"ids": 2}], ids=str)
def test_gather_pads_as_the_loader_does(given, dtype):
    loader = fl.Loader(table(), 1, lengths=False)
    outputs = [batch | {"labels": batch["labels"].to(dtype)} for batch in loader]
    whole = loader.gather(outputs, pad_value=given)
    assert [column[1].tolist() for column in whole.values()] == [
        [8, 2, 2],
        [8, -100, -100],
        [1, 0, 0],
    ]
