"""A rank's private memory and its time to the first batch, for a corpus of very many files.

    python benchmarks/catalog.py [--files 1000 10000]

The files are hard links to a Parquet file with 100 row groups. One process lists them, as the first
of a machine does. Each rank is then a new process that finds that list in the cache, and is rank 0
of 16. It first reads a corpus of one file, so that the imports are not counted. Listing 100,000
files takes several minutes.
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from isolation import alone

import feedline as fl

GROUPS, GROUP_ROWS, TOKENS, BATCH = 100, 8, 64, 256
MOST_LINKS = 50_000
"""File systems limit the links to one file."""
KINDS = {
    "Shards": lambda shards: shards,
    "Pack": lambda shards: fl.Pack(shards, "tokens", TOKENS, separator=0),
    "split": lambda shards: shards.split([0.9, 0.1])[0],
    "filter": lambda shards: shards.filter(lambda row: row["tokens"][0] % 2),
}


def write_corpus(folder, files):
    folder.mkdir()
    tokens = np.random.default_rng(0).integers(50_000, size=(GROUPS * GROUP_ROWS, TOKENS))
    for number in range(files):
        path = folder / f"{number:06}.parquet"
        if number % MOST_LINKS == 0:
            table = pa.table({"tokens": list(tokens.astype(np.int32))})
            pq.write_table(table, original := path, row_group_size=GROUP_ROWS)
        else:
            path.hardlink_to(original)
    return folder


def private_bytes():
    """Mapped files are left out, since a machine's processes share them."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@contextmanager
def sampled_memory():
    samples, done = [private_bytes()], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(private_bytes())

    (thread := threading.Thread(target=sample, daemon=True)).start()
    yield samples
    done.set()
    thread.join()
    samples.append(private_bytes())


def listing(folder):
    """Return the seconds to list the files, and the peak of the memory."""
    fl.Shards(folder / "000000.parquet")
    with sampled_memory() as samples:
        began = time.perf_counter()
        fl.Shards(folder)
    return time.perf_counter() - began, (max(samples) - samples[0]) / 1e6


def rank(kind, folder):
    """Return the seconds to open and to the first batch, and the memory then and at its peak."""
    options = {"global_batch_size": BATCH, "shuffle": True, "seed": 0, "rank": 0, "world_size": 16}
    next(iter(fl.Loader(KINDS[kind](fl.Shards(folder / "000000.parquet")), **options)))
    with sampled_memory() as samples:
        began = time.perf_counter()
        shards = fl.Shards(folder)
        opened = time.perf_counter()
        next(_batches := iter(fl.Loader(KINDS[kind](shards), **options)))
        seconds = opened - began, time.perf_counter() - opened
    return *seconds, (samples[-1] - samples[0]) / 1e6, (max(samples) - samples[0]) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    for count in arguments.files:
        with tempfile.TemporaryDirectory() as temporary:
            corpus, cache = write_corpus(Path(temporary, "corpus"), count), Path(temporary, "cache")
            seconds, peak = alone(listing, corpus, cache=cache)
            print(f"{count:,} files with {count * GROUPS:,} row groups")
            print(f"Listed in {seconds:.1f} s, with a peak of {peak:.0f} MB")
            print(f"{'':10}{'opening':>10}{'first batch':>13}{'memory':>11}{'peak':>11}")
            for name in arguments.only:
                opening, first, held, peak = alone(rank, name, corpus, cache=cache)
                cells = f"{opening:8.2f} s{first:11.2f} s{held:8.0f} MB{peak:8.0f} MB"
                print(f"  {name:8}{cells}", flush=True)
