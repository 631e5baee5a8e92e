"""Search spaces under `data`."""

import re

import jsonschema
import pytest
import yaml

from feedline.errors import ExperimentError
from feedline.tabular.experiment.settings import dump, json_schema, load, parse

CHOICES = """
data:
  labels: [y]
  inputs:
    - window: {type: interval, genome: g.fa, length: {int: [200, 1000], step: 400}}
    - age
    - depth: {choice: [category, rank, {type: number, standardize: {choice: [yes, no]}}]}
    - bits: {type: sequence, alphabet: {choice: [01, 012]}}
    - words: {type: words.py:Words, params: {grid: [2, 2], size: {choice: [1, 2.5]}}}
model: {class: mlp, params: {width: 4}}
train: {optimizer: Adam, augment: {window: [{name: reverse_complement}]}}
search: {sampler: grid}
"""


@pytest.fixture
def loaded(tmp_path):
    def loaded(text):
        (tmp_path / "e.yaml").write_text(text)
        return load(tmp_path / "e.yaml").experiment

    return loaded


def test_choices_are_parameters_and_are_stored_as_written(loaded):
    experiment = loaded(CHOICES)
    assert experiment.trial_count == 3 * 4 * 2 * 2
    assert experiment.space.grid_point(47).params == {
        "data.inputs.window.length": 1000,
        "data.inputs.depth": {"type": "number"},
        "data.inputs.depth.standardize": False,
        "data.inputs.bits.alphabet": "012",
        "data.inputs.words.params.size": 2.5,
    }
    assert experiment.references() == ["words.py:Words"]
    assert parse(experiment.to_dict()) == experiment == loaded(dump(experiment))
    jsonschema.validate(yaml.safe_load(dump(experiment)), json_schema())
    changed = loaded(CHOICES.replace("rank", "date"))
    assert experiment.differences(changed)[0].startswith("data.inputs.depth: ")
    first = loaded(CHOICES.replace("sampler: grid", "start_with: [{length: 600}]"))
    assert first.space.point_with({"length": 600}, 0).params["data.inputs.window.length"] == 600


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("split: {choice: [random, {group: a}]}", "data.split: Trials are compared on the same"),
        ("split: {test: {choice: [0.1, 0.2]}}", "compare the runs with 'feedline compare'"),
        ("labels: {y: {type: {choice: [number, category]}}}", "data.labels.y.type: Trials are"),
        ("path: {choice: [a.csv, b.csv]}", "data.path: All trials learn from one table"),
        ("read: {decimal: {choice: ['.', ',']}}", "data.read.decimal: All trials learn"),
        ("inputs: {choice: [[a], [a, b]]}", "All trials have the same input columns"),
        ("inputs: {a: {type: sequence, length: {uniform: [1, 9]}}}", "length: Each value is enc"),
        ("inputs: {a: {type: sequence, length: {int: [1, 99]}}}", "99 options, and the limit is"),
        ("inputs: {a: {choice: [null, rank]}}", "tune once without it"),
        ("inputs: {a: {type: {choice: []}}}", "nothing to choose from"),
        ("inputs: {a: {type: {choice: [number, rnak]}}}", "Did you mean 'rank'?"),
        ("inputs: {a: {type: sequence, length: {choice: [0, 9]}}}", "data.inputs.a.length: Exp"),
        ("inputs: {a: {type: sequence, lenght: {choice: [3, 9]}}}", "Did you mean 'length'?"),
        ("inputs: {a: {type: sequence, length: [3, 9]}}", "write {choice: [...]}"),
        ("inputs: {a: {type: [number, rank]}}", "write {choice: [...]}"),
        ("inputs: {a: {choice: [number, rank]}, a (type=rank): null}", "as a column is. Rename"),
        ("inputs: {y: {choice: [number, rank]}}", "'y' is under inputs and under labels"),
        (
            "inputs: {a: {type: {choice: [rank, number]}, standardize: false}}",
            "a.standardize: This is a setting of number, but not of rank. Choose between whole "
            "columns, as in {choice: [{type: number, standardize: ...}, rank]}.",
        ),
    ],
)
def test_what_cannot_be_searched_is_refused_with_the_fix(loaded, data, message):
    labels = "" if data.startswith("labels") else "  labels: y\n"
    with pytest.raises(ExperimentError, match=re.escape(message)):
        loaded(f"data:\n{labels}  {data}\n")
