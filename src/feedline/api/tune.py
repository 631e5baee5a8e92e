"""`fl.tune`: the command of the same name, from Python."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from feedline.api.run import Run
from feedline.experiment.request import Request, Source
from feedline.experiment.workload import TableWorkload
from feedline.search.driver import run_sweep
from feedline.search.engines import EngineOptions
from feedline.search.observer import Observer


def tune(
    experiment: Source,
    *,
    data: Any = None,
    model: Any = None,
    out: str | os.PathLike[str] | None = None,
    trials: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    engine: Literal["local", "ray"] | None = None,
    address: str | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
) -> Run:
    """Run a sweep, or resume the one in `out`, and return it when it is finished.

    Args:
        experiment: An experiment file, a dict of the same form, or a run folder to go on with.
        data: A data frame or a path, in place of `data.path`.
        model: A `torch.nn.Module` class, in place of `model.class`.
        out: The run folder. Default: one under `runs`, named after the experiment or the data.
        trials: In place of `search.trials`. More than before extend a finished sweep.
        epochs: In place of `train.epochs`.
        seed: In place of `seed`.
        jobs: How many trials run at once. Default: as many as the cores and GPUs allow.
        engine: Where they run. Default: `local`, or `ray` if there is an `address`.
        address: A Ray cluster's. Default: a private instance on this machine.
        callbacks: Ray Tune's, for the `ray` engine.
        quiet: Write only warnings to standard error.

    It needs no `__main__` guard. An interruption takes a checkpoint, then raises KeyboardInterrupt.
    """
    request = Request.of(experiment, data=data, model=model)
    request = request.with_overrides(trials=trials, epochs=epochs, seed=seed)
    path = request.default_out if out is None else Path(out)
    run_sweep(
        TableWorkload(request),
        path,
        EngineOptions(engine, jobs, address, callbacks),
        Observer(quiet=quiet),
    )
    return Run(path, model=model)
