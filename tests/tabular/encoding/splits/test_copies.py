"""Rows with equal inputs stay on one side, and are a leak where the user's split parts them."""

import numpy as np
import polars as pl
import pytest

from feedline.common.usercode import Code
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec

RNG = np.random.default_rng(0)
ORIGINAL = np.tile(np.arange(100), 2)
A, B, C = RNG.normal(size=(3, 100))
LABELS = RNG.normal(size=200)
DNA = ["".join(RNG.choice(list("ACGT"), 30)) for _ in range(100)]
OTHER_STRAND = [each[::-1].translate(str.maketrans("ACGT", "tgca")) for each in DNA]

COPIES = {
    "rounded numbers": {name: v.round(2)[ORIGINAL] for name, v in {"a": A, "b": B, "c": C}.items()},
    "one number": {"a": A[ORIGINAL]},
    "numbered rows": {"record": np.arange(5000, 5200)[::-1], "a": A[ORIGINAL]},
    "coded rows": {"record": 100_000 + np.arange(200) * 4001, "a": A[ORIGINAL]},
    "sequences": {"dna": DNA * 2},
    "reverse complements": {"dna": DNA + OTHER_STRAND},
}
COARSE = {
    "scores": {name: RNG.integers(4, size=200) for name in "abcd"},
    "one rounded number": {"a": RNG.normal(size=200).round(2)},
    "redundant columns": {name: ORIGINAL % 12 * n for n, name in enumerate("abcdefgh", 1)},
    "beside a key": {"record": np.arange(5000, 5200), "a": ORIGINAL % 30},
    "mostly zeros": {name: RNG.normal(size=200) * (ORIGINAL < 70) for name in "abc"},
    "short sequences": {"dna": ["".join(RNG.choice(list("ACGT"), 4)) for _ in range(200)]},
}
SIDES = {"side": ["train"] * 160 + ["validation"] * 20 + ["test"] * 20}


@pytest.mark.parametrize("name", COPIES)
def test_copies_stay_on_one_side_whatever_their_labels(prepare, name):
    prepared = prepare(COPIES[name] | {"of": ORIGINAL, "y": LABELS}, meta="of", folds=2)
    for fold in prepared.folds:
        assert sum(len(set(t["of"])) for t in (fold.train, fold.validation, fold.test)) == 100
    assert "100 row(s) repeat another row's inputs" in prepared.summary["split"]["reason"]
    assert np.bincount(prepared.folds[0].test_clusters).tolist() == [2] * 15
    assert prepared.warnings == []


def test_copies_across_the_users_split_are_a_leak(prepare):
    prepared = prepare(COPIES["reverse complements"] | SIDES | {"y": LABELS})
    (warning,) = prepared.warnings
    assert warning.startswith("20 of 20 test rows (100.0%) and 20 of 20 validation rows (100.0%)")
    assert "is a leak" in warning


@pytest.mark.parametrize("name", COARSE)
def test_equal_rows_that_chance_explains_are_no_leak(prepare, name):
    assert prepare(COARSE[name] | SIDES | {"y": LABELS}).warnings == []


def test_the_earlier_rules_keep_their_split_and_tell_of_the_leak():
    table = pl.DataFrame(COPIES["one number"] | {"y": LABELS})
    prepared = cache.prepare(DataSpec(labels="y").under(3), source=table, code=Code())
    assert "are copies" in prepared.warnings[0]


def test_a_subject_under_two_ids_stays_on_one_side(prepare):
    columns = COPIES["rounded numbers"] | {"patient": np.arange(200) // 5, "y": LABELS}
    prepared = prepare(columns | {"of": ORIGINAL}, meta="of", folds="auto")
    for fold in prepared.folds:
        assert sum(len(set(t["of"])) for t in (fold.train, fold.validation, fold.test)) == 100
    assert np.bincount(prepared.folds[0].test_clusters).tolist() == [10] * 3
    assert prepared.warnings == []


def test_subjects_whose_traits_agree_by_chance_are_no_copies(prepare):
    who = np.arange(1200) // 6
    traits = {name: np.random.default_rng(n).integers(14, size=200) for n, name in enumerate("abc")}
    columns = {name: values[who] for name, values in traits.items()}
    prepared = prepare(columns | {"patient": who, "y": np.tile(LABELS, 6)}, folds="auto")
    assert prepared.warnings == []
    assert set(np.bincount(prepared.folds[0].test_clusters)) == {6}


def test_later_rows_may_repeat_earlier_ones(prepare):
    columns = COPIES["rounded numbers"] | {"step": np.arange(200), "y": LABELS}
    assert prepare(columns, meta="step", split={"time": "step"}).warnings == []


@pytest.mark.parametrize(("cells", "leaks"), [(ORIGINAL % 70, False), (DNA * 2, True)])
def test_the_cells_of_a_users_encoder_may_be_coarse_too(prepare, tmp_path, cells, leaks):
    code = "class Size:\n    def transform(self, cells):\n        return list(map(len, cells))\n"
    (tmp_path / "size.py").write_text(code)
    prepared = prepare({"a": cells, "y": LABELS} | SIDES, inputs={"a": "size.py:Size"})
    assert any("are copies" in warning for warning in prepared.warnings) == leaks
