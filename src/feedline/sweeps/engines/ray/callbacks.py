"""The user's Tune callbacks, which see one Tune trial for each trial of the sweep."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from ray.tune import Callback
from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial

from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.study import Study, TrialRecord


class _ShownTrial(Trial):
    """Tune does not run this trial. What callbacks write for it goes into the run folder."""

    def __init__(self, record: TrialRecord, run: Path) -> None:
        name = f"{record.kind}_{record.number}"
        super().__init__(
            "feedline",
            config=dict(record.params),
            evaluated_params=dict(record.params),
            trial_id=f"{run.name}_{name}",
            trial_name_creator=lambda trial: name,
            stub=True,
        )
        self._run = run
        self.reports_shown = 0

    @property
    def experiment_dir_name(self) -> str:
        return self._run.name

    @property
    def local_experiment_path(self) -> str:
        return str(self._run / "tune")

    @property
    def local_path(self) -> str:
        return str(Path(self.local_experiment_path, str(self)))

    path = local_path

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)


class TuneCallbacks:
    """A listener that follows the records, so a report that a retry repeats is shown once."""

    def __init__(self, callbacks: Sequence[Callback], run: Path) -> None:
        self._callbacks, self._run = CallbackList(list(callbacks)), run
        self._open: dict[TrialRecord, _ShownTrial] = {}
        self._shown_before: dict[TrialRecord, int] = {}
        self._trials: list[Trial] = []
        self._calls = 0

    def __enter__(self) -> Self:
        self._callbacks.setup(stop=None, num_samples=None, total_num_samples=None)
        return self

    def __exit__(self, *exception: object) -> None:
        self._callbacks.on_experiment_end(trials=self._trials)

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        self._shown_before.setdefault(record, len(record.history))
        # Loggers take the parameters at the start, and a function may have yet to ask for them.
        if record.params or record.history:
            self._show_results(record)

    def _begin(self, record: TrialRecord) -> _ShownTrial:
        if record not in self._open:
            self._open[record] = trial = _ShownTrial(record, self._run)
            trial.reports_shown = self._shown_before[record]
            self._trials.append(trial)
            trial.init_local_path()
            trial.set_status(Trial.RUNNING)
            self._callbacks.on_trial_start(**self._about(trial))
        return self._open[record]

    def ended(self, record: TrialRecord, study: Study) -> None:
        self._show_results(record)
        del self._shown_before[record]
        trial = self._open.pop(record)
        if record.state == "failed":
            trial.set_status(Trial.ERROR)
            self._callbacks.on_trial_error(**self._about(trial))
        else:
            trial.set_status(Trial.TERMINATED)
            self._callbacks.on_trial_complete(**self._about(trial))

    def _show_results(self, record: TrialRecord) -> None:
        trial = self._begin(record)
        while trial.reports_shown < len(record.history):
            trial.reports_shown += 1
            result = _result(record, trial)
            self._callbacks.on_trial_result(**self._about(trial), result=result)
            trial.update_last_result(result)

    def _about(self, trial: Trial) -> dict[str, Any]:
        self._calls += 1
        return {"iteration": self._calls, "trials": self._trials, "trial": trial}


def tune_metrics(metrics: Metrics, step: int, unit: str) -> dict[str, Any]:
    """Tune's schedulers and loggers know NaN for an undefined metric, but not None."""
    return {name: math.nan if v is None else v for name, v in metrics.items()} | {unit: step}


def _result(record: TrialRecord, trial: _ShownTrial) -> dict[str, Any]:
    step = trial.reports_shown
    seconds = [sum(activities.values()) for activities in record.seconds[:step]]
    return {
        **tune_metrics(record.history[step - 1], step, record.unit),
        "training_iteration": step,
        "done": record.state != "unfinished" and step == len(record.history),
        "trial_id": trial.trial_id,
        "timestamp": int(time.time()),
        "time_this_iter_s": seconds[-1],
        "time_total_s": sum(seconds),
        "config": trial.config,
    }
