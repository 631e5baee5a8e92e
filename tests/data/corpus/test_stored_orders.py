"""Stored states of corpora continue with the batches that they would have had."""

import json
from itertools import islice

import numpy as np
import pytest
from places import TESTS

import feedline as fl
from feedline.data.loader.seeds import TrialSeeds

SAMPLES = TESTS / "data/loader/samples"

pytestmark = pytest.mark.usefixtures("new_machine")


@pytest.fixture
def folder(tmp_path):
    for number in range(20):
        ids = np.arange(5 * number, 5 * number + 5)
        tokens = [[row] * (row % 4 + 1) for row in ids.tolist()]
        fl.Table({"id": ids, "tokens": tokens}).save(tmp_path / f"{number:02}.table")
    return tmp_path


def loader_of(kind, folder):
    data = fl.Shards(folder, **{"lanes": 3, "window": 2} if kind == "lanes" else {})
    data = data.filter(lambda row: row["id"] % 3) if kind == "lanes" else data
    data = data if kind == "shards" else fl.Pack(data, "tokens", 3)
    data = fl.Mix({"a": data, "b": data}, {"a": 2, "b": 1}) if kind in ("mix", "lanes") else data
    return fl.Loader(data, 4, shuffle=True, seed=3, repeat=True)


def first_tokens(loader):
    return [row for batch in islice(loader, 30) for row in batch["tokens"][:, 0].tolist()]


@pytest.mark.parametrize("kind", ["shards", "pack", "mix"])
def test_a_state_from_before_the_lanes_keeps_its_order_for_good(folder, kind):
    sample = json.loads((SAMPLES / "corpora-7dfb5af.json").read_text())[kind]
    first, second = loader_of(kind, folder), loader_of(kind, folder)
    first.load_state_dict(sample["state"])
    second.load_state_dict(first.state_dict())
    assert first_tokens(first) == first_tokens(second) == sample["rows"]
    with TrialSeeds(None).applied():  # So do the later trials of a run from then.
        loader = loader_of(kind, folder)
        loader.seek(5)
        assert first_tokens(loader) == sample["rows"]


def test_a_state_of_version_4_resumes(folder):
    sample, loader = (
        json.loads((SAMPLES / "state-version-4-lanes.json").read_text()),
        loader_of("lanes", folder),
    )
    loader.load_state_dict(sample["state"])
    assert loader.state_dict() == sample["state"]
    assert first_tokens(loader) == sample["rows"]
