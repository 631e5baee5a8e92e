"""The image sweep with `fl.sweep` and `fl.cached`, or with `--trials 1` one trial, timed inside."""

import time
from pathlib import Path

import image_workload as workload

import feedline as fl


def dataset(options, tally=None):
    images = workload.Decode(options)
    if options.cache == "both":
        images = fl.cached(images, static=True)
    data = workload.Augment(images, tally)
    return data if options.cache == "none" else fl.cached(data)


def train(trial, data, epochs, width):
    model, optimizer = workload.learner(trial.params["lr"], width)
    loader = fl.Loader(data, trial.params["batch_size"], shuffle=True, device="cpu")
    trial.track(model=model, optimizer=optimizer, loader=loader)
    for _ in range(trial.step, epochs):
        trial.report(loss=workload.epoch(model, optimizer, loader))


def sweep(options):
    data = dataset(options, tally=options.notes)
    run = fl.sweep(
        fl.with_parameters(train, data=data, epochs=options.epochs, width=options.width),
        {name: {"choice": values} for name, values in workload.grid(options).items()},
        metric="loss",
        mode="min",
        sampler="grid",
        jobs=2,
        resources={"gpus": 0},
        out="run",
        quiet=True,
    )
    lengths = [len(trial["history"]) for trial in run.to_dict()["trials"]]
    assert lengths == [options.epochs] * options.trials


def alone(options):
    """Train with and without a cache, a batch of each in turn, so that noise hits both alike."""
    ways, seconds = [], [0.0, 0.0]
    for seed, cache in enumerate(["none", "epoch"]):
        options.cache = cache
        learner = workload.learner(1e-3, options.width)
        began = time.perf_counter()
        loader = fl.Loader(
            dataset(options), min(workload.BATCH_SIZES), True, seed=seed, device="cpu"
        )
        ways.append((learner, iter(loader)))
        seconds[seed] += time.perf_counter() - began
    for _ in range(len(loader)):
        for way, (learner, batches) in enumerate(ways):
            began = time.perf_counter()
            workload.epoch(*learner, [next(batches)])
            seconds[way] += time.perf_counter() - began
    with Path(options.notes).open("a") as file:
        print(*seconds, file=file)


if __name__ == "__main__":
    options = workload.arguments()
    (alone if options.trials == 1 else sweep)(options)
