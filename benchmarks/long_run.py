"""What `Loader.trace` and `Loader.stats` cost, and what following the advice gains.

    python benchmarks/long_run.py trace
    python benchmarks/long_run.py cost [--rounds 10]
    python benchmarks/long_run.py advice [--turns 3]

`advice` does to each loop what the sentence says, and repeats that while it names another setting.
"""

import argparse
import os
import re
import tempfile
import time
import warnings
import zlib
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import feedline as fl
from feedline.cli.runs import open_run
from feedline.data.loader import meter

STEPS = (1, 1_000, 1_000_000, 1_000_000_000)
EPOCHS, TURN = 6, 50
REMEDY = re.compile(r"num_workers=(\d+)|(persistent_workers)=True|Raise (cache_limit)|fl\.(cached)")


def write_tokens(folder, files, rows):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(files):
        offsets = np.r_[0, rng.integers(64, 513, rows).cumsum()].astype(np.int32)
        tokens = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], np.int32))
        pq.write_table(pa.table({"tokens": tokens}), folder / f"{number}.parquet", 1000)
    return folder


def trace(folder, options):
    """Each call is on a new loader, and the first calls have put all blocks into the cache."""
    files = {name: write_tokens(folder / name, 4, 5000) for name in ("web", "code")}

    def milliseconds(step):
        packed = {name: fl.Pack(fl.Shards(path), "tokens", 2048) for name, path in files.items()}
        loader = fl.Loader(fl.Mix(packed, {"web": 7, "code": 3}), 32, True, seed=0, repeat=True)
        began = time.perf_counter()
        rows = loader.trace(step)
        assert len(rows) == 32
        return 1000 * (time.perf_counter() - began)

    times = np.median([[milliseconds(step) for step in STEPS] for _ in range(11)], axis=0)
    for step, took in zip(STEPS, times, strict=True):
        print(f"step {step:>13,}: {took:6.1f} ms")


def cost(folder, options):
    """Two loaders of loader_speed.py's fastest table take turns, one without the statistics.

    A turn is about a millisecond of this thread's CPU time, so that noise hits both alike.
    """
    rng, rows = np.random.default_rng(0), 1_000_000
    table = fl.Table({"x": rng.random((rows, 64), np.float32), "y": rng.integers(0, 2, rows)})
    meter._FAST_STEP *= 2  # Each loader sees the other's batches as a part of its loop.
    ratios = []
    for number in range(options.rounds):
        loaders = [fl.Loader(table, 256, shuffle=True, seed=2 * number + n) for n in range(2)]
        loaders[0]._meter.around = lambda feed, *_, **__: feed
        loops, seconds = [chain(*[loader] * EPOCHS) for loader in loaders], [0.0, 0.0]
        for turn in range(EPOCHS * len(loaders[0]) // TURN):
            for own in (turn % 2, 1 - turn % 2):
                began = time.thread_time()
                for _ in islice(loops[own], TURN):
                    pass
                seconds[own] += time.thread_time() - began
        ratios.append(seconds[1] / seconds[0] - 1)
    error = np.std(ratios, ddof=1) / len(ratios) ** 0.5
    print(f"The statistics cost {np.mean(ratios):+.2%}, with a standard error of {error:.2%}")


class Rows:
    """Each row waits for so many seconds, and then inflates so many bytes."""

    def __init__(self, count, wait=0.0, size=64):
        self.count, self.wait = count, wait
        self.stored = zlib.compress(np.random.default_rng(0).integers(0, 16, size, np.uint8))

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        if self.wait:
            time.sleep(self.wait)
        return np.frombuffer(zlib.decompress(self.stored), np.uint8)[:64].astype(np.float32)


def train(loader, epochs):
    """Return the seconds of a loop whose model takes about a millisecond for a batch."""
    weights, began = torch.ones(340, 340), time.perf_counter()
    for _ in range(epochs):
        for _ in loader:
            weights @ weights
    return time.perf_counter() - began


def loop_over(data, epochs=1):
    def run(folder, **settings):
        loader = fl.Loader(data, 8, shuffle=True, seed=0, **settings)
        return train(loader, epochs), loader.stats()["advice"]

    return run


def small_cache(folder, cache_limit=None):
    files = write_tokens(folder / "tokens", 4, 10_000)
    data = fl.Shards(files, lanes=1, window=2, cache_limit=cache_limit or 10_000_000)
    loader = fl.Loader(data, 2048, shuffle=True, seed=0)
    return train(loader, 6), loader.stats()["advice"]


def trial_of(trial, data, settings):
    loader = fl.Loader(data, 8, shuffle=True, **settings)
    for _ in range(2):
        trial.report(seconds=train(loader, 1))


def sweep(folder, cached=False, **settings):
    """The seconds are those of the trials, without starting their worker."""
    data, space, out = Rows(1000, size=100_000), {"rate": {"uniform": [0, 1]}}, folder / "run"
    data = fl.cached(data) if cached else data
    function = fl.with_parameters(trial_of, data=data, settings=settings)
    fl.sweep(function, space, metric="seconds", mode="min", trials=3, out=out, quiet=True, jobs=1)
    results = open_run(out)
    return sum(t.waiting[1] for t in results.study.trials.values()), results.waiting_advice()


LOOPS = {
    "rows that wait 1 ms for storage": (loop_over(Rows(2000, wait=0.001)), {}),
    "rows that take CPU time": (loop_over(Rows(4000, size=100_000)), {}),
    "short epochs with workers": (loop_over(Rows(80), epochs=20), {"num_workers": 2}),
    "a corpus with a small cache": (small_cache, {}),
    "a sweep whose trials decode the same rows": (sweep, {}),
}


def remedy_in(sentence):
    if not (found := REMEDY.search(sentence or "")):
        return {}
    if found[1]:
        return {"num_workers": int(found[1])}
    return {found[found.lastindex]: 10**9 if found[3] else True}


def advice(folder, options):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for title, (run, settings) in LOOPS.items():
        print(title)
        for _ in range(options.turns):
            own = Path(tempfile.mkdtemp(dir=folder))
            os.environ["FEEDLINE_CACHE"] = str(own / "cache")
            took, sentence = run(own, **settings)
            print(f"  {took:5.2f} s with {settings}: {sentence}")
            if settings == (settings := settings | remedy_in(sentence)):
                break


def main():
    commands = {command.__name__: command for command in (trace, cost, advice)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--turns", type=int, default=3, help="runs of each loop, at most")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDLINE_CACHE"] = f"{folder}/cache"
        commands[options.command](Path(folder), options)


if __name__ == "__main__":
    main()
