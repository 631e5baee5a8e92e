"""A run whose ranks, batch size and weights change, and which is rolled back."""

import gc
import json
import multiprocessing
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest
from corpus_fixtures import write_shards
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loader_states import as_released

import feedline as fl
from feedline.data.order import interleave, mixture

pytestmark = pytest.mark.usefixtures("new_machine")

SIZES = {"a": 23, "b": 7, "c": 12}
"""The `id` of a row is its index, plus 100 for each source before its own."""


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """A usual chunk of a Mix would hold a thousand epochs of these sources."""
    monkeypatch.setattr(mixture, "_CHUNK", 32)
    monkeypatch.setattr(interleave, "_BLOCK", 32)


class Settings(NamedTuple):
    ranks: int
    size: int
    weights: tuple[int, ...]


def is_kept(row):
    return row["id"] % 5 != 3


def add_draw(batch, rng):
    return batch | {"draw": rng.normal(batch["id"].shape)}


def tables():
    return {name: {"id": np.arange(SIZES[name]) + 100 * n} for n, name in enumerate(SIZES)}


class Job:
    """The loaders of all ranks, each in a running loop."""

    def __init__(self, data, options, chosen, state=None):
        self.settings = chosen
        if isinstance(data, dict):
            data = fl.Mix(data, dict(zip(data, chosen.weights, strict=True)))
        options = options | {"global_batch_size": chosen.size, "world_size": chosen.ranks}
        self.loaders = [
            fl.Loader(data, shuffle=True, seed=3, transform=add_draw, rank=rank, **options)
            for rank in range(chosen.ranks)
        ]
        self._loops = [self._loop(loader) for loader in self.loaders]
        if state is not None:
            self.load(state)

    @staticmethod
    def _loop(loader):
        while True:
            yield from loader

    def take(self):
        """Return the next step's number, and the id and the draw of each of its rows."""
        rows, steps = [], set()
        for loader, loop in zip(self.loaders, self._loops, strict=True):
            batch = next(loop)
            steps.add(loader.current.step)
            if loader.current.weight:
                rows += zip(batch["id"].tolist(), batch["draw"].tolist(), strict=True)
        [step] = steps
        return step, rows

    def save(self):
        [text] = {json.dumps(loader.state_dict()) for loader in self.loaders}
        return json.loads(text)

    def load(self, state):
        for loader in self.loaders:
            loader.load_state_dict(state)

    def seek(self, step):
        for loader in self.loaders:
            loader.seek(step)


def traced(loader, step, state=None):
    """Return the ids of the rows that `trace` names. The second file begins with the id 9."""
    return [
        100 * "abc".index(row["source"] or "a") + 9 * str(file).endswith("001.parquet") + number
        for row in loader.trace(step, state)
        for file, number in map(dict.values, row["rows"])
    ]


def play(data, options, first, actions):
    """Run the actions, and check that a step is always the same. Return the job and its steps."""
    job, step, delivered, saves = Job(data, options, first), 0, {}, []

    def save():
        saves.append((job.save(), job.settings, step, dict(delivered)))

    save()
    for action, number, chosen in actions:
        if action in ("resume", "roll back"):
            if action == "resume":
                save()
            state, before, step, delivered = saves[
                -1 if action == "resume" else number % len(saves)
            ]
            if chosen is None:  # Inside the running loops.
                job.load(state)
            else:
                job = Job(data, options, chosen, state)
            is_same = job.settings.size == before.size and (
                job.settings.weights == before.weights or not isinstance(data, dict)
            )
            delivered = {n: rows for n, rows in delivered.items() if is_same or n < step}
        elif action == "seek":
            job.seek(step := number)
        for _ in range(number % 5):
            found, rows = job.take()
            assert found == step
            assert delivered.setdefault(step, rows) == rows
            assert traced(job.loaders[-1], step) == [number for number, _ in rows]
            step += 1
        save()
    return job, delivered


def check_epochs(batches, ids, *, drops):
    """Check that no source gives a row again before it has given all the others."""
    seen = Counter()
    for rows in batches:
        seen.update(number for number, _ in rows)
        assert seen.keys() <= set(ids)
        for source in {number // 100 for number in ids} if not drops else ():
            counts = [seen[number] for number in ids if number // 100 == source]
            assert max(counts) - min(counts) <= 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("history"), sizes=(9, 14), group=3)


def open_data(kind, folder):
    """Return the data or the sources of a Mix, the loader's options, and the ids of all rows."""
    ids, endless = list(range(SIZES["a"])), {"repeat": True}
    if "shards" in kind:
        data = fl.Shards(folder, columns=["id"], lanes=2, window=2)
    else:
        data = fl.Table(tables()["a"])
    if "filtered" in kind:
        data, ids = data.filter(is_kept), [n for n in ids if is_kept({"id": n})]
    if "mix" in kind:
        others = {name: tables()[name] for name in "bc"}
        ids += [n for table in others.values() for n in table["id"].tolist()]
        return {"a": data, **others}, endless, ids
    return data, {"drop_last": "dropping" in kind} if "epochs" in kind else endless, ids


SETTINGS = st.builds(
    Settings,
    st.integers(1, 3),
    st.sampled_from([2, 5, 6, 9]),
    st.sampled_from([(1, 1, 1), (5, 2, 0), (0, 1, 3), (7, 1, 2)]),
)
ACTIONS = st.tuples(
    st.sampled_from(["train", "resume", "resume", "roll back", "seek"]),
    st.integers(0, 19),
    st.none() | SETTINGS,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "table",
        "table in epochs",
        "table in epochs, dropping",
        "shards",
        "filtered shards",
        "filtered shards in epochs",
        "mix",
        "mix with shards",
        "mix with filtered shards",
    ],
)
@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(first=SETTINGS, actions=st.lists(ACTIONS, min_size=4, max_size=10), order=st.randoms())
def test_every_step_keeps_its_rows_through_any_changes(folder, kind, first, actions, order):
    data, options, ids = open_data(kind, folder)
    job, delivered = play(data, options, first, actions)
    later = Job(data, options, job.settings._replace(ranks=1), job.save())
    outsider, state = Job(data, options, first).loaders[0], job.save()
    for step in order.sample(sorted(delivered), len(delivered)):
        expected = [number for number, _ in delivered[step]]
        assert traced(later.loaders[0], step) == expected
        assert traced(outsider, step, state) == expected
        later.seek(step)
        assert later.take() == (step, delivered[step])
    job.seek(0)
    replayed = dict(job.take() for _ in range(max(delivered, default=0) + 3))
    assert list(replayed) == list(range(len(replayed)))
    assert {step: replayed[step] for step in delivered} == delivered
    check_epochs(replayed.values(), ids, drops=options.get("drop_last"))


def numbers(size=4, **options):
    options = {"shuffle": True, "seed": 1, "repeat": True} | options
    return fl.Loader({"id": np.arange(50)}, global_batch_size=size, **options)


def mixed(weights, size=4):
    return fl.Loader(fl.Mix(tables(), weights), global_batch_size=size, seed=1, repeat=True)


def take(loader, steps):
    return [batch["id"].tolist() for batch in islice(loader, steps)]


def shares(batches):
    return Counter("abc"[number // 100] for batch in batches for number in batch)


def test_steps_count_on_across_a_larger_batch_and_are_replayed_at_their_sizes():
    before = take(first := numbers(2), 10)
    (ramped := numbers(5)).load_state_dict(first.state_dict())
    after = take(ramped, 2)
    assert ramped.current.step == 11
    assert [*map(len, after)] == [5, 5]
    ramped.seek(8)
    assert take(ramped, 4) == before[8:] + after


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "sampler": range(50)}])
def test_a_released_state_after_a_ramp_is_exact_from_its_own_step_on(options):
    take(first := numbers(4, **options), 9)
    # The releases counted its 36 rows anew, as 5 steps of 7.
    state = as_released(first.state_dict()) | {"global_batch_size": 7, "step": 5}
    (loader := numbers(7, **options)).load_state_dict(state)
    batches = take(loader, 4)
    loader.seek(6)
    assert take(loader, 3) == batches[1:]
    with pytest.raises(fl.FeedlineError, match="begins at step 5"):
        loader.seek(4)


@pytest.mark.parametrize("other", [{"drop_last": True, "repeat": False}, {"repeat": True}])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_steps_count_on_in_a_resume_that_ends_its_epochs_otherwise(other, is_reversed):
    options = [{"repeat": False}, other][:: -1 if is_reversed else 1]
    first, second = (numbers(7, **each) for each in options)
    first.seek(27)
    take(first, 1)
    with pytest.raises(fl.FeedlineError, match="begins at step 28"):
        second.trace(27, first.state_dict())
    second.load_state_dict(first.state_dict())
    batches = take(second, 1)
    assert second.current.step == 28
    second.seek(28)
    assert take(second, 1) == batches


def test_a_state_from_the_replay_of_an_epoch_with_more_batches_is_sound():
    options = {"shuffle": False, "repeat": False, "order": fl.Bucketed(np.arange(50) % 7 + 1)}
    first, second, third = (numbers(size, **options) for size in (4, 9, 9))
    batches = take(first, 99)
    second.load_state_dict(first.state_dict())
    second.seek(10)
    assert second.stats()["epochs"] == {None: 10 / 13}
    third.load_state_dict(second.state_dict())
    assert take(third, 99) == batches[10:]


class Shrinking:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12 - 4 * self.epoch

    def __iter__(self):
        return iter(range(len(self)))


def test_steps_count_on_where_the_epochs_become_shorter():
    def steps(loader, epochs):
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            yield from (loader.current.step for _ in loader)

    first, second = (fl.Loader(range(12), 2, sampler=Shrinking(), seed=0) for _ in range(2))
    running = steps(first, range(3))
    assert list(islice(running, 8)) == list(range(8))
    second.load_state_dict(first.state_dict())
    assert list(running) == list(steps(second, [1, 2])) == [8, 9, 10, 11]
    with pytest.raises(fl.FeedlineError, match="length changes with the epoch"):
        first.trace(11)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("repeat", [True, False])
def test_a_running_loop_goes_back_and_skips(repeat, workers):
    expected, found = take(numbers(repeat=repeat), 12), []
    loader = numbers(repeat=repeat, num_workers=workers)
    for batch in islice(loader, 8):
        found.append((loader.current.step, batch["id"].tolist()))
        if len(found) == 2:
            good = loader.state_dict()
        elif len(found) == 4:
            loader.load_state_dict(good)
        elif len(found) == 6:
            loader.seek(9)
    assert found == [(step, expected[step]) for step in (0, 1, 2, 3, 2, 3, 9, 10)]


@pytest.mark.parametrize(("repeat", "epoch"), [(False, 1), (True, 1), (True, 0)])
def test_the_set_epoch_of_a_usual_loop_does_not_undo_a_skip(repeat, epoch):
    loader, expected = numbers(5, repeat=repeat), take(numbers(5), 16)
    loader.seek(14)
    loader.set_epoch(epoch)
    assert take(loader, 2) == expected[14:]
    loader.set_epoch(1)
    assert take(loader, 2) == expected[10:12]


@pytest.mark.slow
def test_a_rollback_leaves_no_workers_for_the_garbage_collector(folder, request):
    data, options, _ = open_data("filtered shards", folder)
    loader = fl.Loader(data, 4, num_workers=1, persistent_workers=True, **options)
    others, batches = set(multiprocessing.active_children()), iter(loader)
    gc.disable()
    request.addfinalizer(gc.enable)
    for _ in range(3):
        next(batches)
        loader.load_state_dict(loader.state_dict())
    next(batches)
    assert len(set(multiprocessing.active_children()) - others) == 1
    del loader, batches
    assert set(multiprocessing.active_children()) <= others


def test_a_move_between_micro_batches_starts_a_whole_global_batch():
    loader, found = numbers(6, batch_size=2), []
    for batch in islice(loader, 7):
        found.append(batch["id"].tolist())
        if len(found) == 4:
            loader.seek(0)
    assert found[4:] == found[:3]
    assert (loader.current.step, loader.current.sync) == (0, True)


def test_a_schedule_changes_the_weights_at_its_row_as_a_resume_would():
    early, late = {"a": 1, "b": 1, "c": 0}, {"a": 0, "b": 1, "c": 3}
    batches = take(mixed([(0, early), (20, late)]), 15)
    assert shares(batches[:5]) == {"a": 10, "b": 10}
    assert shares(batches[5:]) == {"b": 10, "c": 30}
    take(first := mixed(early), 5)
    for weights in (late, [(0, early), (20, late)]):
        (resumed := mixed(weights)).load_state_dict(first.state_dict())
        assert take(resumed, 10) == batches[5:]
    in_threes = take(mixed([(0, early), (20, late)], size=3), 20)
    assert np.concatenate(in_threes).tolist() == np.concatenate(batches).tolist()


@pytest.mark.parametrize("length", [1, 3, 16])
def test_a_finely_stepped_schedule_gives_each_source_its_share(length):
    weights = np.array([(99 - n / 4, 1 + n / 4, 2 * (n % 2)) for n in range(320 // length)])
    schedule = [(length * n, dict(zip(SIZES, row, strict=True))) for n, row in enumerate(weights)]
    batches = take(mixed(schedule), 79)
    given = np.concatenate(batches)[:, None] // 100 == np.arange(3)
    due = (weights / weights.sum(1, keepdims=True)).repeat(length, 0)[: len(given)]
    assert abs((given - due).cumsum(0)).max() < 3
    assert not given[due == 0].any()
    first, resumed = mixed(schedule), mixed(schedule[0][1])
    for step in range(0, 79, 3):
        first.seek(step)
        assert take(first, 1) == [batches[step]]
    resumed.load_state_dict(first.state_dict())
    resumed.seek(0)
    assert take(resumed, 79) == batches


def test_a_state_is_traced_by_its_own_weights_and_size_also_beyond_its_step():
    job = mixed([(0, {"a": 1, "b": 1, "c": 0}), (20, {"a": 0, "b": 1, "c": 3})])
    state, other = job.state_dict(), mixed(dict.fromkeys(SIZES, 1), size=3)
    assert [traced(other, step, state) for step in range(8)] == take(job, 8)


def test_a_resume_with_another_schedule_keeps_the_past():
    early, late = {"a": 1, "b": 1, "c": 0}, {"a": 0, "b": 0, "c": 1}
    before = take(first := mixed(early), 5)
    (resumed := mixed([(0, late), (8, early), (28, late)])).load_state_dict(first.state_dict())
    after = take(resumed, 4)
    assert (shares(after[:2]), shares(after[2:])) == ({"a": 4, "b": 4}, {"c": 8})
    resumed.seek(0)
    assert take(resumed, 9) == before + after


@pytest.mark.parametrize(
    ("rows", "message"),
    [((5,), "Entry 0 .* row 5"), ((0, 9, 9), "Entry 2 .* row 9"), ((0, 1.5), "1.5")],
)
def test_a_schedule_needs_rising_rows_from_0(rows, message):
    with pytest.raises(fl.FeedlineError, match=message):
        mixed([(row, dict.fromkeys(SIZES, 1)) for row in rows])
    with pytest.raises(fl.FeedlineError, match="list of pairs"):
        mixed({row: dict.fromkeys(SIZES, 1) for row in rows})


@pytest.mark.slow
def test_the_state_of_200_sources_and_100_changes_is_small():
    sources = {f"corpus/source-{n:03}": fl.Table({"id": np.arange(9) + n}) for n in range(200)}
    weights, state = {name: 1 / (7 + n) for n, name in enumerate(sources)}, None
    for change in range(101):
        weights["corpus/source-007"] = 1 / (3 + change)
        mix = fl.Mix(sources, weights)
        loader = fl.Loader(mix, global_batch_size=4096, shuffle=True, seed=1, repeat=True)
        if state is not None:
            loader.load_state_dict(state)
        loader.seek(10_000 * (change + 1))
        state = loader.state_dict()
    assert len(json.loads(state["details"])["mix"]["weights"]) == 101
    assert len(json.dumps(state)) < 64_000
