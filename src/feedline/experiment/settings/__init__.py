"""The experiment file: reading and checking it, and the points of its search space.

This package imports none of torch, polars and Optuna.
"""

from feedline.experiment.settings.experiment import (
    Experiment,
    Loaded,
    differences,
    json_schema,
    load,
    parse,
)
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
