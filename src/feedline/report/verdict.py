"""Judging whether the result holds. Each check says what it compared, so readers can disagree."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from feedline.common.formatting import counted
from feedline.report.evidence import DETAILED_LABELS, Evidence, Score
from feedline.report.text import clipped, metric_title, number
from feedline.tabular.encoding.leaks import is_leak
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.training.scores import metric_name

Status = Literal["pass", "doubt", "fail", "open"]
_ROWS_OF_A_CLASS = 10
"""Among many classes, one with fewer test rows may be missed by chance."""


@dataclass(frozen=True)
class Check:
    status: Status
    title: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    status: Status
    answer: str
    checks: list[Check]


def judge(results: TableResults, evidence: list[Evidence]) -> Verdict:
    if not evidence:
        answer = "No trial is complete" if results.study.trials else "No trial has begun"
        if any(record.state == "complete" for record in results.study.trials.values()):
            answer = "No trial meets the constraints"
        return Verdict("open", f"{answer}.", _circumstances(results))
    tests = [
        _against_baseline(results, item, _subject(item, evidence))
        for item in evidence[:DETAILED_LABELS]
    ]
    # Every label gets every check, but beyond the first only the doubts are listed.
    others = dict.fromkeys(
        check
        for item in evidence[:DETAILED_LABELS]
        for compare in (_against_validation, _against_control, _over_folds)
        if (check := compare(results, item.headline, _subject(item, evidence)))
        and (item is evidence[0] or check.status == "doubt")
    )
    unfound = list(filter(None, (_unfound(results, item) for item in evidence[:DETAILED_LABELS])))
    shifted = list(filter(None, (_shifted(item) for item in evidence[:DETAILED_LABELS])))
    checks = [*tests, *unfound, *shifted, *others, *_circumstances(results)]
    if len(evidence) > len(tests):
        rest = counted(len(evidence) - len(tests), "more label")
        checks.append(Check("open", f"{rest} not judged", "Their metrics are listed below."))

    outcomes = {check.status for check in tests}
    if outcomes == {"fail"}:
        return Verdict("fail", "No. It does not beat the baseline.", checks)
    if "pass" not in outcomes and "doubt" in outcomes:
        return Verdict("doubt", "Unclear. It may be chance.", checks)
    if "pass" not in outcomes:
        return Verdict("open", "It has not been tested.", checks)
    if any(map(is_leak, results.manifest.warnings)):
        return Verdict("doubt", "Unclear. The score may come from a leak.", checks)
    if unfound:
        return Verdict("doubt", "Not for every class.", checks)
    if outcomes != {"pass"} or 0 < len(shifted) < len(tests):
        return Verdict("doubt", "For some labels only.", checks)
    if shifted:
        return Verdict("fail", "No. The test rows' own mean does better.", checks)
    if any(check.status == "doubt" for check in checks):
        return Verdict("doubt", "Yes, with reservations.", checks)
    return Verdict("pass", "Yes, on rows it has never seen.", checks)


def _subject(item: Evidence, evidence: list[Evidence]) -> str:
    title = "mean " * (item.label.form == "multilabel") + metric_title(item.headline.name)
    return title if len(evidence) == 1 else f"{title} of {clipped(item.label.name, 40)}"


def _lead(score: Score, value: float, other: float) -> float:
    """Return by how much `value` is better than `other`."""
    return value - other if score.mode == "max" else other - value


def _against_baseline(results: TableResults, item: Evidence, subject: str) -> Check:
    score = item.headline
    if score.test is None or score.test_baseline is None:
        return _untested(results, score, subject)
    detail = (
        f"Test {subject} is {number(score.test)}. "
        f"Ignoring the inputs gives {number(score.test_baseline)}"
    )
    if _lead(score, score.test, score.test_baseline) <= 0:
        return Check("fail", "No better than the baseline", f"{detail}.")
    if score.interval is None:
        is_clustered = item.predictions and item.predictions.cluster_count
        rows = "independent test rows" if is_clustered else "test rows"
        return Check("doubt", f"Too few {rows} to tell", f"{detail}.")
    if all(_lead(score, end, score.test_baseline) > 0 for end in score.interval):
        return Check("pass", "Beats the baseline", f"{detail}, outside the 95% interval.")
    return Check("doubt", "Not clearly beyond the baseline", f"{detail}, inside the 95% interval.")


def _untested(results: TableResults, score: Score, subject: str) -> Check:
    if not results.manifest.summary["rows"]["test"]:
        title = "There are no test rows"
    elif results.study.best is not None and results.study.test is None:
        title = "The test comes when the sweep ends"
    else:
        title = "The test gave no score"
    detail = (
        f"Validation {subject} is {number(score.validation)}, and ignoring the inputs gives "
        f"{number(score.baseline)}. Those rows chose the trial, so they flatter it."
    )
    return Check("open", title, detail)


def _unfound(results: TableResults, item: Evidence) -> Check | None:
    """A model may rank the rows well, and yet never predict a rare class where it is true."""
    label = item.label
    if label.form != "category" or item.predictions is None:
        return None
    truth = item.predictions.truth
    true, hits = (
        np.bincount(t, minlength=label.size) for t in (truth, truth[truth == item.chosen])
    )
    missed = np.where(hits, 0, true)
    if missed.max() < (_ROWS_OF_A_CLASS if label.positive is None else 1):
        return None
    name = clipped(label.classes[missed.argmax()], 40)
    detail = f"It misses all {counted(int(missed.max()), 'test row')} of that class"
    if len(results.schema.labels) > 1:
        detail += f" of {clipped(label.name, 40)}"
    if label.positive is None:
        fix = "train.balance: true gives rare classes more weight."
    else:
        f1 = clipped(metric_name("val", results.schema, label.name, "f1"), 60)
        fix = f"Tune with search.metric: {f1} to have a threshold chosen, or set --threshold."
        fix = fix if item.threshold is None else "Another --threshold may find it."
    return Check("fail", f"It never finds the class {name}", f"{detail}. {fix}")


def _shifted(item: Evidence) -> Check | None:
    """If later rows have another level, a useless model may still beat the training rows' mean."""
    r2 = item.scores.get("r2")
    if r2 is None or r2.test is None or r2.test_baseline is None:
        return None
    if not r2.test_baseline < r2.test < 0:
        return None
    detail = (
        f"Test R² of {clipped(item.label.name, 40)} is {number(r2.test)}. The label has another "
        "level in the test rows than in training, and the model does not follow it."
    )
    return Check("fail", "Worse than the test rows' own mean", detail)


def _against_validation(results: TableResults, score: Score, subject: str) -> Check | None:
    if score.validation is None or score.test is None or score.interval is None:
        return None
    summary = results.manifest.summary
    # The validation rows are a sample too, so the difference scatters more than the test score.
    ratio = summary["rows"]["test"] / (summary["rows"]["validation"] * summary["folds"])
    margin = (score.interval[1] - score.interval[0]) / 2 * math.sqrt(1 + ratio)
    detail = f"Validation {subject} was {number(score.validation)}"
    lead = _lead(score, score.validation, score.test)
    if lead > margin:
        return Check(
            "doubt", "Worse in the test than in validation", f"{detail}. Rely on the test score."
        )
    if lead < -margin:
        return Check("pass", "Better in the test than in validation", f"{detail}.")
    return Check("pass", "Test and validation agree", f"{detail}: the same within chance.")


def _against_control(results: TableResults, score: Score, subject: str) -> Check | None:
    control = results.study.control
    if not results.manifest.experiment.search.control:
        return Check("open", "No control", "search.control: true also trains on shuffled labels.")
    if control is None or control.state == "unfinished":
        return Check("open", "The control has yet to finish", "It runs after the last trial.")
    if control.state == "failed":
        return Check("doubt", "The control failed", clipped(control.error or "", 300))
    if score.control is None or score.validation is None or score.baseline is None:
        return None
    detail = f"Trained on shuffled labels, validation {subject} is {number(score.control)}"
    halfway = (score.validation + score.baseline) / 2
    if all(_lead(score, mark, score.control) > 0 for mark in (halfway, score.validation)):
        return Check("pass", "Beats the control", f"{detail}.")
    return Check(
        "doubt", "The control comes close", f"{detail}, against {number(score.validation)}."
    )


def _over_folds(results: TableResults, score: Score, subject: str) -> Check | None:
    if score.spread is None or score.validation is None or score.baseline is None:
        return None
    counts = {"fold": results.manifest.folds, "seed": results.manifest.experiment.search.repeats}
    over = " and ".join(counted(count, noun) for noun, count in counts.items() if count > 1)
    detail = f"Validation {subject} has a standard deviation of {number(score.spread)}"
    if _lead(score, score.validation, score.baseline) > 2 * score.spread:
        return Check("pass", f"Steady over {over}", f"{detail}.")
    detail += ", over half its lead on the baseline."
    return Check("doubt", f"Unsteady over {over}", detail)


def _circumstances(results: TableResults) -> list[Check]:
    checks = []
    if warnings := results.manifest.warnings:
        title = f"{counted(len(warnings), 'warning')} about the data"
        checks.append(Check("doubt", title, clipped(max(warnings, key=is_leak), 400)))
    if column := results.manifest.summary.get("split", {}).get("known_subjects"):
        detail = (
            f"The table's own split has subjects of {clipped(column, 40)} on several sides. The "
            "score may be much lower on new subjects."
        )
        checks.append(Check("doubt", "The score is that on known subjects", detail))
    failed = [record for record in results.study.trials.values() if record.state == "failed"]
    if failed and results.study.best is None:
        title = f"{counted(len(failed), 'trial')} failed"
        checks.append(Check("fail", title, clipped(failed[0].error or "", 300)))
    accepted = dict.fromkeys(name for each in results.manifest.accepted for name in each["changes"])
    settings = [line for line in accepted if ", now " in line]
    if settings:
        detail = f"The sweep continued with changes to {'; '.join(settings)}."
        checks.append(Check("pass", "All trials of a changed search count", clipped(detail, 400)))
    if changes := ", ".join(name for name in accepted if name not in settings):
        detail = f"The sweep continued despite changes to {changes}."
        checks.append(Check("doubt", "Not all trials ran the same code", clipped(detail, 400)))
    if results.remaining:
        title = f"{counted(results.remaining, 'trial')} to go"
        checks.append(Check("open", title, "The sweep is unfinished, so all of this may change."))
    elif results.lacks_ensemble and results.study.best:
        title = "The ensemble has yet to be chosen"
        checks.append(Check("open", title, "These scores are the best trial's alone."))
    return checks
