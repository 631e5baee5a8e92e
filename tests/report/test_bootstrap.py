import numpy as np
import pytest

from feedline.report.bootstrap import BootstrapPlan, intervals
from feedline.report.evidence import evidence_of


def mean_interval(values, plan, seed=0, clusters=None):
    observed = {"mean": values.mean()}
    found = intervals(lambda rows: {"mean": values[rows].mean()}, observed, plan, seed, clusters)
    return found.get("mean")


@pytest.mark.parametrize(("rows", "drawn"), [(2000, 2000), (1_000_000, 2000)])
def test_the_interval_of_a_mean_is_the_textbook_one_however_many_rows_are_drawn(rows, drawn):
    values = np.random.default_rng(1).normal(size=rows)
    low, high = mean_interval(values, BootstrapPlan(rows, drawn, 1000))
    reach = 1.96 / np.sqrt(rows)
    assert values.mean() - low == pytest.approx(reach, rel=0.15)
    assert high - values.mean() == pytest.approx(reach, rel=0.15)


@pytest.mark.parametrize(("clusters", "each", "drawn"), [(200, 10, 2000), (400, 500, 2000)])
def test_rows_that_are_alike_are_resampled_as_whole_clusters(clusters, each, drawn):
    rng = np.random.default_rng(1)
    members = rng.permutation(np.arange(clusters * each) // each)
    values = (effects := rng.normal(size=clusters))[members]
    low, high = mean_interval(values, BootstrapPlan(len(values), drawn, 500), clusters=members)
    assert (high - low) / 2 == pytest.approx(1.96 * effects.std() / np.sqrt(clusters), rel=0.15)


def test_few_clusters_get_a_wider_interval_and_a_handful_get_none():
    values, plan = np.repeat(np.arange(8.0), 10), BootstrapPlan(80, 80, 1000)
    low, high = mean_interval(values, plan, clusters=values)
    assert (high - low) / 2 == pytest.approx(2.365 * np.arange(8).std(ddof=1) / 8**0.5, rel=0.1)
    assert mean_interval(values, plan, clusters=values // 2) is None


def test_the_seed_alone_decides_the_interval():
    values, plan = np.arange(50.0), BootstrapPlan(50, 50, 200)
    assert mean_interval(values, plan) == mean_interval(values, plan)
    assert mean_interval(values, plan) != mean_interval(values, plan, seed=1)


def test_a_handful_of_rows_get_no_interval():
    assert mean_interval(np.ones(5), BootstrapPlan(5, 5, 200)) is None


def test_a_metric_that_is_often_undefined_gets_no_interval():
    def measure(rows):
        return {"needs_one_row": 1.0 if 0 in rows else None, "always": 1.0}

    observed = {"needs_one_row": 1.0, "always": 1.0}
    assert intervals(measure, observed, BootstrapPlan(50, 50, 200), 0) == {"always": (1.0, 1.0)}


def test_each_label_has_intervals_around_its_own_test_scores(made_run):
    run = made_run({"kind": list("abc"), "size": None}, rows=200).trials(1).test()
    for item in evidence_of(run.results):
        scores = [score for score in item.scores.values() if score.name != "loss"]
        assert len(scores) == (7 if item.label.name == "kind" else 4)
        assert all(score.interval[0] < score.test < score.interval[1] for score in scores)


def test_with_hundreds_of_classes_accuracy_still_has_an_interval(made_run):
    run = made_run({"y": list(map(str, range(300)))}, rows=900, skill=6).trials(1).test()
    [item] = evidence_of(run.results)
    assert [score.name for score in item.scores.values() if score.interval] == ["accuracy"]
    assert item.headline.interval[0] < item.headline.test < item.headline.interval[1]
