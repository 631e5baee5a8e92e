"""The experiment file: reading and checking it, and the points of its search space.

This package imports none of torch, polars and Optuna.
"""

from feedline.search.experiment.comparing import differences
from feedline.search.experiment.loading import Loaded, load
from feedline.search.experiment.schema import json_schema
from feedline.search.experiment.settings import Experiment, Point, parse
from feedline.search.experiment.spaces import Choice, Dimension, Int, Pick, Uniform
from feedline.search.experiment.writing import dump

__all__ = [
    "Choice",
    "Dimension",
    "Experiment",
    "Int",
    "Loaded",
    "Pick",
    "Point",
    "Uniform",
    "differences",
    "dump",
    "json_schema",
    "load",
    "parse",
]
