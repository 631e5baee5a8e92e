"""Datasets and trials that use files in the ways that scripts do."""

import multiprocessing
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import torch

import feedline as fl


def write_data(root, rows=4):
    for row in range(rows):
        path = Path(root, ("cat", "dog")[row % 2], f"{row}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(row % 10))
    return Path(root)


class Named:
    """Lists its files. It reads them with compiled code, which no hook sees."""

    def __init__(self, root):
        self.samples = [(str(path), path.parent.name) for path in sorted(Path(root).glob("*/*"))]

    def __len__(self):
        return 4

    def path(self, index):
        return self.samples[index][0]

    def __getitem__(self, index):
        return float(pl.scan_csv(self.path(index), has_header=False).collect().item())


class Framed(Named):
    def __init__(self, root):
        names = [str(path.relative_to(root)) for path in sorted(Path(root).glob("*/*"))]
        self.root, self.frame = Path(root), pd.DataFrame({"file": names})

    def path(self, index):
        return self.root / self.frame["file"][index]


class Arrayed(Named):
    def __init__(self, root):
        self.paths = np.array(sorted(map(str, Path(root).glob("*/*"))))

    def path(self, index):
        return str(self.paths[index])


class Computed:
    """Names only its folder."""

    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(Path(self.root, ("cat", "dog")[index % 2], f"{index}.txt").read_text())


class Listed(Computed):
    def __getitem__(self, index):
        return float(sorted(Path(self.root).glob("*/*.txt"))[index].read_text())


def total(trial, data):
    return sum(data[index] for index in range(len(data)))


def in_children(trial, forked, spawned):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        texts = pool.map(Path.read_text, sorted(spawned.root.glob("*/*")))
    return sum(map(float, texts)) + float(sum(fl.Loader(forked, 4, num_workers=1)).sum())


def on_the_last_rank(trial, data):
    rows = [data[index] for index in range(len(data)) if os.environ["RANK"] == "1"]
    return sum(map(sum, fl.all_gather(rows)))


def with_outputs(trial, data, settings):
    """Writes all kinds of files, and reads them back."""
    with Path(settings["log"]).open("a") as log:
        log.write(f"{len(Path(settings['log']).read_text())}\n")
    if not (cache := Path(data.root, "cat", "cache.npy")).exists():
        np.save(cache, np.ones(2))
    if Path("last.pt").exists():
        torch.load("last.pt")
    torch.save({"trial": [0] * trial.number}, "last.pt")
    pl.DataFrame({"trial": [trial.number]}).write_csv("native.csv")
    Path("native.csv").read_text()
    Path("logs").mkdir(exist_ok=True)
    Path("logs", f"version_{len(list(Path('logs').iterdir()))}").mkdir()
    with closing(sqlite3.connect("tracker.db")) as tracker, tracker:
        tracker.execute(f"create table trial_{trial.number} (loss)")
    return np.load(cache).sum() + total(trial, data) + 0 * len(list(Path().iterdir()))
