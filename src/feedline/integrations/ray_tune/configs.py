"""Between an experiment's settings and Tune's: a search space out, and each config back in."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from ray import tune

from feedline.errors import ArgumentError, suggest
from feedline.experiment.settings import Experiment, parse
from feedline.search.spaces import entries, is_space, options_of

TRIAL = "trial"
"""The key of a config that stands for a trial's number."""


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
    [(kind, content)] = value.items()
    match kind:
        case "choice":
            return tune.choice(_domains(content))
        case "int":
            return tune.randint(content[0], content[1] + 1)
        case "layers":
            return tune.choice([_domains([content["width"]] * n) for n in _all(content["depth"])])
    return (tune.uniform if kind == "uniform" else tune.loguniform)(*content)


def _all(whole_numbers: Any) -> Iterator[int]:
    for option in options_of(whole_numbers):
        yield from range(option["int"][0], option["int"][1] + 1) if is_space(option) else [option]


def configured(experiment: Experiment, config: Mapping[str, Any]) -> Experiment:
    """The experiment with the config's values in place, checked like any other."""
    settings = experiment.to_dict()
    # `train.optimizer` before `train.optimizer.lr`, which then lies in the new value.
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
                f"train. {suggest(name, [*slots, TRIAL])}"
            )
        holder[step] = copy.deepcopy(config[name])
    return parse(settings)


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
    return dict([*model, *within(settings["train"], "train")])
