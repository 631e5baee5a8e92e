"""Datasets for the tests of `fl.cached`, in a module that other processes can import."""

import os
import random
from pathlib import Path

import numpy as np
import torch

import feedline as fl


class Plain:
    """It notes each row that it computes in the file `log`, with the id of the process."""

    def __init__(self, log=None, rows=40, width=3):
        self.log, self.rows, self.width = log, rows, width

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{os.getpid()} {index}\n")
        return {"x": torch.arange(self.width) + float(index), "index": int(index)}


class Noisy:
    """It draws from all three generators, before and after it reads the dataset inside."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        first = random.random()
        row = self.inner[index]
        noise = first + np.random.normal() + random.random() + torch.rand(len(row["x"]))
        return row | {"x": row["x"] + noise}


def computed(log):
    """The process and the index of each row in a log."""
    return [tuple(map(int, line.split())) for line in Path(log).read_text().splitlines()]


def rows_of(dataset, batch_size=8, epochs=2, **options):
    """The rows that a shuffling loader delivers, as plain values."""
    loader = fl.Loader(
        dataset, batch_size, **{"shuffle": True, "seed": 0, "device": "cpu"} | options
    )
    return [row for _ in range(epochs) for batch in loader for row in batch["x"].tolist()]


def bare_rows(rows=40, **options):
    return rows_of(Noisy(Plain(rows=rows)), seed_rows=True, **options)
