"""Settings that have nothing to do with tables get the same checks."""

from typing import Any

import pytest

from feedline.errors import ExperimentError
from feedline.sweeps.settings.document import from_yaml
from feedline.sweeps.settings.searchable import Searchable
from feedline.sweeps.settings.sections import ResourcesSpec, SearchSpec, Settings
from feedline.sweeps.settings.validation import validate


class Sweep(Settings):
    function: str
    params: dict[str, Any]
    search: SearchSpec
    resources: ResourcesSpec


def read(text):
    params = Searchable(("params",), passed_to="the function")
    return validate(from_yaml(text, "sweep.yaml"), Sweep, [params])


def test_all_mistakes_come_with_their_lines():
    with pytest.raises(ExperimentError) as caught:
        read(
            "functoin: train.py:train\n"
            "params:\n"
            "  lr: {loguniform: [0, 1]}\n"
            "  weights: {0: 2}\n"
            "trials: 3\n"
            "resources: {cpus: {int: [1, 2]}}\n"
        )
    assert str(caught.value).split("\n  ") == [
        "sweep.yaml has 5 mistakes:",
        "line 1: functoin: Unknown key. Did you mean 'function'?",
        "line 3: params.lr.loguniform: The low end is 0, but both must be above 0. "
        "Raise it, or use 'uniform'.",
        "line 4: params.weights.0: Keys reach the function as text. "
        "Write '0' in quotes, or use a list.",
        "line 5: trials: Unknown key. It belongs under search.",
        "line 6: resources.cpus: Expected a whole number, but found {'int': [1, 2]}. "
        "Search spaces belong under params.",
    ]


def test_a_grid_has_as_many_trials_as_points_and_null_stays_a_parameter():
    sweep = read("function: f\nparams: {a: {int: [1, 3]}, b: null}\nsearch: {sampler: grid}")
    assert (sweep.search.trials, sweep.params["b"], sweep.resources.cpus) == (3, None, 1)
