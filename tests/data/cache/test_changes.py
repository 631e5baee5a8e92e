"""A changed row is computed again, and the others are kept where that can be known."""

import copy
import functools
import glob
import importlib
import json
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from os import lstat as link_status
from os import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, Subset

import feedline as fl
from feedline.data.cache.entries import parts_of

pytestmark = [pytest.mark.usefixtures("shared_files"), pytest.mark.filterwarnings("error")]


def visit(data, **options):
    """The rows of a pass, and how many of them were computed."""
    before = data.stats()["misses"]
    loader = fl.Loader(data, 1000, seed=0, collate_fn=list, **options)
    return [row for batch in loader for row in batch], data.stats()["misses"] - before


def edit(path, text):
    later = path.stat().st_mtime_ns + 10**9
    path.write_text(text)
    os.utime(path, ns=(later, later))


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "data").mkdir()
    for number, text in enumerate("abcde"):
        (root / f"{number}.txt").write_text(text)
    return root


@pytest.fixture(params=["passes", "runs"])
def opened(request, tmp_path):
    """A function that gives the same cache for each pass, or opens a lasting store anew."""

    def lasting(make, static=True):
        return fl.cached(make(), static=static, folder=tmp_path / "store")

    return lasting if request.param == "runs" else functools.cache(lasting)


class Labelled:
    """It is laid out as torchvision's ImageFolder is."""

    def __init__(self, samples):
        self.samples = self.imgs = samples
        self.targets = [label for _, label in samples]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        name, label = self.samples[index]
        return self.describe(name, label)

    def describe(self, name, label):
        return f"{name}:{label}"


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("static", [True, False])
def test_five_corrected_labels_cost_five_rows(opened, static):
    samples = [(f"{n}.jpg", 0) for n in range(600)]

    def make():
        return Wrapper(Subset(Labelled(samples), range(500)))

    assert visit(opened(make, static))[1] == 500
    for n in range(101, 106):
        samples[n] = (f"{n}.jpg", 1)
    assert visit(opened(make, static)) == ([f"{n}:{label}" for n, label in samples[:500]], 5)


def neighbour(self, index):
    return self.labels[index] + self.labels[index - 1]


def rebound(self, index):
    index = index - 1
    return self.labels[index]


def through_method(self, index):
    return self.labels[index] + self.last()


def through_property(self, index):
    return self.labels[index] + self.total


def passed_on(self, index):
    return self.labels[index] + sum(vars(self)["labels"])


def in_closure(self, index):
    return self.labels[index] + sum(self.labels[n] for n in range(3))


def through_alias(self, index):
    return self.labels[index] + self.alias[0][-1]


def recursive(self, index):
    return self.labels[index] + (self.__getitem__(index + 1) if index < 199 else 0)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    "read",
    [
        neighbour,
        rebound,
        through_method,
        through_property,
        passed_on,
        in_closure,
        through_alias,
        recursive,
    ],
)
def test_a_row_that_reads_other_entries_is_not_kept(read, kind):
    class Labels:
        __getitem__ = read
        total = property(lambda self: sum(self.labels[-2:]))

        def last(self):
            return self.labels[-1]

    dataset = Labels()
    dataset.labels = kind([0] * 200)
    dataset.alias = [dataset.labels] if read is through_alias else None
    data = fl.cached(dataset, static=True)
    assert visit(data, sampler=[0])[0] == [0]
    dataset.labels[-1] = dataset.labels[1] = 1
    assert visit(data, sampler=[0])[0] == [dataset[0]] != [0]


def test_a_pass_does_not_hash_the_lists_of_rows():
    parts = parts_of(Wrapper(fl.cached(Labelled([("a.jpg", 0), ("b.jpg", 1)]), static=True)))
    assert "jpg" not in repr(parts.shared)
    assert parts.entries(1) == ("b.jpg", 1)


def compiled_read(path):
    """Read a file where no audit hook sees it, as `cv2.imread` does."""
    import pyarrow as pa

    with pa.OSFile(str(path)) as file:
        return file.read().decode()


class Listed:
    def __init__(self, root, read=Path.read_text):
        self.paths, self.read = sorted(root.iterdir()), read

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.read(self.paths[index])


class Permuted(Listed):
    def __getitem__(self, index):
        return self.read(self.paths[index % 5])


class Numbered(Listed):
    def __init__(self, root):
        self.root = root

    def __getitem__(self, index):
        return (self.root / f"{index}.txt").read_text()


class InThread(Numbered):
    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit((self.root / f"{index}.txt").read_text).result()


class Relative(Listed):
    def __init__(self, root):
        self.root, self.names = root, [f"{n}.txt" for n in range(5)]

    def __getitem__(self, index):
        return compiled_read(self.root / self.names[index])


@pytest.mark.parametrize(
    ("kind", "cost"),
    [
        (Listed, 1),
        (Permuted, 1),
        (Numbered, 1),
        (InThread, 1),
        (Relative, 1),
        (functools.partial(Listed, read=compiled_read), 1),
        (functools.partial(Permuted, read=compiled_read), 5),
    ],
)
def test_an_edited_file_costs_its_own_row_where_that_is_known(root, opened, kind, cost):
    make = functools.partial(kind, root)
    assert visit(opened(make)) == (list("abcde"), 5)
    for number, expected in ((1, "aXcde"), (0, "XXcde")):
        edit(root / f"{number}.txt", "X")
        assert visit(opened(make)) == (list(expected), cost)
        assert visit(opened(make)) == (list(expected), 0)


class Optional(Relative):
    def __getitem__(self, index):
        path = self.root / self.names[index]
        return path.read_text() if path.exists() else "-"


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_named_file_that_appears_costs_its_own_row(root, opened, is_absolute):
    def make():
        dataset = Optional(root)
        dataset.names = [str(root / name) if is_absolute else name for name in dataset.names]
        return dataset

    (root / "1.txt").unlink()
    assert visit(opened(make)) == (list("a-cde"), 5)
    (root / "1.txt").write_text("X")
    assert visit(opened(make)) == (list("aXcde"), 1)


QUESTIONS = {
    "Path.exists": Path.exists,
    "isfile": os.path.isfile,
    "lexists": os.path.lexists,
    "access": lambda path: os.access(path, os.R_OK),
    "glob": lambda path: bool(glob.glob(str(path))),  # noqa: PTH207
    "folder": lambda path: path.parent.is_dir(),
    "listing": lambda path: path.parent.is_dir() and any(path.parent.iterdir()),
}


class Asking:
    """Its rows depend on paths that it computes, and never opens."""

    def __init__(self, root, ask):
        self.parts, self.ask = root.parts[1:], ask

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.ask(Path("/".join(["", *self.parts, str(index), f"mask{index}"])))


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_computed_path_that_appears_or_goes_costs_its_own_row(root, opened, ask):
    make = functools.partial(Asking, root, ask)
    assert visit(opened(make)) == ([False] * 5, 5)
    (root / "3").mkdir()
    (root / "3/mask3").touch()
    assert visit(opened(make)) == ([False, False, False, True, False], 1)
    shutil.rmtree(root / "3")
    assert visit(opened(make)) == ([False] * 5, 1)
    assert os.stat is stat


SIZES = {
    "imported": lambda path: stat(path).st_size,  # noqa: PTH116
    "renamed": lambda path: link_status(path).st_size,
    "entry": lambda path: sum(entry.stat().st_size for entry in list(os.scandir(path.parent))),
}


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_size_counts_however_it_is_asked_for(root, opened, size, is_nested):
    def make():
        data = Asking(root, size)
        return Subset(fl.cached(data, static=True), range(5)) if is_nested else data

    for number in range(5):
        (root / str(number)).mkdir()
        (root / f"{number}/mask{number}").touch()
    assert visit(opened(make)) == ([0] * 5, 5)
    edit(root / "1/mask1", "abc")
    assert visit(opened(make)) == ([0, 3, 0, 0, 0], 1)
    assert (stat, link_status) == (os.stat, os.lstat)


def test_the_entries_of_a_folder_that_a_dataset_keeps_count_as_their_paths(root, tmp_path):
    class Entries:
        def __init__(self):
            self.entries = sorted(os.scandir(root), key=os.fspath)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return self.entries[index].stat().st_size

    assert visit(fl.cached(Entries(), static=True, folder=tmp_path / "store"))[0] == [1] * 5
    edit(root / "1.txt", "abc")
    assert visit(fl.cached(Entries(), static=True, folder=tmp_path / "store"))[0] == [1, 3, 1, 1, 1]


def test_a_function_whose_calls_cannot_be_seen_is_refused(root):
    with pytest.raises(fl.DataError, match=r"keeps os.stat .* Write os.stat\(path\)"):
        visit(fl.cached(Asking(root, lambda path, ask=os.stat: ask(root).st_size)))


class AskingInThread(Asking):
    def __init__(self, root):
        self.root = root

    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit((self.root / f"mask{index}").exists).result()


def test_a_path_that_a_rows_thread_asks_about_costs_its_own_row(root, opened):
    make = functools.partial(AskingInThread, root)
    assert visit(opened(make)) == ([False] * 5, 5)
    (root / "mask3").touch()
    assert visit(opened(make)) == ([False, False, False, True, False], 1)


def test_a_size_counts_and_the_other_files_of_an_unlisted_folder_do_not(root):
    def size(path):
        shutil.copystat(path, path.parent, follow_symlinks=False)  # It inspects `os.stat`.
        return path.parent.is_dir() and path.resolve().stat().st_size

    for number in range(5):
        (root / str(number)).mkdir()
        (root / f"{number}/mask{number}").touch()
    data = fl.cached(Asking(root, size), static=True)
    assert visit(data) == ([0] * 5, 5)
    (root / "2/other").touch()
    edit(root / "1/mask1", "abc")
    assert visit(data) == ([0, 3, 0, 0, 0], 1)


def test_a_file_that_safetensors_opens_counts(root):
    class Features(Numbered):
        def __getitem__(self, index):
            return safetensors.torch.load_file(self.root / f"{index}.safetensors")["x"].tolist()

    def save(index, *values):
        safetensors.torch.save_file({"x": torch.tensor(values)}, root / f"{index}.safetensors")

    for index in range(5):
        save(index, index)
    visit(data := fl.cached(Features(root), static=True))
    save(1, 8, 9)
    assert visit(data) == ([[0], [8, 9], [2], [3], [4]], 1)


class Configured(Numbered):
    def __getitem__(self, index):
        return os.environ["ROW_SUFFIX"] if index == 1 else ""


def test_an_environment_variable_counts_if_the_code_names_it(opened, monkeypatch):
    make = functools.partial(Configured, None)
    for suffix, other, cost in (("a", "1", 5), ("a", "2", 0), ("b", "2", 5)):
        monkeypatch.setenv("ROW_SUFFIX", suffix)
        monkeypatch.setenv("ANOTHER", other)
        assert visit(opened(make)) == (["", suffix, "", "", ""], cost)


def test_a_cache_knows_the_files_behind_the_hits_of_a_cache_inside(root):
    inner = fl.cached(Numbered(root), static=True)
    outer = fl.cached(Wrapper(inner))
    assert visit(inner) == visit(outer) == (list("abcde"), 5)
    edit(root / "3.txt", "X")
    assert visit(outer, num_workers=1, multiprocessing_context="fork") == (list("abcXe"), 1)


def test_a_relative_path_is_followed_from_the_working_folder(root, tmp_path, monkeypatch):
    (other := tmp_path / "other" / "data").mkdir(parents=True)
    for number, text in enumerate("aXcYe"):
        (other / f"{number}.txt").write_text(text)
    for folder, expected in ((root, "abcde"), (other, "aXcYe")):
        monkeypatch.chdir(folder.parent)
        data = fl.cached(Numbered(Path("data")), static=True, folder=tmp_path / "store")
        assert visit(data)[0] == list(expected)


@functools.cache
def table_in(root):
    return json.loads((root / "table.json").read_text())


class Memoized(Numbered):
    """Only its first row opens the file, and no attribute shows the content."""

    def __getitem__(self, index):
        return table_in(self.root)[index]


class LazyAttribute(Numbered):
    table = None

    def __getitem__(self, index):
        if self.table is None:
            self.table = json.loads((self.root / "table.json").read_text())
        return self.table[index]


class HeldOpen(Numbered):
    def __init__(self, root):
        self.file = (root / "table.json").open()

    def __getitem__(self, index):
        self.file.seek(0)
        return json.load(self.file)[index]


class ReadAtFirst(Numbered):
    def __init__(self, root):
        self.table = json.loads((root / "table.json").read_text())

    def __getitem__(self, index):
        return self.table[index]


def run(kind, root, nested, edited=None):
    dataset = fl.cached(kind(root), static=True, folder=root.parent / "store")
    data = fl.cached(Wrapper(dataset), folder=root.parent / "outer") if nested else dataset
    found = [visit(data), visit(data)]
    if edited:
        edit(root / "table.json", edited)
        visit(data)
    return found


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [Memoized, LazyAttribute, HeldOpen, ReadAtFirst])
def test_a_file_that_is_read_once_counts_for_all_rows(root, kind, nested):
    def program(*edited):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(run, kind, root, nested, *edited).result()

    (root / "table.json").write_text("[0, 1, 2, 3, 4]")
    assert program() == [([0, 1, 2, 3, 4], 5), ([0, 1, 2, 3, 4], 0)]
    # This one still holds the old content after the edit, and must not store it as the new.
    assert program("[0, 9, 2, 3, 4]") == [([0, 1, 2, 3, 4], 0)] * 2
    first, second = program()
    assert (first[0], second) == ([0, 9, 2, 3, 4], ([0, 9, 2, 3, 4], 0))


def test_a_lazy_attribute_costs_no_second_pass(root):
    (root / "table.json").write_text("[0, 1, 2, 3, 4]")
    data = fl.cached(LazyAttribute(root), static=True)
    assert [visit(data)[1] for _ in range(3)] == [5, 0, 0]


class Remembering(Numbered):
    """As albumentations' transforms do, it keeps what it drew last."""

    def __getitem__(self, index):
        self.drawn = torch.rand(()).item()
        return self.drawn


def test_what_a_dataset_notes_about_its_last_row_splits_no_trials():
    data = fl.cached(Remembering(None))
    for _ in range(2):
        loader = fl.Loader(copy.copy(data), 2, seed=0)
        assert len({value for _ in range(3) for batch in loader for value in batch.tolist()}) == 15
        assert data.stats()["misses"] == 15


class Importing(Numbered):
    def __getitem__(self, index):
        import row_helper

        return row_helper.scale(index)


def test_a_helper_that_a_row_imports_counts(root, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for factor in (0, 1):
        source = f"def scale(n):\n    return n + {factor} * (n == 1)\n"
        (root / "row_helper.py").write_text(source)
        importlib.invalidate_caches()
        data = fl.cached(Importing(root), static=True, folder=tmp_path / "store")
        assert visit(data) == ([0, 1 + factor, 2, 3, 4], 5)
        del sys.modules["row_helper"]


SETTINGS = {"size": 8}
SHIFT = 0


class Resized:
    def __init__(self):
        self.offsets = np.zeros((4, 2))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return SETTINGS["size"] + SHIFT + self.offsets.sum()


def test_a_static_cache_sees_changed_globals_and_arrays_under_any_reader(monkeypatch):
    data = fl.cached(Resized(), static=True)
    assert data[0] == 8
    monkeypatch.setitem(SETTINGS, "size", 16)
    assert data[0] == 16
    monkeypatch.setitem(globals(), "SHIFT", 1)
    assert next(iter(DataLoader(data, 4))).tolist() == [17] * 4
    data.offsets[0] = 1
    assert next(iter(DataLoader(data, 4))).tolist() == [19] * 4


def test_a_deep_change_is_seen_by_a_reader_that_repeats_no_row(monkeypatch):
    visit(data := fl.cached(Resized(), static=True))
    data = copy.copy(data)
    assert data[0] == 8
    data.offsets[0] = 1
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    assert data[1] == 10
