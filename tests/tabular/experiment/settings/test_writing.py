import json

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from places import DOCS

from feedline.tabular.experiment.settings import dump, json_schema, load, parse

NAMES = st.text(max_size=12) | st.sampled_from(
    ["no", "007", "null", "~", "1e3", "<<", "a: b", "a #b", " a", "2024-01-31", "a" * 1500]
)


def test_a_dump_is_short_commented_and_loads_back(sample, read):
    experiment = load(sample).experiment
    text = dump(experiment)
    assert "\n    width: {choice: [32, 64]}\n" in text
    assert "# tpe, random or grid" in text
    assert "precision" not in text
    assert read(text).experiment == experiment


@pytest.mark.slow
def test_any_names_and_numbers_load_back_and_mean_the_same_to_other_readers(tmp_path):
    @settings(deadline=None, derandomize=True, max_examples=100)
    @given(st.lists(NAMES, min_size=4, max_size=4, unique=True), st.floats(0, 1e300))
    def check(names, number):
        label, positive, column, meta = names
        data = {"labels": {label: {"type": "category", "positive": positive}}, "meta": [meta]}
        experiment = parse(
            {
                "data": {**data, "inputs": [column]},
                "model": {"class": "m.py:N", "params": {"values": [number, *names]}},
                "train": {"loss_weights": {label: number}},
            }
        )
        (path := tmp_path / "experiment.yaml").write_text(dump(experiment), encoding="utf-8")
        assert load(path).experiment == experiment == parse(yaml.safe_load(dump(experiment)))

    check()


def test_the_published_schema_is_current():
    """Write `json.dumps(json_schema(), indent=2)` to the file if this fails."""
    assert json.loads((DOCS / "experiment.schema.json").read_text()) == json_schema()


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    return jsonschema.Draft202012Validator(json_schema())


def test_the_schema_accepts_the_sample_its_dump_and_its_saved_form(validator, sample):
    experiment = load(sample).experiment
    written = yaml.safe_load(sample.read_text().replace("1e-", "1.0e-"))
    for settings_ in (written, yaml.safe_load(dump(experiment)), experiment.to_dict()):
        validator.validate(settings_)


@pytest.mark.parametrize(
    "wrong",
    [
        {"trian": {}},
        {"train": {"epochs": 0}},
        {"train": {"epochs": {"uniform": [1, 5]}}},
        {"train": {"epochs": {"int": [0, 5]}}},
        {"train": {"schedule": {"choice": ["none", "cosin"]}}},
        {"train": {"optimizer": {"name": "SGD", "lr": {"loguniforn": [0.1, 1]}}}},
        {"train": {"augment": {"x": [{"std": 1}]}}},
        {"search": {"sampler": "randon"}},
        {"resources": {"gpus": "all"}},
    ],
)
def test_the_schema_refuses_mistakes(validator, wrong):
    assert not validator.is_valid({"data": {"labels": ["y"]}, **wrong})
