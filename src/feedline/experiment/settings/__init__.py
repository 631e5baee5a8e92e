"""The experiment file: reading and checking it, and the points of its search space.

This package imports none of torch, polars and Optuna.
"""

from feedline.experiment.settings.comparing import differences
from feedline.experiment.settings.experiment import Experiment, parse
from feedline.experiment.settings.loading import Loaded, load
from feedline.experiment.settings.schema import json_schema
from feedline.experiment.settings.writing import dump

__all__ = [
    "Experiment",
    "Loaded",
    "differences",
    "dump",
    "json_schema",
    "load",
    "parse",
]
