"""Writing an experiment as tidy YAML, for a person to edit."""

from collections.abc import Iterator
from typing import Any

from feedline.sweeps.settings.comparing import LONGEST_KEY, inline
from feedline.sweeps.settings.mistakes import KeyPath, dotted
from feedline.sweeps.settings.spaces import is_space
from feedline.tabular.encoding.spec import INPUT_TYPES
from feedline.tabular.experiment.settings.defaults import section_defaults
from feedline.tabular.experiment.settings.experiment import Experiment

_WIDTH = 100
_COMMENT_COLUMN = 34

_HEADER = """\
# A feedline experiment. Paths are relative to this file. Under model.params and train, any value
# may be searched: {choice: [...]}, {uniform: [a, b]}, {loguniform: [a, b]} or {int: [a, b]}.
# An input's type or setting may be a {choice: [...]} too.
"""
_COMMENTS = {
    "data.inputs": ", ".join([*INPUT_TYPES, "file.py:Encoder"]),
    "data.labels": "number, category or multilabel",
    "data.meta": "carried along, never shown to the model",
    "data.split": "random, {group: COLUMN} or {time: COLUMN}",
    "model.class": "tabular, mlp, or your own as model.py:Net",
    "train.epochs": "null: by the number of rows",
    "train.batch_size": "null: by the number of rows",
    "train.optimizer": "any of torch.optim",
    "train.schedule": "none, cosine or one_cycle",
    "search.sampler": "tpe, random or grid",
    "search.pruner": "asha, median or none",
    "search.folds": "above 1: cross-validation; auto: on a small table",
    "search.ensemble": "predict with a weighted mean of the best trials",
    "search.control": "true: also train the best parameters on shuffled labels",
    "resources": "per worker",
}
# Settings that are shown even at their defaults, since they are the first that people change.
_ALWAYS_SHOWN = {
    "model": ["class", "params"],
    "train": ["epochs", "batch_size", "optimizer", "schedule"],
    "search": ["trials", "sampler", "pruner", "metric", "folds", "ensemble", "control"],
    "resources": ["cpus", "gpus", "workers"],
}
_ONE_PER_LINE = {"data", "data.inputs", "model", "model.params", "train", "search"}


def dump(experiment: Experiment) -> str:
    """Return YAML that loads back as an equal experiment. Seldom used defaults are left out."""
    whole = experiment.to_dict()
    changed = experiment.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    defaults = section_defaults(experiment.model.reference, grid=False)
    settings = {"version": whole["version"], "seed": whole["seed"], "data": changed["data"]}
    for name, always in _ALWAYS_SHOWN.items():
        keys = {*always, *changed.get(name, ()), *defaults.get(name, ())}
        settings[name] = {key: value for key, value in whole[name].items() if key in keys}
    return _HEADER + "".join(f"{line}\n" for line in _block(settings, ()))


def _block(mapping: dict[str, Any], path: KeyPath) -> Iterator[str]:
    for key, value in mapping.items():
        inner = (*path, key)
        head = f"{'  ' * len(path)}{inline(key)}:"
        line = f"{head} {inline(value)}"
        opens = isinstance(value, dict) and 0 < max(map(len, value), default=0) <= LONGEST_KEY
        opens &= dotted(inner) in _ONE_PER_LINE or (len(line) > _WIDTH and not is_space(value))
        line = head if opens else line
        if comment := _COMMENTS.get(dotted(inner)):
            line = f"{line + ' ':<{_COMMENT_COLUMN - 1}} # {comment}"
        yield line
        if opens:
            yield from _block(value, inner)
