"""Whether a sweep of 2,000 tiny trials slows down as it goes.

python benchmarks/long_sweep.py [--sampler tpe] [--pruner asha]
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time

from stopwatch import product_data, tune_command

TRIALS, STRETCH = 2000, 400


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sampler", choices=["tpe", "random"], default="tpe")
    parser.add_argument("--pruner", choices=["asha", "median", "none"], default="asha")
    search = vars(parser.parse_args()) | {"trials": TRIALS}
    with tempfile.TemporaryDirectory() as folder:
        experiment = {
            "data": product_data(folder, rows=200),
            "model": {"class": "mlp", "params": {"width": 8}},
            "train": {"epochs": 2, "batch_size": 64},
            "search": search,
        }
        command = [sys.executable, *tune_command(folder, experiment)]
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as sweep:
            ends = [time.perf_counter() for line in sweep.stderr if line.startswith(b"Trial ")]
    if sweep.returncode or len(ends) != TRIALS:
        sys.exit(f"The sweep ended with status {sweep.returncode} after {len(ends)} trials.")
    for first, last in itertools.pairwise([*range(0, TRIALS, STRETCH), TRIALS - 1]):
        milliseconds = 1000 * (ends[last] - ends[first]) / (last - first)
        print(f"trials {first:4} to {last:4}: {milliseconds:.1f} ms each")


if __name__ == "__main__":
    main()
