"""How fast a file is encoded, and in how much memory, beside polars and scikit-learn.

    python benchmarks/encoding.py small             70,000 rows of 14 numbers, imports included
    python benchmarks/encoding.py large [--gb 2]    a large CSV against polars' parse, and a tenth
    python benchmarks/encoding.py dna               against OneHotEncoder called for each row
    python benchmarks/encoding.py windows           500,000 windows of 1,000 letters from a genome
    python benchmarks/encoding.py sparse [--by-columns]
                                                    the memory of `tune` on 100,000 by 20,000 at 5%
    python benchmarks/encoding.py wide [--columns 5000 20000 40000]
                                                    300 rows of number columns against one vector
    python benchmarks/encoding.py classes [--rows 50000 200000] [--formats csv parquet]
                                                    the memory of `predict` with 1,000 classes

Each encoding runs in a new process with an empty cache. The files lie in a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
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
WINDOWS = _TIMED.format(
    imports="from feedline import encode",
    work="window = {'type': 'interval', 'genome': sys.argv[2], 'length': 1000}\n"
    "encode(sys.argv[1], labels='score', inputs={'window': window})",
)
# This one prints the seconds of the trial's epochs.
TRIAL = """
import json, sys, tempfile
from pathlib import Path
from feedline import tune
experiment = {"data": {"path": sys.argv[1], "labels": "label"}, "search": {"pruner": "none"}}
experiment["model"] = {"class": "mlp"}
with tempfile.TemporaryDirectory() as folder:
    run = tune(experiment, out=Path(folder, "run"), trials=1, epochs=20, jobs=1, quiet=True)
    (trial,) = run._results.study.trials.values()
    print(json.dumps([0, sum(sum(epoch.values()) for epoch in trial.seconds)]))
"""
PREDICT = _TIMED.format(
    imports="import contextlib; from feedline.cli import main",
    work="sys.argv[1:] = ['predict', *sys.argv[2:4], '--out', sys.argv[1]]\n"
    "with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr): main()",
)
PARSE = _TIMED.format(imports="import polars", work="polars.read_csv(sys.argv[1])")


@dataclass(frozen=True)
class Measure:
    imports: float
    seconds: float
    private_mib: float


def measure(script: str, path: Path, cache: Path | None = None, *more: Path) -> Measure:
    with tempfile.TemporaryDirectory(dir=path.parent) as empty:
        environment = os.environ | {"FEEDLINE_CACHE": str(cache or empty)}
        command = [sys.executable, "-W", "ignore", "-c", script, *map(str, [path, *more])]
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


def windows(folder: Path) -> None:
    rng, rows, chromosomes, lines = np.random.default_rng(0), 500_000, 20, 250_000
    genome, path = folder / "genome.fa", folder / "peaks.bed"
    with genome.open("wb") as file:
        for number in range(chromosomes):
            letters = np.frombuffer(b"ACGT", np.uint8)[rng.integers(0, 4, (lines, 61), np.uint8)]
            letters[:, -1] = ord("\n")
            file.write(f">chr{number}\n".encode() + letters.tobytes())
    start = rng.integers(0, 60 * lines - 300, rows)
    peaks = {"chrom": rng.integers(0, chromosomes, rows), "start": start, "end": start + 300}
    peaks |= {"name": ".", "score": rng.integers(0, 2, rows), "strand": rng.choice([*"+-"], rows)}
    pl.DataFrame(peaks).write_csv(path, separator="\t", include_header=False)
    found = measure(WINDOWS, path, None, genome)
    print(f"{rows:,} windows: {found.seconds:.1f} s and {found.private_mib:,.0f} MiB")


def write_h5ad(path: Path, rows: int, width: int, by_columns: bool) -> int:
    """Write counts at 5%, and return their size as CSR with float32 values and int32 indices."""
    import anndata
    import pandas as pd
    import scipy.sparse

    rng, parts, step = np.random.default_rng(0), [], min(rows, 1000)
    label = rng.integers(0, 2, rows)
    for start in range(0, rows, step):
        counts = (rng.random((step, width), np.float32) < 0.05).astype(np.float32)
        counts[:, : width // 100] *= 1 + label[start : start + step, None]
        parts.append(scipy.sparse.csr_matrix(counts))
    matrix = scipy.sparse.vstack(parts, format="csc" if by_columns else "csr")
    with pd.option_context("future.infer_string", False):  # Or else anndata 0.12.6 cannot write.
        anndata.AnnData(matrix, {"label": label}).write_h5ad(path)
    return 8 * matrix.nnz + 4 * (rows + 1)


def tree_memory(command: list[str], cache: Path) -> tuple[float, float]:
    """Return the peaks of all its processes in MiB: private memory, and that with mapped files.

    The second is the sum of Linux's proportional set sizes, so a shared page counts once.
    """
    child = psutil.Popen(command, env=os.environ | {"FEEDLINE_CACHE": str(cache)})
    peaks = np.zeros(2)
    while child.poll() is None:
        with suppress(psutil.Error):
            found = [each.memory_full_info() for each in (child, *child.children(recursive=True))]
            peaks = np.maximum(peaks, np.sum([(m.rss - m.shared, m.pss) for m in found], axis=0))
        time.sleep(0.05)
    if child.returncode:
        sys.exit(f"The measured process ended with status {child.returncode}.")
    return peaks[0] / 2**20, peaks[1] / 2**20


def sparse(folder: Path, by_columns: bool) -> None:
    """The first file is tiny, and shows what Python and the libraries take."""
    for rows, width in ((200, 200), (100_000, 20_000)):
        path, run = folder / f"{rows}.h5ad", folder / f"run-{rows}"
        size = write_h5ad(path, rows, width, by_columns) / 2**20
        print(f"{rows:,} by {width:,}: {size:,.0f} MiB as CSR", flush=True)
        for step in (
            ["tune", path, "--label=label", "--trials=1", "--epochs=1", "--jobs=1", "--out", run],
            ["predict", run, path, "--out", folder / "predictions.csv"],
        ):
            began, command = time.perf_counter(), [sys.executable, "-m", "feedline", *step]
            private, mapped = tree_memory(list(map(str, command)), folder / "cache")
            print(
                f"{step[0]}: {time.perf_counter() - began:.0f} s, {private:,.0f} MiB private, "
                f"{mapped:,.0f} MiB with mapped files",
                flush=True,
            )


def wide(folder: Path, widths: list[int]) -> None:
    rng, rows = np.random.default_rng(0), 300
    for width in widths:
        values, label = rng.normal(size=(rows, width)).round(4), rng.integers(0, 2, rows)
        columns = pl.DataFrame(values).with_columns(label=label)
        vector = pl.DataFrame({"x": values, "label": label})
        spelled = "[" + pl.col("x").cast(pl.List(pl.String)).list.join(", ") + "]"
        columns.write_csv(folder / "columns.csv")
        vector.with_columns(x=spelled).write_csv(folder / "vector.csv")
        columns.write_parquet(folder / "columns.parquet")
        vector.write_parquet(folder / "vector.parquet")
        cache = folder / f"cache-{width}"
        for step, script, ending in (
            ("CSV", ENCODE, "csv"),
            ("Parquet", ENCODE, "parquet"),
            ("a trial of 20 epochs", TRIAL, "parquet"),
        ):
            many, one = (
                measure(script, folder / f"{name}.{ending}", cache).seconds
                for name in ("columns", "vector")
            )
            print(
                f"{width:,} numbers, {step}: {many:.2f} s as columns, {one:.2f} s as a vector "
                f"({many / one:.1f} times as long)",
                flush=True,
            )


def classes(folder: Path, sizes: list[int], formats: list[str]) -> None:
    from feedline import tune

    os.environ["FEEDLINE_CACHE"] = str(folder / "cache")
    rng, run, new = np.random.default_rng(0), folder / "run", folder / "new.csv"
    training = numbers(10_000, 2, rng).with_columns(label=np.arange(10_000) % 1000)
    experiment = {"data": {"labels": {"label": "category"}}}
    tune(experiment, data=training, out=run, trials=2, epochs=1, jobs=1, quiet=True)
    for rows in sizes:
        numbers(rows, 2, rng).write_csv(new)
        for out in (folder / f"out.{ending}" for ending in formats):
            found = measure(PREDICT, out, None, run, new)
            print(
                f"{rows:,} rows to {out.stat().st_size / 1e9:.1f} GB of {out.suffix[1:]}: "
                f"{found.seconds:.1f} s and {found.private_mib:,.0f} MiB",
                flush=True,
            )
            out.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases = ["small", "large", "dna", "windows", "sparse", "wide", "classes"]
    parser.add_argument("case", choices=cases)
    parser.add_argument("--by-columns", action="store_true", help="store the matrix as CSC")
    parser.add_argument("--gb", type=float, default=2.0, help="the size of the large file")
    parser.add_argument("--columns", type=int, nargs="+", default=[5_000, 20_000, 40_000])
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 200_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "arrow", "parquet"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.case == "large":
            large(Path(folder), options.gb)
        elif options.case == "sparse":
            sparse(Path(folder), options.by_columns)
        elif options.case == "wide":
            wide(Path(folder), options.columns)
        elif options.case == "classes":
            classes(Path(folder), options.rows, options.formats)
        else:
            {"small": small, "dna": dna, "windows": windows}[options.case](Path(folder))


if __name__ == "__main__":
    main()
