"""The time from a file to a tuned model, as whole processes, beside the peers in `peers/`.

    python benchmarks/sweep.py [--rounds 3] [--only NAME ...] [--chart FILE.svg]

70,000 rows of 14 numbers, split 70/15/15. An MLP of two 64-wide layers, Adam, batch 128. 16 trials
of 3 epochs, with validation after each, no pruning and a cold cache.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from stopwatch import in_turn, tune_command

PEERS = Path(__file__).absolute().with_name("peers")
TITLES = {
    "ray-usual": "Ray Tune, as usually written",
    "ray-expert": "Ray Tune, by an expert",
    "optuna": "A plain Optuna script",
    "pool": "A bare process pool",
    "pool-fused": "The same with fused Adam",
    "feedline-ray": "feedline tune --engine ray",
    "feedline": "feedline tune",
}


def write_data(path):
    random = np.random.default_rng(0)
    x = random.normal(size=(70_000, 14))
    label = x[:, 0] * x[:, 1] + np.sin(x[:, 2:].sum(1)) + random.normal(size=len(x)) > 0
    pl.DataFrame(x.round(5)).with_columns(label=label.astype(int)).write_csv(path)


def commands(folder):
    data = folder / "data.csv"
    write_data(data)
    experiment = {
        "data": {"path": str(data), "labels": {"label": "category"}},
        "model": {"class": "mlp", "params": {"width": 64, "depth": 2}},
        "train": {
            "epochs": 3,
            "batch_size": 128,
            "optimizer": {"name": "Adam", "lr": {"loguniform": [1e-4, 1e-1]}},
        },
        "search": {"trials": 16, "pruner": "none"},
    }
    return {
        "ray-usual": [PEERS / "ray_tune.py", data, "usual"],
        "ray-expert": [PEERS / "ray_tune.py", data, "expert"],
        "optuna": [PEERS / "optuna_study.py", data],
        "pool": [PEERS / "process_pool.py", data, "plain"],
        "pool-fused": [PEERS / "process_pool.py", data, "fused"],
        "feedline-ray": tune_command(folder, experiment, "--engine", "ray"),
        "feedline": tune_command(folder, experiment),
    }


def draw(seconds, path):
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "font.family": "sans-serif"}
    figure, axes = pyplot.subplots(figsize=(7.5, 2.8), layout="constrained")
    colours = ["#0b6bcb" if name.startswith("feedline") else "#a6adb7" for name in seconds]
    bars = axes.barh([TITLES[name] for name in seconds], list(seconds.values()), color=colours)
    axes.bar_label(bars, fmt="{:.1f} s", padding=4)
    axes.invert_yaxis()
    axes.set(xticks=[], title="From a CSV file to a tuned model: 16 trials")
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TITLES, default=TITLES)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        every = commands(Path(folder))
        chosen = {name: every[name] for name in every if name in (*options.only, "feedline")}
        timings = in_turn(chosen, options.rounds)

    ours = timings["feedline"]
    print(f"{'':32}{'seconds':>8}{'times feedline':>16}")
    for name, timing in timings.items():
        print(f"{TITLES[name]:32}{timing.seconds:8.1f}{timing.seconds / ours.seconds:16.2f}")
    print(f"The time of feedline's trials: {ours.shares()}")
    if options.chart:
        draw({name: timing.seconds for name, timing in timings.items()}, options.chart)


if __name__ == "__main__":
    main()
