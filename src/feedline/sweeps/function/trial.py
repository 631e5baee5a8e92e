"""`fl.Trial`: what the user's function is given."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from feedline.common.identity import Settings
from feedline.common.reads import unrecorded
from feedline.sweeps.function.trial_run import TrialRun
from feedline.sweeps.runs.folder import made_for_trial

_ONLY_IN_OPTUNA = {
    "study": "Give the study's settings to fl.sweep, and watch its trials with callbacks=. To "
    "prune, use feedline's callbacks, or trial.report and trial.should_prune.",
    "distributions": "trial.params has the values.",
    "datetime_start": "Read the clock at the start of the function.",
}


class Trial(Settings):
    """One call of the swept function, with its parameters. The sweep creates it.

    Attributes:
        number: Its number in the sweep, from 0.
        seed: The global generators were seeded with this before the call.
        device: Its device, which is also that of a loader with `device="auto"`.
    """

    def __init__(self, run: TrialRun) -> None:
        self._run = run
        self.params, self.number, self.seed = run.job.params, run.job.number, run.job.seed
        self.device = run.device

    def _stands_for(self) -> SimpleNamespace:
        public = {name: value for name, value in vars(self).items() if name != "_run"}
        return SimpleNamespace(**public | {"params": self.params}, step=self._run.recorder.step)

    if not TYPE_CHECKING:  # A type checker would accept every name.

        def __getattr__(self, name: str) -> Any:
            if fix := _ONLY_IN_OPTUNA.get(name):
                raise AttributeError(f"feedline's trial has no `{name}`. {fix}")
            return object.__getattribute__(self, name)

    @property
    def params(self) -> dict[str, Any]:
        """The space, with a value in place of each range and choice, and what was suggested.

        After the first suggestion, each use gives a new dict, as in Optuna.
        """
        own: dict[str, Any] = vars(self)["params"]
        return own | values if (values := self._run.suggestions.values) else own

    @params.setter
    def params(self, params: dict[str, Any]) -> None:
        vars(self)["params"] = params

    @property
    def step(self) -> int:
        """The number of reports so far, those before a resume included."""
        self._run.approach_loop(in_header=True)
        return self._run.recorder.step

    @property
    def folder(self) -> Path:
        """A folder in the run for this trial's own files. It is created when it is first used."""
        with unrecorded():
            return made_for_trial(self._run.job.folder)

    def track(self, /, **objects: Any) -> None:
        """Keep these in checkpoints and at the best report, and restore them in a resumed trial.

        Each has `state_dict` and `load_state_dict`, or is a random generator or a plain dict for
        counters. Checkpoints are taken just before the first tracked `fl.Loader` delivers a
        global batch.
        """
        self._run.track(objects)

    def report(self, /, *unnamed: Any, **metrics: Any) -> None:
        """Record numbers or one-element tensors. If the trial is pruned, this does not return.

        Optuna's form, `report(value, step)`, always returns, and `should_prune` follows it.
        """
        self._run.report(metrics, unnamed)

    def should_prune(self) -> bool:
        """Whether to raise `optuna.TrialPruned`, judged by the last `report(value, step)`."""
        return self._run.should_prune()

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        """Return the trial's value of a real parameter, as Optuna does."""
        return self._run.suggestions.real(name, low, high, step, log)

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        """Return the trial's value of a whole parameter. Both ends are included."""
        return self._run.suggestions.integer(name, low, high, step, log)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """Return the trial's pick among `choices`, which may be any objects."""
        return self._run.suggestions.option(name, choices)

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        """Optuna's older name for `suggest_float`."""
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        """Optuna's older name for `suggest_float` with `log=True`."""
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        """Optuna's older name for `suggest_float` with `step=q`."""
        return self.suggest_float(name, low, high, step=q)

    def set_user_attr(self, key: str, value: Any) -> None:
        """Keep a value with the trial's results. What JSON cannot hold is kept as text."""
        self._run.set_user_attr(str(key), value)

    @property
    def user_attrs(self) -> dict[str, Any]:
        """What `set_user_attr` has set."""
        return dict(self._run.user_attrs)

    def checkpoint(self) -> None:
        """Mark a safe point, in a loop that tracks no `fl.Loader`. It saves only if that is due."""
        self._run.checkpoint()

    def __repr__(self) -> str:
        return f"<Trial {self.number}: {self.params}>"
