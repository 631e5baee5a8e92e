"""`fl.Run`: a run folder, opened for reading."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.api.workloads import read_results, stored_workload, table_results
from feedline.common.formatting import counted, short
from feedline.errors import ArgumentError
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.observer import Observer

if TYPE_CHECKING:
    import polars as pl
    from torch import nn

    from feedline.sweeps.runs.results import Results
    from feedline.tabular.encoding.encoders import Encoders
    from feedline.tabular.experiment.predictor import Predictor


class Run:
    """A sweep's results at the moment it was opened, whether it is finished or not.

    A run folder cannot hold code that was defined in a notebook or a script. If the sweep used
    such code, pass it again: the class as `model`, the swept function as `function`, and classes
    of encoders as `encoders`.

    Opening a run executes none of the folder's code. `model`, `models`, `encoders`, `inputs`,
    `predict`, `export` and `replay` do execute it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        model: Any = None,
        function: Any = None,
        encoders: Sequence[type] = (),
    ) -> None:
        self._hold(read_results(RunFolder(Path(path))), model, function, encoders)

    @classmethod
    def _after_sweep(cls, results: "Results", function: Any) -> "Run":
        """Take the sweep's own results, since a long journal is slow to read again."""
        run = cls.__new__(cls)
        run._hold(results, None, function, ())
        return run

    def _hold(
        self, results: "Results", model: Any, function: Any, encoders: Sequence[type]
    ) -> None:
        self._folder, self._results = results.folder, results
        self._class, self._function, self._encoders = model, function, encoders

    @property
    def path(self) -> Path:
        return self._folder.root

    @property
    def best(self) -> dict[str, Any] | None:
        """The best trial as `show --json` gives it, or None while no trial is complete."""
        best = self._results.study.best
        return copy.deepcopy(self._results.trial(best)) if best else None

    @property
    def front(self) -> list[dict[str, Any]]:
        """The complete trials that no other beats in all metrics, in the order of the first."""
        return copy.deepcopy(list(map(self._results.trial, self._results.study.front)))

    @property
    def ensemble(self) -> dict[str, Any] | None:
        """The ensemble as `show --json` gives it, or None if there is none, or none yet."""
        return self.to_dict().get("ensemble")

    @property
    def baseline(self) -> dict[str, float | None]:
        """The metrics of always answering with the training rows' class shares, or their mean."""
        return self._results.baseline()

    @property
    def tasks(self) -> dict[str, dict[str, dict[str, float | None]]]:
        """The test metrics of each task, by multilabel and task, as `show --json` gives them."""
        return dict(self.to_dict().get("tasks", {}))

    @property
    def trials(self) -> "pl.DataFrame":
        """One row for each trial: its state, its parameters, its value and its other metrics."""
        return self._results.frame()

    def to_dict(self) -> dict[str, Any]:
        """What `show --json` prints."""
        return copy.deepcopy(self._results.to_dict())

    def state(self, name: str, *, trial: int | None = None) -> Any:
        """The state of what a function's best trial, or the given one, tracked as `name`.

        It is the state at the trial's end if that returned its value, or else at its best report.
        """
        from feedline.sweeps.function.results import FunctionResults

        if self._results.manifest.workload == "command":
            raise ArgumentError(
                f"{self._folder.path} swept a command, which tracks no state. What trial n has "
                f"saved in {{trial.folder}} is in {self._folder.path / 'trials/<n>/files'}."
            )
        if not isinstance(self._results, FunctionResults):
            raise ArgumentError(f"{self._folder.path} tuned a table. Use run.model.state_dict().")
        return self._results.state(name, trial)

    @property
    def models(self) -> "list[nn.Module]":
        """The best trial's models on the CPU, ready to evaluate: one per fold and repeat.

        They never include those of the final fit, which `predict` uses if the run has one.
        """
        return [member.network.model for member in self._predictor.best]

    @property
    def model(self) -> "nn.Module":
        """The best trial's model, or the first of its `models`."""
        return self.models[0]

    @property
    def encoders(self) -> "list[Encoders]":
        """The fitted encoders of each fold."""
        return list(self._predictor.fold_encoders)

    def inputs(self, data: Any, fold: int = 0) -> Any:
        """What `models[fold]` takes for these rows: a tensor, or a dict if it names its columns."""
        return self._predictor.inputs(data, fold)

    def predict(
        self,
        data: Any,
        *,
        threshold: float | Mapping[str, float] | None = None,
        allow_empty: str | Sequence[str] = (),
    ) -> "pl.DataFrame":
        """One row of predictions for each row of a file, a frame or a list of dicts, in order.

        Args:
            data: A path, a data frame or a list of dicts.
            threshold: The probability from which the positive class is predicted, in place of the
                run's own. A dict gives one by label.
            allow_empty: Inputs that all rows may lack, although no training row did.
        """
        import polars as pl

        allowed = [allow_empty] if isinstance(allow_empty, str) else allow_empty
        observer = Observer(quiet=True)
        frames = self._predictor.frames(data, observer, threshold=threshold, allow_empty=allowed)
        return pl.concat(frames)

    def export(
        self, path: str | os.PathLike[str], *, threshold: float | Mapping[str, float] | None = None
    ) -> None:
        """Write what `predict` does as one ONNX file, which takes the raw columns."""
        from feedline.tabular.export.file import export_run

        results, observer = table_results(self._results), Observer(quiet=True)
        export_run(results, self._predictor, Path(path).expanduser(), observer, threshold)

    def replay(self, trial: int, *, data: Any = None) -> dict[str, Any]:
        """Train a trial again in this process, and return it. An error in the model is raised."""
        from feedline.sweeps.search.replay import replay_trial

        if not isinstance(trial, int):
            raise ArgumentError(f"trial is {trial!r}. Give a trial's number.")
        workload = stored_workload(
            self._results, self._function, self._encoders, data=data, model=self._class
        )
        record = replay_trial(workload, self._results, trial, Observer(quiet=True), catch=False)
        return self._results.trial(record)

    @cached_property
    def _predictor(self) -> "Predictor":
        from feedline.data.loader.ranks import CPU
        from feedline.tabular.experiment.predictor import Predictor

        return Predictor(table_results(self._results), self._class, CPU, self._encoders)

    def __repr__(self) -> str:
        study = self._results.study
        found = counted(len(study.trials), "trial")
        if study.best is not None:
            found += f"; best is {study.best.number}, {study.metric} {short(study.best.value)}"
        return f"<Run {self._folder.path}: {found}>"
