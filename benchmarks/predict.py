"""The time of `run.predict` for one row and for a few, after a default sweep.

    python benchmarks/predict.py [DATA.csv LABEL ...] [--threads N]

Without a file, the table has eight numbers, six categories and a date. The trials train on 2,000 of
the rows for one epoch, which leaves the networks their size. In place of the ensemble that they
would give, it measures the smallest and the largest: the best trial alone, and all trials. The
test rows are named, so that the models of five folds predict. A final fit has fewer networks.
"""

import argparse
import statistics
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import polars as pl
import torch

import feedline as fl
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.study import entry_for
from feedline.tabular.experiment.results import TableResults

ROWS = 2000
CALLS = 300


def mixed_table():
    random = np.random.default_rng(0)
    numbers = random.normal(size=(8, ROWS)).round(3)
    days = np.datetime64("2020-01-01") + random.integers(1500, size=ROWS)
    columns = {f"number{index}": values for index, values in enumerate(numbers)}
    for size in (2, 4, 7, 12, 20, 60):
        columns[f"category{size}"] = [f"kind {code}" for code in random.integers(size, size=ROWS)]
    label = np.where(numbers[0] * numbers[1] > 0, "yes", "no")
    return pl.DataFrame(columns | {"day": days.astype(str), "label": label})


def sample_of(path):
    table = pl.read_csv(path, infer_schema_length=None)
    return table.sample(min(len(table), ROWS), seed=0)


def with_ensemble(path, trials):
    """Return the run with its best trials as the ensemble."""
    study = TableResults.read(RunFolder(path)).study
    members = [{"trial": r.number, "weight": 1 / trials} for r in study.leaderboard()[:trials]]
    study.log([entry_for(study.best, "ensemble", members=members, metrics={}, spread={})])
    return fl.Run(path)


def milliseconds(run, requests):
    """Return the median and the 99th percentile."""
    run.predict(requests[0])
    times = []
    for request in islice(cycle(requests), CALLS):
        began = time.perf_counter()
        run.predict(request)
        times.append(1000 * (time.perf_counter() - began))
    return f"{statistics.median(times):.1f} ({np.percentile(times, 99):.1f})"


def measure(name, table, label, folder):
    parts = table.with_columns(part=np.arange(len(table)) % 7)
    parts.write_parquet(data := Path(folder, "data.parquet"))
    section = {"path": str(data), "labels": [label], "split": {"column": "part", "test": [0]}}
    experiment = {"data": section, "search": {"folds": 5}}
    tuned = fl.tune(experiment, epochs=1, out=f"{folder}/run", quiet=True)
    rows = table.select(list(tuned.encoders[0].schema.inputs)).head(64)
    requests = [
        [[record] for record in rows.to_dicts()],
        list(rows.iter_slices(1)),
        [row.to_pandas() for row in rows.iter_slices(1)],
        [part.to_dicts() for part in rows.iter_slices(16)],
    ]
    for trials in (1, len(tuned.trials)):
        run = with_ensemble(tuned.path, trials)
        times = [milliseconds(run, each) for each in requests]
        print("", name, rows.width, trials * len(run.models), *times, "", sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="DATA.csv LABEL")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    pairs = zip(options.tables[::2], options.tables[1::2], strict=True)
    tables = [(Path(path).stem, sample_of(path), label) for path, label in pairs]
    print(f"Milliseconds for each call: the median of {CALLS}, and the 99th percentile")
    print(" | table | inputs | networks | 1 record | 1 row, polars | 1 row, pandas | 16 records |")
    for table in tables or [("mixed", mixed_table(), "label")]:
        with tempfile.TemporaryDirectory() as folder:
            measure(*table, folder)


if __name__ == "__main__":
    main()
