"""Ranges with a step or a log scale, and the settings of samplers and pruners."""

import itertools
import statistics
from functools import partial

import pytest

import feedline as fl
from feedline.errors import ExperimentError
from feedline.sweeps.search import tpe
from feedline.sweeps.settings.spaces import SearchSpace

STEPPED = {"a": {"step": 4, "int": [1, 10]}, "b": {"uniform": [0.1, 0.45], "step": 0.1}}
POINTS = list(itertools.product([1, 5, 9], [0.1, 0.2, 0.3, 0.4]))
LINE = {"x": {"uniform": [0, 10]}}


@pytest.fixture
def sweep(project, foreground):
    return partial(fl.sweep, out="run", quiet=True)


@pytest.mark.parametrize("sampler", ["grid", "random", "tpe"])
def test_a_stepped_range_gives_its_steps_alone(sweep, sampler):
    run = sweep(lambda trial: sum(trial.params.values()), STEPPED, sampler=sampler, trials=30)
    points = run.trials.select("a", "b").rows()
    assert points == POINTS if sampler == "grid" else set(points) <= set(POINTS)
    assert len(set(points)) > 4


def test_whole_numbers_on_a_log_scale_are_spread_evenly_in_it():
    space = SearchSpace({"params": {"n": {"int": [1, 999], "log": True}}}, seed=0)
    values = [space.random_point(number).params["n"] for number in range(2000)]
    assert {type(value) for value in values} == {int}
    assert min(values) == 1
    assert max(values) <= 999
    assert 18 < statistics.median(values) < 27  # The middle of 0.5 and 999.5 is 22.4.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"x": {"int": [1, 9], "step": 0.5}}}, r"x\.step: Expected a whole number"),
        ({"space": {"x": {"uniform": [1, 9], "step": 0}}}, "above 0, but found 0"),
        ({"space": {"x": {"loguniform": [1, 9], "step": 1}}}, "takes no step"),
        ({"space": {"x": {"uniform": [1, 9], "log": True}}}, "write {loguniform"),
        ({"space": {"x": {"int": [0, 9], "log": True}}}, "at least 1"),
        ({"space": {"x": {"int": [0, 9], "step": 2, "q": 1}}}, "drop 'q'"),
        ({"space": {"x": {"choice": [1], "step": 2}}}, "drop 'step'"),
        ({"space": STEPPED, "start_with": [{"a": 2}]}, "holds no point with a: 2"),
        ({"pruner": {"name": "asha", "grase": 2}}, r"pruner\.grase: Unknown key.*'grace'"),
        ({"pruner": {"name": "asha", "reduction": 4}}, "Give steps, or its grace"),
        ({"pruner": {"name": "median", "reduction": 4}}, "median has no reduction"),
        ({"pruner": {"name": "median", "grace": 0}}, r"pruner\.grace: Expected"),
        ({"pruner": {"grace": 2}}, r"pruner\.name: This key is required"),
        ({"pruner": "medain"}, r"search\.pruner: 'medain' is unknown.*'median'"),
        ({"sampler": {"name": "random", "startup": 3}}, r"sampler\.name: Only tpe takes"),
    ],
)
def test_a_wrong_setting_is_named(sweep, options, message):
    with pytest.raises(ExperimentError, match=message):
        sweep(lambda trial: 0, **options)


@pytest.mark.parametrize(
    ("pruner", "lengths"),
    [
        ({"name": "asha", "grace": 3}, [9, 3, 3, 3, 3, 9]),
        ({"name": "asha", "grace": 2, "reduction": 2}, [9, 2, 2, 2, 2, 4]),
        ({"name": "median", "grace": 4, "startup": 2}, [9, 9, 4, 4, 4, 9]),
        ({"name": "none"}, [9] * 6),
    ],
)
def test_a_pruner_follows_its_settings(sweep, pruner, lengths):
    def constant(trial):
        for _ in range(9):
            trial.report(value=[0, 2, 3, 4, 5, 0.5][trial.number])

    assert sweep(constant, pruner=pruner, trials=6).trials["steps"].to_list() == lengths
    assert sweep(constant, pruner=pruner, trials=6).trials["steps"].to_list() == lengths


def test_tpe_follows_its_settings(sweep):
    def tried(out, sampler):
        run = sweep(lambda trial: trial.params["x"], LINE, trials=10, sampler=sampler, out=out)
        return run.trials["x"].to_list()

    random, late = tried("random", "random"), tried("late", {"name": "tpe", "startup": 8})
    assert [a == b for a, b in zip(random, late, strict=True)] == [True] * 8 + [False] * 2
    assert tried("few", {"name": "tpe", "startup": 8, "candidates": 1}) != late


@pytest.mark.slow
@pytest.mark.parametrize("space", [LINE, None])
def test_parallel_trials_keep_away_from_each_other(sweep, monkeypatch, space):
    def objective(trial):
        return abs(trial.suggest_float("x", 0, 10) - 3)

    def gap(name):
        """The typical distance from a trial to the nearest of those that ran beside it."""
        options = {"trials": 30, "lag": 6, "sampler": {"name": "tpe", "startup": 5}}
        runs = [sweep(objective, space, seed=s, out=f"{name}{s}", **options) for s in (0, 1)]
        xs = [run.trials["x"].to_list() for run in runs]
        gaps = [min(abs(x[n] - y) for y in x[n - 5 : n]) for x in xs for n in range(12, 30)]
        return statistics.median(gaps)

    apart = gap("new")
    monkeypatch.setattr(tpe, "avoids_running_trials", lambda first_format: False)
    assert apart > 2 * gap("old")


@pytest.mark.slow
def test_a_table_takes_these_settings(project, foreground):
    experiment = project.experiment(
        search={
            "trials": 6,
            "sampler": {"name": "tpe", "startup": 2},
            "pruner": {"name": "asha", "grace": 2, "reduction": 6},
        },
        train={"epochs": 3, "batch_size": {"int": [16, 64], "step": 16}},
    )
    run = fl.tune(experiment, out="run")
    assert set(run.trials["train.batch_size"]) <= {16, 32, 48, 64}
    assert set(run.trials.filter(state="pruned")["epochs"]) == {2}
    assert fl.tune("run").to_dict() == run.to_dict()


@pytest.mark.slow
def test_ray_tune_draws_from_the_same_ranges(project):
    from feedline.integrations.ray_tune.trial import search_space
    from feedline.tabular.experiment.settings import load

    train = {"epochs": STEPPED["a"], "clip": STEPPED["b"]}
    train["batch_size"] = {"int": [1, 999], "log": True}
    space = search_space(load(project.experiment(train=train)).experiment)
    assert space["train.epochs"].categories == [1, 5, 9]
    assert space["train.clip"].categories == [0.1, 0.2, 0.3, 0.4]
    assert statistics.median(space["train.batch_size"].sample(size=200, random_state=0)) < 100
