"""Rows per second of a shuffled epoch that arrives on a GPU, beside DataLoader.

python benchmarks/loader_gpu.py [--rounds N] [--rows N] [--device cuda]

Each loader runs alone, and then feeds a small model's training step. A pass includes its shuffle,
but not the start of DataLoader's workers or the upload of a resident table.
"""

import argparse
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import feedline as fl

BATCH = 256
WORKERS = 4


def workloads(rows):
    mlp = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    yield f"{rows} x 64 float32, MLP", torch.randn(rows, 64), mlp
    cnn = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(7200, 10))
    images = torch.randint(256, (rows // 4, 3, 32, 32), dtype=torch.uint8)
    yield f"{len(images)} images 3x32x32 uint8, CNN", images, cnn


def loaders(x, device):
    y = torch.randint(10, (len(x),))
    dataset, table = TensorDataset(x, y), fl.Table({"x": x, "y": y})
    pinned = {"shuffle": True, "pin_memory": device.type == "cuda"}
    return {
        "DataLoader": DataLoader(dataset, BATCH, **pinned),
        f"DataLoader, {WORKERS} workers": DataLoader(
            dataset, BATCH, num_workers=WORKERS, persistent_workers=True, **pinned
        ),
        "feedline": fl.Loader(dataset, BATCH, shuffle=True, seed=0, device=device),
        "feedline, resident": fl.Loader(
            table, BATCH, shuffle=True, seed=0, device=device, resident=True
        ),
    }


def seconds(loader, device, model=None):
    optimizer = model and torch.optim.SGD(model.parameters(), 1e-6)
    began = time.perf_counter()
    for batch in loader:
        parts = batch.values() if isinstance(batch, dict) else batch
        x, y = (part.to(device, non_blocking=True) for part in parts)
        if model:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.float()), y).backward()
            optimizer.step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(1)
    for title, x, model in workloads(arguments.rows):
        print(f"{title:<40}{'alone':>10}{'training':>10}   thousand rows/s")
        for name, loader in loaders(x, device).items():
            seconds(loader, device, model.to(device))
            alone, training = (
                statistics.median(seconds(loader, device, fed) for _ in range(arguments.rounds))
                for fed in (None, model)
            )
            print(f"  {name:<38}{len(x) / alone / 1e3:10.0f}{len(x) / training / 1e3:10.0f}")


if __name__ == "__main__":
    main()
