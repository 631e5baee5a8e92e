"""Opening a lasting store of `fl.cached` over many files, until its first batch has come.

    python benchmarks/lasting_store.py [--files 100000]

One dataset reads its list of files by the row's index, so each row has its own key. The other reads
it through a permutation, so the whole list is hashed and every file's stamp is taken.
"""

import argparse
import tempfile
import time
from pathlib import Path

import feedline as fl


class ByIndex:
    def __init__(self, paths):
        self.samples = [{"path": path, "label": row % 10} for row, path in enumerate(paths)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        return read(self.samples[row])


class Permuted(ByIndex):
    def __getitem__(self, row):
        return read(self.samples[-1 - row])


def read(sample):
    return len(Path(sample["path"]).read_bytes()), sample["label"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{row}.bin" for row in range(parser.parse_args().files)]
        for path in paths:
            Path(path).write_bytes(b"row")
        for kind in (ByIndex, Permuted):
            store, dataset = Path(folder, kind.__name__), kind(paths)
            for _ in fl.Loader(fl.cached(dataset, static=True, folder=store), 256, seed=0):
                pass
            began = time.perf_counter()
            data = fl.cached(dataset, static=True, folder=store)
            opened, misses = time.perf_counter() - began, data.stats()["misses"]
            next(iter(fl.Loader(data, 256, shuffle=True, seed=0)))
            first = time.perf_counter() - began
            assert data.stats()["misses"] == misses
            print(f"{kind.__name__:9} opened in {opened:.2f} s, first batch after {first:.2f} s")


if __name__ == "__main__":
    main()
