"""Rows per second of a shuffled epoch on one thread, beside the peers, which run in turn.

python benchmarks/loader_speed.py [--rounds N] [--skip-slow]
"""

import argparse
import time
from itertools import islice

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, TensorDataset

import feedline as fl

BATCH = 256
SLOW_STEPS = 40


def datasets():
    rng = np.random.default_rng(0)
    rows = 1_000_000
    yield (
        "a: 1M x 64 float32, label",
        {"x": rng.random((rows, 64), np.float32), "y": rng.integers(0, 2, rows)},
    )
    yield "b: 1M x 20 scalar columns", {f"c{i}": rng.random(rows, np.float32) for i in range(20)}
    yield (
        "c: 50k images 3x32x32 uint8",
        {
            "x": rng.integers(0, 256, (50_000, 3, 32, 32), np.uint8),
            "y": rng.integers(0, 10, 50_000),
        },
    )


def by_hand(columns, rows, rng):
    order = rng.permutation(rows)
    for start in range(0, rows, BATCH):
        picked = order[start : start + BATCH]
        yield {name: torch.from_numpy(np.take(c, picked, axis=0)) for name, c in columns.items()}


def by_tensordict(data):
    for picked in torch.randperm(len(data)).split(BATCH):
        yield data[picked]


def peers(columns, slow):
    """Each peer's name, its number of rows, and a function that starts its pass over them."""
    table = fl.Table(columns, copy=False)
    rows, rng = len(table), np.random.default_rng(0)
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    loader = fl.Loader(table, BATCH, shuffle=True, seed=0)
    yield "feedline", rows, lambda: loader
    yield "by hand", rows, lambda: by_hand(columns, rows, rng)
    if slow:
        data = TensorDict(tensors, batch_size=[rows])
        yield "tensordict", rows, lambda: by_tensordict(data)
        # A whole epoch would take a minute, so this one is timed after its shuffle.
        plain = iter(DataLoader(TensorDataset(*tensors.values()), BATCH, shuffle=True))
        next(plain)
        yield "DataLoader", SLOW_STEPS * BATCH, lambda: islice(plain, SLOW_STEPS)


def seconds(start):
    began = time.perf_counter()
    for _ in start():
        pass
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skip-slow", action="store_true", help="only feedline and the hand loop")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for title, columns in datasets():
        entries = list(peers(columns, not arguments.skip_slow))
        rates = {name: [] for name, _, _ in entries}
        for turn in range(arguments.rounds):
            for name, rows, start in entries if turn < 3 else entries[:2]:
                rates[name].append(rows / seconds(start) / 1e6)
        print(title)
        for name, found in rates.items():
            rate = np.median(found)
            ratio = np.median(rates["feedline"]) / rate
            print(f"  {name:<11}{rate:7.3f} M rows/s   feedline is {ratio:.2f} times that")


if __name__ == "__main__":
    main()
