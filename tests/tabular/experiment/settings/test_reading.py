import json
from pathlib import Path

import numpy as np
import pytest

from feedline.errors import ExperimentError
from feedline.sweeps.settings import document
from feedline.tabular.experiment.settings import load, parse

TRAPS = ["no", "ON", "y", "007", "1.50", "1e3", "0x1F", "1_000", "2024-01-31", "12:30", "True"]


def test_numbers_are_numbers_however_they_are_written(read):
    text = "model: {class: m.py:N, params: {v: [1e-4, 1E3, -2.5e+1, .5, 010, 1_000, '1e-4']}}"
    values = read(text).experiment.model.params["v"]
    assert json.dumps(values) == '[0.0001, 1000.0, -25.0, 0.5, 10, 1000, "1e-4"]'


def test_a_no_among_parameters_is_false_and_not_truthy_text(read):
    train = read("train: {balance: yes, optimizer: {name: SGD, nesterov: no}}").experiment.train
    assert (train.balance, train.optimizer["nesterov"]) == (True, False)


@pytest.mark.parametrize("name", TRAPS)
def test_names_of_columns_and_classes_keep_their_spelling(read, name):
    experiment = read(f"""
        data:
          labels:
            {name}: {{type: category, positive: {name}}}
          split:
            column: {name}
            test:
              - {name}
        train:
          loss_weights:
            {name}: 2
    """).experiment
    assert experiment.data.labels[name].positive == name
    assert (experiment.data.split.column, experiment.data.split.test) == (name, [name])
    assert experiment.train.loss_weights == {name: 2}


def test_settings_in_the_data_section_still_get_their_types(read):
    data = read("""
        data:
          labels: y
          inputs:
            dna: {type: sequence, length: 60, truncate: yes}
            own: {type: e.py:E, params: {bins: [1, 2.5], log: no}}
            open:
          split: {validation: 0.10, test: 2e-1}
          read: {missing: [NULL, -999.0], day_first: false}
    """).experiment.data
    assert (data.inputs["dna"].length, data.inputs["dna"].truncate) == (60, True)
    assert data.inputs["own"].params == {"bins": [1, 2.5], "log": False}
    assert (data.inputs["open"].type, data.split.fractions()) == (None, (0.1, 0.2))
    assert (data.read.missing, data.read.day_first) == (["NULL", "-999.0"], False)


def test_anchors_and_merges_work_and_own_keys_win(read):
    params = read("""
        model:
          class: m.py:N
          params:
            a: &base {width: 1, depth: 2}
            b: {depth: 3, <<: *base}
    """).experiment.model.params
    assert params["b"] == {"width": 1, "depth": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {class: m.py:N, params: {w: {0: 2.0}}}", "Keys reach the model as text"),
        ("# data: to do", "found nothing"),
        ("- data: 1", "Expected sections such as 'data:'"),
    ],
)
def test_what_is_no_experiment_is_refused(mistakes, text, message):
    assert message in mistakes(text)[0]


def test_an_alias_means_what_its_anchor_meant(read):
    experiment = read("""
        data: {labels: {y: {type: category, positive: &name 1}}}
        model: {class: m.py:N, params: {a: *name, b: &name 2, c: *name}}
    """).experiment
    assert experiment.model.params == {"a": "1", "b": 2, "c": 2}


def test_a_file_that_is_missing_huge_or_not_text_is_refused(tmp_path):
    path = tmp_path / "experiment.yaml"
    with pytest.raises(ExperimentError, match="No such file"):
        load(path)
    path.write_bytes(b"#" * (document.MAX_BYTES + 1))
    with pytest.raises(ExperimentError, match="larger than 8 MiB"):
        load(path)
    path.write_bytes("seed: 1\ndata: {labels: größe}".encode("cp1252"))
    with pytest.raises(ExperimentError, match="line 2, is not UTF-8"):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_editors_are_read(tmp_path, encoding):
    path = tmp_path / "experiment.yaml"
    path.write_bytes("data:\r\n  labels: größe\r\n".encode(encoding))
    assert list(load(path).experiment.data.labels) == ["größe"]


def test_python_values_are_copied_as_json_values():
    params = {"a": (1, np.int64(2)), "b": {"choice": range(2)}, "c": np.float64(0.5)}
    experiment = parse(
        {"data": {"path": Path("d.csv"), "labels": {0: None}}, "model": {"params": params}},
        model="m.py:N",
    )
    params.clear()
    assert repr(experiment.model.params) == "{'a': [1, 2], 'b': {'choice': [0, 1]}, 'c': 0.5}"
    assert (experiment.data.path, list(experiment.data.labels)) == ("d.csv", ["0"])


def test_python_values_that_cannot_be_saved_are_refused():
    loop = {}
    loop["loop"] = loop
    for params, message in (({"act": abs}, r"params\.act: .* cannot be saved"), (loop, "nested")):
        with pytest.raises(ExperimentError, match=message):
            parse({"data": {"labels": "y"}, "model": {"class": "m.py:N", "params": params}})
