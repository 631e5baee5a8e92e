"""Objectives of Optuna under `fl.sweep`, beside Optuna's own study.

    python benchmarks/objectives.py quality|trivial [--seeds 10]

quality  The best of 100 trials on standard test functions, with one job, over ten seeds.
trivial  1,000 trials with three suggestions each, as whole processes, beside a journal file.
"""

import argparse
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

import feedline as fl


def branin(trial):
    x, y = trial.suggest_float("x", -5, 10), trial.suggest_float("y", 0, 15)
    valley = y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def rosenbrock(trial):
    x = [trial.suggest_float(f"x{i}", -2, 2) for i in range(4)]
    return sum(100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2 for i in range(3))


def styblinski_tang(trial):
    x = [trial.suggest_float(f"x{i}", -5, 5) for i in range(5)]
    return sum(each**4 - 16 * each**2 + 5 * each for each in x) / 2


def conditional(trial):
    count = trial.suggest_int("count", 1, 3)
    return sum((trial.suggest_float(f"x{i}", -5, 5) - i) ** 2 - 1 for i in range(count))


def trivial_objective(trial):
    x, y = trial.suggest_float("x", -9, 9), trial.suggest_int("y", -9, 9)
    return (x - 2) ** 2 + y**2 + trial.suggest_categorical("z", [0, 1, 2])


def best_of_feedline(objective, trials, **options):
    with tempfile.TemporaryDirectory() as folder:
        run = fl.sweep(objective, trials=trials, out=f"{folder}/run", quiet=True, **options)
        return run.best["metrics"]["value"]


def best_of_optuna(objective, trials, seed=0, storage=None):
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, trials)
    return study.best_value


def quality(seeds):
    for objective in (branin, rosenbrock, styblinski_tang, conditional):
        for name, bests in {
            "feedline": [best_of_feedline(objective, 100, seed=seed, jobs=1) for seed in seeds],
            "Optuna": [best_of_optuna(objective, 100, seed) for seed in seeds],
        }.items():
            error = statistics.stdev(bests) / math.sqrt(len(bests))
            print(f"{objective.__name__}, {name}: {statistics.mean(bests):.4g} ± {error:.2g}")


def trivial_feedline():
    best_of_feedline(trivial_objective, 1000)


def trivial_optuna():
    with tempfile.TemporaryDirectory() as folder:
        storage = JournalStorage(JournalFileBackend(f"{folder}/study.log"))
        best_of_optuna(trivial_objective, 1000, storage=storage)


def trivial():
    for case in ["trivial_feedline", "trivial_optuna"] * 2:
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, __file__, case], check=True)
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        print(f"{case}: {time.perf_counter() - began:.1f} s, with {cpu:.1f} s of CPU time")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (quality, trivial, trivial_feedline, trivial_optuna)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=cases)
    parser.add_argument("--seeds", type=int, default=10)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    arguments = parser.parse_args()
    if arguments.case == "quality":
        quality(range(arguments.seeds))
    else:
        cases[arguments.case]()
