"""What the experiments that earlier releases stored need in order to keep their meaning."""

from typing import Any

from feedline.sweeps.settings.validation import mapping_at
from feedline.tabular.encoding.choices import inputs_by_name
from feedline.tabular.encoding.spec import constant_params
from feedline.tabular.training.config import MLP_NAME

VERSION = 2
"""The experiment file's format."""


def upgrade(settings: dict[str, Any]) -> None:
    """Rewrite unchecked settings in the current format.

    In version 1, no class meant the mlp, and the `params` of an encoder were not searched.
    """
    if type(version := settings.get("version")) is int and version == 1:
        settings["version"] = VERSION
        mapping_at(settings, "model").setdefault("class", MLP_NAME)
        keep_params_constant(mapping_at(settings, "data"))


def keep_params_constant(data: dict[str, Any]) -> None:
    """Rewrite an unchecked `data` section, so that nothing in its encoders' params is searched."""
    for column in inputs_by_name(data.get("inputs")).values():
        if isinstance(column, dict) and "params" in column:
            column["params"] = constant_params(column["params"])


def params_for_resuming(defaults: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return the default `model.params` as a begun run stored them, if only the spelling differs.

    Earlier runs of the default model stored its constant width as a choice of one.
    """
    return stored if stored == defaults | {"width": {"choice": [defaults["width"]]}} else defaults
