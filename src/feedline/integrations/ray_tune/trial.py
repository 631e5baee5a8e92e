"""One trial as a Tune trainable, for a search and a scheduler that are not feedline's."""

from pathlib import Path
from typing import Any

from ray import tune

from feedline.errors import ArgumentError, WorkFailed
from feedline.experiment.settings import Experiment
from feedline.experiment.trials import config_for, derived_settings
from feedline.integrations.ray_tune.configs import TRIAL, configured, search_space
from feedline.search.engines.ray.callbacks import tune_metrics
from feedline.search.engines.ray.cluster import plan_on_cluster
from feedline.search.engines.ray.parcel import Parcel
from feedline.search.events import Failed, Reported

CHECKPOINT = "checkpoint.safetensors"


def trial_class(experiment: Experiment) -> type:
    return type("feedline", (TuneTrial,), {"experiment": experiment, "__module__": __name__})


class TuneTrial(tune.Trainable):
    experiment: Experiment

    @classmethod
    def search_space(cls) -> dict[str, Any]:
        """The experiment's ranges and choices, for `param_space`."""
        return search_space(cls.experiment)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        configured(cls.experiment, config)  # A mistake in the config shows before any actor starts.
        return tune.PlacementGroupFactory([plan_on_cluster(cls.experiment, None).bundle])

    def setup(self, config: dict[str, Any], parcel: Parcel) -> None:  # type: ignore[override]
        import torch

        from feedline.loading import topology
        from feedline.loading.distributed import DistributedContext
        from feedline.training.trial import TrialState

        self._setting = parcel.open(Path(self.logdir))
        self._dist = DistributedContext(topology().device)
        torch.set_num_threads(self._setting.threads)
        experiment = configured(self.experiment, config)
        # From the experiment as it was written, so that they are the same for all configs.
        derived = derived_settings(self.experiment, len(self._setting.folds[0].train))
        point = experiment.space.corner_points()[0]
        self._standing = TrialState(config_for(experiment, derived, point, config.get(TRIAL, 0)))
        self._group: Any = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # `with_parameters` has run `setup` again.

    def _started(self) -> Any:
        """The trial's models. They are built on first use, since a checkpoint may come before."""
        from feedline.training.group import SingleTrial

        if self._group is None:
            standing, setting = self._standing, self._setting
            self._group = SingleTrial(
                standing.config, setting.folds, setting.code, self._dist, standing.restored
            )
        return self._group

    def step(self) -> dict[str, Any]:
        from feedline.training.learner import Diverged
        from feedline.training.runner import failure
        from feedline.training.trial import diverged

        config, setting = self._standing.config, self._setting
        group = self._started()
        try:
            group.train(pause=lambda: False)
            members = group.finish_epoch()[config.number]
        except Diverged as error:
            raise WorkFailed(f"The trial {diverged(config.number, error).reason}") from None
        except Exception as error:
            failed = failure(error, config, setting.folds[0], setting.code, self._dist)
            raise WorkFailed(failed.reason) from error
        ended, *outcome = self._standing.record(members, group, seconds={})
        assert isinstance(ended, Reported)
        if outcome and isinstance(outcome[0], Failed):
            raise WorkFailed(outcome[0].reason)
        return tune_metrics(ended.metrics, ended.step) | {"done": ended.last}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        from feedline.training.checkpoint import pack

        Path(checkpoint_dir, CHECKPOINT).write_bytes(self._standing.checkpoint(self._started()))
        for index, weights in enumerate(self._standing.best_weights):
            Path(checkpoint_dir, f"weights-{index}.safetensors").write_bytes(pack(weights))

    def load_checkpoint(self, checkpoint: Any) -> None:
        from feedline.training.trial import TrialState

        content = Path(checkpoint, CHECKPOINT).read_bytes()
        self._standing, self._group = TrialState.restore(self._standing.config, content), None
        try:
            self._started()
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(
                "The checkpoint is of another model or optimizer than this config describes. Let "
                f"the scheduler change only what keeps their shapes, such as the lr.\n{error}"
            ) from error
