"""The digest by which ranks notice that their datasets hold different rows."""

import functools

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset

import feedline as fl
from feedline.data.loader.digests import content_digest


class Own:
    def __init__(self, rows):
        self.classes, self.scale, self.rows = ["cat"], torch.tensor(1.0), rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def refuse(rows):
    raise AssertionError("The digest ran the user's code.")


@pytest.mark.usefixtures("shared_files")
@pytest.mark.parametrize(
    "make",
    [
        lambda rows: Own([f"{id(rows)}/{row}.jpg" for row in rows]),
        lambda rows: Own(torch.tensor(rows)),
        lambda rows: Own(pd.DataFrame({"label": rows, "text": "a"})),
        lambda rows: Own(Subset(Own(range(9)), rows)),
        lambda rows: fl.cached(Own(rows)),
        lambda rows: (
            datasets.Dataset.from_dict({"x": range(9)}).select(rows).with_transform(refuse)
        ),
    ],
)
def test_datasets_of_one_length_differ_by_their_rows(make):
    first, same, other = (content_digest(make(rows)) for rows in ([0, 1, 2], [0, 1, 2], [0, 2, 1]))
    assert first == same != other


def test_what_a_dataset_fills_on_use_does_not_count():
    class Lazy:
        def __init__(self):
            self.itself, self.memo, self.loaded = self, np.random.default_rng().random(3), None

        def __len__(self):
            return 3

        @functools.cached_property
        def labels(self):
            return [1, 2, 3]

        def __getitem__(self, index):
            self.loaded = self.loaded or [4, 5, 6]
            self.memo[index : index + 1] = self.loaded[index] + self.labels[index]
            return self.memo[index]

    class Late(Lazy):
        def __init__(self):
            self.memo, self.loaded = np.random.default_rng().random(3), None

    for kind in (Lazy, Late):
        assert (used := kind())[0] == 5
        assert content_digest(used) == content_digest(kind())
