"""The cache of blocks: its limit, and that no state of it changes a batch."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_fixtures import as_table, folder_size, global_batches, plain, write_shards
from fsspec.implementations.local import LocalFileSystem

import feedline as fl
from feedline.data.corpus.shards import decoders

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


@pytest.mark.slow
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
    data = fl.Shards(folder, cache_limit=150_000, window=4)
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


@pytest.mark.slow
@pytest.mark.parametrize("harm", [flip_a_byte, cut_short])
def test_a_damaged_cache_changes_no_batch(folder, new_machine, harm):
    cache = new_machine()
    expected = list(map(plain, fl.Loader(fl.Shards(folder), 400)))
    harm(cache)
    assert list(map(plain, fl.Loader(fl.Shards(folder), 400))) == expected


def test_the_cache_may_be_deleted_during_a_pass(folder, new_machine):
    cache, data = new_machine(), fl.Shards(folder)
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


def test_the_command_lists_and_clears_the_blocks(folder, command, new_machine):
    cache, data = new_machine(), fl.Shards(folder)
    expected = global_batches(data, 1, global_batch_size=400)
    assert "holds 120 blocks, 2.1 MB" in " ".join(command("cache").stdout.split())
    assert "Removed 120 blocks of shards" in command("cache", "clear").stdout
    assert folder_size(cache) < 100
    assert global_batches(data, 1, global_batch_size=400) == expected


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def truncate(path):
    os.truncate(path, 100)


def truncate_and_replace(path):
    """Another process finds the damage first, and stores the block again."""
    content = path.read_bytes()
    truncate(path)
    path.unlink()
    path.write_bytes(content)


def unchanged(row):
    return row


@pytest.mark.parametrize("harm", [overwrite, truncate, truncate_and_replace])
@pytest.mark.parametrize("has_step", [False, True])
def test_damage_to_mapped_blocks_changes_no_batch(tmp_path, new_machine, harm, has_step):
    pq.write_table(pa.table({"id": np.arange(8000)}), tmp_path / "a.parquet", row_group_size=2000)
    cache, data = new_machine(), fl.Shards(tmp_path / "a.parquet")
    data = data.map(unchanged, batched=True) if has_step else data
    expected, seen = global_batches(data, 1, global_batch_size=100)[0], []
    for batch in fl.Loader(data, 100, shuffle=True, seed=1):
        seen.append(batch["id"].tolist())
        for path in cache.rglob("blocks/[!.]*") if len(seen) == 1 else ():
            harm(path)
    assert seen == expected


@pytest.mark.slow
def test_corpora_share_the_default_limit(folder, new_machine, monkeypatch, settle):
    cache, disk, usage = new_machine(), 2_000_000, shutil.disk_usage(folder)

    def used():
        return folder_size(cache / "shards" / "shared" / "blocks")

    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=disk - used()))
    for location in (folder, folder / "000.parquet", folder / "001.parquet"):
        list(fl.Loader(fl.Shards(location), 400))
        settle()
        assert disk / 8 < used() <= disk / 4
    assert len(list(cache.glob("shards/*/blocks"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 200_000])
def test_a_default_window_beyond_the_limit_gives_the_same_batches_from_one_fetch(
    folder, new_machine, fetched, limit
):
    expected, _ = global_batches(fl.Shards(folder), 1, global_batch_size=100)
    cache, data = new_machine(), fl.Shards(f"noted://{folder}", cache_limit=limit)
    assert global_batches(data, 1, global_batch_size=100)[0] == expected
    assert fetched().total() <= 1.25 * GROUPS
    assert sum(path.stat().st_size for path in cache.rglob("blocks/*")) <= limit


@pytest.mark.slow
@pytest.mark.parametrize("is_full", [False, True])
def test_a_processed_corpus_stays_within_its_limit_and_needs_no_disk(
    folder, new_machine, monkeypatch, fetched, is_full
):
    # Batches are gathered many at a time, which must span few blocks, as it does with real sizes.
    monkeypatch.setattr("feedline.data.loader.sources.corpus._GROUP_BYTES", 50_000)

    def processed(**options):
        return fl.Shards(f"noted://{folder}", lanes=2, window=2, **options).map(
            unchanged, batched=True
        )

    expected, _ = global_batches(processed(), 1, global_batch_size=40)
    cache, limit, before, seen = new_machine(), 500_000, fetched().total(), []
    if is_full:
        full = shutil.disk_usage(folder)._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    for batch in fl.Loader(processed(cache_limit=limit), 40, shuffle=True, seed=1):
        seen.append(batch["id"].tolist())
        assert folder_size(cache) <= limit
    assert seen == expected
    assert fetched().total() - before <= 1.5 * GROUPS
    assert bool(list(cache.rglob("blocks/*"))) != is_full


MANY_SOURCES = """
import os, resource, sys, threading
import psutil, torch
import feedline as fl

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
folder, keep = sys.argv[1], lambda row: True
sources = {f"p{n}": fl.Shards(f"{folder}/{n}.parquet") for n in range(100)}
sources |= {f"j{n}": fl.Shards(f"{folder}/{n}.jsonl.gz").filter(keep) for n in range(100)}
mix = fl.Mix({name: fl.Pack(s, "t", 8) for name, s in sources.items()}, dict.fromkeys(sources, 1))
loader = fl.Loader(mix, global_batch_size=400, shuffle=True, repeat=True, seed=0)
me = psutil.Process()
for _, batch in zip(range(4), loader):
    assert set(batch["t"][:, 0].tolist()) == set(range(100))
    torch.save(loader.state_dict(), f"{folder}/checkpoint")
    print(me.num_fds(), threading.active_count(), len(me.children()))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded", "new_machine")
def test_a_mix_of_200_sources_takes_few_files_threads_and_processes(tmp_path):
    for n in range(100):
        pq.write_table(pa.table({"t": [[n] * 8] * 12}), tmp_path / f"{n}.parquet", row_group_size=4)
        lines = f"{json.dumps({'t': [n] * 8})}\n" * 12
        (tmp_path / f"{n}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    command = [sys.executable, "-c", MANY_SOURCES, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    counts = np.array([line.split() for line in done.stdout.splitlines()], int)
    cores = min(os.cpu_count(), 32)
    assert len(counts) == 4
    assert (counts <= [40 + 4 * cores, 16 + cores, 2 * cores]).all(), counts


def test_files_that_outnumber_the_decoders_are_inflated_only_a_few_times(
    tmp_path, new_machine, monkeypatch, small_blocks
):
    monkeypatch.setattr(decoders, "MOST", 2)
    for file in range(4):
        lines = "".join(f'{{"id": {n}, "t": "{"a" * 500}"}}\n' for n in range(file, 1000, 4))
        (tmp_path / f"{file}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    made, kind = [], decoders.Decoder
    monkeypatch.setattr(decoders, "Decoder", lambda key: made.append(kind(key)) or made[-1])
    cache = fl.Shards(tmp_path / "*.gz")._source.pipeline().units.cache
    rows = [row for n in range(4 * 80) if (t := cache.get(n)) for row in t["id"].to_pylist()]
    assert sorted(rows) == list(range(1000))
    blocks = 4 * max(decoder.position for decoder in made)
    assert sum(decoder.position for decoder in made) <= 3.5 * blocks < 1000


def test_what_an_earlier_release_cached_is_deleted_once_it_has_ended(folder, new_machine):
    cache = new_machine()
    for name in ("ended", "running"):
        (cache / "shards" / name / "groups").mkdir(parents=True)
        for file in ("claims", "groups/0123-7", "0123-shards.index"):
            (cache / "shards" / name / file).write_bytes(bytes(100))
    holder = (
        "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'r+'), 2, 1, 999); print(); input()"
    )
    command = [sys.executable, "-uSc", holder, cache / "shards" / "running" / "claims"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        fl.Shards(folder)
        running.communicate(b"\n")
    assert [folder_size(cache / "shards" / name) for name in ("ended", "running")] == [0, 300]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, "9MB"])
def test_only_its_owner_can_read_the_cache(folder, new_machine, limit):
    cache = new_machine()
    (cache / "shards").mkdir(0o755)  # As an earlier release made it.
    data = fl.Shards(folder / "001.parquet", cache_limit=limit).filter(unchanged)
    list(fl.Loader(data, 100))
    entries = list((cache / "shards").iterdir())
    assert len(entries) == 3
    assert [path for path in entries if path.stat().st_mode & 0o077] == []
    [own] = cache.glob("shards/*/blocks")
    shutil.rmtree(own.parent)
    own.mkdir(parents=True)  # As a write does that is under way when the cache is deleted.
    list(fl.Loader(data, 100))
    assert own.parent.stat().st_mode & 0o077 == 0
