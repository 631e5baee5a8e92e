import json
from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import f1_score, fbeta_score, matthews_corrcoef

import feedline as fl
from feedline.errors import ArgumentError, ExperimentError
from feedline.report import render
from feedline.report.evidence import evidence_of
from feedline.report.verdict import judge
from feedline.sweeps.runs.folder import RunFolder
from feedline.tabular.experiment.request import Request
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.workload import TableWorkload
from feedline.tabular.training.thresholds import best_threshold

pytestmark = pytest.mark.usefixtures("foreground")

RNG = np.random.default_rng(0)
DOSE = RNG.uniform(-2, 2, 2400)
TABLE = pl.DataFrame(
    {
        "dose": DOSE,
        "state": np.where(RNG.random(2400) < 0.25 / (1 + np.exp(3 - 3 * DOSE)), "ill", "well"),
        "part": ["train", "validation", "test"] * 800,
    }
)
TEST = TABLE.filter(part="test")


@pytest.fixture
def tuned(project):
    def tuned(**search):
        TABLE.write_csv("rare.csv")
        experiment = project.experiment(
            data={"path": "rare.csv", "labels": "state", "meta": [], "split": {"column": "part"}},
            train={"epochs": 4, "batch_size": 128, "optimizer": {"name": "Adam", "lr": 0.02}},
            search={"trials": 1, **search},
        )
        return fl.tune(experiment, out="run", quiet=True)

    return tuned


@pytest.mark.parametrize(
    ("metric", "measure"),
    [
        ("f1", f1_score),
        ("mcc", matthews_corrcoef),
        ("accuracy", lambda truth, said: np.mean(truth == said)),
        ("recall", lambda truth, said: fbeta_score(truth, said, beta=2)),
        ("precision", lambda truth, said: fbeta_score(truth, said, beta=0.5)),
    ],
)
def test_no_threshold_beats_the_chosen_one(metric, measure):
    random = np.random.default_rng(0)
    scores = random.integers(0, 12, 200) / 11
    truth = random.random(200) < scores**3
    best = max(measure(truth, scores >= each) for each in np.unique(scores))
    assert measure(truth, scores >= best_threshold(metric, scores, truth)) == pytest.approx(best)
    assert best_threshold(metric, scores, truth & False) is None


@pytest.mark.slow
@pytest.mark.parametrize("search", [{}, {"trials": 2, "ensemble": True, "folds": 2, "fuse": True}])
def test_a_metric_that_depends_on_a_threshold_chooses_the_one_that_predict_uses(tuned, search):
    run = tuned(metric="val_f1", **search)
    shown, predicted = run.to_dict(), run.predict(TEST)
    metrics, threshold = (run.ensemble or run.best)["metrics"], shown["thresholds"]["state"]
    assert shown["positive"] == {"state": "ill"}
    assert predicted["state_ill"].max() < 0.5
    assert threshold == metrics["val_threshold"] == metrics["test_threshold"]
    assert (predicted["state"] == "ill").equals(predicted["state_ill"] >= threshold)
    found = f1_score(TEST["state"], predicted["state"], pos_label="ill")
    assert found == pytest.approx(metrics["test_f1"])
    assert found > 0.25
    assert run.predict(TEST.head(60))["state"].equals(predicted["state"].head(60))
    page = render(TableResults.read(RunFolder(run.path)))
    assert "was chosen on the validation rows" in page
    assert "never finds" not in page


def test_other_metrics_choose_none_and_a_threshold_can_be_given(tuned, command):
    run = tuned()
    assert "thresholds" not in run.to_dict()
    assert set(run.predict(TEST)["state"]) == {"well"}
    results = TableResults.read(RunFolder(run.path))
    verdict = judge(results, evidence_of(results))
    assert verdict.answer == "Not for every class."
    titles = [check.title for check in verdict.checks]
    assert titles[:2] == ["Beats the baseline", "It never finds the class ill"]
    shown = command("show", "run").stdout
    assert "The positive class of 'state' is 'ill'." in shown
    assert "search.metric: val_f1" in " ".join(shown.split())
    for option in ("0.1", "state=0.1"):
        result = command("predict", "run", "rare.csv", "--out", "p.csv", "--threshold", option)
        assert "'ill', which is predicted from a probability of 0.1." in result.stderr
        predicted = pl.read_csv("p.csv")
        assert (predicted["state"] == "ill").equals(predicted["state_ill"] >= 0.1)
    assert predicted["state"].equals(run.predict(TABLE, threshold=0.1)["state"])
    for wrong, message in ((20, "from 0 to 1"), ({"stat": 0.1}, "Did you mean 'state'")):
        with pytest.raises(ArgumentError, match=message):
            run.predict(TEST, threshold=wrong)
    command("predict", "run", "rare.csv", "--out", "p.csv", "--threshold", "low", status=2)


def test_the_threshold_of_a_sweep_holds_for_its_metrics_and_predictions(project, command):
    command("tune", project.experiment(search={"trials": 1}), "--threshold", "0", "--out", "run")
    shown = json.loads(command("show", "run", "--json").stdout)
    assert shown["thresholds"] == {"kind": 0}
    assert shown["best"]["metrics"]["val_recall"] == shown["best"]["metrics"]["test_recall"] == 1
    assert set(fl.Run("run").predict("data.csv")["kind"]) == {"Yes"}
    with pytest.raises(ExperimentError, match=r"search.threshold.*two classes"):
        fl.tune({"data": {"path": "data.csv", "labels": "price"}}, threshold=0.3, quiet=True)


@pytest.mark.slow
def test_a_chosen_threshold_stays_with_the_models_that_chose_it(project):
    data, train = {"labels": "state"}, {"epochs": 4, "batch_size": 128}
    experiment = {"data": data, "train": train, "search": {"metric": "val_f1", "folds": 2}}
    tune = partial(
        fl.tune, experiment, data=TABLE.filter(pl.col("part") != "test").drop("part"), quiet=True
    )
    tune(trials=1, out="run")
    run = tune(trials=2, out="run")
    shown, predicted = run.to_dict(), run.predict(TEST)
    threshold = run.ensemble["metrics"]["val_threshold"]
    assert (shown.get("final_fit"), shown["thresholds"]) == (None, {"state": threshold})
    assert (predicted["state"] == "ill").equals(predicted["state_ill"] >= threshold)
    assert f1_score(TEST["state"], predicted["state"], pos_label="ill") > 0.25
    assert tune(trials=1, threshold=0.2, out="given").to_dict()["final_fit"] == "complete"


def test_a_resumed_run_keeps_its_positive_class_and_its_decisions(project, monkeypatch):
    TABLE.with_columns(state=pl.col("state") == "well").drop("part").write_csv("rare.csv")
    experiment = project.experiment(
        data={"path": "rare.csv", "labels": "state", "meta": []},
        train={"epochs": 2, "batch_size": 128, "optimizer": {"name": "Adam", "lr": 0.05}},
        search={"metric": "val_f1", "sampler": "random", "pruner": "none"},
    )
    begin = TableWorkload._begin

    def begin_as_earlier(*given):
        fields = begin(*given)
        summary = {key: value for key, value in fields["summary"].items() if key != "split"}
        return fields | {"summary": summary, "chooses_thresholds": False}

    with monkeypatch.context() as earlier:
        earlier.setattr(TableWorkload, "_begin", begin_as_earlier)
        earlier.setattr(Request, "_data", lambda request: request.experiment.data.under(3))
        earlier.setenv("FEEDLINE_CACHE", "earlier")
        fl.tune(experiment, trials=1, out="run", quiet=True)
    run = fl.tune(experiment, trials=2, out="run", quiet=True)
    assert run.to_dict()["positive"] == {"state": "false"}
    assert [trial["metrics"]["val_f1"] for trial in run.to_dict()["trials"]] == [0, 0]
    assert run.predict(TEST)["state"].all()


def test_validation_rows_of_one_class_are_refused(project):
    state = pl.when(part="validation").then(pl.lit("well")).otherwise("state")
    experiment = {"data": {"labels": "state", "split": {"column": "part"}}, "search": {"folds": 1}}
    with pytest.raises(ExperimentError, match=r"data.split.*one class of 'state'"):
        fl.tune(experiment, data=TABLE.with_columns(state=state), out="run", quiet=True)
