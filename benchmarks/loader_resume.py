"""Milliseconds from a saved state to the first batch, on a saved table of a million rows.

python benchmarks/loader_resume.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import feedline as fl
from feedline import samplers

ROWS, BATCH = 1_000_000, 256
STEPS = -(-ROWS // BATCH)


def by_feedline(path, epochs):
    saved = fl.Loader(fl.Table.open(path), BATCH, shuffle=True, seed=0)
    saved.seek(int(epochs * STEPS))
    state = saved.state_dict()

    def resume():
        loader = fl.Loader(fl.Table.open(path), BATCH, shuffle=True, seed=0)
        loader.load_state_dict(state)
        return loader

    return resume


def by_torchdata(path, epochs):
    # Its state depends on the rows' number alone, so cheap rows stand in while it gets there.
    saved = StatefulDataLoader(range(ROWS), BATCH, shuffle=True)
    for _ in zip(range(int(epochs * STEPS)), saved, strict=False):
        pass
    state = saved.state_dict()

    def resume():
        loader = StatefulDataLoader(fl.Table.open(path), BATCH, shuffle=True)
        loader.load_state_dict(state)
        return loader

    return resume


def by_skipping(path, epochs):
    def resume():
        rows = samplers.RepeatSampler(samplers.ReproducibleShuffleSampler(range(ROWS), 0))
        batches = samplers.SkipBatchSampler(BatchSampler(rows, BATCH, False), int(epochs * STEPS))
        return DataLoader(fl.Table.open(path), batch_sampler=batches)

    return resume


def milliseconds(resume, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        next(iter(resume()))
        times.append(time.perf_counter() - began)
    return 1000 * np.median(times)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.table"
        rng = np.random.default_rng(0)
        fl.Table({"x": rng.random((ROWS, 16), np.float32), "y": np.arange(ROWS)}).save(path)
        own = None
        for name, peer, epochs, rounds in [
            ("feedline", by_feedline, 0.9, 21),
            ("feedline", by_feedline, 1000.9, 21),
            ("torchdata", by_torchdata, 0.9, 3),
            ("SkipBatchSampler", by_skipping, 0.9, 3),
            ("SkipBatchSampler", by_skipping, 10.9, 1),
        ]:
            took = milliseconds(peer(path, epochs), rounds)
            own = own or took
            print(
                f"{name:<17} epoch {epochs:>6}: {took:9.2f} ms   {took / own:7.1f} times feedline"
            )


if __name__ == "__main__":
    main()
