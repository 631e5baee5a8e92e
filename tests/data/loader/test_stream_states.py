import json
from itertools import islice
from pathlib import Path

import pytest
from loader_states import meaning
from torch.utils.data import IterableDataset, get_worker_info

import feedline as fl

SAMPLE = json.loads((Path(__file__).parent / "samples/state-version-2.json").read_text())


class Resumable(IterableDataset):
    """Its rows depend on how often it was read to the end, which only its state can tell."""

    def __init__(self, first=0):
        self.first, self.state, self.read = first, {"laps": 0, "next": 0}, []

    def __iter__(self):
        info = get_worker_info()
        own = range(info.id, 11, info.num_workers) if info else range(11)
        for row in own[self.state["next"] :]:
            self.state["next"] += 1
            self.read.append(row)
            yield self.first + 100 * self.state["laps"] + row
        self.state.update(laps=self.state["laps"] + 1, next=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counter:
    def __init__(self):
        self.count = self.made = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.count == 11:
            raise StopIteration
        self.count, self.made = self.count + 1, self.made + 1
        return self.count - self.made

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


def rows(batches):
    return [batch.tolist() for batch in batches]


def take(loader, count):
    """Return the next batches, across epochs, each with the state after it."""
    found = []
    while len(found) < count:
        for batch in islice(loader, count - len(found)):
            found.append((batch.tolist(), json.loads(json.dumps(loader.state_dict()))))
    return found


def test_a_state_of_version_2_resumes_without_reading_again():
    loader = fl.Loader(data := Resumable(), 4, seed=0)
    loader.load_state_dict(SAMPLE)
    assert meaning(loader.state_dict()) == meaning(SAMPLE)
    assert (rows(loader), data.read) == ([[104, 105, 106, 107], [108, 109, 110]], [*range(4, 11)])
    assert meaning(take(fl.Loader(Resumable(), 4, seed=0), 4)[-1][1]) == meaning(SAMPLE)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, range(1, 8)),
        ({"drop_last": True}, range(1, 8)),
        ({"repeat": True}, range(1, 8)),
        ({"repeat": True, "batch_size": 11}, range(1, 8)),
        ({"batch_size": 11}, range(1, 8)),
        ({"batch_size": 2, "global_batch_size": 4}, [2, 4, 6]),
        ({"num_workers": 2}, [1, 3]),
        ({"num_workers": 2, "persistent_workers": True, "repeat": True}, [3]),
    ],
)
def test_a_resume_gives_what_the_first_loader_would(options, steps):
    options = {"batch_size": 4} | options
    count = 4 if options.get("persistent_workers") else 8
    expected = take(fl.Loader(Resumable(), **options), count)
    for step in steps:
        loader = fl.Loader(Resumable(), **options)
        loader.load_state_dict(expected[step - 1][1])
        loader.peek()
        assert [rows for rows, _ in take(loader, count - step)] == [r for r, _ in expected[step:]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repeat": True},
        pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("step", [0, 1])
def test_a_running_loop_over_a_stream_goes_back_to_a_state(options, step):
    loader = fl.Loader(Resumable(), 3, seed=0, **options)
    states, found, batches = [loader.state_dict()], [], iter(loader)
    for batch in islice(batches, 3):
        states.append(loader.state_dict())
        found.append(batch.tolist())
    loader.load_state_dict(states[step])
    assert rows(islice(batches, 3 - step)) == found[step:]


@pytest.mark.parametrize("repeat", [False, True])
def test_a_generator_cannot_go_back(repeat):
    loader = fl.Loader((row for row in range(99)), 4, repeat=repeat)
    state = loader.state_dict()
    rows(islice(batches := iter(loader), 3))
    loader.load_state_dict(state)
    for loop in (batches, iter(loader)):
        with pytest.raises(fl.FeedlineError, match="from step 3 to step 0, since a generator"):
            next(loop)


def test_a_seek_notices_that_a_stream_does_not_give_the_same_rows_again():
    class Sized(Resumable):
        def __len__(self):
            return 11

    rows(islice(batches := iter(loader := fl.Loader(Sized(), 2, repeat=True)), 3))
    loader.seek(1)
    assert rows(islice(batches, 8))[0] == [2, 3]
    with pytest.raises(fl.FeedlineError, match="state of its own, which is not known for epoch 1"):
        loader.seek(7)
    Sized.set_epoch = lambda self, epoch: None
    loader.seek(7)
    with pytest.raises(fl.StateMismatch, match="begins epoch 1 with other rows"):
        next(batches)


def test_a_replay_at_an_earlier_batch_size_loses_no_row_to_a_peek_or_a_new_loop():
    class Sized(Resumable):
        def __len__(self):
            return 11

    larger = fl.Loader(Sized(), global_batch_size=4, repeat=True)
    larger.load_state_dict(take(fl.Loader(Sized(), 2, repeat=True), 3)[-1][1])
    larger.seek(0)
    assert larger.peek().tolist() == [0, 1]
    assert [next(iter(larger)).tolist() for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [6, 7, 8, 9]]


@pytest.mark.slow
def test_one_worker_loses_no_row_in_a_resume_at_another_batch_size():
    class Plain(IterableDataset):
        def __iter__(self):
            return iter(range(11))

    loader = fl.Loader(Plain(), global_batch_size=4, num_workers=1, persistent_workers=True)
    for _ in range(2):
        loader.load_state_dict(take(fl.Loader(Plain(), 3), 2)[-1][1])
        assert rows(loader) == [[6, 7, 8, 9], [10]]
        assert rows(loader)[0] == [0, 1, 2, 3]


class KeepsItsPlace(IterableDataset):
    place = 0

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        own = range(get_worker_info().id, self.size, 2)
        while self.place < len(own):
            self.place += 1
            yield own[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 22])
def test_persistent_workers_lose_no_rows_at_the_end_of_an_endless_loaders_epoch(size):
    def make(**options):
        return fl.Loader(KeepsItsPlace(size), 4, repeat=True, num_workers=2, **options)

    expected = rows(islice(make(), 14))
    loader = make(persistent_workers=True)
    found = [(batch.tolist(), loader.state_dict()) for batch in islice(loader, 14)]
    assert [batch for batch, _ in found] == expected
    for step in (4, 6):
        loader.load_state_dict(found[step][1])
        assert rows(islice(loader, 7)) == expected[step + 1 :][:7]


def test_an_iterators_state_is_used_too():
    class Fresh:
        def __iter__(self):
            return Counter()

    first, second = fl.Loader(Fresh(), 4), fl.Loader(Fresh(), 4)
    second.load_state_dict(take(first, 2)[-1][1])
    assert (rows(second), rows(second)[0]) == ([[8, 8, 8]], [0, 0, 0, 0])


def unfinished(self):
    raise NotImplementedError


@pytest.mark.parametrize("method", [unfinished, lambda self, rows_seen: {}])
def test_a_state_dict_of_another_kind_is_left_alone(method):
    kind = type("Other", (Resumable,), {"state_dict": method})
    (loader := fl.Loader(kind(), 8)).load_state_dict(take(fl.Loader(kind(), 8), 1)[0][1])
    assert (rows(loader), len(loader.dataset.read)) == ([[8, 9, 10]], 11)


def test_a_damaged_state_of_the_dataset_is_refused():
    with pytest.raises(fl.StateMismatch, match=r"'dataset' is \{'cursors': 1}"):
        fl.Loader(Resumable(), 4).load_state_dict(SAMPLE | {"dataset": {"cursors": 1}})


def test_a_dataset_that_cannot_take_the_state_is_named():
    (loader := fl.Loader(iter(range(11)), 4)).load_state_dict(SAMPLE)
    with pytest.raises(fl.StateMismatch, match="range_iterator has no load_state_dict"):
        list(loader)


def test_a_rank_with_rows_of_its_own_takes_no_other_ranks_state():
    def rank(number):
        return fl.Loader(Resumable(20 * number), 8, sharded=True, rank=number, world_size=2)

    state = take(rank(0), 1)[0][1]
    for number, read in [(0, 3), (1, 11)]:
        (loader := rank(number)).load_state_dict(state)
        assert rows(loader) == [[20 * number + row for row in (8, 9, 10)]]
        assert len(loader.dataset.read) == read


@pytest.mark.slow
@pytest.mark.parametrize("buffered", [False, True])
def test_a_hugging_face_stream_resumes_exactly(buffered):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"x": range(23)}).to_iterable_dataset(num_shards=3)
        stream = stream.shuffle(seed=1, buffer_size=6) if buffered else stream
        return fl.Loader(stream.map(dict), 4, transform=lambda batch, _: batch["x"])

    expected = take(make(), 12)
    for step in (2, 6):
        (loader := make()).load_state_dict(state := expected[step - 1][1])
        assert [rows for rows, _ in take(loader, 12 - step)] == [r for r, _ in expected[step:]]
        assert (state["dataset"] is None) == buffered
