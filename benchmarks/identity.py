"""What it costs a sweep to identify a large dataset, and to check its files on a resume.

    python benchmarks/identity.py files [--rows 1000000]
    python benchmarks/identity.py records [--rows 100000]

files    A dataset of paths and labels, whose files exist. The seconds are those that it adds to a
         sweep of one empty trial, beside the same sweep of a dataset with ten rows.
records  `identify` alone, on lists of small objects.
"""

import argparse
import dataclasses
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import feedline as fl
from feedline.common.identity import identify


class Images:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


@dataclasses.dataclass
class Record:
    path: str
    label: int


RECORDS = {
    "tuples": lambda row: (f"images/{row}.jpg", row % 1000),
    "dicts": lambda row: {"path": f"images/{row}.jpg", "label": row % 1000, "box": [0.5] * 4},
    "dataclasses": lambda row: Record(f"images/{row}.jpg", row % 1000),
    "Paths": lambda row: Path(f"images/{row}.jpg"),
    "arrays": lambda row: np.full(8, row, np.float32),
    "tensors": lambda row: torch.full((8,), row),
}


def seconds(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def sweep(samples, out, trials):
    data = Images(samples)
    options = {"metric": "rows", "mode": "max", "jobs": 1, "quiet": True}
    fl.sweep(lambda trial: len(data), {}, out=out, trials=trials, **options)


def stat_all(samples):
    for path, _ in samples:
        os.stat(path)  # noqa: PTH116


def files(rows=1_000_000):
    with tempfile.TemporaryDirectory() as folder:
        samples = [(f"{folder}/{row % 1000}/{row}.jpg", row % 1000) for row in range(rows)]
        for label in range(1000):
            Path(folder, str(label)).mkdir()
        for path, _ in samples:
            Path(path).touch()
        print(f"One stat call for each file: {seconds(stat_all, samples):.1f} s")
        sweep(samples[:10], f"{folder}/warm", 1)
        for name, trials in (("A new sweep", 1), ("A resume", 2)):
            small = seconds(sweep, samples[:10], f"{folder}/small", trials)
            print(f"{name}: {seconds(sweep, samples, f'{folder}/run', trials) - small:.1f} s")
        stored = [Path(folder, "run", name) for name in ("run.json", "files.jsonl.gz")]
        print(f"Stored: {sum(path.stat().st_size for path in stored) / 1000:.0f} KB")


def records(rows=100_000):
    for name, make in RECORDS.items():
        print(f"{name}: {seconds(identify, rows=list(map(make, range(rows)))):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["files", "records"])
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    {"files": files, "records": records}[arguments.what](*filter(None, [arguments.rows]))
