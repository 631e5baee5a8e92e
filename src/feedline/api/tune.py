"""`fl.tune`: the command of the same name, from Python."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from feedline.api.run import Run
from feedline.api.workloads import workload_for
from feedline.sweeps.engines.options import EngineOptions
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.search.driver import run_sweep
from feedline.tabular.encoding.encoder_classes import with_named_encoders


def tune(
    experiment: str | os.PathLike[str] | Mapping[str, Any],
    *,
    data: Any = None,
    model: Any = None,
    split: str | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    trials: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    threshold: float | Mapping[str, float] | None = None,
    time: str | float | timedelta | None = None,
    trial_timeout: str | float | timedelta | None = None,
    start_with: Sequence[Mapping[str, Any]] | None = None,
    lag: int | None = None,
    keep: int | None = None,
    accept_changes: bool = False,
    retry_failed: bool = False,
    jobs: int | None = None,
    engine: Literal["local", "ray"] | None = None,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
) -> Run:
    """Run a sweep, or resume the one in `out`, and return it when it is finished.

    Args:
        experiment: An experiment file, a dict of the same form, a folder of images with a
            sub-folder for each class, or a run folder to continue.
        data: A data frame or a path, in place of `data.path`.
        model: A `torch.nn.Module` class, in place of `model.class`.
        split: In place of `data.split`, such as "random" or `{"group": "patient"}`.
        out: The run folder. Default: one under `runs`, named after the experiment or the data.
        trials: In place of `search.trials`. A larger number extends a finished sweep.
        epochs: In place of `train.epochs`.
        seed: In place of `seed`.
        threshold: In place of `search.threshold`.
        time: A time limit, such as "2h". When it is reached, running trials take a checkpoint,
            and the same call continues the sweep later. Without `trials`, it is the only limit.
        trial_timeout: A trial that reports nothing for this long fails.
        start_with: Points to try first, each with some searched values by name.
        lag: Trial n uses only the results of trials up to n - lag, so that a parallel sweep is
            reproducible.
        keep: Only this many of the best trials keep their weights, and an ensemble's members.
        accept_changes: Resume although the space, `start_with`, the sampler, the pruner or values
            that your code reads have changed. For a function, this also covers its code and data.
        retry_failed: Run the failed trials again, with their parameters and from their checkpoints.
        jobs: How many trials run at once. Default: as many as the cores and GPUs allow.
        engine: Where trials run. Default: `local`, or `ray` if there is an `address`.
        address: The address of a Ray cluster. Default: a private instance on this machine.
        callbacks: Functions of `(trial, metrics)`. The `ray` engine also takes Ray Tune callbacks.
        quiet: Write only warnings to standard error.

    It needs no `__main__` guard. An interruption takes a checkpoint, then raises KeyboardInterrupt.
    """
    workload, path = workload_for(
        experiment,
        {"data": data, "model": model, "epochs": epochs, "split": split, "threshold": threshold},
        out=None if out is None else Path(out),
        seed=seed,
        trials=trials,
        time=time,
        trial_timeout=trial_timeout,
        start_with=start_with,
        lag=lag,
        keep=keep,
    )
    options, observer = EngineOptions(engine, jobs, address), Observer(quiet=quiet)
    run_sweep(
        workload,
        path,
        options,
        observer,
        callbacks,
        accept_changes=accept_changes,
        retry_failed=retry_failed,
    )
    _, encoders = with_named_encoders(experiment)
    return Run(path, model=model, encoders=list(encoders.values()))
