"""How many times all machines together fetch a corpus in a shuffled pass, by simulation.

    python benchmarks/fetches.py [--blocks-per-lane 20] [--batch-size 1024]

The steps come from a real loader's order, and no batch is read. A machine fetches each block that
it has a row of, and, since it reads ahead, each block of its own lanes. The blocks are small, but
the windows are those that blocks of 1 MiB get by default.
"""

import argparse
import os
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from feedline.data.corpus.read_plan import overlap
from feedline.data.order.mixing import CorpusSize, Mixing
from feedline.data.order.steps import Position, RankShare

MACHINES = {16: (3, 4, 16, 128), 128: (128,)}
"""For each number of lanes."""
BLOCK_ROWS = 256
WEIGHTS = {"web": 5, "code": 3, "books": 2}


def write_corpus(path, blocks):
    """Each block has its own share of rows to `keep`, from a half to all."""
    generator = np.random.default_rng(0)
    shares = generator.uniform(0.5, 1, blocks).repeat(BLOCK_ROWS)
    keep = generator.random(len(shares)) < shares
    pq.write_table(pa.table({"keep": keep}), path, row_group_size=BLOCK_ROWS)
    return {True: len(keep), False: int(keep.sum())}


def opened(path, blocks, lanes, is_counted, sources):
    size = CorpusSize(blocks, blocks << 20, blocks << 20)
    window = Mixing.choose(size, lanes, None, is_gradual=False, sources=sources).window
    shards = fl.Shards(path, lanes=lanes, window=window)
    return shards if is_counted else shards.filter(lambda rows: rows["keep"], batched=True)


def walk(loader, count=None):
    """Return each row's lane and block over `count` global batches or a pass, and their sizes."""
    layout = loader._layout()
    steps = list(islice(layout.steps(Position()), count))
    sources, rows = layout.order.split(np.concatenate([step.rows for step in steps]))
    blocks = rows // BLOCK_ROWS
    for source, plan in layout.order.uncounted_plans().items():
        own = np.flatnonzero(sources == source)
        pieces = plan.pieces(np.concatenate([step.epochs for step in steps])[own], rows[own])
        blocks[own[pieces.rows]] = pieces.blocks
    lanes = np.concatenate([step.lanes for step in steps])
    return lanes, blocks * len(WEIGHTS) + sources, [len(step.rows) for step in steps]


def times_fetched(machines, count, lanes, blocks, sizes):
    """Return all machines' fetches, as a multiple of the blocks that one machine would fetch."""
    shares = [RankShare(machine, machines) for machine in range(machines)]
    rows = {size: np.arange(machines).repeat([s.count(size) for s in shares]) for size in {*sizes}}
    readers, fetches = np.concatenate([rows[size] for size in sizes]), 0
    for machine in range(machines):
        own = overlap(machine, machines, count)
        is_fetched = (readers == machine) | ((lanes >= own.start) & (lanes < own.stop))
        fetches += len(np.unique(blocks[is_fetched]))
    return fetches / len(np.unique(blocks))


def simulate(folder, lanes, options):
    path, blocks = folder / f"{lanes}.parquet", lanes * options.blocks_per_lane
    rows, size = write_corpus(path, blocks), options.batch_size
    print(f"{f'{lanes} lanes, machines:':28}" + "".join(f"{n:7}" for n in MACHINES[lanes]))
    for is_counted in (True, False):
        one = opened(path, blocks, lanes, is_counted, 1)
        mix = fl.Mix(dict.fromkeys(WEIGHTS, opened(path, blocks, lanes, is_counted, 3)), WEIGHTS)
        # A Mix runs for one pass over its heaviest source.
        steps = rows[is_counted] * sum(WEIGHTS.values()) // max(WEIGHTS.values()) // size
        for name, data, count in ("one source", one, None), ("a Mix", mix, steps):
            walked = walk(fl.Loader(data, size, shuffle=True, seed=0, repeat=data is mix), count)
            cells = "".join(f"{times_fetched(n, lanes, *walked):7.2f}" for n in MACHINES[lanes])
            name += ", counts known" if is_counted else ", counts unknown"
            print(f"  {name:26}{cells}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--blocks-per-lane", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=1024, help="rows over all machines")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["FEEDLINE_CACHE"] = f"{temporary}/cache"
        for number in MACHINES:
            simulate(Path(temporary), number, arguments)
