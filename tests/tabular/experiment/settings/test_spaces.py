import json
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from feedline.errors import ArgumentError, ExperimentError
from feedline.sweeps.settings.spaces import Choice, Int, Uniform
from feedline.tabular.experiment.settings import load

OPTIMIZERS = {
    "choice": [
        {"name": "SGD", "lr": {"loguniform": [0.01, 1]}, "momentum": {"uniform": [0, 0.9]}},
        {"name": {"choice": ["Adam", "AdamW"]}, "lr": {"loguniform": [1e-4, 1e-2]}},
    ]
}


def test_random_points_never_change(sample):
    assert load(sample).experiment.space.random_point(0).params == {
        "model.params.width": 64,
        "train.optimizer.lr": 0.0119940280897,
        "train.augment.sequence.0.probability": 0,
    }


def test_a_random_value_depends_on_the_seed_and_the_number_but_not_on_other_spaces(make):
    space = {"uniform": [0, 1]}
    alone, beside = make({"b": space}), make({"a": space, "b": space})
    assert (
        alone.space.random_point(3).values["model.params"]["b"]
        == beside.space.random_point(3).values["model.params"]["b"]
    )
    others = [
        beside.space.random_point(3).values["model.params"]["a"],
        alone.space.random_point(4).values["model.params"]["b"],
    ]
    others.append(make({"b": space}, seed=1).space.random_point(3).values["model.params"]["b"])
    assert alone.space.random_point(3).values["model.params"]["b"] not in others


def test_random_values_spread_evenly_and_include_both_integer_ends(make):
    experiment = make(
        {"i": {"int": [1, 4]}, "u": {"uniform": [1, 5]}, "l": {"loguniform": [1, 10_000]}}
    )
    drawn = [experiment.space.random_point(number).values["model.params"] for number in range(1200)]
    for quarter in (lambda v: v["i"], lambda v: int(v["u"]), lambda v: len(str(int(v["l"])))):
        counts = Counter(map(quarter, drawn))
        assert sorted(counts) == [1, 2, 3, 4]
        assert all(250 < count < 350 for count in counts.values())


def test_a_dimension_is_picked_only_under_its_own_option_and_by_its_own_key(make):
    experiment = make(optimizer=OPTIMIZERS)

    def asked(option):
        dimensions = {}

        def pick(key, dimension):
            dimensions[key] = dimension
            return option if isinstance(dimension, Choice) else dimension.high

        return dimensions, experiment.space.resolve(pick)

    (sgd_dimensions, sgd), (adam_dimensions, adam) = asked(0), asked(1)
    assert sgd_dimensions == {
        "train.optimizer": Choice(2),
        "train.optimizer[0].lr": Uniform(0.01, 1, log=True),
        "train.optimizer[0].momentum": Uniform(0, 0.9),
    }
    assert sgd_dimensions.keys() & adam_dimensions.keys() == {"train.optimizer"}
    assert sgd.params == {
        "train.optimizer": {"name": "SGD"},
        "train.optimizer.lr": 1,
        "train.optimizer.momentum": 0.9,
    }
    assert adam.values["train"]["optimizer"] == {"name": "AdamW", "lr": 0.01}
    assert experiment.optimizer_names() == ["SGD", "Adam", "AdamW"]


def test_a_dot_in_a_name_does_not_merge_two_dimensions(make):
    point = make({"a.b": {"int": [0, 0]}, "a": {"b": {"int": [1, 1]}}}).space.random_point(0)
    assert (point.values["model.params"], len(point.picks)) == ({"a.b": 0, "a": {"b": 1}}, 2)


def test_layers_draw_a_width_each_and_show_as_one_list(make):
    experiment = make({"sizes": {"layers": {"depth": {"int": [1, 3]}, "width": {"int": [1, 99]}}}})
    dimensions, answers = [], iter([2, 64, 8])
    point = experiment.space.resolve(
        lambda _, dimension: dimensions.append(dimension) or next(answers)
    )
    assert dimensions == [Int(1, 3), Int(1, 99), Int(1, 99)]
    assert (point.values["model.params"], point.params) == (
        {"sizes": [64, 8]},
        {"model.params.sizes": [64, 8]},
    )


def test_writing_into_a_point_changes_nothing_else(make):
    experiment = make({"fixed": [1], "chosen": {"choice": [[2]]}})
    point = experiment.space.random_point(0)
    point.values["model.params"]["fixed"].clear()
    point.values["model.params"]["chosen"].clear()
    point.values["train"]["augment"]["x"] = []
    assert point.params == {"model.params.chosen": [2]}
    assert experiment.space.random_point(0).values["model.params"] == {"fixed": [1], "chosen": [2]}
    assert make().train.augment == {}


@pytest.mark.parametrize("picks", [{}, {"model.params.a": 2}, {"model.params.a": -1}])
def test_picks_of_another_experiment_are_refused(make, picks):
    with pytest.raises(ExperimentError, match=r"The pick for model\.params\.a is"):
        make({"a": {"choice": ["x", "y"]}}).space.point(picks)


def test_a_grid_runs_through_choices_integers_and_layers(make):
    layers = {"layers": {"depth": {"choice": [1, 2]}, "width": {"choice": [4, 8]}}}
    experiment = make({"a": {"choice": [None, {"int": [1, 2]}]}, "b": layers}, sampler="grid")
    stacks = [[4], [8], [4, 4], [4, 8], [8, 4], [8, 8]]
    points = [
        experiment.space.grid_point(number).values["model.params"]
        for number in range(experiment.trial_count)
    ]
    assert points == [{"a": a, "b": b} for a in (None, 1, 2) for b in stacks]
    assert experiment.with_overrides(trials=5).trial_count == 5
    assert experiment.with_overrides(trials=500).trial_count == 18
    with pytest.raises(ArgumentError, match="points 0 to 17"):
        experiment.space.grid_point(18)


def test_corners_are_the_middle_then_one_change_at_a_time(make):
    experiment = make({"a": {"int": [1, 5]}, "b": {"loguniform": [0.01, 1]}})
    corners = [
        tuple(point.values["model.params"].values()) for point in experiment.space.corner_points()
    ]
    assert corners == [(3, 0.1), (1, 0.1), (5, 0.1), (3, 0.01), (3, 1)]


def test_corners_reach_nested_spaces_and_unequal_layers(make):
    layers = {"layers": {"depth": {"int": [1, 2]}, "width": {"choice": [4, 8]}}}
    points = make({"sizes": layers}, optimizer=OPTIMIZERS).space.corner_points()
    optimizers = [point.values["train"]["optimizer"] for point in points]
    assert [point.values["model.params"]["sizes"] for point in points[:4]] == [
        [4],
        [4, 4],
        [8, 4],
        [4, 8],
    ]
    assert {o["name"] for o in optimizers} == {"SGD", "Adam", "AdamW"}
    assert {o["momentum"] for o in optimizers if o["name"] == "SGD"} == {0, 0.45, 0.9}
    assert {o["lr"] for o in optimizers if o["name"] == "Adam"} == {1e-4, 1e-3, 1e-2}


SMALL = st.integers(1, 2) | st.just({"int": [1, 2]}) | st.just({"choice": [2, 1]})
TREES = st.recursive(
    SMALL | st.builds(lambda d, w: {"layers": {"depth": d, "width": w}}, SMALL, SMALL),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["a", "a.a", "a[0]"]), inner, max_size=2)
        | st.lists(inner, min_size=1, max_size=3).map(lambda options: {"choice": options})
    ),
    max_leaves=4,
)


def test_any_grid_holds_each_point_once_and_points_survive_json(make):
    @settings(deadline=None, derandomize=True, max_examples=60)
    @given(TREES)
    def check(tree):
        experiment = make({"tree": tree}, sampler="grid")
        assume(experiment.trial_count < 300)
        grid = [experiment.space.grid_point(number) for number in range(experiment.trial_count)]
        assert len({json.dumps(point.picks) for point in grid}) == len(grid)
        for point in (
            *experiment.space.corner_points(),
            *map(experiment.space.random_point, range(5)),
        ):
            assert point in grid
            assert experiment.space.point(json.loads(json.dumps(point.picks))) == point

    check()
