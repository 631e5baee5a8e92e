"""A run keeps the rules of reading, inference and fitting that it began with."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import feedline as fl
from feedline.common.usercode import Code
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec

ROWS = 40
PLAIN = pl.DataFrame({"x": [row * 7 % 11 / 4 for row in range(ROWS)], "y": ["a", "b"] * 20})


def parquet(**columns):
    def save(folder):
        PLAIN.hstack(pl.DataFrame(columns)).write_parquet(folder / "data.parquet")
        return folder / "data.parquet", "y"

    return save


def headerless(folder):
    rows = (f"{'MF'[row % 2]},{row / 8},{row * 7 % 23}\n" for row in range(ROWS))
    (folder / "data.csv").write_text("".join(rows))
    return folder / "data.csv", "3"


def cached_dataset(folder):
    (folder / "parts").mkdir()
    for name in ("data-00000-of-00001", "cache-0123456789abcdef"):
        PLAIN.write_ipc_stream(folder / "parts" / f"{name}.arrow")
    return folder / "parts", "y"


# How the data is saved, and the fingerprint that the first release gave it.
CASES = {
    "outliers": (parquet(z=[10.0 ** (row * 7 % ROWS // 2) for row in range(ROWS)]), "0d86e456"),
    "index": (parquet(__index_level_0__=[row * 7 % ROWS for row in range(ROWS)]), "2000b918"),
    "duration": (parquet(wait=[timedelta(minutes=row) for row in range(ROWS)]), "95a3a24a"),
    "split": (parquet(split=[row % 3 for row in range(ROWS)]), "e8b99a4f"),
    "headerless": (headerless, "ce23e5f1"),
    "cache files": (cached_dataset, "b80279c6"),
}


@pytest.mark.parametrize("name", CASES)
def test_version_1_encodes_as_the_first_release_did_and_version_2_does_not(tmp_path, name):
    save, released = CASES[name]
    source, label = save(tmp_path)
    spec = DataSpec(labels=label)
    new, old = (cache.prepare(spec.under(v), source=source, code=Code(), folds=3) for v in (2, 1))
    assert old.fingerprint[:8] == released != new.fingerprint[:8]
    assert (old.encoders[0].saved.format, new.encoders[0].saved.format) == (1, 2)


def test_version_2_takes_a_row_for_the_header_and_pandas_categories_for_numbers(tmp_path):
    def inputs(source, label):
        prepared = cache.prepare(DataSpec(labels=label).under(2), source=source, code=Code())
        return {name: column.type for name, column in prepared.spec.inputs.items()}

    source, label = headerless(tmp_path)
    source.write_text("sex,length,rings\n" + source.read_text())
    assert inputs(source, label) == {"F": "category", "0.875": "number"}
    pd.DataFrame({"x": pd.Categorical([3, 5] * 20), "y": PLAIN["x"]}).to_parquet(source)
    assert inputs(source, "y") == {"x": "number"}


@pytest.mark.slow
def test_the_default_model_learns_the_same_from_arrays_that_version_3_flattened(
    tmp_path, foreground, monkeypatch
):
    columns = {"x": np.random.default_rng(0).random((ROWS, 2, 3)), "y": PLAIN["y"]}

    def tune(out, trials):
        options = {"out": tmp_path / out, "trials": trials, "epochs": 1, "quiet": True}
        return fl.tune({"data": {"labels": "y"}}, data=columns, **options)

    with monkeypatch.context() as patch:
        prepare = cache.prepare
        patch.setattr(cache, "prepare", lambda spec, **rest: prepare(spec.under(3), **rest))
        tune("old", trials=1)
    old, new = tune("old", trials=2), tune("new", trials=2)
    assert [run.encoders[0].schema["x"].shape for run in (old, new)] == [(6,), (2, 3)]
    assert old.predict(columns).equals(new.predict(columns))


@pytest.mark.slow
def test_a_run_of_version_1_resumes_replays_and_predicts_by_its_rules(
    tmp_path, foreground, monkeypatch
):
    source, label = headerless(tmp_path)
    experiment, out = {"data": {"path": str(source), "labels": label}}, tmp_path / "run"
    with monkeypatch.context() as patch:
        prepare = cache.prepare
        patch.setattr(cache, "prepare", lambda spec, **rest: prepare(spec.under(1), **rest))
        fl.tune(experiment, out=out, trials=1, epochs=1, quiet=True)
    fl.tune(experiment, out=out, trials=2, epochs=1, quiet=True)
    run = fl.tune(out, out=out, trials=3, quiet=True)
    assert json.loads((out / "encoders/0/encoders.json").read_text())["format"] == 1
    assert run.replay(2)["metrics"] == run.to_dict()["trials"][2]["metrics"]
    assert list(run.encoders[0].schema.inputs) == ["F", "0.875"]
    assert len(run.predict(source)) == ROWS - 8
