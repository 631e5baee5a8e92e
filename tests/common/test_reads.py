import importlib
import json
import os
import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from feedline.common import reads as module
from feedline.common.identity import identify
from feedline.common.reads import FOLDER, Reads, stamp_of, stamps_of
from feedline.data.sharing.files import lasting_root


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for name in ("a.jpg", "b.jpg", "c"):
        Path("images", name).write_text(name)
    return tmp_path


def names(paths):
    return sorted(os.path.relpath(path) for path in paths)


class Listings(Reads):
    listed = ()

    def on_list(self, path):
        self.listed += (path,)


def test_reads_listings_and_writes_are_told_apart():
    with Listings() as reads, closing(sqlite3.connect("rows.db")):
        os.close(os.open(np.str_(Path("images/a.jpg").absolute()), os.O_RDONLY))
        os.close(os.open(b"images/../images/b.jpg", os.O_RDONLY))
        with suppress(FileNotFoundError):
            Path("absent").read_text()
        list(Path("images").iterdir())
        Path("log").write_text("")
        Path("log").rename("moved")
    Path("images/c").read_text()
    assert names(reads.files) == ["absent", "images/a.jpg", "images/b.jpg", "rows.db"]
    assert [stamp and stamp.size for stamp in reads.files.values()] == [None, 5, 5, None]
    assert (names(reads.listed), names(reads.written)) == (["images"], ["log", "moved"])
    assert set(map(type, reads.files)) == {str}


def test_modules_libraries_the_system_and_caches_are_no_data(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("FEEDLINE_CACHE", "cache")
    Path("a_new_module.py").write_text("")
    lasting_root().mkdir()
    with Listings() as reads:
        importlib.import_module("a_new_module")
        for path in (json.__file__, np.__file__, os.devnull):
            Path(path).read_bytes()
        Path("cache/entry").write_text("")
    assert [*reads.files, *reads.listed, *reads.written] == []


def test_removing_a_folder_names_nothing_in_the_working_folder():
    with Reads() as reads:
        shutil.rmtree("images")
    assert "a.jpg" not in names(reads.written)


def test_recorders_nest_and_keep_to_their_threads():
    with Reads(all_threads=True) as everywhere, Reads() as outer:
        Path("images/a.jpg").read_text()
        with Reads() as inner:
            Path("images/b.jpg").read_text()
            (thread := threading.Thread(target=Path("images/c").read_text)).start()
            thread.join()
    assert [len(each.files) for each in (inner, outer, everywhere)] == [1, 2, 3]


@pytest.mark.parametrize("limit", ["_SLOW_STAMP_SECONDS", "_PATHS_FOR_ARROW"])
def test_stamps_keep_their_order_when_threads_take_them(monkeypatch, limit):
    monkeypatch.setattr(module, limit, 0)
    monkeypatch.setattr(module, "_PATHS_OF_A_THREAD", 4)
    Path("link").symlink_to("images/c")
    os.utime("images/c", ns=(0, -1))
    paths = ["images", "images/c", "absent", "images/a.jpg", "\0"] * 400
    paths += ["link", os.devnull, "images/c/d", "images/c", "x" * 300, "\udcff", "s3://a/b", ""]
    paths += ["images/c/", "images/c", "images/c", "images/c"]
    assert stamps_of(paths) == list(map(stamp_of, paths))
    assert [stamp and stamp.size for stamp in stamps_of(paths[:5])] == [FOLDER, 1, None, 5, None]


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(
    "hold",
    [
        lambda paths: paths,
        lambda paths: [(Path(path).absolute(), 3) for path in paths],
        lambda paths: dict.fromkeys(paths, "cat"),
        lambda paths: [{"path": path, "text": f"and/or {n}"} for n, path in enumerate(paths)],
        lambda paths: [Path("images"), {Path(path).name for path in paths}],
        lambda paths: np.array(paths),
        lambda paths: np.array(paths, "S"),
        lambda paths: pd.DataFrame({"path": paths}),
        lambda paths: pl.DataFrame({"path": paths}),
        lambda paths: pa.table({"path": paths}),
    ],
)
def test_an_identity_has_the_files_that_are_named(hold, repeats):
    held = hold(["images/a.jpg", "images/c", "images/absent"] * repeats)
    before = identify(dataset=held)
    assert names(before.files) == ["images/a.jpg", "images/c"]
    digest = before.digest
    Path("images/c").write_text("edited")
    after = identify(dataset=held)
    assert after.digest != digest
    assert after.digest_with([]) == before.digest_with([])


def test_labels_and_sentences_cost_no_system_calls(monkeypatch):
    asked = []
    monkeypatch.setattr(module, "stamp_of", lambda path: asked.append(path) or stamp_of(path))
    texts = [text for n in range(1000) for text in (f"{n} and/or more.", f"/m/{n}", f"label{n}")]
    assert names(identify(dataset=[texts, "images", "a.jpg"]).files) == ["images/a.jpg"]
    assert len(asked) < 5
