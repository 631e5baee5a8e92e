from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from feedline.report.pairing import Unpaired, pair, shared_labels
from feedline.tabular.experiment.manifest import TEST_PREDICTIONS

TRUTH = np.arange(1000) % 2


@pytest.fixture
def held_out(made_run):
    """A run that has held out these `rows` of `TRUTH`, and is wrong where `wrong` says so."""

    def held_out(rows, wrong=lambda rows: rows < 0, *, classes=("no", "yes"), seed=0, **more):
        run = made_run({"y": classes}, seed=seed).trials(1).test()
        predicted = np.eye(2, dtype=np.float32)[TRUTH[rows] ^ wrong(rows)]
        arrays = {"truth": TRUTH[rows], "predicted": predicted, "rows": rows} | more
        arrays = {f"{k}/y": v for k, v in arrays.items()}
        path = run.folder.of(run.results.study.best) / TEST_PREDICTIONS
        if not held_out.stores_rows:
            del arrays["rows/y"]
        run.folder.write({path: safetensors.numpy.save(arrays)})
        return run.results

    held_out.stores_rows = True
    return held_out


def test_only_the_rows_that_both_held_out_are_paired(held_out):
    first = held_out(np.arange(600), lambda rows: rows < 200)
    second = held_out(np.arange(200, 1000), lambda rows: rows >= 500)
    paired = pair(first, second, "y")
    assert (paired.rows, paired.held_out) == (400, (600, 800))
    assert (paired.first["accuracy"], paired.second["accuracy"]) == (1, 0.75)
    error = 1.96 * np.sqrt(0.25 * 0.75 / 400)
    assert paired.intervals["accuracy"] == pytest.approx((-0.25 - error, -0.25 + error), abs=0.01)


def test_errors_that_both_make_do_not_widen_the_interval(held_out):
    first, second = (held_out(np.arange(100), lambda rows: rows < 50) for _ in range(2))
    assert pair(first, second, "y").intervals["accuracy"] == (0, 0)


@pytest.mark.slow
def test_the_groups_of_either_run_are_resampled_whole(held_out):
    rows = np.arange(400)
    single, grouped = held_out(rows, lambda rows: rows < 80), held_out(rows, clusters=rows // 40)
    narrow = np.ptp(pair(single, held_out(rows), "y").intervals["accuracy"])
    fine = held_out(rows, lambda rows: rows < 80, clusters=rows // 2)
    for runs in ((single, grouped), (grouped, single), (fine, grouped)):
        assert np.ptp(pair(*runs, "y").intervals["accuracy"]) > 4 * narrow
    assert pair(single, held_out(rows, clusters=rows // 100), "y").intervals == {}


def test_other_rows_classes_or_values_are_not_paired(held_out):
    rows = np.arange(100)
    for other, reason in (
        (held_out(rows + 100), "no test row in common"),
        (held_out(rows, classes=("a", "b")), "different classes"),
        (held_out(rows, truth=1 - TRUTH[rows]), "different values"),
    ):
        with pytest.raises(Unpaired, match=reason):
            pair(held_out(rows), other, "y")


def test_equal_labels_do_not_prove_that_the_rows_are_the_same(held_out):
    held_out.stores_rows, rows = False, np.arange(20)
    assert pair(held_out(rows), held_out(rows), "y").rows == 20
    with pytest.raises(Unpaired, match="has not stored which rows"):
        pair(held_out(rows), held_out(rows + 20, seed=1), "y")


def test_rows_are_not_matched_if_other_rows_were_left_out(held_out, made_run):
    first, second = held_out(np.arange(20)), held_out(np.arange(20))
    other = made_run(data={"labels": ["y"], "read": {"missing": ["?"]}}).experiment
    second = replace(second, manifest=replace(second.manifest, experiment=other))
    assert pair(first, second, "y").rows == 20
    second.manifest.summary["unlabelled"] = 1
    with pytest.raises(Unpaired, match="cannot be matched"):
        pair(first, second, "y")


def test_an_unfinished_run_is_not_paired(held_out, made_run):
    with pytest.raises(Unpaired, match="not been tested yet"):
        shared_labels(held_out(np.arange(20)), made_run().trials(1).results)
