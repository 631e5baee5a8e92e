import json
import pickle
import subprocess
import sys

import pytest

from feedline.errors import ExperimentError
from feedline.tabular.experiment.settings import load, parse
from feedline.tabular.experiment.trials import config_for

MINIMAL = {"data": {"path": "d.csv", "labels": ["y"]}}


def test_the_first_version_of_the_format_still_loads(sample):
    experiment = load(sample).experiment
    assert (experiment.model.reference, experiment.trial_count) == ("model.py:Net", 16)
    assert experiment.train.optimizer == {"name": "AdamW", "lr": {"loguniform": [1e-4, 0.1]}}


def test_the_second_version_of_the_format_still_loads(sample):
    experiment = load(sample.with_name("version_2.yaml")).experiment
    assert (experiment.model.reference, experiment.search.folds) == ("tabular", "auto")
    assert (experiment.train.ema, experiment.model.params["bins"]) == (0.995, {"choice": [16, 48]})


@pytest.mark.parametrize(
    ("sections", "model"),
    [
        ({}, "tabular"),
        ({"seed": 3, "search": {"trials": 5}}, "tabular"),
        ({"train": {"epochs": 3}}, "tabular"),
        ({"model": {"params": {"width": 8}}}, "tabular"),
        ({"search": {"time": "1h", "pruner": "none"}}, "tabular"),
        ({"resources": {"cpus": 2}}, "tabular"),
        ({"version": 1, "model": {"class": "tabular"}}, "tabular"),
        ({"model": {"class": "mlp"}}, "mlp"),
        ({"version": 1}, "mlp"),
    ],
)
def test_the_default_model_is_tabular_except_in_a_file_of_version_1(sections, model):
    experiment = parse(MINIMAL | sections)
    assert experiment.model.reference == model
    search, schedule = experiment.search, experiment.train.schedule
    defaults = ("auto", True, "cosine") if model == "tabular" else (1, False, "none")
    assert (search.folds, search.ensemble, schedule) == defaults
    assert parse(experiment.to_dict()) == experiment


def test_in_version_1_the_mlp_and_its_optimizer_are_searched(read):
    experiment = read("version: 1\nmodel:\ntrain:\n  optimizer:").experiment
    point = experiment.space.random_point(0)
    assert experiment.model.reference == "mlp"
    assert {"model.params.width", "train.optimizer.lr"} <= point.params.keys()
    assert (point.values["train"]["epochs"], point.values["train"]["batch_size"]) == (None, None)


def test_a_point_of_the_mlps_space_is_refused_with_the_class_to_name():
    points = [{"width": 64, "lr": 0.001}]
    with pytest.raises(ExperimentError, match=r"set model\.class to mlp"):
        parse(MINIMAL).with_overrides(start_with=points)
    named = parse(MINIMAL | {"model": {"class": "mlp"}}).with_overrides(start_with=points)
    assert named.search.start_with == points


def test_the_default_spaces_make_a_grid():
    experiment = parse({**MINIMAL, "search": {"sampler": "grid"}})
    points = [experiment.space.grid_point(number) for number in range(experiment.trial_count)]
    assert len({json.dumps(point.params) for point in points}) == experiment.search.trials > 1


def test_an_own_model_gets_none_of_the_mlps_parameters():
    assert parse(MINIMAL, model="net.py:Net").model.params == {}


@pytest.mark.parametrize(
    ("written", "resolved"),
    [("SGD", {"name": "SGD"}), ({"lr": 0.1}, {"name": "AdamW", "lr": 0.1})],
)
def test_a_trials_optimizer_always_has_a_name(make, written, resolved):
    experiment, derived = make(optimizer=written), {"epochs": 1, "batch_size": 1}
    config = config_for(experiment, derived, experiment.space.random_point(0), 0)
    assert config.optimizer == resolved


def test_saved_settings_keep_their_meaning_when_defaults_change(monkeypatch):
    experiment = parse(MINIMAL)
    saved = json.dumps(experiment.to_dict())
    changed = {"model": {"params": {"width": 1}}, "train": {"optimizer": "SGD"}}
    monkeypatch.setattr(
        "feedline.tabular.experiment.settings.experiment.section_defaults", lambda *_, grid: changed
    )
    assert parse(json.loads(saved)) == experiment != parse(MINIMAL)


def test_saved_settings_that_lack_a_later_setting_still_resume():
    experiment = parse(MINIMAL)
    saved = experiment.to_dict()
    saved["train"] = {"optimizer": saved["train"]["optimizer"]}
    assert parse(saved).differences(experiment) == []


def test_values_reach_the_run_folder_and_training_as_written(make):
    train = {"optimizer": {"lr": 1, "name": "SGD"}, "loss_weights": {"y": 2}, "clip": 1}
    experiment = make(**train)
    config = config_for(experiment, {"epochs": 1, "batch_size": 1}, experiment.space.point({}), 0)
    for settings in (experiment.to_dict()["train"], dict(config)):
        assert json.dumps({key: settings[key] for key in train}) == json.dumps(train)


def test_an_experiment_can_be_sent_to_a_worker(sample):
    experiment = load(sample).experiment
    assert pickle.loads(pickle.dumps(experiment)) == experiment


def test_overrides_are_checked_and_leave_the_rest(sample):
    experiment = load(sample).experiment
    changed = experiment.with_overrides(trials=3, epochs=20, seed=1)
    assert experiment.with_overrides() == experiment
    assert changed.trial_count == 3
    assert experiment.differences(changed) == ["seed: 0, now 1", "train.epochs: 10, now 20"]
    with pytest.raises(ExperimentError, match=r"train\.epochs: Expected a whole number"):
        experiment.with_overrides(epochs=0)


def test_references_are_found_in_every_section(read):
    experiment = read("""
        data: {labels: y, inputs: {x: "code/encoders.py:Own"}}
        model: {class: "model.py:Net"}
        train:
          augment:
            x: {choice: [[{name: "more.py:flip"}], [{name: "more.py:flip"}, {name: noise}]]}
    """).experiment
    assert experiment.references() == ["model.py:Net", "more.py:flip", "code/encoders.py:Own"]


def test_differences_pass_over_what_a_resumed_run_may_change():
    moved = {"data": {"path": "e.csv", "labels": "y"}, "resources": {"cpus": 2}}
    now = parse({**moved, "search": {"trials": 99}})
    assert parse(MINIMAL).differences(now) == []


def test_differences_show_whole_spaces_and_keys_that_came_or_went(make):
    before, now = make({"a": {"int": [1, 2]}, "b": None}), make({"a": {"choice": [1, 2]}, "c": 1})
    assert before.differences(now) == [
        "model.params.a: {int: [1, 2]}, now {choice: [1, 2]}",
        "model.params.b: null, now not given",
        "model.params.c: not given, now 1",
    ]


def test_the_order_of_keys_is_a_difference_only_where_results_depend_on_it(make):
    ab, ba = (dict.fromkeys(keys, {"int": [1, 2]}) for keys in ("ab", "ba"))  # noqa: RUF024
    assert make(ab).differences(make(ba)) == []
    assert "order of the grid" in make(ab, "grid").differences(make(ba, "grid"))[0]
    nested = [make({"n": {"choice": [0, keys]}}, "grid") for keys in (ab, ba)]
    assert "order of the grid" in nested[0].differences(nested[1])[0]
    columns = [parse({"data": {"labels": "y", "inputs": list(keys)}}) for keys in (ab, ba)]
    assert columns[0].differences(columns[1]) == ["the order of data.inputs: [a, b], now [b, a]"]


def test_no_heavy_library_is_imported():
    code = (
        "import sys, feedline.tabular.experiment.settings;"
        "print(sorted({'torch', 'polars', 'optuna', 'ray'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
