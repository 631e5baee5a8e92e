"""The cache of row groups: its limit, and that no state of it changes a batch."""

import os
import shutil
from collections import Counter
from itertools import islice

import fsspec
import pyarrow.parquet as pq
import pytest
from corpus_fixtures import as_table, folder_size, global_batches, plain, write_shards
from fsspec.implementations.local import LocalFileSystem

import feedline as fl

ROWS, GROUPS, LONGEST = 2400, 120, 400


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("web"), [2000, 400], ROWS // GROUPS, LONGEST)


@pytest.fixture
def fetched(folder, settle):
    """How often each row group has been read through a URL that begins with `noted://`."""
    reads = []

    class NotedFiles(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("noted://"))

        def cat_file(self, path, start=None, end=None):
            reads.append((path, end))
            return super().cat_file(path, start, end)

    fsspec.register_implementation("noted", NotedFiles, clobber=True)
    ends = []
    for path in sorted(folder.glob("*.parquet")):
        footer = pq.read_metadata(path)
        lasts = (footer.row_group(group).column(1) for group in range(footer.num_row_groups))
        ends += [(str(path), c.dictionary_page_offset + c.total_compressed_size) for c in lasts]
    groups = {end: group for group, end in enumerate(ends)}
    return lambda: settle() or Counter(groups[read] for read in reads if read in groups)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_five_times_the_limit_is_read_within_it(folder, new_machine, fetched, shuffle, packed):
    cache, limit = new_machine(), as_table(ROWS, LONGEST).nbytes // 5
    data = fl.Shards(f"noted://{folder}", cache_limit=limit, window=4)
    data = fl.Pack(data, "tokens", 200) if packed else data
    sizes, rows = [], []
    for _ in (loader := fl.Loader(data, 20, shuffle=shuffle, seed=0)):
        sizes.append(folder_size(cache))
        rows += loader.current.rows.tolist()
    assert limit / 2 < max(sizes) <= limit
    assert sorted(rows) == list(range(len(data)))
    assert GROUPS <= fetched().total() <= 1.1 * GROUPS


@pytest.mark.slow
def test_a_mix_stays_within_the_limit_and_resumes_at_its_sources_windows(
    folder, new_machine, fetched
):
    def mixed():
        web = fl.Pack(fl.Shards(f"noted://{folder}", cache_limit=limit, window=4), "tokens", 200)
        return fl.Mix(
            {"web": web, "code": fl.Pack(as_table(90), "tokens", 200)}, {"web": 7, "code": 3}
        )

    cache, limit = new_machine(), as_table(ROWS, LONGEST).nbytes // 5
    options = {"column": "tokens_positions", "global_batch_size": 20, "repeat": True}
    _, state = global_batches(mixed(), 4, 250, **options)  # An epoch and a half of "web".
    assert folder_size(cache) <= limit
    assert fetched().total() <= 1.1 * 1.5 * GROUPS
    before, _ = fetched().total(), new_machine()
    global_batches(mixed(), 3, 1, state, **options)
    # The batch lies in two windows, and each of their groups reaches into a neighbour.
    assert 0 < fetched().total() - before <= 2 * 4 * 2


def test_what_fits_is_fetched_once_for_all_epochs_and_readers(folder, new_machine, fetched):
    for seed in range(2):
        global_batches(fl.Shards(f"noted://{folder}"), 2, global_batch_size=100, seed=seed)
    assert fetched() == dict.fromkeys(range(GROUPS), 1)


@pytest.mark.slow
def test_readers_far_apart_in_a_cache_for_one_get_their_batches(folder, new_machine):
    data = fl.Shards(folder, cache_limit=160_000, window=4)
    loaders = [fl.Loader(data, 200, shuffle=True, seed=seed) for seed in range(3)]
    together = [[batch["id"].tolist() for batch in step] for step in zip(*loaders, strict=True)]
    for seed, seen in enumerate(zip(*together, strict=True)):
        assert list(seen) == global_batches(data, 1, global_batch_size=200, seed=seed)[0]


def flip_a_byte(cache):
    for path in [*cache.rglob("blocks/*"), *cache.rglob("*.index")]:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def cut_short(cache):
    for path in cache.rglob("*"):
        if path.is_file():
            os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("harm", [flip_a_byte, cut_short])
def test_a_damaged_cache_changes_no_batch(folder, new_machine, harm):
    cache = new_machine()
    expected = list(map(plain, fl.Loader(fl.Shards(folder), 400)))
    harm(cache)
    assert list(map(plain, fl.Loader(fl.Shards(folder), 400))) == expected


def test_the_cache_may_be_deleted_during_a_pass(folder, new_machine):
    cache, data = new_machine(), fl.Shards(folder, window=8)
    stream = iter(fl.Loader(data, 100, shuffle=True, seed=1))
    seen = list(islice(stream, 3))
    shutil.rmtree(cache, ignore_errors=True)
    seen = [batch["id"].tolist() for batch in (*seen, *stream)]
    assert len(list(cache.rglob("blocks/*"))) > GROUPS / 2
    assert seen == global_batches(data, 1, global_batch_size=100)[0]


def test_on_a_full_disk_row_groups_are_held_in_memory(folder, new_machine, monkeypatch, fetched):
    cache, full = new_machine(), shutil.disk_usage(folder)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    rows = [row for batch in global_batches(fl.Shards(f"noted://{folder}"), 1)[0] for row in batch]
    assert sorted(rows) == list(range(ROWS))
    assert (list(cache.rglob("blocks/*")), fetched().total()) == ([], GROUPS)


def test_a_cache_folder_that_cannot_be_made_is_named(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder / "000.parquet"))
    with pytest.raises(
        fl.FeedlineError, match=r"cannot be used: Not a directory. Set FEEDLINE_CACHE"
    ):
        fl.Shards(folder)


def test_the_command_lists_and_clears_the_row_groups(folder, command, new_machine):
    cache, data = new_machine(), fl.Shards(folder)
    expected = global_batches(data, 1, global_batch_size=400)
    assert "holds 120 row groups, 2.1 MB" in " ".join(command("cache").stdout.split())
    assert "Removed 120 row groups of shards" in command("cache", "clear").stdout
    assert folder_size(cache) < 100
    assert global_batches(data, 1, global_batch_size=400) == expected
