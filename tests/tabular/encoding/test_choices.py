"""The options of searched inputs, as columns of one encoded table."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.common.usercode import Code
from feedline.data.sharing.packing import Packer
from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.choices import SearchedData
from feedline.tabular.encoding.reading.source import SourceReader
from feedline.tabular.encoding.splits import SPLITS
from feedline.tabular.training.variants import folds_of

RANDOM = np.random.default_rng


def prepare(source, inputs, folds=1, **settings):
    spec = SearchedData.model_validate({"labels": "y", "inputs": inputs, **settings})
    return spec, cache.prepare(spec, source=source, code=Code(Path.cwd()), folds=folds)


def letters(count, seed):
    return "".join(RANDOM(seed).choice(list("ACGT"), count))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("depth", ["rank", {"type": "number", "standardize": False}])
@pytest.mark.parametrize("code", ["number", "category"])
def test_a_variant_is_encoded_as_it_would_be_alone(depth, code):
    values = RANDOM(0).normal(size=(3, 200))
    codes = RANDOM(1).choice(["007", "7", "12", ""], 200)
    columns = {"depth": values[0], "x": values[1], "code": codes, "code_missing": values[1] ** 2}
    pl.DataFrame({**columns, "y": values[2]}).write_csv(path := Path("table.csv"))
    plain = {"depth": depth, "x": None, "code": code, "code_missing": None}
    choices = {
        "depth": {"choice": ["rank", {"type": "number", "standardize": {"choice": [True, False]}}]},
        "code": {"type": {"choice": ["number", "category"]}},
    }
    _, alone = prepare(path, plain, folds=2)
    for _ in range(2):  # The second comes from the cache.
        spec, searched = prepare(path, plain | choices, folds=2)
        variant = spec.variant(plain)
        for own, expected in zip(folds_of(variant, searched.folds), alone.folds, strict=True):
            assert list(own.schema.inputs.items()) == list(expected.schema.inputs.items())
            for split in SPLITS:
                assert getattr(own, split).fingerprint == getattr(expected, split).fingerprint
        assert searched.encoders[1].saved.of_variant(variant) == alone.encoders[1].saved
    assert searched.cached


def test_the_file_is_read_once_and_no_column_is_stored_twice(monkeypatch):
    values = RANDOM(0).normal(size=(2000, 103))
    frame = pl.DataFrame(values[:, :3], ["a", "b", "y"]).with_columns(wide=values[:, 3:])
    frame.write_parquet(path := Path("table.parquet"))
    passes, chunks = [], SourceReader.chunks
    monkeypatch.setattr(SourceReader, "chunks", lambda *a: passes.append(a) or chunks(*a))
    either = {"type": {"choice": ["number", "rank"]}}
    spec, prepared = prepare(path, {"a": either, "b": either, "wide": "vector"})
    assert len(passes) == len(cache.entries()) == 1

    once = 2000 * 100 * 4
    on_disk = sum(file.stat().st_size for file in cache.location().rglob("*.table"))
    shared = sum(file.content.nbytes for file in Packer().pack(prepared.folds).tables)
    assert once < shared == on_disk < 1.1 * once
    variants = [spec.variant({"a": kind, "b": kind}) for kind in ("number", "rank")]
    one, other = (folds_of(variant, prepared.folds)[0].train for variant in variants)
    assert np.shares_memory(one["wide"], other["wide"])
    assert not np.array_equal(one["a"], other["a"])


@pytest.mark.parametrize("lengths", [[20, 60], [60, 4, 20]])
def test_rows_that_are_copies_in_one_variant_alone_stay_on_one_side(lengths):
    rows = [letters(20, row // 2) + letters(40, 1000 + row) for row in range(400)]
    frame = pl.DataFrame({"dna": rows, "y": RANDOM(0).normal(size=400)})
    column = {"type": "sequence", "length": {"choice": lengths}, "truncate": True}
    _, prepared = prepare(frame, {"dna": column}, folds=3)
    for fold in prepared.folds:
        sides = [{*map(bytes, getattr(fold, split)["dna (length=20)"])} for split in SPLITS]
        assert sum(map(len, sides)) == 200
    assert "200 row(s) repeat" in prepared.summary["split"]["reason"]


def test_copies_are_found_without_trying_each_of_a_billion_variants():
    vectors = {f"v{n}": RANDOM(n).normal(size=(50, 2)).repeat(2, axis=0) for n in range(30)}
    either = {"type": "vector", "standardize": {"choice": [True, False]}}
    frame = pl.DataFrame(vectors | {"y": RANDOM(0).normal(size=100)})
    _, prepared = prepare(frame, dict.fromkeys(vectors, either))
    assert "50 row(s) repeat" in prepared.summary["split"]["reason"]


def test_the_longest_window_decides_whether_the_split_leaks():
    Path("genome.fa").write_text(f">chr1\n{letters(6000, 0)}\n")
    starts = np.arange(0, 6000, 30)
    frame = pl.DataFrame({"start": starts, "end": starts + 2, "y": RANDOM(0).normal(size=200)})
    frame = frame.with_columns(chrom=pl.lit("chr1"))

    def windows(*lengths):
        return {"w": {"type": "interval", "genome": "genome.fa", "length": {"choice": [*lengths]}}}

    _, prepared = prepare(frame, windows(10, 30))
    assert sum(prepared.summary["rows"].values()) == 200  # The first reaches past the start.
    with pytest.raises(DataError, match="overlap a window that the model learns from"):
        prepare(frame, windows(10, 100))


def test_a_column_that_one_option_reads_as_a_date_splits_all_by_time():
    days = np.datetime64("2024-01-01") + np.arange(200) // 2
    frame = pl.DataFrame({"sold": days.astype(str), "x": RANDOM(0).normal(size=200)})
    inputs = {"sold": {"choice": ["category", "date"]}, "x": None}
    _, prepared = prepare(frame.with_columns(y=RANDOM(1).normal(size=200)), inputs)
    assert "in the order of 'sold'." in prepared.summary["split"]["reason"]


@pytest.mark.parametrize("name", ["patient_id", "code"])
@pytest.mark.parametrize("types", [["number", "category"], ["category", "rank"]])
def test_a_searched_column_is_a_subject_if_and_only_if_it_is_one_alone(name, types):
    """Two options of a column are equal in a group's rows, which is no sign of a subject."""
    codes, noise = np.arange(400) // 4, RANDOM(0).normal(size=(2, 400))
    y = RANDOM(1).normal(size=100)[codes] + noise[1] / 9
    frame = pl.DataFrame({name: codes, "x": noise[0], "y": y})
    _, searched = prepare(frame, {name: {"choice": types}, "x": None})
    _, alone = prepare(frame, {name: types[0], "x": None})
    assert searched.summary["split"] == alone.summary["split"]
    assert alone.summary["split"]["kind"] == ("group" if name == "patient_id" else "random")


def test_errors_name_the_column_and_the_option():
    frame = pl.DataFrame({"depth": ["1", "deep"] * 20, "y": range(40)})
    choice = {"choice": ["category", "number"]}
    with pytest.raises(DataError, match=r"column 'depth \(type=number\)': 'deep'"):
        prepare(frame, {"depth": choice})
    with pytest.raises(DataError, match=r"no column 'dept', .* Did you mean 'depth'"):
        prepare(frame, {"dept": choice})
    with pytest.raises(ArgumentError, match=r"Search it with fl\.tune"):
        fl.encode(frame, "y", inputs={"depth": choice})
