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


class Lines:
    def __init__(self, path):
        self.path, self.repeats = path, 1

    def __len__(self):
        return len(self.path.read_text())

    def __getitem__(self, index):
        return self.path.read_text()[index] * self.repeats


@pytest.mark.parametrize(
    ("text", "repeats", "static", "message"),
    [
        ("abcd", 1, True, "it has 3 rows, and this one 4"),
        ("abc", 2, True, "the code, the attributes"),
        ("abx", 1, True, "the data has changed"),
        ("abc", 1, False, "it has static=True"),
    ],
)
def test_another_dataset_is_refused(tmp_path, text, repeats, static, message):
    dataset, folder = Lines(tmp_path / "text"), tmp_path / "store"
    dataset.path.write_text("abc")
    fl.cached(dataset, static=True, folder=folder)[1]
    before = {path: path.read_bytes() for path in folder.iterdir()}
    dataset.path.write_text(text)
    dataset.repeats = repeats
    with pytest.raises(DataError, match=f"another dataset: .*{message}.*Name another folder"):
        fl.cached(dataset, static=static, folder=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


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
    with pytest.raises(DataError, match="another dataset"):
        fl.cached(ROWS[::-1], static=True, folder=folder)
    for hits in (2, 4):
        data = fl.cached(ROWS, static=True, folder=folder)
        assert repr([data[0], data[1]]) == repr(ROWS)
        assert (data.stats()["hits"], data.stats()["misses"]) == (hits, 2)


def test_one_corrected_label_among_many_is_another_dataset(tmp_path):
    labels = [(row, 0) for row in range(5000)]
    fl.cached(labels, static=True, folder=tmp_path)
    labels[1234] = (1234, 1)
    with pytest.raises(DataError, match="another dataset"):
        fl.cached(labels, static=True, folder=tmp_path)


def test_rows_are_computed_again_once_a_mapped_file_has_changed(tmp_path):
    def read(label, time):
        np.save(path := tmp_path / "labels.npy", [0, label, 0, 0, 0])
        os.utime(path, (time, time))
        data = fl.cached(np.load(path, mmap_mode="r"), static=True, folder=tmp_path / "store")
        return data[1], data.stats()["misses"]

    assert [read(7, 1), read(7, 1), read(7, 2), read(8, 3)] == [(7, 1), (7, 1), (7, 2), (8, 3)]
