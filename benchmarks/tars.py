"""Shuffled epochs over JPEGs in WebDataset tars, with feedline and with WebDataset.

    python benchmarks/tars.py [--images 6000] [--rounds 1]

Each reader is a process of its own with an empty cache. Both call the same function to decode, crop
and resize an image, and both keep their workers. The first epoch includes opening the data.
"""

import argparse
import io
import random
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from isolation import alone
from PIL import Image
from torch.utils.data import DataLoader, default_collate

import feedline as fl

BATCH, TARS, DISTINCT = 64, 12, 100
WIDTH, HEIGHT, CROP, SIDE = 500, 375, 300, 64


def jpeg(generator):
    """Smooth patches with some grain, which compress about as well as a photograph."""
    patches = Image.fromarray(generator.integers(20, 236, (12, 16, 3), np.uint8))
    grain = generator.normal(0, 8, (HEIGHT, WIDTH, 1))
    pixels = np.asarray(patches.resize((WIDTH, HEIGHT))) + grain
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_tars(folder, images):
    generator = np.random.default_rng(0)
    contents = [jpeg(generator) for _ in range(DISTINCT)]
    for number, rows in enumerate(np.array_split(np.arange(images), TARS)):
        with wds.TarWriter(str(folder / f"{number:02}.tar")) as tar:
            for row in rows.tolist():
                tar.write({"__key__": f"{row:07}", "jpg": contents[row % DISTINCT], "cls": row})


def decode(row):
    left, top = random.randint(0, WIDTH - CROP), random.randint(0, HEIGHT - CROP)
    box = left, top, left + CROP, top + CROP
    image = Image.open(io.BytesIO(row["jpg"])).resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
    return torch.from_numpy(np.array(image)), int(row["cls"])


def feedline(folder, **workers):
    data = fl.Shards(folder).map(decode, cache=False)
    return fl.Loader(data, BATCH, shuffle=True, seed=0, **workers)


def webdataset(folder, **workers):
    """As its docs advise: the tars are shuffled, then 1,000 samples, and workers form batches."""
    data = wds.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=TARS).shuffle(1000)
    return DataLoader(data.map(decode).batched(BATCH, default_collate), None, **workers)


def epochs(reader, folder, workers, images):
    """Return the images a second in the first epoch and in the second."""
    for module in ("feedline.data.loader", "feedline.data.corpus.shards.source", "pandas"):
        import_module(module)
    began, rates = time.perf_counter(), []
    loader = reader(folder, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(2):
        rows = [row for _, labels in loader for row in labels.tolist()]
        rates.append(images / (time.perf_counter() - began))
        assert sorted(rows) == list(range(images))
        began = time.perf_counter()
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--images", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    runs = {(reader, workers): [] for workers in (0, 2) for reader in (feedline, webdataset)}
    with tempfile.TemporaryDirectory() as temporary:
        write_tars(Path(temporary), options.images)
        for reader, workers in list(runs) * options.rounds:
            rates = alone(epochs, reader, Path(temporary), workers, options.images)
            runs[reader, workers].append(rates)
    print(f"{'Images a second':24}{'first epoch':>12}{'later':>8}")
    for (reader, workers), rates in runs.items():
        first, later = np.median(rates, 0)
        print(f"{f'{reader.__name__}, {workers} workers':24}{first:12,.0f}{later:8,.0f}")
