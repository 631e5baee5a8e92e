"""How fast a file is encoded, and in how much memory, beside polars and scikit-learn.

    python benchmarks/encoding.py small             70,000 rows of 14 numbers, imports included
    python benchmarks/encoding.py large [--gb 2]    a large CSV against polars' parse, and a tenth
    python benchmarks/encoding.py dna               against OneHotEncoder called for each row

Each encoding runs in a new process with an empty cache. The files lie in a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import psutil

# Each script prints the seconds that its imports and its work took.
_TIMED = """
import json, sys, time
began = time.perf_counter()
{imports}
imported = time.perf_counter()
{work}
print(json.dumps([imported - began, time.perf_counter() - imported]))
"""
ENCODE = _TIMED.format(
    imports="from feedline import encode", work="encode(sys.argv[1], labels='label')"
)
PARSE = _TIMED.format(imports="import polars", work="polars.read_csv(sys.argv[1])")


@dataclass(frozen=True)
class Measure:
    imports: float
    seconds: float
    private_mib: float


def measure(script: str, path: Path, cache: Path | None = None) -> Measure:
    with tempfile.TemporaryDirectory(dir=path.parent) as empty:
        environment = os.environ | {"FEEDLINE_CACHE": str(cache or empty)}
        command = [sys.executable, "-W", "ignore", "-c", script, str(path)]
        child = psutil.Popen(command, stdout=subprocess.PIPE, env=environment)
        peak = 0
        while child.poll() is None:
            memory = child.memory_info()
            # Mapped files are shared pages, which the system may drop at any time.
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        if child.returncode:
            sys.exit(f"The measured process ended with status {child.returncode}.")
        return Measure(*json.loads(child.stdout.read()), peak / 2**20)


def numbers(rows: int, columns: int, rng: np.random.Generator) -> pl.DataFrame:
    values = {f"x{index}": rng.normal(size=rows).round(6) for index in range(columns)}
    return pl.DataFrame({**values, "label": rng.integers(0, 2, rows)})


def write_mixed(path: Path, size: float) -> int:
    """Sixteen measurements, two counts, two categories and a label. Returns the rows."""
    rng, rows, step = np.random.default_rng(0), 0, 50_000
    words = pl.Series([f"kind-{index}" for index in range(30)])
    with path.open("wb") as file:
        while file.tell() < size:
            frame = numbers(step, 16, rng).with_columns(
                *(pl.Series(f"count{i}", rng.poisson(100, step)) for i in range(2)),
                *(words.gather(rng.integers(0, 30, step)).alias(f"kind{i}") for i in range(2)),
            )
            frame.write_csv(file, include_header=not rows)
            rows += step
        os.fsync(file.fileno())
    return rows


def small(folder: Path) -> None:
    path = folder / "small.csv"
    numbers(70_000, 14, np.random.default_rng(0)).write_csv(path)
    cold = min((measure(ENCODE, path) for _ in range(3)), key=lambda run: run.seconds)
    warm = [measure(ENCODE, path, folder / "cache") for _ in range(2)][-1]
    print(f"imports {cold.imports:.2f} s, cold {cold.seconds:.2f} s, cached {warm.seconds:.2f} s")


def large(folder: Path, gigabytes: float) -> None:
    seconds = []
    for size in (gigabytes / 10, gigabytes):
        path = folder / "large.csv"
        rows = write_mixed(path, size * 1e9)
        parse, ours = measure(PARSE, path), measure(ENCODE, path)
        seconds.append(ours.seconds)
        print(
            f"{path.stat().st_size / 1e9:.2f} GB, {rows:,} rows: "
            f"polars parses in {parse.seconds:.1f} s and {parse.private_mib:,.0f} MiB, "
            f"feedline encodes in {ours.seconds:.1f} s and {ours.private_mib:,.0f} MiB "
            f"({ours.seconds / parse.seconds:.1f} times as long)",
            flush=True,
        )
    print(f"ten times the rows take {seconds[1] / seconds[0]:.1f} times as long")


def dna(folder: Path) -> None:
    from sklearn.preprocessing import OneHotEncoder

    rng, rows, path = np.random.default_rng(0), 500_000, folder / "dna.csv"
    letters = np.frombuffer(b"ACGT", np.uint8)[rng.integers(0, 4, (rows, 200), np.uint8)]
    sequences = pl.Series(letters.view("S200").ravel()).cast(pl.String)
    pl.DataFrame({"sequence": sequences, "label": rng.integers(0, 2, rows)}).write_csv(path)
    ours = rows / measure(ENCODE, path).seconds

    encoder = OneHotEncoder(categories=[list("ACGT")], sparse_output=False).fit([["A"]])
    sample, began = sequences.head(2000).to_list(), time.perf_counter()
    for sequence in sample:
        encoder.transform(np.array(list(sequence))[:, None])
    theirs = len(sample) / (time.perf_counter() - began)
    print(
        f"rows a second: feedline, from file to cache, {ours:,.0f}; "
        f"OneHotEncoder {theirs:,.0f} ({ours / theirs:.0f} times)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=["small", "large", "dna"])
    parser.add_argument("--gb", type=float, default=2.0, help="the size of the large file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.case == "large":
            large(Path(folder), options.gb)
        else:
            {"small": small, "dna": dna}[options.case](Path(folder))


if __name__ == "__main__":
    main()
