import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_fixtures import Noisy, Plain, bare_rows, rows_of

import feedline as fl
from feedline.errors import DataError

SAMPLES = Path(__file__).parent / "samples"
# A list has no code, so its digest is the same in every version of Python.
ROWS = [
    {"text": "é", "ids": [1, 2], "raw": (b"\0", None, 0.5)},
    [torch.tensor([[1, 2], [3, 4]]).T, np.float32(2), np.arange(2)],
]


def test_a_folder_outlasts_its_dataset(tmp_path):
    for hits in (0, 80):
        with fl.cached(Noisy(Plain()), folder=tmp_path / "a" / "b") as data:
            assert rows_of(data) == bare_rows()
            assert (data.stats()["hits"], data.stats()["misses"]) == (hits, 80)


def test_datasets_and_kinds_of_cache_share_a_folder_without_mixing(tmp_path):
    for misses in (3, 3):
        for rows, static in (([[1]], True), ([[2], [3]], True), ([[4]], False)):
            data = fl.cached(rows, static=static, folder=tmp_path)
            assert next(iter(fl.Loader(data, seed=0)))[0].tolist() == rows[0]
        assert data.stats()["misses"] == misses


class Remote:
    """Its rows come from where feedline cannot look."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return os.environ["ROWS"][index]


def test_a_change_that_only_a_probe_shows_has_all_rows_computed_again(tmp_path, monkeypatch):
    for text, misses in (("abcde", 5), ("abcde", 5), ("aBCde", 10), ("aBCde", 10)):
        monkeypatch.setenv("ROWS", text)
        data = fl.cached(Remote(), static=True, folder=tmp_path)
        assert ("".join(data[n] for n in range(5)), data.stats()["misses"]) == (text, misses)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cache.json", '{"version": 3}', "has version 3"),
        ("cache.json", "[", "damaged"),
        ("rows", "mine", "has a file 'rows'"),
    ],
)
def test_other_files_are_left_alone(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message):
        fl.cached([1], folder=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize("sample", ["store-1", "store-2"])
def test_a_stored_folder_serves_the_dataset_that_made_it(tmp_path, sample):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "store")
    for hits in (2, 4):
        data = fl.cached(ROWS, static=True, folder=folder)
        assert repr([data[0], data[1]]) == repr(ROWS)
        assert (data.stats()["hits"], data.stats()["misses"]) == (hits, 2)
    other = fl.cached(ROWS[::-1], static=True, folder=folder)
    assert repr([other[1], other[0]]) == repr(ROWS)


def test_a_released_store_is_filled_again_for_a_dataset_that_it_does_not_recognise(tmp_path):
    folder = shutil.copytree(SAMPLES / "store-1", tmp_path / "store")
    dataset = Plain(rows=2)
    dataset.loader = fl.Loader(range(3), seed=0)
    for misses in (4, 4):
        data = fl.cached(dataset, static=True, folder=folder)
        assert ([data[0]["index"], data[1]["index"]], data.stats()["misses"]) == ([0, 1], misses)


def test_rows_are_computed_again_once_a_mapped_file_has_changed(tmp_path):
    def read(label, time):
        np.save(path := tmp_path / "labels.npy", [0, label, 0, 0, 0])
        os.utime(path, (time, time))
        data = fl.cached(np.load(path, mmap_mode="r"), static=True, folder=tmp_path / "store")
        return data[1], data.stats()["misses"]

    assert [read(7, 1), read(7, 1), read(7, 2), read(8, 3)] == [(7, 1), (7, 1), (7, 2), (8, 3)]
