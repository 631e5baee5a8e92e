import numpy as np
import plotly.graph_objects as go
import pytest
import safetensors.numpy
from plotly.offline import get_plotlyjs

from feedline.errors import RunError
from feedline.report import render
from feedline.tabular.experiment.manifest import TEST_PREDICTIONS


def by_rate(params):
    return 1 + params["train.optimizer.lr"]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (None, ["No trial has begun.", "16 trials to go", "feedline tune"]),
        ("unfinished", ["No trial is complete.", "5 unfinished", "The leading trial's loss"]),
        ("pruned", ["No trial is complete.", "5 pruned", "11 trials to go"]),
        ("failed", ["5 trials failed", "Trials 0, 1, 2, 3, 4 diverged: the loss is nan"]),
        ("complete", ["It has not been tested.", "Too few trials for the shares to mean much"]),
    ],
)
def test_an_unfinished_run_says_where_it_stands(made_run, text_of, state, words):
    text = text_of(render(made_run().trials(5 if state else 0, by_rate, state).results))
    assert [phrase for phrase in words if phrase not in text] == []


def test_trials_that_failed_before_their_first_epoch_are_listed(made_run, text_of):
    text = text_of(render(made_run().trials(5, state="failed", epochs=0).results))
    assert "4 failed 0" in text
    assert "Learning curves" not in text


def test_a_run_without_a_searched_parameter_says_so(made_run, text_of):
    run = made_run(model={"params": {"width": 8}}, train={"optimizer": "Adam"}).trials(5)
    assert "No parameter was searched." in text_of(render(run.results))


def test_the_time_is_summed_over_trials_and_the_control(made_run, text_of):
    text = text_of(render(made_run().trials(2).control().results))
    assert "90.0 s in all 10% loading 60% compute 30% validation" in text


def test_a_table_that_is_slow_to_load_gets_advice(made_run, text_of, figures_of):
    results = made_run().trials(3).results
    assert figures_of(render(results))[-1]["data"][0]["y"] == [0.1] * 3
    assert "waited" not in text_of(render(results))
    for record in results.study.trials.values():
        record.seconds = [{"loading": 3.0, "compute": 1.0}]
    assert "waited for data 75% of their time. That is the time" in text_of(render(results))


def test_labels_beyond_the_first_few_are_listed_without_plots(made_run, text_of):
    run = made_run({f"y{index}": None for index in range(11)}, rows=8).trials(1).test()
    text = text_of(render(run.results))
    assert text.count("Predicted against actual") == 8
    assert "3 more labels not judged" in text
    assert "y10 R²" in text


def test_the_same_run_gives_the_same_page_of_figures_that_plotly_accepts(made_run, figures_of):
    run = made_run({"a": list("abc"), "b": None}, rows=9, search={"folds": 2, "control": True})
    results = run.trials(8, by_rate, spread=0.1).trials(1, state="failed").control().test().results
    page = render(results)
    assert page == render(results)
    assert len([go.Figure(figure) for figure in figures_of(page)]) == 17


def test_a_wild_trial_does_not_flatten_the_others(made_run, figures_of):
    run = made_run().trials(6, by_rate).trials(1, lambda _: 1e300)
    course, curves = figures_of(render(run.results))[1:3]
    assert max(y for trace in course["data"] for y in trace["y"]) < 2
    assert "trial 6: 1.00e+300" in [t for trace in course["data"] for t in trace.get("text", [])]
    assert curves["layout"]["yaxis"]["range"][1] < 3


@pytest.mark.slow
def test_two_thousand_trials_and_a_hundred_classes_stay_small(made_run, text_of):
    run = made_run({"y": [f"class {index}" for index in range(100)]}, rows=8)
    page = render(run.trials(2000, by_rate, epochs=2).test().results)
    assert len(page) - len(get_plotlyjs()) < 400_000
    assert "The choice of lr." in text_of(page)
    assert "And 1,900 more trials." in text_of(page)


@pytest.mark.slow
def test_a_million_test_rows_stay_small(made_run, text_of):
    page = render(made_run({"y": None}, rows=1_000_000).trials(1).test().results)
    assert len(page) - len(get_plotlyjs()) < 200_000
    assert "A random 2,000 of 1,000,000 rows." in text_of(page)


def predictions_of(run):
    return run.folder.of(run.results.study.best) / TEST_PREDICTIONS


def test_answers_that_are_not_finite_are_told_of_and_not_drawn(made_run, text_of):
    run = made_run({"y": None}).trials(1).test()
    arrays = {"truth/y": np.ones(400), "predicted/y": np.full(400, np.nan)}
    predictions_of(run).write_bytes(safetensors.numpy.save(arrays))
    assert "answers are not finite" in text_of(render(run.results))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_lost_predictions_are_an_error_that_names_the_file(made_run, damage):
    run = made_run().trials(1).test()
    damage(predictions_of(run))
    with pytest.raises(RunError, match=r"test\.safetensors.*Restore"):
        render(run.results)
