"""The test error that `fl.tune` reports, beside the error on rows that are kept from the run.

    python benchmarks/splits.py FOLDER [--only default random] [--tables bike parkinsons]

FOLDER holds bike.csv and parkinsons_updrs.data, which docs/performance.md credits. Of the bike
rentals, the last three months are kept. Of the patients, each quarter is kept in turn.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import feedline as fl


def bike(folder):
    table = pl.read_csv(folder / "bike.csv")
    return table, {"labels": ["cnt"]}, [(pl.col("yr") == 1) & (pl.col("mnth") >= 10)]


def parkinsons(folder):
    table = pl.read_csv(folder / "parkinsons_updrs.data", separator="\t", infer_schema_length=None)
    data = {"labels": ["total_UPDRS"], "meta": ["motor_UPDRS"]}
    return table, data, [pl.col("subject#") % 4 == quarter for quarter in range(4)]


TABLES = {"bike": bike, "parkinsons": parkinsons}
SPLITS = {"default": None, "random": "random"}


def errors(table, data, kept, split):
    """Return the reported RMSE, and that of the run's predictions for the kept rows."""
    (label,), new = data["labels"], table.filter(kept)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"split": split, "trials": 2, "jobs": 1, "quiet": True}
        run = fl.tune({"data": data}, data=table.filter(~kept), out=f"{folder}/run", **settings)
        misses = run.predict(new)[label] - new[label]
        return run.ensemble["metrics"]["test_rmse"], (misses**2).mean() ** 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SPLITS, default=SPLITS)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    arguments = parser.parse_args()
    for name in arguments.tables:
        table, data, parts = TABLES[name](arguments.folder)
        for split in arguments.only:
            results = np.array([errors(table, data, kept, SPLITS[split]) for kept in parts])
            reported, kept = (
                f"{each.mean():.2f} ({each.min():.2f} to {each.max():.2f})" for each in results.T
            )
            print(f"{name}, {split} split: reported RMSE {reported}, on the kept rows {kept}")


if __name__ == "__main__":
    main()
