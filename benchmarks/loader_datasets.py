"""An ordinary Python dataset beside torch's DataLoader, and the memory of workers that read text.

python benchmarks/loader_datasets.py [speed | memory]
"""

import sys
import time

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import feedline as fl


class Samples(Dataset):
    """Rows that cost next to nothing, so that a loader's own cost shows."""

    def __init__(self, rows):
        self.x = torch.rand(rows, 64)
        self.y = [row % 10 for row in range(rows)]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] * 2, self.y[row]


def speed():
    for workers, batch, rows in [
        (0, 32, 30_000),
        (0, 256, 30_000),
        (2, 32, 15_000),
        (2, 256, 50_000),
    ]:
        data = Samples(rows)
        loaders = [kind(data, batch, True, num_workers=workers) for kind in (fl.Loader, DataLoader)]
        rates = [[], []]
        for _ in range(7):
            for found, loader in zip(rates, loaders, strict=True):
                began = time.perf_counter()
                for _ in loader:
                    pass
                found.append(rows / (time.perf_counter() - began))
        own, peer = np.median(rates, axis=1)
        print(
            f"{workers} workers, batch {batch:>3}: feedline {own:9,.0f} rows/s, "
            f"DataLoader {peer:9,.0f}, ratio {own / peer:.2f}"
        )


def private_mebibytes():
    return sum(child.memory_full_info().uss for child in psutil.Process().children()) / 2**20


def memory():
    strings = [f"row {row} of a million, with some more words" for row in range(1_000_000)]
    print("Private MiB of two workers: at the first batch, then after each epoch")
    for name, kind, data in [
        ("feedline, Table", fl.Loader, fl.Table({"text": strings})),
        ("DataLoader, list", DataLoader, strings),
    ]:
        loader, found = kind(data, 1024, True, num_workers=2, persistent_workers=True), []
        for _ in range(3):
            for _ in loader:
                found = found or [private_mebibytes()]
            found.append(private_mebibytes())
        print(f"  {name:<17}", *(f"{size:6.1f}" for size in found))
        del loader


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["speed", "memory"]:
        {"speed": speed, "memory": memory}[part]()
