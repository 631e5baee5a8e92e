"""The private memory that one large tensor adds to each Ray Tune trial. Linux only.

    python benchmarks/sharing.py [--mib 1024] [--only PEER]

Each peer runs in turn, in a process and on a private Ray instance of its own. Two trials read all
of the tensor, and each then writes into it. Their anonymous resident memory is compared with that
of a trial whose tensor has one element.
"""

import argparse
import io
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout

import psutil
import torch
from ray import tune
from torch.utils.data import TensorDataset

import feedline as fl
from feedline.sharing.private_ray import private_ray

MIB = 1 << 20
PEERS = {
    "feedline": (fl.with_parameters, {}),
    "ray": (tune.with_parameters, {}),
    "ray-zero-copy": (tune.with_parameters, {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}),
}
HOLDERS = {"dict": lambda tensor: {"train": {"x": tensor}}, "dataset": TensorDataset}
ROW = "{:<15}{:<9}{:>20}{:>16}  {}"


def trial(config, data):
    tensor = data["train"]["x"] if isinstance(data, dict) else data.tensors[0]
    intact = tensor.min().item() == 1
    memory = psutil.Process().memory_info()
    tensor[0] = 0
    return {"private": memory.rss - memory.shared, "intact": intact}


def run_trials(bind, data, folder):
    tuner = tune.Tuner(
        bind(trial, data=data),
        tune_config=tune.TuneConfig(num_samples=2, reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    )
    with redirect_stdout(io.StringIO()):  # Tune prints a banner at any verbosity.
        grid = tuner.fit()
    if grid.errors:
        raise grid.errors[0]
    return [result.metrics for result in grid]


def measure(peer, mib):
    bind, _ = PEERS[peer]
    logging.getLogger("ray").setLevel(logging.ERROR)
    options = {"object_store_memory": (2 * mib + 256) * MIB, "logging_level": logging.ERROR}
    with (
        tempfile.TemporaryDirectory() as folder,
        private_ray(num_cpus=1, log_to_driver=False, **options),
    ):
        baseline = run_trials(bind, HOLDERS["dict"](torch.ones(1)), folder)[0]["private"]
        for name, hold in HOLDERS.items():
            results = run_trials(bind, hold(torch.ones(mib * MIB // 4)), folder)
            added = [round((result["private"] - baseline) / MIB) for result in results]
            isolated = "yes" if all(result["intact"] for result in results) else "no"
            ratio = f"{max(added) / mib:.3f}"
            print(ROW.format(peer, name, ", ".join(map(str, added)), ratio, isolated), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024, help="the size of the tensor")
    parser.add_argument("--only", choices=PEERS, help="run one peer")
    parser.add_argument("--child", choices=PEERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        measure(arguments.child, arguments.mib)
    else:
        header = "peer", "held in", "MiB added per trial", "of the tensor", "writes isolated"
        print(ROW.format(*header), flush=True)
        for peer in [arguments.only] if arguments.only else PEERS:
            # Ray reads its zero-copy flag on import.
            command = [sys.executable, __file__, f"--child={peer}", f"--mib={arguments.mib}"]
            subprocess.run(command, env=os.environ | PEERS[peer][1], check=True)
