"""One trial as a Tune trainable, for a search and a scheduler that are not feedline's."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ray import tune

from feedline.errors import ArgumentError, WorkFailed, suggest
from feedline.sweeps.engines.assets import PortableAssets
from feedline.sweeps.engines.plan import plan_for
from feedline.sweeps.engines.ray.callbacks import tune_metrics
from feedline.sweeps.engines.ray.cluster import bundle_of, live_nodes
from feedline.sweeps.events import Failed, Reported
from feedline.sweeps.settings.spaces import (
    Choice,
    dimension_of,
    entries,
    is_space,
    kind_and_content,
    options_of,
)
from feedline.tabular.encoding.choices import SECTION, is_searched
from feedline.tabular.experiment.settings import Experiment, parse
from feedline.tabular.experiment.trials import config_for, derived_settings

TRIAL = "trial"
"""The key of a config that stands for a trial's number."""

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
        # A mistake in the config shows before any actor starts.
        _variant(cls.experiment, configured(cls.experiment, config))
        plan = plan_for(cls.experiment, None, live_nodes())
        return tune.PlacementGroupFactory([bundle_of(plan)])

    def setup(self, config: dict[str, Any], assets: PortableAssets) -> None:  # type: ignore[override]
        import torch

        from feedline.data.loader import topology
        from feedline.sweeps.engines.distributed import DistributedContext
        from feedline.tabular.training.trial import TrialState
        from feedline.tabular.training.variants import folds_of

        opened = assets.open(Path(self.logdir))
        self._code = opened.code
        self._dist = DistributedContext(topology().device)
        torch.set_num_threads(self.experiment.resources.cpus)
        experiment = configured(self.experiment, config)
        # From the experiment as it was written, so that they are the same for all configs.
        derived = derived_settings(self.experiment, opened.data[0])
        point, variant = experiment.space.corner_points()[0], _variant(self.experiment, experiment)
        own = config_for(experiment, derived, point, config.get(TRIAL, 0))
        self._state = TrialState(own.model_copy(update={"variant": variant}))
        self._folds = folds_of(variant, opened.data)
        self._unit = experiment.unit
        self._group: Any = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True  # `with_parameters` has run `setup` again.

    def _started(self) -> Any:
        """The trial's models. They are built on first use, since a checkpoint may come before."""
        from feedline.tabular.training.runner import group_of_one

        if self._group is None:
            self._group = group_of_one(
                self._state.config, self._folds, self._code, self._dist, self._state.restored
            )
        return self._group

    def step(self) -> dict[str, Any]:
        from feedline.tabular.training.learner import Diverged
        from feedline.tabular.training.runner import failure
        from feedline.tabular.training.trial import diverged

        config = self._state.config
        group = self._started()
        try:
            group.train(pause=lambda: False)
            members = group.validate()[config.number]
            if isinstance(members, Diverged):
                raise members
        except Diverged as error:
            raise WorkFailed(f"The trial {diverged(config.number, error).reason}") from None
        except Exception as error:
            failed = failure(error, config, self._folds[0], self._code, self._dist)
            raise WorkFailed(failed.reason) from error
        ended, *outcome = self._state.record(members, group, seconds={})
        assert isinstance(ended, Reported)
        if outcome and isinstance(outcome[0], Failed):
            raise WorkFailed(outcome[0].reason)
        return tune_metrics(ended.metrics, ended.step, self._unit) | {"done": ended.last}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        from feedline.sweeps.runs.checkpoint import pack

        Path(checkpoint_dir, CHECKPOINT).write_bytes(self._state.checkpoint(self._started()))
        for index, weights in enumerate(self._state.recorder.best_state):
            Path(checkpoint_dir, f"weights-{index}.safetensors").write_bytes(pack(weights))

    def load_checkpoint(self, checkpoint: Any) -> None:
        from feedline.tabular.training.trial import TrialState

        content = Path(checkpoint, CHECKPOINT).read_bytes()
        self._state, self._group = TrialState(self._state.config, content), None
        try:
            self._started()
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(
                "The checkpoint is of another model or optimizer than this config describes. Let "
                "the scheduler change only what keeps their shapes, such as the lr. To "
                f"restore a Tuner that began with the mlp, set model.class to mlp.\n{error}"
            ) from error


def search_space(experiment: Experiment) -> dict[str, Any]:
    """A Tune domain for each outermost space, by its dotted name."""
    return {
        name: _domains(holder[key])
        for name, (holder, key) in _slots(experiment.to_dict()).items()
        if is_space(holder[key])
    }


def _domains(value: Any) -> Any:
    if not is_space(value):
        if isinstance(value, dict):
            return {key: _domains(item) for key, item in value.items()}
        return list(map(_domains, value)) if isinstance(value, list) else value
    kind, content = kind_and_content(value)
    if "step" in value:  # Tune's steps count from 0, and not from the low end.
        return tune.choice(list(_all(value)))
    match kind:
        case "choice":
            return tune.choice(_domains(content))
        case "int":
            whole = tune.lograndint if value.get("log") else tune.randint
            return whole(content[0], content[1] + 1)
        case "layers":
            return tune.choice([_domains([content["width"]] * n) for n in _all(content["depth"])])
    return (tune.uniform if kind == "uniform" else tune.loguniform)(*content)


def _all(numbers: Any) -> Iterator[Any]:
    for option in options_of(numbers):
        if is_space(option) and not isinstance(dimension := dimension_of(option), Choice):
            yield from map(dimension.nth, range(dimension.size))
        else:
            yield option


def configured(experiment: Experiment, config: Mapping[str, Any]) -> Experiment:
    """The experiment with the config's values in place, checked like any other."""
    settings = experiment.to_dict()
    # `train.optimizer` before `train.optimizer.lr`, which is then set in the new value.
    for name in sorted(config.keys() - {TRIAL}, key=len):
        slots = _slots(settings)
        parent, _, key = name.rpartition(".")
        if name in slots:
            holder, step = slots[name]
        elif parent == "model.params":
            holder, step = settings["model"]["params"], key
        elif parent in slots and _is_mapping(value := slots[parent][0][slots[parent][1]]):
            holder, step = value, key
        else:
            raise ArgumentError(
                f"The config has the key {name!r}, which is no setting under model.params or "
                f"train, and no searched input. {suggest(name, [*slots, TRIAL])}"
            )
        holder[step] = copy.deepcopy(config[name])
    return parse(settings)


def _variant(written: Experiment, experiment: Experiment) -> dict[str, str]:
    """The options that a configured `experiment` takes, of those that `written` has encoded."""
    middle = experiment.space.corner_points()[0].values.get(SECTION, {})
    return written.data.variant((experiment.data.inputs or {}) | middle)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict) and not is_space(value)


def _slots(settings: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The container and the key of each value that a config may set, by its dotted name."""

    def within(holder: Any, prefix: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
        for key, value in entries(holder):
            yield f"{prefix}.{key}", (holder, key)
            if not is_space(value):
                yield from within(value, f"{prefix}.{key}")

    model = within(settings["model"]["params"], "model.params")
    inputs = settings["data"]["inputs"] or {}
    searched = tuple(f"{SECTION}.{name}." for name in inputs if is_searched(inputs[name]))
    data = (slot for slot in within(inputs, SECTION) if f"{slot[0]}.".startswith(searched))
    return dict([*data, *model, *within(settings["train"], "train")])
