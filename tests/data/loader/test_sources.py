"""The contract that every kind of source keeps, and a new kind that is added in one line."""

import json
from itertools import chain, islice

import numpy as np
import pytest
import torch
from corpus_fixtures import write_shards
from torch.utils.data import Subset, TensorDataset

import feedline as fl
from feedline.data.loader import sources
from feedline.data.loader.position import SourceState
from feedline.data.loader.sources.base import Reader, Source
from feedline.data.loader.sources.map_style import IndexOrder
from feedline.data.order.streams import sequential, shuffled

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ROWS = 23
IDS = np.arange(ROWS)
DOCUMENTS = fl.Table({"id": np.split(IDS.repeat(2), [3, 4, 4, 15, 30, 37])})
"""Packed into rows of two, row `n` is the token `n` twice. Some documents end within a row."""


class Numbers:
    """The toy kind of data. It can be neither indexed nor iterated."""

    def __init__(self, count, unit="apples"):
        self.count, self.unit = count, unit


class NumbersSource(Source):
    def __init__(self, dataset):
        super().__init__(dataset, dataset.count)

    @classmethod
    def accepts(cls, dataset):
        return isinstance(dataset, Numbers)

    def order(self, options, state):
        rows = shuffled(self.size, options.seed) if options.shuffle else sequential(self.size)
        return IndexOrder(rows, options)

    def reader(self, options, layout, device):
        return NumbersReader(options, layout)

    def dump_state(self, layout, at, own):
        return {"unit": self.dataset.unit}

    def load_state(self, layout, at, saved):
        if saved["unit"] != self.dataset.unit:
            raise fl.StateMismatch(f"The state counts {saved['unit']}.")
        return SourceState()


class NumbersReader(Reader):
    def feed(self, start, state):
        for step in self.layout.steps(start):
            yield step, self.builder.finish(torch.tensor(step.rows), step)


@pytest.fixture(autouse=True)
def toy_kind(monkeypatch):
    monkeypatch.setattr(sources, "SOURCES", [NumbersSource, *sources.SOURCES])


class Stream:
    def __iter__(self):
        return iter(range(ROWS))


class Wrapper:
    """A dataset of the user's own that keeps the order of the corpus inside it."""

    def __init__(self, corpus):
        self.corpus = corpus

    def __len__(self):
        return len(self.corpus)

    def __getitem__(self, row):
        return self.corpus[row]["id"]

    def read_plan(self, seed):
        return self.corpus.read_plan(seed)


def shards(folder, **options):
    files = write_shards(folder, [ROWS - 3, 0, 3], 3)
    return fl.Shards(files, columns=["id"], window=2, **options)


def packed(folder):
    for number in range(3):
        DOCUMENTS.select(range(3 * number, min(3 * number + 3, 7))).save(folder / f"{number}.table")
    return fl.Pack(fl.Shards(folder, window=2), "id", 2)


def ray_dataset(folder):
    import ray.data

    return ray.data.range(ROWS, override_num_blocks=3).materialize()


KINDS = {
    "table": lambda _: fl.Table({"id": IDS}),
    "dict": lambda _: {"id": IDS},
    "subset of tensors": lambda _: Subset(TensorDataset(torch.arange(30, -1, -1)), 30 - IDS),
    "map-style": lambda _: range(ROWS),
    "iterable": lambda _: Stream(),
    "ray": ray_dataset,
    "shards": shards,
    "shards in lanes": lambda folder: shards(folder, lanes=3),
    "filtered shards": lambda folder: shards(folder, lanes=3).filter(lambda row: row["id"] >= 0),
    "wrapped shards": lambda folder: Wrapper(shards(folder)),
    "pack": packed,
    "pack of a table": lambda _: fl.Pack(DOCUMENTS, "id", 2),
    "mix": lambda folder: fl.Mix({"a": shards(folder), "b": {"id": IDS + ROWS}}, {"a": 1, "b": 1}),
    "toy": lambda _: Numbers(ROWS),
}


def ids_of(batch, rng):
    ids = batch["id"] if isinstance(batch, dict) else batch[0] if type(batch) is list else batch
    return ids.reshape(len(ids), -1)[:, 0].tolist()


class Case:
    """A dataset whose rows hold their own numbers, and the options under which it is read."""

    def __init__(self, name, data):
        self.name, self.data = name, data
        self.size = 2 * ROWS if name == "mix" else ROWS
        self.options = {"shuffle": name not in ("iterable", "ray"), "repeat": name == "mix"}

    def loader(self, **options):
        options = self.options | {"global_batch_size": 5, "seed": 1} | options
        return fl.Loader(self.data, transform=ids_of, **options)

    def run(self, steps, ranks=1, state=None, **options):
        """Return the next global batches, across epochs, and the state that all ranks agree on."""
        loaders = [self.loader(rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        batches = []
        while len(batches) < steps:
            for parts in islice(zip(*loaders, strict=True), steps - len(batches)):
                real = (p for p, own in zip(parts, loaders, strict=True) if own.current.weight)
                batches.append(list(chain(*real)))
        [text] = {json.dumps(loader.state_dict()) for loader in loaders}
        return batches, json.loads(text)


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.ray("ray_instance")] if name == "ray" else [])
        for name in KINDS
    ]
)
def case(request, tmp_path):
    if request.param == "ray":
        request.getfixturevalue("ray_instance")
    return Case(request.param, KINDS[request.param](tmp_path))


def test_every_row_comes_once_in_the_same_global_batches_on_any_ranks(case):
    one, *others = (case.run(10, ranks) for ranks in (1, 2, 4))
    assert others == [one, one]
    assert sorted(list(chain(*one[0]))[: case.size]) == list(range(case.size))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"repeat": True}])
def test_a_state_resumes_at_any_step_on_other_ranks(case, options):
    expected, last = case.run(7, **options)
    for step in (0, 2, 5) if case.name == "ray" else range(7):
        first, state = case.run(step, 2, **options)
        rest, state = case.run(7 - step, 3, state, **options)
        assert (first + rest, state) == (expected, last)


def test_peek_shows_the_next_batch_and_loses_none(case):
    loader, expected = case.loader(), case.run(3)[0]
    batches = iter(loader)
    assert [(loader.peek(), next(batches)) for _ in expected] == list(
        zip(expected, expected, strict=True)
    )


@pytest.mark.slow
def test_a_worker_changes_no_batch(case):
    if refusal := {"ray": "cannot read a Ray", "toy": "does not apply"}.get(case.name):
        with pytest.raises(fl.FeedlineError, match=f"num_workers=1 {refusal}"):
            case.loader(num_workers=1)
    else:
        assert case.run(4, num_workers=1) == case.run(4)


def test_the_contract_covers_every_kind(tmp_path):
    covered = {
        type(sources.open_source(make(tmp_path)))
        for name, make in KINDS.items()
        if name not in ("ray", "pack")
    }
    assert set(sources.SOURCES) - covered == {sources.ray_data.RaySource}


def test_a_new_kind_keeps_its_own_part_of_the_state():
    state = fl.Loader(Numbers(5)).state_dict()
    with pytest.raises(fl.StateMismatch, match="counts apples"):
        fl.Loader(Numbers(5, "pears")).load_state_dict(state)


def test_a_wrapper_that_passes_the_read_plan_on_keeps_a_corpus_order(tmp_path):
    data = shards(tmp_path)
    assert Case("shards", Wrapper(data)).run(10)[0] == Case("shards", data).run(10)[0]

    class Shorter(Wrapper):
        def __len__(self):
            return 5

    with pytest.raises(fl.FeedlineError, match="Shorter has 5 rows, but its read_plan has 23"):
        fl.Loader(Shorter(data))


@pytest.mark.parametrize("options", [{"sampler": [2, 1]}, {"collate_fn": sum}, {"num_workers": 1}])
def test_a_new_kind_refuses_the_arguments_that_it_would_ignore(options):
    [name] = options
    with pytest.raises(fl.FeedlineError, match=f"{name}=.* does not apply to a Numbers"):
        fl.Loader(Numbers(4), 2, **options)
