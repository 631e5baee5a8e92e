"""`fl.sweep`: a search over the parameters of the user's own training function."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from feedline.api.run import Run
from feedline.common.usercode import Code
from feedline.sweeps.engines.options import EngineOptions
from feedline.sweeps.function.request import (
    FunctionRequest,
    reference_for,
    require_function_of_a_trial,
)
from feedline.sweeps.function.settings import parse
from feedline.sweeps.function.workload import FunctionWorkload
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.search.driver import run_sweep

if TYPE_CHECKING:
    from feedline.sweeps.function.trial import Trial


def sweep(
    function: "Callable[[Trial], Any]",
    space: Mapping[str, Any] | None = None,
    *,
    metric: str | Sequence[str] | None = None,
    mode: Literal["min", "max"] | Sequence[Literal["min", "max"]] | None = None,
    out: str | os.PathLike[str],
    constraints: Mapping[str, Mapping[str, float]] | None = None,
    repeats: int = 1,
    steps: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    sampler: Literal["tpe", "random", "grid"] | Mapping[str, Any] = "tpe",
    pruner: Literal["asha", "median", "none"] | Mapping[str, Any] | None = None,
    time: str | float | timedelta | None = None,
    trial_timeout: str | float | timedelta | None = None,
    start_with: Sequence[Mapping[str, Any]] = (),
    lag: int | None = None,
    keep: int | None = None,
    callbacks: Sequence[Any] = (),
    accept_changes: bool = False,
    retry_failed: bool = False,
    jobs: int | None = None,
    resources: Mapping[str, Any] | None = None,
    engine: Literal["local", "ray"] | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Run:
    """Call `function` with one trial after another, or resume the sweep in `out`.

    Args:
        function: Any callable of one `fl.Trial`. Large arrays that it captures, or that
            `fl.with_parameters` binds, are held once per machine.
        space: What a trial gets as `params`. Spaces are written as in an experiment file.
            Leave it out if the function asks for its parameters, as an objective of Optuna does.
        metric: The name under which the function reports the value to compare trials by,
            or a list of several. Default: `value`.
        mode: Whether a lower or a higher value is better, or that for each metric. Default: `min`.
        constraints: By metric, such as `{"latency": {"max": 5}}`. A trial outside them is never
            the best.
        repeats: A trial runs this often, with other seeds, and is ranked by the mean.
        out: The run folder.
        steps: How many reports a trial makes. ASHA needs this.
        trials: Default: a grid's size, as many as fit into `time`, or else 16. A larger number
            extends a finished sweep.
        seed: Decides the random parameters, and each trial's seed.
        sampler: A name, or a dict with its settings, such as `{"name": "tpe", "startup": 10}`.
        pruner: A name, or a dict such as `{"name": "asha", "grace": 2, "reduction": 4}`.
            Default: `asha` if `steps` is given. Otherwise `median` answers `should_prune`.
        accept_changes: Resume although the search, or the function's code or data, has changed.
        resources: Each worker's `cpus` and `gpus`, and a trial's number of `workers`.

    The other arguments are those of `fl.tune`. It needs no `__main__` guard. An interruption takes
    a checkpoint, then raises KeyboardInterrupt.
    """
    require_function_of_a_trial(function)
    search = {
        "metric": metric,
        "mode": mode,
        "constraints": constraints,
        "repeats": repeats,
        "steps": steps,
        "trials": trials,
        "sampler": sampler,
        "pruner": pruner,
        "time": time,
        "trial_timeout": trial_timeout,
        "start_with": start_with,
        "lag": lag,
        "keep": keep,
    }
    settings = {"seed": seed, "params": space, "search": search, "resources": resources}
    experiment = parse({"function": reference_for(function), **settings}, "The sweep")
    code = Code(objects={experiment.function: function})
    workload = FunctionWorkload(FunctionRequest(experiment, code))
    options, observer = EngineOptions(engine, jobs, address), Observer(quiet=quiet)
    results = run_sweep(
        workload,
        Path(out),
        options,
        observer,
        callbacks,
        accept_changes=accept_changes,
        retry_failed=retry_failed,
    )
    return Run._after_sweep(results, function)
