"""Timing whole processes, each in an empty folder and with a cold cache."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import feedline


@dataclass(frozen=True)
class Timing:
    seconds: float
    journal: list[dict]
    """The entries of the run folder, if the command made one."""

    def shares(self):
        """How the trials' time divides into loading, compute and validation."""
        totals = Counter()
        for entry in self.journal:
            totals.update(entry.get("seconds", {}))
        return ", ".join(f"{name} {value / totals.total():.1%}" for name, value in totals.items())


def product_data(folder, rows):
    """An experiment's `data` section for a new file of four numbers, and the product of two."""
    path = Path(folder, "data.csv")
    x = np.random.default_rng(0).normal(size=(rows, 4))
    pl.DataFrame(x).with_columns(y=x[:, 0] * x[:, 1]).write_csv(path)
    return {"path": str(path), "labels": ["y"]}


def tune_command(folder, experiment, *options):
    path = Path(tempfile.mkdtemp(dir=folder), "experiment.json")
    path.write_text(json.dumps(experiment))
    return ["-m", "feedline", "tune", path, "--out", "run", *options]


def timed(arguments, variables):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | variables | {"FEEDLINE_CACHE": f"{folder}/cache"}
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True
        )
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stderr.decode())
        journal = Path(folder, "run", "journal.jsonl")
        lines = journal.read_text().splitlines() if journal.exists() else []
        return Timing(seconds, list(map(json.loads, lines)))


def in_turn(commands, rounds, variables=None):
    """Each command's median run. They take turns, so that a busy spell hits all alike."""
    # An installed package has its bytecode, as the peers' libraries do. A checkout may not.
    compileall.compile_dir(Path(feedline.__file__).parent, quiet=1)
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(timed(command, (variables or {}).get(name, {})))
            print(f"{name}: {runs[name][-1].seconds:.1f} s", file=sys.stderr)
    middle = {name: statistics.median_low(run.seconds for run in runs[name]) for name in runs}
    return {name: next(run for run in runs[name] if run.seconds == middle[name]) for name in runs}
