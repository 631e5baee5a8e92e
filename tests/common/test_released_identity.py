"""The digests were taken with the release that stored them. They hold no code, so no Python's."""

import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import feedline as fl
from feedline.common.released_identity import dataset_digest, function_parts

VALUES = {
    "plain": lambda: [1, "a", None, {2, 3}, {"key": (0.5, b"b")}, datetime.date(2000, 1, 2)],
    "long": lambda: [[*range(600)], [(Path(str(row)), row) for row in range(600)]],
    "arrays": lambda: [np.arange(6).reshape(2, 3).T, torch.ones(3), np.arange(1 << 22)],
    "dataset": lambda: Subset(TensorDataset(torch.arange(4)), [0, 2]),
    "feedline's": lambda: [fl.Table({"x": [1, 2]}), fl.lazy(dict, a=1), fl.share([1])],
}


@pytest.mark.parametrize(
    ("name", "in_a_run", "in_a_store"),
    [
        ("plain", "fbaed519ce7086c626a888b6936aa3db", "4da844fe4b19c8a8882bc9584adc18f9"),
        ("long", "c092991f0091194ae690f12eac9951e8", "2b446756f459cf296f85e1f6f8ddcc7c"),
        ("arrays", "053e270b9f6f2bc22a82d3c05381eaa8", "f2dd48f6e1defe05bbd47d2024bd1435"),
        ("dataset", "8cf952602ce2fd63dc8e90cec03b0736", "fb1abcb17e8d9b2837b8cad04b8b0d20"),
        ("feedline's", "71bc78019658a52cda8021f5e8e2eca7", "24352c2a9c158159cbef59c792b1f311"),
    ],
)
def test_the_digests_are_those_that_were_stored(name, in_a_run, in_a_store):
    assert function_parts(x=VALUES[name]()) == {"x": in_a_run}
    assert dataset_digest(VALUES[name]()) == in_a_store
