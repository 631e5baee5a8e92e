"""Shards on a local disk: what they give, in which order, and what they refuse."""

import os
import pickle
import shutil
import subprocess
import sys
from itertools import chain, islice
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from corpus_fixtures import UNEVEN, as_table, document, global_batches, plain, write_shards
from places import TESTS
from torch.utils.data import DataLoader, Subset

import feedline as fl
from feedline.data.corpus.shards.formats import tables

pytestmark = pytest.mark.usefixtures("new_machine")

ROWS = sum(UNEVEN)


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "web")


def batches(data, size=7, **options):
    return [plain(batch) for batch in fl.Loader(data, size, seed=0, **options)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_values": -1, "dtypes": {"tokens": torch.int64}, "lengths": False},
        {"transform": lambda batch, rng: batch | {"noise": rng.normal(len(batch["id"]))}},
        {"collate_fn": lambda rows: {"sums": [int(row["tokens"].sum()) for row in rows]}},
        {"order": fl.Weighted(np.arange(ROWS) + 1)},
    ],
)
def test_its_batches_are_a_tables(folder, options):
    assert batches(fl.Shards(folder), **options) == batches(as_table(ROWS), **options)


def test_long_rows_are_a_tables_too(tmp_path):
    data = fl.Shards(write_shards(tmp_path, [70, 30], longest=400))
    assert batches(data, 32) == batches(as_table(100, 400), 32)


def test_rows_can_be_read_as_from_a_table(folder):
    data, table = fl.Shards(folder, window=1), as_table(ROWS)
    assert (len(data), data.columns) == (ROWS, ("id", "tokens"))
    assert repr(data) == "Shards(206 rows; id: int64, tokens: int32[*])"
    for key in (5, -1, slice(198, None), slice(0), list(range(200, 0, -10))):
        assert str(data[key]) == str(table[key])
    assert [row["id"] for row in data] == list(range(ROWS))
    assert batches(Subset(data, [205, 3, 90])) == batches(table.select([205, 3, 90]))
    ids = DataLoader(fl.Shards(folder, columns=["id"]), 100)
    assert [batch["id"][0] for batch in ids] == [0, 100, 200]
    with pytest.raises(IndexError):
        data[ROWS]


def test_each_kind_of_location(folder, monkeypatch):
    (folder / "_SUCCESS").touch()
    write_shards(folder / "_temporary", [5])
    monkeypatch.chdir(folder.parent)
    paths = sorted(folder.glob("*.parquet"))
    for location in (
        "web",
        "web/",
        "web/*",
        "./web/*.parquet",
        f"file://{folder}/00?.parquet",
        paths,
    ):
        assert fl.Shards(location)[:]["id"].tolist() == list(range(ROWS))
    assert fl.Shards(paths[::-1])[0]["id"] == 203
    assert len(fl.Shards(paths[2].rename(folder / "[odd] name"))) == 3


def test_links_are_followed_and_no_folder_is_read_twice(folder, tmp_path):
    top = write_shards(tmp_path / "top" / "b", [5]).parent
    (top / "a").symlink_to(folder)
    (top / "b" / "link.parquet").symlink_to(folder / "002.parquet")
    (top / "b" / "loop").symlink_to(top)
    for location in (top, top / "*" / "*.parquet", top / "**" / "*.parquet"):
        assert fl.Shards(location)[:]["id"].tolist() == [*range(ROWS), *range(5), 203, 204, 205]


def test_any_file_system_of_fsspec(folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "zip", folder)
    fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    for location in (f"zip://*.parquet::{archive}", f"memory://{folder}"):
        assert batches(fl.Shards(location)) == batches(as_table(ROWS))


def test_a_url_is_not_taken_for_a_path():
    for action in (fl.Table.open, fl.Loader):
        with pytest.raises(fl.FeedlineError, match=r"feedline\.Shards") as caught:
            action("s3://key:secret@bucket/code.table")
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("writer", [pq.write_table, lambda t, p: pl.DataFrame(t).write_parquet(p)])
def test_each_kind_of_column(tmp_path, writer):
    columns = {
        "flag": [True, False, True],
        "score": pa.array([0.5, None, 2], pa.float32()),
        "text": ["007", "", "çé"],
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "image": [{"bytes": b"\xff\x00"}, {"bytes": b""}, {"bytes": b"abc"}],
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.uint8(), 2)),
        "tokens": pa.array([[1], None, [2, 3]], pa.large_list(pa.uint16())),
    }
    writer(pa.table(columns), tmp_path / "all.parquet")
    [batch] = fl.Loader(fl.Shards(tmp_path / "all.parquet"), 3)
    assert (batch["pair"].dtype, batch["tokens"].dtype) == (torch.uint8, torch.uint16)
    assert batch.pop("score").nan_to_num(-1).tolist() == [0.5, -1, 2]
    assert plain(batch) == {
        "flag": [True, False, True],
        "text": ["007", "", "çé"],
        "kind": ["a", "b", "a"],
        "image.bytes": [b"\xff\x00", b"", b"abc"],
        "pair": [[1, 2], [3, 4], [5, 6]],
        "tokens": [[1, 0], [0, 0], [2, 3]],
        "tokens_lengths": [1, 0, 2],
    }
    chosen = fl.Shards(tmp_path / "all.parquet", columns=["text", "image"])
    assert chosen[0] == {"text": "007", "image.bytes": b"\xff\x00"}


def test_the_index_of_pandas_is_no_column(tmp_path):
    pd.DataFrame({"x": [1, 2, 3]}, index=[7, 3, 9]).to_parquet(tmp_path / "frame.parquet")
    assert fl.Shards(tmp_path / "frame.parquet").columns == ("x",)


def test_saved_tables_are_shards_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_GROUP_BYTES", 500)
    numbers = {f"x{n}": np.arange(50.0) + n for n in range(40)}
    others = {"tokens": list(map(document, range(50))), "name": list(map(str, range(50)))}
    table = fl.Table(numbers | others | {"grid": np.arange(200).reshape(50, 2, 2)})
    for number, rows in enumerate((range(41), range(0), range(41, 50))):
        table.select(rows).save(tmp_path / f"{number}.table")
    assert batches(fl.Shards(tmp_path)) == batches(table)
    assert batches(fl.Pack(fl.Shards(tmp_path), "tokens", 5)) == batches(
        fl.Pack(table, "tokens", 5)
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_tables_of_each_version_are_read(version):
    path = TESTS / "data/table/samples" / f"version-{version}.table"
    assert str(fl.Shards(path)[:]) == str(fl.Table.open(path)[:])


@pytest.mark.parametrize("shuffle", [False, True])
def test_only_a_shuffle_gives_the_next_epoch_another_order(folder, shuffle):
    data = fl.Shards(folder, window=4)
    first, state = global_batches(data, 1, shuffle=shuffle)
    second, _ = global_batches(data, 3, state=state, shuffle=shuffle)
    assert sorted(chain(*second)) == list(range(ROWS))
    assert (second != first) == shuffle


def test_a_shuffle_mixes_the_rows_of_one_window_of_row_groups(tmp_path):
    data = fl.Shards(write_shards(tmp_path, [70, 50]), window=4)
    windows, _ = global_batches(data, 1, global_batch_size=40)
    groups = [sorted({row // 10 for row in rows}) for rows in windows]
    assert list(map(len, groups)) == [4, 4, 4]
    assert list(chain(*groups)) != list(range(12))
    assert all(len({row // 10 for row in rows[:10]}) > 2 for rows in windows)


def test_a_state_resumes_on_a_copy_of_the_files(folder, tmp_path):
    data, copy = fl.Shards(folder), fl.Shards(shutil.copytree(folder, tmp_path / "copy"))
    first, state = global_batches(data, 2, 5)
    assert first + global_batches(copy, 3, state=state)[0] == global_batches(data, 1)[0]


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_spawned_workers_give_the_same_batches(folder):
    data, options = fl.Shards(folder, window=2), {"multiprocessing_context": "spawn"}
    assert batches(data, shuffle=True, num_workers=2, **options) == batches(data, shuffle=True)


def test_a_pickled_loader_goes_on_with_another_machine(folder, new_machine):
    loader = fl.Loader(fl.Shards(folder), 16, shuffle=True, seed=0, repeat=True)
    stream = iter(loader)
    next(stream)
    pickled, cache = pickle.dumps(loader), new_machine()
    assert list(map(plain, islice(pickle.loads(pickled), 20))) == list(
        map(plain, islice(stream, 20))
    )
    assert list(cache.rglob("*.index"))


def replace_rows(path):
    table = pq.read_table(path)
    pq.write_table(table.set_column(0, "id", pa.array(table["id"].to_numpy() + 1)), path)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def garble(path):
    with path.open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 30)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path.unlink, "002.parquet is missing"),
        (truncate, r"002.parquet has changed since it was opened, from [\d,]+ to \d+ bytes"),
        (replace_rows, "002.parquet has changed since it was opened"),
    ],
)
def test_a_shard_that_is_harmed_during_a_pass_fails_its_own_batch(folder, harm, message):
    loader, seen = fl.Loader(fl.Shards(folder), 10), []
    harm(folder / "002.parquet")
    with pytest.raises(fl.FeedlineError, match=message):
        seen.extend(loader)
    assert (len(seen), loader.state_dict()["offset"]) == (20, 200)


def test_a_changed_shard_is_read_anew_and_refuses_the_old_state(folder):
    _, state = global_batches(fl.Shards(folder), 1)
    replace_rows(folder / "002.parquet")
    assert fl.Shards(folder)[-1]["id"] == ROWS
    with pytest.raises(fl.StateMismatch, match=r"data .* is '206 rows in 3 shards"):
        global_batches(fl.Shards(folder), 1, state=state)


def half_a_table(path):
    path.unlink()
    as_table(9).save(path)
    truncate(path)


def rewrite(**columns):
    return lambda path: pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (truncate, "002.parquet is truncated or damaged: its .* bytes do not end in a Parquet"),
        (lambda path: os.truncate(path, 0), "002.parquet is truncated .* only 0 bytes"),
        (garble, "002.parquet is truncated or damaged: row group 0 cannot be decoded"),
        (lambda path: path.write_text("a,b\n" * 50), "002.parquet has none of the formats"),
        (half_a_table, "002.parquet is truncated .* instead of"),
        (rewrite(id=["a"]), "differ: .* 'id' as int64, but .*002.parquet has .* 'id' as str"),
    ],
)
def test_a_bad_shard_is_named_with_its_fault(folder, harm, message):
    harm(folder / "002.parquet")
    with pytest.raises(fl.FeedlineError, match=message):
        batches(fl.Shards(folder))


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        (["000.parquet", "7.parquet"], {}, "7.parquet is missing"),
        ("*.pq", {}, r"There are no shards at .*\*.pq"),
        ("001.parquet", {}, "has no rows"),
        ([], {}, "location must be"),
        ("nowhere://a/b", {}, "Cannot open nowhere://a/b: .*Protocol not known"),
        (".", {"columns": ["token"]}, "no column 'token'. Did you mean 'tokens'"),
        (".", {"columns": "tokens"}, "columns must be a list"),
        (".", {"cache_limit": "much"}, "cache_limit must be a number of bytes"),
        (".", {"cache_limit": "2KB", "window": 8}, "cache_limit is 2,000 bytes, but one window"),
        (".", {"storage_options": "key"}, "storage_options must be a dict"),
        (".", {"lanes": 0}, "lanes must be"),
        (".", {"window": 0}, "window must be"),
    ],
)
def test_bad_arguments_are_refused(folder, monkeypatch, location, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Loader(fl.Shards(location, **options), 4, shuffle=True)


def test_what_needs_a_whole_column_is_refused(folder):
    with pytest.raises(fl.FeedlineError, match="Shards does not give the whole column 'id'"):
        fl.Shards(folder)["id"]
    with pytest.raises(fl.FeedlineError, match="Shards gives no whole column"):
        fl.Loader(fl.Shards(folder), 4, order=fl.Bucketed("tokens"))


@pytest.mark.slow
def test_the_fetching_threads_import_nothing_and_an_open_pass_ends_quietly(folder):
    """A worker that is forked during an import in a thread could wait for that for ever."""
    script = """if True:
        import sys, threading, feedline as fl
        def note(event, arguments):
            if event == "import" and threading.current_thread().name.startswith("feedline"):
                print(arguments[0])
        sys.addaudithook(note)
        loader = fl.Loader(fl.Shards(sys.argv[1]), 8, shuffle=True)
        list(loader)
        next(stream := iter(loader))
    """
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
