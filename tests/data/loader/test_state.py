import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from loader_states import meaning

import feedline as fl

SAMPLE = json.loads((Path(__file__).parent / "samples/state-version-1.json").read_text())


def make(rows=range(10), **options):
    options = {"batch_size": 4, "shuffle": True, "seed": 5} | options
    return fl.Loader(fl.Table({"row": np.array(rows)}), **options)


def test_a_state_of_version_1_still_resumes():
    loader = make()
    loader.load_state_dict(SAMPLE)
    assert meaning(loader.state_dict()) == meaning(SAMPLE)
    assert [batch["row"].tolist() for batch in loader] == [[8, 4, 0, 6], [2, 1]]
    assert (loader.current.epoch, loader.current.step) == (1, 5)


def test_a_loader_pickled_by_the_first_release_goes_on():
    loader = pickle.loads((Path(__file__).parent / "samples/loader-0.1.0.pickle").read_bytes())
    assert (loader.state_dict()["offset"], loader.num_workers) == (4, 0)
    copied = pickle.loads(pickle.dumps(loader))
    list(expected := fl.Loader(range(10), 4, shuffle=True, seed=5))
    assert torch.equal(torch.cat(list(copied)), torch.cat(list(expected)))
    assert copied.current.sync


def test_a_state_holds_plain_values_whatever_the_arguments_were():
    loader = make(batch_size=np.int64(4), seed=np.uint8(5), order=fl.Grouped(np.arange(10) % 2))
    loader.seek(np.int64(1))
    next(iter(loader))
    torch.save(loader.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 6}, "seed is 5 in the saved state, but 6"),
        ({"shuffle": False}, "'shuffle' in the saved state, but 'sequential'"),
        ({"order": fl.Blocks(2)}, r"'shuffle'.*blocks\(size=2"),
        ({"rows": range(1, 11)}, f"{SAMPLE['data']}.*{make(range(1, 11)).dataset.fingerprint}"),
    ],
)
def test_a_foreign_state_shows_both_values_and_moves_nothing(options, message):
    loader = make(**options)
    with pytest.raises(fl.StateMismatch, match=message):
        loader.load_state_dict(SAMPLE)
    assert loader.epoch == 0


def test_other_data_is_known_by_its_length():
    with pytest.raises(fl.StateMismatch, match="10 in the saved state, but 11"):
        fl.Loader(range(11)).load_state_dict(fl.Loader(range(10)).state_dict())


def test_other_weights_are_another_order():
    state = make(order=fl.Weighted(np.arange(10))).state_dict()
    with pytest.raises(fl.StateMismatch, match=r"weighted.*weighted"):
        make(order=fl.Weighted(np.ones(10))).load_state_dict(state)


def test_formed_batches_change_their_size_only_between_epochs():
    saved, other = (make(batch_size=n, order=fl.Grouped(np.arange(10) % 2)) for n in (2, 3))
    next(iter(saved))
    with pytest.raises(fl.StateMismatch, match=r"global batch size.* 2 in the saved state, but 3"):
        other.load_state_dict(saved.state_dict())
    list(saved)
    with pytest.warns(UserWarning, match="global batch size"):
        other.load_state_dict(saved.state_dict())
    assert other.epoch == 2


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not the state of a feedline Loader: None"),
        ({"_num_yielded": 3}, "_num_yielded"),
        (SAMPLE | {"version": 5}, "version 5.*Upgrade"),
        (SAMPLE | {"version": 2}, "has no 'dataset'"),
        (SAMPLE | {"offset": -1}, "'offset' is -1"),
        (SAMPLE | {"offset": 10}, "offset is 10.*ends at 10"),
        (SAMPLE | {"epoch": "1"}, "'epoch' is '1'"),
        (SAMPLE | {"arrived": True}, "offset 4 of epoch 1"),
        *[({k: v for k, v in SAMPLE.items() if k != key}, repr(key)) for key in list(SAMPLE)[1:]],
    ],
)
def test_a_damaged_state_is_refused(state, message):
    with pytest.raises(fl.StateMismatch, match=message):
        make().load_state_dict(state)


def test_ranks_with_data_of_their_own_share_one_state():
    def rank(number, world_size=2):
        return make(range(number, 20, 2), sharded=True, rank=number, world_size=world_size)

    first, second = rank(0), rank(1)
    expected = [batch["row"].tolist() for batch in rank(1)]
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [batch["row"].tolist() for batch in second] == expected[1:]
    with pytest.raises(fl.StateMismatch, match=r"world size.* 2 in the saved state, but 3"):
        rank(1, 3).load_state_dict(first.state_dict())
