"""Every format and step under the loader, compared with a plain loop over all rows."""

import gzip
import io
import json
import multiprocessing
import os
import pickle
import random
import tarfile
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from corpus_fixtures import check_any_ranks, global_batches, plain, write_shards
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loader_states import details, with_details

import feedline as fl
from feedline.data.corpus.shards.catalog import Catalog

pytestmark = pytest.mark.usefixtures("new_machine", "small_blocks")

SIZES = (150, 4, 40, 60)
"""One file is far larger than the others, and the files are fewer than the lanes."""
LIMIT = 100


def row(number):
    return {"id": number, "text": "word " * (number * 7 % 11) + str(number)}


def write(folder, suffix, sizes=SIZES):
    folder.mkdir(exist_ok=True)
    for number, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        rows, path = list(map(row, ids.tolist())), folder / f"{number}.{suffix}"
        lines = "".join(f"{json.dumps(each)}\n" for each in rows).encode()
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=90)
        elif suffix == "table":
            fl.Table.from_frame(pa.Table.from_pylist(rows)).save(path)
        elif suffix in ("arrow", "feather"):
            new = pa.ipc.new_stream if suffix == "arrow" else pa.ipc.new_file
            with new(path, (table := pa.Table.from_pylist(rows)).schema) as writer:
                writer.write_table(table, 20)
        elif suffix == "tar":
            with tarfile.open(path, "w") as archive:
                for each, line in zip(rows, lines.splitlines(), strict=True):
                    (member := tarfile.TarInfo(f"{each['id']}.json")).size = len(line)
                    archive.addfile(member, io.BytesIO(line))
        else:
            compress = {"gz": gzip.compress, "zst": lambda b: pa.compress(b, "zstd", asbytes=True)}
            path.write_bytes(compress.get(suffix.rpartition(".")[2], bytes)(lines))
    return folder


def opened(folder, suffix, sizes=SIZES, **options):
    data = fl.Shards(write(folder, suffix, sizes), **{"lanes": 4, "window": 2} | options)
    return data.map(lambda sample: json.loads(sample["json"])) if suffix == "tar" else data


def is_kept(each):
    """It empties the second and the third file."""
    return each["id"] % 3 and not 150 <= each["id"] < 194


def tokens(each):
    return {"id": each["id"], "tokens": [each["id"] * 100 + n for n in range(each["id"] % 13)]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "suffix", ["parquet", "table", "arrow", "feather", "jsonl", "jsonl.gz", "jsonl.zst", "tar"]
)
def test_every_format_gives_each_kept_row_once_on_any_ranks(tmp_path, suffix):
    data, everything = opened(tmp_path, suffix), list(range(sum(SIZES)))
    assert [each["id"] for each in data] == everything
    assert sorted(rows := check_any_ranks(data)) == everything != rows
    kept = check_any_ranks(data.filter(is_kept), ranks=(4, 20))
    assert sorted(kept) == [number for number in everything if is_kept(row(number))]


def tokenized(data):
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: n for n, word in enumerate(["</s>", "word", *map(str, range(sum(SIZES)))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["</s>"])
    return data.tokenize(tokenizer).map(lambda each: {"sum": sum(each["input_ids"])})


STEPS = {
    "tokenize": (tokenized, "sum"),
    "split": (lambda data: data.split([2, 1])[0], "id"),
    "split by": (lambda data: data.split([2, 1], by="text")[0], "id"),
    "uncached": (lambda data: data.map(dict, cache=False), "id"),
    "whole": (lambda data: fl.Pack(data.map(tokens), "tokens", 30, whole=True), "tokens"),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("suffix", ["parquet", "jsonl.gz"])
def test_every_step_gives_its_stored_rows_on_any_ranks(tmp_path, suffix, step):
    make, column = STEPS[step]
    data = make(opened(tmp_path, suffix))
    expected = [np.trim_zeros(np.ravel(each[column]), "b").tolist() for each in data]
    found = check_any_ranks(data, column, ranks=(4, 20))
    assert sorted(np.trim_zeros(np.ravel(each), "b").tolist() for each in found) == sorted(expected)


@pytest.mark.slow
@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from(["parquet", "jsonl", "jsonl.gz"]),
    st.lists(st.integers(1, 120), min_size=1, max_size=6).filter(lambda sizes: sum(sizes) > 60),
    st.sampled_from([None, 1, 3, 16]),
    st.sampled_from([None, 1, 3]),
    st.integers(1, 9),
)
def test_packed_rows_hold_the_tokens_of_a_plain_loop(
    tmp_path_factory, suffix, sizes, lanes, window, length
):
    folder = tmp_path_factory.mktemp("data")
    documents = opened(folder, suffix, sizes, lanes=lanes, window=window).filter(is_kept)
    rows = check_any_ranks(fl.Pack(documents.map(tokens), "tokens", length), "tokens", ranks=(5,))
    found = Counter(token for each in rows for token in each)
    expected = {t for n in range(sum(sizes)) if is_kept(row(n)) for t in tokens(row(n))["tokens"]}
    assert set(found.values()) == {1}
    assert found.keys() <= expected
    assert len(expected) - len(found) <= (lanes or 1) * (length - 1)
    for each in rows:  # A document continues until its end, and then another begins.
        for one, other in pairwise(each):
            assert other == one + 1 or (other % 100 == 0 and one % 100 == one // 100 % 13 - 1)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_small_cache_makes_no_block_twice(tmp_path, monkeypatch, shuffle):
    made, arrow = [], Catalog.arrow
    monkeypatch.setattr(Catalog, "arrow", lambda *given: made.append(given[1]) or arrow(*given))
    data = opened(tmp_path, "jsonl", [3000], lanes=2, cache_limit="120KB")
    loader = fl.Loader(data, 20, shuffle=shuffle)
    made.clear()  # These blocks have decided the types.
    assert sorted(n for batch in loader for n in batch["id"].tolist()) == list(range(3000))
    assert len(made) == len(set(made)) > 60


def test_whole_examples_are_packed_and_none_is_dropped(tmp_path):
    packed = fl.Pack(opened(tmp_path, "jsonl").map(tokens), "tokens", 30, whole=True)
    found = [token for each in check_any_ranks(packed, "tokens") for token in each if token]
    assert sorted(found) == [t for n in range(sum(SIZES)) for t in tokens(row(n))["tokens"]]
    with pytest.raises(fl.FeedlineError, match=r"line 12 of .*0.jsonl"):
        list(fl.Pack(opened(tmp_path, "jsonl").map(tokens), "tokens", 10, whole=True))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize(("sizes", "by"), [(SIZES, None), (SIZES, "id"), ([3] * 40, None)])
def test_the_parts_of_a_split_hold_every_row_once(tmp_path, suffix, sizes, by):
    parts = opened(tmp_path, suffix, sizes).split([0.7, 0.3], by=by)
    rows = [[n for batch in global_batches(part, 1)[0] for n in batch] for part in parts]
    assert sorted(rows[0] + rows[1]) == list(range(sum(sizes)))
    assert 0.2 < len(rows[1]) / sum(sizes) < 0.4
    if suffix == "parquet" and by is None:
        assert [sorted(part[:]["id"].tolist()) for part in parts] == list(map(sorted, rows))


def test_a_corpus_has_a_length_where_the_metadata_give_it(tmp_path):
    data = opened(tmp_path, "parquet")
    mapped = data.map(tokens)
    assert (len(mapped), mapped[200]["tokens"].tolist()) == (254, tokens(row(200))["tokens"])
    assert sorted(check_any_ranks(mapped)) == list(range(254))
    for ask in (len, lambda data: data[0], lambda data: len(fl.Loader(data, 4))):
        with pytest.raises(TypeError, match="no length"):
            ask(data.filter(is_kept))
    with pytest.raises(fl.FeedlineError, match=r"sampler=.* needs rows that have an index"):
        fl.Loader(data.filter(is_kept), 4, sampler=[1, 2])


def test_rows_are_places_in_the_pass_and_gather_sorts_by_them(tmp_path):
    data = opened(tmp_path, "jsonl")
    loader, places, outputs = fl.Loader(data, 16, shuffle=True, seed=0), [], []
    for batch in loader:
        places += loader.current.rows.tolist()
        outputs.append(batch["id"])
    assert sorted(places) == list(range(254))
    assert loader.gather(outputs)[places].tolist() == torch.cat(outputs).tolist()


@pytest.mark.slow
def test_a_mix_runs_through_each_sources_epochs_and_resumes_with_other_weights(tmp_path):
    sources = {
        "lines": opened(tmp_path / "lines", "jsonl.gz", [20, 9]).map(lambda r: {"id": r["id"]}),
        "groups": fl.Shards(write(tmp_path / "groups", "parquet"), columns=["id"], lanes=8),
        "table": fl.Table({"id": np.arange(7)}),
    }
    mix = fl.Mix(sources, {"lines": 2, "groups": 1, "table": 1})
    check_any_ranks(mix, steps=20, repeat=True)
    seen, state = [], None
    for weights in (mix.weights, {"lines": 1, "groups": 5, "table": 0}):
        loader = fl.Loader(fl.Mix(sources, weights), 12, shuffle=True, repeat=True, seed=1)
        if state:
            loader.load_state_dict(state)
        for batch in islice(loader, 29 if state else 10):
            names = np.array(loader.current.sources)
            seen += batch["id"][names == "lines"].tolist()
        state = loader.state_dict()
    assert len(seen) == 60 + 58
    assert sorted(Counter(seen).values()) == [4] * 27 + [5] * 2


def test_a_resume_may_add_sources_though_that_changes_the_default_windows(tmp_path):
    data = fl.Shards(write(tmp_path, "jsonl"))

    def loader(count):
        sources = dict.fromkeys("abc"[:count], data)
        mix = fl.Mix(sources, dict.fromkeys(sources, 0) | {"a": 1})
        return fl.Loader(mix, 10, shuffle=True, repeat=True, seed=0)

    first, second = loader(1), loader(3)
    one, other = (details(each.state_dict())["mix"]["sources"]["a"] for each in (first, second))
    assert one != other
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert list(map(plain, islice(second, 30))) == list(map(plain, islice(first, 30)))


def noisy(each, own=np.random.default_rng()):  # noqa: B008
    draws = random.random(), np.random.rand(), torch.rand(()).item(), own.random()
    return {"id": each["id"], "noise": sum(draws)}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "tar"])
def test_an_uncached_map_draws_under_each_rows_seed(tmp_path, suffix):
    data = opened(tmp_path, suffix).map(noisy, cache=False)
    draws = check_any_ranks(data, "noise")
    assert len(set(draws)) == sum(SIZES)
    workers = global_batches(data, 1, column="noise", global_batch_size=12, num_workers=2)[0]
    assert [draw for batch in workers for draw in batch] == draws
    with pytest.raises(fl.FeedlineError, match="comes last"):
        data.filter(is_kept)
    with pytest.raises(fl.FeedlineError, match=r"global generator.*cache=False"):
        fl.Loader(opened(tmp_path, suffix).map(noisy), 4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"collate_fn": torch.utils.data.default_collate}])
def test_workers_and_copies_give_the_same_batches(tmp_path, options):
    packed = fl.Pack(opened(tmp_path, "jsonl.gz").map(tokens), "tokens", 8)
    data = fl.Mix(
        {"a": packed, "b": fl.Pack(fl.Table({"tokens": [[1] * 50]}), "tokens", 8)}, {"a": 3, "b": 1}
    )
    options |= {"steps": 30, "column": "tokens", "repeat": True}
    expected = global_batches(data, 1, **options)[0]
    assert global_batches(data, 2, num_workers=1, **options)[0] == expected
    assert global_batches(pickle.loads(pickle.dumps(data)), 1, **options)[0] == expected


def logged(each):
    with open(os.environ["LOG"], "a") as log:  # noqa: PTH123
        print(os.getpid(), each["id"], file=log)
    return each


def is_small(each):
    return each["id"] < LIMIT


@pytest.mark.slow
def test_a_step_runs_once_for_all_readers_in_other_processes_and_anew_after_an_edit(
    tmp_path, monkeypatch, settle
):
    monkeypatch.setenv("LOG", str(log := tmp_path / "log"))
    monkeypatch.setattr("feedline.data.corpus.steps.functions._CHECKED_BLOCKS", 0)
    folder = write(tmp_path / "data", "jsonl", [2000])
    for seed in range(2):
        global_batches(fl.Shards(folder, lanes=4).map(logged), 2, seed=seed, global_batch_size=200)
    loader = fl.Loader(fl.Shards(folder).map(logged).filter(is_small), 500)
    assert sum(len(batch["id"]) for batch in loader) == 100
    monkeypatch.setitem(globals(), "LIMIT", 30)
    assert sum(len(batch["id"]) for batch in loader) == 30
    settle()
    processes, rows = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert sorted(map(int, rows)) == list(range(2000))
    assert len(set(processes)) > 1


def test_a_step_runs_anew_after_an_edit_of_a_file_that_it_reads_but_not_of_its_log(
    tmp_path, settle
):
    limit, log = tmp_path / "limit.txt", tmp_path / "log.txt"

    def is_below(each):
        with log.open("a") as file:
            print(each["id"], file=file)
        return each["id"] < int(limit.read_text())

    limit.write_text("30"), log.touch()
    loader = fl.Loader(opened(tmp_path / "data", "jsonl").filter(is_below), 500)
    assert [len(batch["id"]) for batch in loader] == [30]
    settle()
    calls = log.read_text()
    assert ([len(batch["id"]) for batch in loader], log.read_text()) == ([30], calls)
    limit.write_text("100")
    assert [len(batch["id"]) for batch in loader] == [100]


def test_machines_exchange_counts_although_their_copies_of_a_steps_file_differ_in_time(tmp_path):
    data, limit, keys = opened(tmp_path / "data", "jsonl"), tmp_path / "limit.txt", []
    for seconds, text in enumerate(["30", "30", "40"]):
        limit.write_text(text), os.utime(limit, (seconds, seconds))
        kept = data.filter(lambda each: each["id"] < int(limit.read_text()))
        keys.append(kept._source.pipeline().shared_key)
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_the_lists_of_a_large_corpus_are_mapped_and_give_the_same_batches(tmp_path, monkeypatch):
    def corpora():
        data = fl.Shards(tmp_path, lanes=3)
        part = data.split([1, 1])[0]
        packs = [
            fl.Pack(each, "tokens", 5, separator=n) for each in (data, part) for n in (None, 0)
        ]
        return [part, part.map(dict), *data.map(dict).split([99, 1]), *packs]

    write_shards(tmp_path)
    expected = [global_batches(each, 1, column="tokens") for each in corpora()]
    monkeypatch.setattr("feedline.data.corpus.shards.source._MANY_UNITS", 0)
    monkeypatch.setattr("feedline.data.corpus.shards.units._STRETCH", 7)
    monkeypatch.setattr("feedline.data.corpus.steps.split._PIECE", 3)
    assert [global_batches(each, 1, column="tokens") for each in corpora()] == expected
    assert not corpora()[1]._source.pipeline().layout.starts.flags.owndata


def test_a_state_is_refused_where_an_edited_step_gives_other_counts(tmp_path, monkeypatch):
    def loader():
        return fl.Loader(opened(tmp_path, "jsonl").filter(is_small), 8)

    next(iter(first := loader()))
    monkeypatch.setitem(globals(), "LIMIT", 20)
    (second := loader()).load_state_dict(first.state_dict())
    with pytest.raises(fl.FeedlineError, match=r"now gives 20 rows, but gave \d+ when the order"):
        list(second)
    for windows in ([[0, 0, 99, 0, 0, 5]], [[], []], [[0, 0, 0, 0, 0, "5"]]):
        state = first.state_dict()
        lanes = details(state)["lanes"] | {"windows": windows}
        with pytest.raises(fl.StateMismatch, match="damaged"):
            loader().load_state_dict(with_details(state, lanes=lanes))


def fails_at_160(each):
    return {"id": each["id"], "x": 1 / (each["id"] - 160)}


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "place"), [("parquet", "row 6"), ("jsonl.gz", "line 7")])
def test_an_error_names_the_file_and_the_row_or_the_row_is_skipped(tmp_path, suffix, place):
    data = opened(tmp_path, suffix).filter(lambda each: each["id"] != 155)
    for cache in (True, False):
        with pytest.raises(fl.FeedlineError, match=rf"{place} of .*2.{suffix}, with ZeroDivision"):
            list(fl.Loader(data.map(fails_at_160, cache=cache), 16, shuffle=True))
    skipping = data.map(fails_at_160, on_error="skip")
    assert sorted(check_any_ranks(skipping)) == sorted(set(range(254)) - {155, 160})
    assert skipping.skipped == 1


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_block_that_cannot_be_counted_fails_after_the_batches_before_it(tmp_path, workers):
    data = opened(tmp_path, "jsonl.gz").map(fails_at_160)
    loader, rows = fl.Loader(data, 4, num_workers=workers), []
    with pytest.raises(fl.FeedlineError, match="ZeroDivision"):
        rows.extend(row for batch in loader for row in batch["id"].tolist())
    assert rows == list(range(152))  # The third file begins at 154.
    assert loader.state_dict()["offset"] == 152


def test_a_corpus_that_gives_nothing_says_why(tmp_path):
    data = opened(tmp_path, "jsonl")
    with pytest.raises(fl.FeedlineError, match="No row of the shards is left after filter"):
        list(fl.Loader(data.filter(lambda each: False), 4))
    with pytest.raises(fl.FeedlineError, match="too few tokens for one row of 5,000"):
        list(fl.Loader(fl.Pack(data.map(tokens), "tokens", 5000), 4))


def test_a_process_ends_although_its_pass_is_open(tmp_path):
    """A rank of `mp.spawn` or a sweep's worker waits at its end for all that it has started."""
    passes = []

    def read_one_batch():
        data = fl.Shards(write_shards(tmp_path / "shards")).filter(lambda row: row["id"] % 2)
        passes.append(iter(fl.Loader(data, 4, shuffle=True, seed=0)))
        next(passes[0])

    (child := multiprocessing.get_context("fork").Process(target=read_one_batch)).start()
    child.join(30)
    status = child.exitcode
    child.kill()
    assert status == 0
