"""The accuracy of a model with BatchNorm that trains on Parquet files which are sorted by class.

    python benchmarks/sorted_shards.py [--row-groups 200 2000] [--seeds 3]

The ranks are loaders in one process. As under DDP, each normalises its own share of a batch, their
gradients are averaged, and the model keeps the running statistics of rank 0.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import feedline as fl

CLASSES, ROWS, FEATURES, NOISE = 50, 20_000, 32, 1.2
FILES, BATCH, EPOCHS = 10, 256, 3
SHUFFLES = {
    "the default": {},
    "lanes=16, window=4": {"lanes": 16, "window": 4},  # The default for row groups of 4 MB or more.
    "window=8": {"window": 8},
}


def points(labels, generator):
    """Each class is a cloud around a centre of its own."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))
    return generator.normal(centres[labels], NOISE).astype(np.float32)


def write_shards(folder, x, y, row_groups):
    folder.mkdir()
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), "y": y})
    for number in range(FILES):
        part = table.slice(number * ROWS // FILES, ROWS // FILES)
        pq.write_table(part, folder / f"{number}.parquet", row_group_size=ROWS // row_groups)
    return folder


def accuracy(data, ranks, seed, held_out):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(64)
    model = nn.Sequential(nn.Linear(FEATURES, 64), norm, nn.ReLU(), nn.Linear(64, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    options = {"global_batch_size": BATCH, "shuffle": True, "seed": seed, "drop_last": True}
    loaders = [fl.Loader(data, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for _ in range(EPOCHS):
        for shares in zip(*loaders, strict=True):
            optimizer.zero_grad()
            for rank, batch in enumerate(shares):
                norm.momentum = 0.1 if rank == 0 else 0.0
                (nn.functional.cross_entropy(model(batch["x"]), batch["y"]) / ranks).backward()
            optimizer.step()
    x, y = map(torch.from_numpy, held_out)
    return (model.eval()(x).argmax(1) == y).float().mean().item()


def main(root, options):
    generator = np.random.default_rng(1)
    y, labels = np.arange(ROWS) * CLASSES // ROWS, generator.integers(CLASSES, size=5000)
    x, held_out = points(y, generator), (points(labels, generator), labels)
    cases = {"a full shuffle": fl.Table({"x": x, "y": y})}
    for count in options.row_groups:
        folder = write_shards(root / str(count), x, y, count)
        cases |= {f"{count} row groups, {n}": fl.Shards(folder, **s) for n, s in SHUFFLES.items()}
    print(f"{'Mean accuracy':38}{'1 rank':>8}{'4 ranks':>9}   order")
    for name, data in cases.items():
        seeds = range(options.seeds)
        one, four = (np.mean([accuracy(data, n, seed, held_out) for seed in seeds]) for n in (1, 4))
        order = fl.Loader(data, shuffle=True, seed=0).state_dict()["order"]
        print(f"{name:38}{one:8.3f}{four:9.3f}   {order}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--row-groups", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["FEEDLINE_CACHE"] = f"{temporary}/cache"
        main(Path(temporary), parser.parse_args())
