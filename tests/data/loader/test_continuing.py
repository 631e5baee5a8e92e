"""A loop that is left early loses no row, and a resume gives the right rows or raises."""

import json
import multiprocessing
import queue
import random
from collections import deque
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from loader_states import as_released
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

import feedline as fl


class Holder(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Counter(IterableDataset):
    row = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.row += 1
        return self.row


class Restarting(Counter):
    def __iter__(self):
        self.row = 0
        return self


class Wrapping(IterableDataset):
    """As in the docs, it keeps its place in a number."""

    position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield self.position
        self.position = 0


class Sized(Wrapping):
    def __len__(self):
        return 6


class Stateful(Wrapping):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Taking(Holder):
    def __init__(self, rows, take):
        self.rows, self.take = rows, take

    def __iter__(self):
        while True:
            yield self.take(self.rows)


def filled_queue():
    rows = queue.SimpleQueue()
    for row in range(99):
        rows.put(row)
    return rows


class Shuffled:
    def __init__(self, seed=None):
        self.generator = random.Random(seed)

    def __iter__(self):
        return iter(self.generator.sample(range(1000), 12))


def take(loader, batches=None):
    return [batch.tolist() for batch in islice(loader, batches)]


def resumed(make, loader):
    (other := make()).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert other.state_dict() == loader.state_dict()
    return other


def count_in_place(counter):
    counter += 1
    return int(counter[0])


def count_in_value(counter):
    counter.value += 1
    return counter.value


def count_in_item(counters):
    counters[0] += 1
    return counters[0]


def count_in_middle(counters):
    counters[500] += 1
    return int(counters[500])


def count_in_record(records):
    records[500].value += 1
    return records[500].value


def rotate(rows):
    rows.rotate()
    return rows[0]


def mark_next(seen):
    seen[row := int(seen.argmin())] = True
    return row


@dataclass(slots=True)
class Slotted:
    value: int = 0


class Sharded(IterableDataset):
    shard = 0

    def __iter__(self):
        while True:
            yield from range(6 * self.shard, 6 * self.shard + 6)
            self.shard += 1


LOADERS = {
    "generator": lambda kind: kind(Holder(row for row in range(15)), 2),
    "iterator": lambda kind: kind(Counter(), 2),
    "restarting": lambda kind: kind(Restarting(), 2),
    "list": lambda kind: kind(Holder(range(15)), 2),
    "number": lambda kind: kind(Wrapping(), 2),
    "short batch": lambda kind: kind(Wrapping(), 5),
    "drop_last": lambda kind: kind(Wrapping(), 5, drop_last=True),
    "outruns its length": lambda kind: kind(Sized(), 2),
    "collated": lambda kind: kind(Stateful(), 2, collate_fn=torch.tensor),
    "inner iterator": lambda kind: kind(Taking(count(), next), 2),
    "long list": lambda kind: kind(Taking(list(range(999)), list.pop), 2),
    "queue": lambda kind: kind(Taking(filled_queue(), queue.SimpleQueue.get), 2),
    "array": lambda kind: kind(Taking(np.zeros(1, int), count_in_place), 2),
    "tensor": lambda kind: kind(Taking(torch.zeros(1, dtype=int), count_in_place), 2),
    "shared value": lambda kind: kind(Taking(multiprocessing.Value("i"), count_in_value), 2),
    "raw value": lambda kind: kind(Taking(multiprocessing.RawValue("i"), count_in_value), 2),
    "slot": lambda kind: kind(Taking(Slotted(), count_in_value), 2),
    "float tensor": lambda kind: kind(Taking(torch.zeros(1), count_in_place), 2),
    "bytes": lambda kind: kind(Taking(bytearray(2), count_in_item), 2),
    "counters": lambda kind: kind(Taking([0] * 999, count_in_item), 2),
    "rotation": lambda kind: kind(Taking(deque(range(999)), rotate), 2),
    "mask": lambda kind: kind(Taking(np.zeros(999, bool), mark_next), 2),
    "large array": lambda kind: kind(Taking(np.zeros(1 << 18), count_in_middle), 2),
    "large tensor": lambda kind: kind(Taking(torch.zeros(1 << 19), lambda t: int(t.add_(1)[0])), 2),
    "middle": lambda kind: kind(Taking([0] * 999, count_in_middle), 2),
    "records": lambda kind: kind(Taking(tuple(Slotted() for _ in range(999)), count_in_record), 2),
    "inner lists": lambda kind: kind(Taking([[*range(99)]] * 999, lambda rows: rows[9].pop()), 2),
    "series": lambda kind: kind(Taking(pd.Series([0] * 999), count_in_middle), 2),
    "shard": lambda kind: kind(Sharded(), 2),
    "sampler": lambda kind: kind(range(15), 2, sampler=cycle(range(15))),
    "batches": lambda kind: kind(range(15), batch_sampler=BatchSampler(iter(range(15)), 2, False)),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("batches", [1, 3])
def test_the_loop_after_a_break_gets_the_rows_that_torch_gives(name, batches):
    ours, theirs = map(LOADERS[name], (fl.Loader, DataLoader))
    for epoch in range(3):
        assert (found := take(ours, batches)) == take(theirs, batches)
        assert not found or ours.current.epoch == epoch
    ours.set_epoch(7)
    assert take(ours, batches) == take(theirs, batches)


@pytest.mark.parametrize("name", ["generator", "iterator", "sampler", "batches"])
@pytest.mark.parametrize("between", [False, True])
def test_a_continued_iterator_resumes(name, between):
    loader = LOADERS[name](fl.Loader)
    take(loader, 2), take(loader, 1)
    next(rest := iter(loader))
    if between:
        loader.set_epoch(3)
    other = resumed(lambda: LOADERS[name](fl.Loader), loader)
    assert take(other, 1) == take(loader if between else rest, 1)
    assert take(other, 2) == take(loader, 2)
    assert other.state_dict() == loader.state_dict()


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_a_stream_that_keeps_its_place_resumes_after_a_break(batches):
    take(loader := fl.Loader(Stateful(), 4), 1), take(loader, batches)
    other = resumed(lambda: fl.Loader(Stateful(), 4), loader)
    assert [take(other), take(other)] == [take(loader), take(loader)]


@pytest.mark.parametrize("rows", [np.zeros(1 << 18), [0] * 999])
def test_a_stream_that_only_reads_large_data_knows_its_last_batch(rows):
    class Reading(Holder):
        def __iter__(self):
            yield from self.rows[:4]

    loader = fl.Loader(Reading(rows), 2)
    assert [loader.epoch for _ in loader] == [0, 1]


def test_a_generator_loses_no_row_to_a_new_attribute_or_a_new_loader():
    loader = fl.Loader(holder := Holder(row for row in range(15)), 2)
    assert take(loader, 1) == [[0, 1]]
    loader.collate_fn = torch.tensor
    assert take(loader, 1) == [[2, 3]]
    loader.generator = torch.Generator()
    assert take(loader, 1) == [[4, 5]]
    assert take(fl.Loader(holder, 2), 1) == [[6, 7]]


@pytest.mark.parametrize("name", ["generator", "sampler", "batches"])
def test_an_attribute_that_would_lose_rows_read_ahead_is_refused(name):
    take(loader := LOADERS[name](fl.Loader), 1)
    loader.peek()
    with pytest.raises(fl.FeedlineError, match="generator now would lose rows"):
        loader.generator = torch.Generator()
    loader.drop_last = True
    with pytest.raises(fl.FeedlineError, match="drop_last"):
        take(loader, 1)
    loader.drop_last = False
    assert take(loader, 1) == [[2, 3]]


def test_an_iterator_that_was_reset_or_replaced_starts_anew():
    loader = fl.Loader(counter := Counter(), 2)
    take(loader, 1)
    counter.row = 0
    assert take(loader, 1) == [[1, 2]]
    loader = fl.Loader(holder := Holder(count()), 2)
    take(loader, 1)
    holder.rows = count(50)
    assert take(loader, 1) == [[50, 51]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Loader(Shuffled(0), 4),
        lambda: fl.Loader(Shuffled(0), 4, num_workers=1, persistent_workers=True),
        lambda: fl.Loader(range(1000), 4, sampler=Shuffled()),
    ],
)
def test_an_epoch_that_begins_with_other_rows_is_not_resumed(make):
    take(loader := make()), take(loader, 1)
    with pytest.raises(fl.StateMismatch, match=r"other rows.*set_epoch\(2\)"):
        take(other := resumed(make, loader))
    other.set_epoch(2)
    assert len(take(other)) == 3
    (other := make()).load_state_dict(as_released(loader.state_dict()))
    assert len(take(other)) == 2


def test_a_stream_that_augments_with_its_own_generator_resumes():
    class Augmented:
        def __iter__(self):
            own = random.Random()
            return ((own.random(), own.randrange(10**6), row) for row in range(12))

    next(iter(loader := fl.Loader(Augmented(), 4)))
    other = resumed(lambda: fl.Loader(Augmented(), 4), loader)
    assert [row for batch in other for row in batch[2].tolist()] == [*range(4, 12)]


@pytest.mark.parametrize("data", [list(range(20)), TensorDataset(torch.arange(20))])
def test_a_state_recognises_its_split(data):
    def make(seed=0):
        return fl.Loader(random_split(data, [12, 8], torch.Generator().manual_seed(seed))[0], 2)

    next(iter(loader := make()))
    assert len(list(resumed(make, loader))) == 5
    state = loader.state_dict()
    with pytest.raises(fl.StateMismatch, match="Subset with other indices"):
        make(1).load_state_dict(state)
    make(1).load_state_dict(as_released(state))


def test_stored_states_with_digests_and_an_origin_resume():
    stored = json.loads((Path(__file__).parent / "samples/state-checks.json").read_text())
    (loader := fl.Loader(iter(range(10)), 2)).load_state_dict(stored["generator"])
    assert (take(loader), loader.epoch) == ([[6, 7], [8, 9]], 2)
    (loader := fl.Loader(Subset(range(9), [7, 2, 5, 1]), 2)).load_state_dict(stored["subset"])
    assert take(loader) == [[5, 1]]
