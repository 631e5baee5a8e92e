from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.common.usercode import Code
from feedline.report.evidence import evidence_of
from feedline.report.verdict import judge
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec


def verdict_on(run):
    verdict = judge(run.results, evidence_of(run.results))
    return verdict.answer, {check.title: check.status for check in verdict.checks}


@pytest.mark.parametrize(
    ("classes", "metric"),
    [(["a", "b"], "val_loss"), (list("abc"), "val_accuracy"), (None, "val_mae")],
)
def test_a_model_that_has_learnt_passes_every_check(made_run, classes, metric):
    search = {"trials": 1, "control": True, "folds": 3, "metric": metric}
    run = made_run({"y": classes}, search=search).trials(1, spread=0.01).control().test()
    assert verdict_on(run) == (
        "Yes, on rows it has never seen.",
        {
            "Beats the baseline": "pass",
            "Test and validation agree": "pass",
            "Beats the control": "pass",
            "Steady over 3 folds": "pass",
        },
    )


def test_a_test_score_below_the_baseline_does_not_hold(made_run):
    answer, checks = verdict_on(made_run().trials(1).test(skill=-1))
    assert answer.startswith("No.")
    assert checks["No better than the baseline"] == "fail"


def test_a_lead_within_the_interval_may_be_chance(made_run):
    answer, checks = verdict_on(made_run(rows=40, skill=0.2).trials(1).test())
    assert answer.startswith("Unclear.")
    assert checks["Not clearly beyond the baseline"] == "doubt"


def test_a_few_test_rows_prove_nothing(made_run):
    answer, checks = verdict_on(made_run(rows=4, skill=9).trials(1).test())
    assert answer.startswith("Unclear.")
    assert "Too few test rows to tell" in checks


def test_guessing_is_not_judged_by_a_metric_in_which_any_guess_wins(made_run):
    run = made_run(skill=-0.3, search={"metric": "val_recall"}).trials(1).test()
    [item] = evidence_of(run.results)
    assert item.scores["recall"].interval[0] > item.scores["recall"].test_baseline
    assert verdict_on(run)[0].startswith("No.")


@pytest.mark.parametrize(
    ("finish", "doubt"),
    [
        (lambda run: run.trials(1).test(skill=1), "Worse in the test than in validation"),
        (lambda run: run.trials(1).control(skill=2).test(), "The control comes close"),
        (lambda run: run.trials(1).control(state="failed").test(), "The control failed"),
        (lambda run: run.trials(1, spread=0.3).test(), "Unsteady over 2 seeds"),
        (lambda run: run.trials(1).test().amend(warnings=["Leak."]), "1 warning about the data"),
    ],
)
def test_each_doubt_is_a_reservation(made_run, finish, doubt):
    answer, checks = verdict_on(finish(made_run(skill=3, search={"control": True, "repeats": 2})))
    assert answer == "Yes, with reservations."
    assert [title for title in checks if checks[title] == "doubt"] == [doubt]


def test_there_is_no_yes_beside_a_leak(made_run):
    table = pl.DataFrame({"x": np.arange(200) % 7, "copy": np.arange(200) / 9, "y": range(200)})
    with pytest.warns(UserWarning, match="gives the label 'y' away") as told:
        fl.encode(table, labels={"y": "number"})
    warnings = ["Another warning.", *(str(each.message) for each in told)]
    run = made_run(skill=3).trials(1).test().amend(warnings=warnings)
    verdict = judge(run.results, evidence_of(run.results))
    assert verdict.answer == "Unclear. The score may come from a leak."
    assert any("'copy'" in check.detail for check in verdict.checks)


def test_one_label_that_is_learnt_does_not_vouch_for_another(made_run):
    # Such answers rank two classes well enough, but miss a number by more than its mean does.
    run = made_run({"kind": ["a", "b"], "size": None}, rows=1500, skill=0.3).trials(1).test()
    assert verdict_on(run)[0] == "For some labels only."


def test_a_doubt_about_a_later_label_is_a_reservation_too(made_run):
    # This spread is small beside the first label's lead in R², but not the second's in ROC AUC.
    run = made_run({"size": None, "kind": ["a", "b"]}, search={"folds": 2}).trials(1, spread=0.3)
    answer, checks = verdict_on(run.test())
    assert answer == "Yes, with reservations."
    assert (checks["Steady over 2 folds"], checks["Unsteady over 2 folds"]) == ("pass", "doubt")


def test_the_label_that_was_searched_for_leads(made_run):
    run = made_run({"a": None, "a_b": None}, search={"metric": "val_a_b_rmse"}).trials(1)
    assert [(item.label.name, item.headline.name) for item in evidence_of(run.results)] == [
        ("a_b", "rmse"),
        ("a", "r2"),
    ]


@pytest.mark.parametrize(
    ("rows", "reason"), [(0, "There are no test rows"), (9, "The test comes when the sweep ends")]
)
def test_validation_alone_never_earns_a_yes(made_run, rows, reason):
    answer, checks = verdict_on(made_run(rows=rows).trials(1))
    assert answer == "It has not been tested."
    assert checks[reason] == checks["15 trials to go"] == "open"


def test_subjects_on_both_sides_of_the_users_split_are_a_reservation(made_run):
    row = np.arange(200)
    table = {"patient": row // 8, "is_test": row % 4 == 0, "x": np.sin(row), "y": np.cos(3 * row)}
    prepared = cache.prepare(DataSpec(labels="y"), source=table, code=Code())
    run = made_run(skill=3).trials(1).test()
    run = run.amend(summary=run.results.manifest.summary | {"split": prepared.summary["split"]})
    answer, checks = verdict_on(run)
    assert answer == "Yes, with reservations."
    assert checks["The score is that on known subjects"] == "doubt"


def test_there_is_no_yes_for_a_negative_r2_above_a_worse_baseline(made_run):
    results = made_run({"y": None}).trials(1).test().results
    [item] = evidence_of(results)
    r2 = replace(item.scores["r2"], test=-12.0, test_baseline=-22.0, interval=(-14.0, -10.0))
    verdict = judge(results, [replace(item, scores=item.scores | {"r2": r2})])
    assert verdict.answer == "No. The test rows' own mean does better."


def test_show_advises_a_threshold_if_the_test_rows_class_is_never_found(made_run, command):
    run = made_run({"y": ["a", "b"]}).trials(1).test(skill=-99)
    summary = run.results.manifest.summary
    run.amend(summary=summary | {"columns": [summary["columns"][0] | {"class_count": 2}]})
    assert "give predict a --threshold" in command("show", run.results.folder.path).output
