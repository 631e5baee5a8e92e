"""Ensembles whose members take different options of the searched inputs."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.errors import DataError
from feedline.tabular.experiment import ensembling

pytestmark = pytest.mark.slow

GENOME = "".join(np.random.default_rng(0).choice(list("ACGT"), 6000))
STARTS = np.arange(20, 5980, 50)


@pytest.fixture
def mixed(tuned, monkeypatch):
    """Tunes a grid on windows, and gives all trials an equal share of the ensemble."""

    def all_trials(study, manifest, pool):
        records = ensembling.candidates(study, manifest)
        weights = {record.number: 1 / len(records) for record in records}
        return ensembling.EnsembleRecord(weights, records[0].metrics, {})

    monkeypatch.setattr("feedline.tabular.experiment.workload.choose_ensemble", all_trials)
    Path("genome.fa").write_text(f">chr1\n{GENOME}\n")
    depth, y = np.random.default_rng(1).normal(size=(2, len(STARTS)))
    columns = {"start": STARTS, "end": STARTS + 2, "depth": depth, "code": STARTS % 3, "y": y}
    frame = pl.DataFrame(columns).with_columns(chrom=pl.lit("chr1"))

    def mixed(lengths, trials, model=None, strands=None, **inputs):
        rows = frame.with_columns(strand=pl.Series(strands)) if strands else frame
        window = {"type": "interval", "genome": "genome.fa", "length": {"choice": lengths}}
        search = {"sampler": "grid", "trials": trials, "ensemble": True, "folds": 2}
        inputs = {"w": window, **inputs}
        return rows, tuned(rows, ["y"], inputs=inputs, search=search, model=model)

    return mixed


def windows(length):
    return [GENOME[(first := (2 * start + 2 - length) // 2) : first + length] for start in STARTS]


@pytest.mark.parametrize("model", [None, {"class": "tabular", "params": {"width": 8, "depth": 1}}])
def test_members_share_an_input_where_they_can(mixed, exported, model, capsys):
    frame, run = mixed([8, 20], 4, model, depth={"type": {"choice": ["number", "rank"]}})
    assert (run.to_dict().get("final_fit") == "complete") == bool(model)
    lettered = frame.select("depth", w=pl.Series(windows(20)))
    assert run.predict(lettered).equals(run.predict(frame))
    np.testing.assert_allclose(run.predict(frame.head(2)), run.predict(frame).head(2), atol=1e-6)
    file = exported(run)
    assert [port.name for port in file.session.get_inputs()] == ["w", "depth"]
    file.assert_agrees(lettered)
    assert "different forms" not in capsys.readouterr().err


@pytest.mark.parametrize("lengths", [[8, 20], [7, 13]])
def test_the_middle_of_the_longest_window_is_the_shorter_one_on_both_strands(
    mixed, exported, lengths
):
    frame, run = mixed(lengths, 2, strands=["+", "-"] * 60)
    complement = str.maketrans("ACGT", "TGCA")
    longest = enumerate(windows(lengths[1]))
    letters = [w[::-1].translate(complement) if row % 2 else w for row, w in longest]
    stored = run._predictor.encoders[0].transform(frame)[f"w (length={lengths[1]})"]
    found = ["".join("NACGT"[code] for code in row) for row in stored.tolist()]
    assert lengths[1] % 2 or found == letters  # An odd window has no exact centre here.
    assert run.predict({"w": found}).equals(run.predict(frame))
    file = exported(run)
    file.assert_agrees(pl.DataFrame({"w": [*found, "NA", ""], "x": 0}))
    short = pl.DataFrame({"w": [found[0], found[1][: lengths[0]]]})
    with pytest.raises(DataError, match=f"row 2: 'w' has {lengths[0]} letters, but the ensemble"):
        run.predict(short)
    with pytest.raises(Exception, match=f"'w' has a window of fewer than {lengths[1]} letters"):
        file.predict(short)


def test_the_ensemble_is_the_mean_of_its_members_each_with_its_own_encoders(mixed):
    frame, run = mixed([8, 20], 4, depth={"type": {"choice": ["number", "rank"]}})
    experiment, answers = json.loads(Path("run/run.json").read_text())["experiment"], []
    for trial in run.trials.iter_rows(named=True):
        length, kind = trial["data.inputs.w.length"], trial["data.inputs.depth.type"]
        inputs = {"w": {"type": "interval", "genome": "genome.fa", "length": length}, "depth": kind}
        plain = experiment | {"data": experiment["data"] | {"inputs": inputs}}
        plain["search"] = experiment["search"] | {"sampler": "random"}
        alone = fl.tune(plain, out=f"{length}-{kind}", quiet=True)
        number = [member["trial"] for member in alone.ensemble["members"]].index(trial["number"])
        predictor = alone._predictor
        tables = [each.transform(frame) for each in alone.encoders]
        members = predictor.ensemble.members[2 * number : 2 * number + 2]
        answers += [member.evaluate(tables).predictions["y"] for member in members]
    np.testing.assert_allclose(run.predict(frame)["y"], np.mean(answers, axis=0), atol=1e-6)


def test_options_that_cannot_share_an_input_each_get_one(mixed, exported, capsys):
    frame, run = mixed([8, 11], 4, code={"choice": ["number", "category"]})
    file = exported(run)
    assert "as str [rows] and 'code (type=number)' as float64 [rows]" in capsys.readouterr().err
    options = {f"w (length={n})": pl.Series(windows(n)) for n in (8, 11)}
    options |= {f"code (type={kind})": "code" for kind in ("number", "category")}
    np.testing.assert_allclose(
        file.predict(frame.select(**options))["y"], run.predict(frame)["y"], atol=1e-5
    )
    with pytest.raises(DataError, match=r"or letters in the columns 'w \(length=8\)', 'w \(le"):
        run.predict(frame.select("code", w=options["w (length=11)"]))
    for lacking in "code", "start":
        with pytest.raises(DataError, match=f"no column '{lacking}'") as error:
            run.predict(frame.drop(lacking))
        assert "type=" not in str(error.value)


def test_an_option_that_no_member_takes_is_not_needed(mixed, exported):
    frame, run = mixed([8, 11], 1, code={"choice": ["category", "number"]})
    rows = frame.select(w=pl.Series(windows(8)), code=pl.Series(["1", "new"] * 60))
    (file := exported(run)).assert_agrees(rows)
    assert "The 8 letters of the window" in str(file.session.get_modelmeta().custom_metadata_map)


@pytest.mark.parametrize("kind", ["tags", "category"])
@pytest.mark.parametrize("trials", [1, 2])
def test_classes_that_were_cut_on_purpose_give_no_warning(mixed, exported, capsys, kind, trials):
    frame, run = mixed([8], trials, code={"type": kind, "max_categories": {"choice": [1, 2]}})
    file = exported(run)
    assert [port.name for port in file.session.get_inputs()] == ["w", "code"]
    file.assert_agrees(frame.select("code", w=pl.Series(windows(8))))
    run.predict(frame.head(3))
    assert "Warning" not in capsys.readouterr().err


def test_options_of_one_type_that_are_fed_differently_each_get_an_input(mixed, exported):
    frame, run = mixed([8], 2, code={"type": "tags", "separator": {"choice": [";", "|"]}})
    rows = frame.select("code", w=pl.Series(windows(8)))
    exported(run).assert_agrees(rows.with_columns(pl.col("code").alias("code (separator=|)")))
