"""The experiment file: reading and checking it. This imports none of torch, polars and Optuna."""

from feedline.tabular.experiment.settings.experiment import (
    Experiment,
    json_schema,
    load,
    parse,
    parse_data,
)
from feedline.tabular.experiment.settings.writing import dump

__all__ = ["Experiment", "dump", "json_schema", "load", "parse", "parse_data"]
