"""What checkpoints cost a large model: one sweep with the default interval, and one without any.

    python benchmarks/checkpoints.py [--rounds 3]

Two trials at once of an MLP with 8.4M parameters, whose checkpoint takes 134 MB.
"""

import argparse
import tempfile

from stopwatch import in_turn, product_data, tune_command


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        experiment = {
            "data": product_data(folder, rows=9000),
            "model": {"class": "mlp", "params": {"width": 2048, "depth": 3}},
            "train": {"epochs": 12, "batch_size": 128, "optimizer": {"lr": 1e-4}},
            "search": {"trials": 2, "sampler": "random", "pruner": "none"},
        }
        command = tune_command(folder, experiment)
        never = {"without": {"FEEDLINE_CHECKPOINT_SECONDS": "1e9"}}
        timings = in_turn({"with": command, "without": command}, parser.parse_args().rounds, never)
    with_them, without = (timing.seconds for timing in timings.values())
    print(f"{with_them:.1f} s with, {without:.1f} s without: {with_them / without - 1:+.1%}")


if __name__ == "__main__":
    main()
