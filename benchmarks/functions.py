"""What `fl.sweep` costs: for each trial, for each step of a real loop, and in memory.

    python benchmarks/functions.py trivial|loop|memory [--rounds 3]

trivial  1,000 trials of (x - 2)² by random search, as whole processes, beside Ray Tune with reused
         actors and Optuna with a journal file.
loop     An MLP's training loop in a trial that tracks all it has, beside the same loop in a bare
         process. Each has one thread and times itself, from its first epoch to its last.
memory   The private memory that a 1 GiB tensor adds to a trial that reads all of it. Linux only.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

TRIALS, EPOCHS, MIB = 1000, 30, 1 << 20
OBJECTIVE = {"metric": "loss", "mode": "min", "quiet": True}


def with_feedline():
    import feedline as fl

    space, search = {"x": {"uniform": [-9, 9]}}, {"trials": TRIALS, "sampler": "random"}
    fl.sweep(lambda trial: (trial.params["x"] - 2) ** 2, space, out="run", **search, **OBJECTIVE)


def with_ray_tune():
    from ray import tune

    from feedline.sharing.private_ray import private_ray

    with private_ray():
        results = tune.Tuner(
            lambda config: {"loss": (config["x"] - 2) ** 2},
            param_space={"x": tune.uniform(-9, 9)},
            tune_config=tune.TuneConfig(num_samples=TRIALS, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(Path("results").absolute()), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]


def with_optuna():
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = JournalStorage(JournalFileBackend("study.log"))
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
    study.optimize(lambda trial: (trial.suggest_float("x", -9, 9) - 2) ** 2, TRIALS)


def train(trial):
    """Return the seconds of the epochs. Without a trial it is the bare loop."""
    import torch
    from torch import nn

    import feedline as fl

    torch.set_num_threads(1)
    x = torch.randn(50_000, 32)
    loader = fl.Loader({"x": x, "y": (x.sum(1) > 0).long()}, 128, shuffle=True)
    layers = nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(128, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    if trial:
        trial.track(model=model, optimizer=optimizer, loader=loader)
    began = time.perf_counter()
    while loader.epoch < EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch["x"]), batch["y"])
            loss.backward()
            optimizer.step()
        if trial:  # Each report is the best so far, which is the dearest case.
            trial.report(loss=-loader.epoch, training=loss)
    return {"seconds": time.perf_counter() - began}


def bare_loop():
    Path("run").mkdir()
    Path("run/journal.jsonl").write_text(json.dumps({"metrics": train(None)}))


def swept_loop():
    import feedline as fl

    fl.sweep(train, {}, out="run", trials=1, steps=EPOCHS + 1, **OBJECTIVE)


def trivial(rounds):
    from stopwatch import in_turn

    peers = {"feedline": with_feedline, "Optuna": with_optuna, "Ray Tune": with_ray_tune}
    timings = in_turn({name: command_for(peer) for name, peer in peers.items()}, rounds)
    for name, timing in timings.items():
        ratio = timing.seconds / timings["feedline"].seconds
        print(f"{name:10}{timing.seconds:7.1f} s{ratio:7.2f} times feedline")


def loop(rounds):
    from stopwatch import timed

    seconds = {bare_loop: [], swept_loop: []}
    for _ in range(rounds):
        for way, found in seconds.items():
            rows = [entry.get("metrics", {}) for entry in timed(command_for(way), {}).journal]
            found += [row["seconds"] for row in rows if "seconds" in row]
            print(f"{way.__name__}: {found[-1]:.2f} s", file=sys.stderr)
    bare, swept = map(statistics.median, seconds.values())
    print(f"Bare {bare:.2f} s, in a trial {swept:.2f} s: {bare / swept:.3f} of the bare speed.")


def memory(rounds):
    import psutil
    import torch

    import feedline as fl

    def read(trial, data):
        total, used = data.sum(), psutil.Process().memory_info()
        return {"loss": total, "private": used.rss - used.shared}

    def private(function):
        with tempfile.TemporaryDirectory() as folder:
            run = fl.sweep(function, {}, out=folder, trials=rounds, jobs=1, **OBJECTIVE)
            return run.trials["private"].max()

    large, baseline = torch.ones(256 * MIB), private(fl.with_parameters(read, data=torch.ones(1)))
    ways = {"bound": fl.with_parameters(read, data=large), "captured": lambda t: read(t, large)}
    for name, function in ways.items():
        print(f"{name:10}{(private(function) - baseline) / MIB:6.1f} MiB a trial")


def command_for(function):
    return [Path(__file__).absolute(), "--child", function.__name__]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", nargs="?", choices=["trivial", "loop", "memory"], default="trivial")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        globals()[options.child]()
    else:
        globals()[options.case](options.rounds)
