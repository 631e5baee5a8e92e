"""A sweep with `search.fuse` beside the same sweep without, as whole processes.

    python benchmarks/fuse.py DATA --label COLUMN [--width 16] [--batch-size 32] [--sampler random]

64 trials over the learning rate, of 30 epochs each, with two hidden layers and no pruning. The
label is a number. The published figures are for the UCI repository's winequality-white.csv.
"""

import argparse
import tempfile
from pathlib import Path

from stopwatch import in_turn, tune_command


def experiment(options, fuse):
    return {
        "data": {"path": str(options.data.absolute()), "labels": {options.label: "number"}},
        "model": {"class": "mlp", "params": {"width": options.width, "depth": 2}},
        "train": {
            "epochs": 30,
            "batch_size": options.batch_size,
            "optimizer": {"name": "Adam", "lr": {"loguniform": [1e-4, 1e-1]}},
        },
        "search": {"trials": 64, "sampler": options.sampler, "pruner": "none", "fuse": fuse},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--label", required=True)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--sampler", choices=["random", "tpe"], default="random")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "unfused": tune_command(folder, experiment(options, fuse=False)),
            "fused": tune_command(folder, experiment(options, fuse=True)),
        }
        timings = in_turn(commands, options.rounds)
    for name, timing in timings.items():
        print(f"{name:8}{timing.seconds:6.1f} s   {timing.shares()}")
    print(f"Fused is {timings['unfused'].seconds / timings['fused'].seconds:.2f} times as fast.")


if __name__ == "__main__":
    main()
