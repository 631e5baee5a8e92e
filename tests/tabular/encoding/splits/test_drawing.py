from collections import Counter

import numpy as np
import pytest

from feedline.errors import DataError

ROWS = 200
COLUMNS = {
    "row": range(ROWS),
    "x": [row * 0.5 for row in range(ROWS)],
    "litter": [f"p{row // 5}" for row in range(ROWS)],
    "chrom": [f"chr{row % 4 + 1}" for row in range(ROWS)],
    "y": ["rare"] * 40 + ["usual"] * 160,
}


@pytest.fixture
def drawn(prepare):
    """For each fold, the rows of its three tables."""

    def drawn(columns=COLUMNS, **settings):
        folds = prepare(columns, inputs="x", meta="row", **settings).folds
        return [[list(map(int, t["row"])) for t in (f.train, f.validation, f.test)] for f in folds]

    return drawn


def values(name, rows):
    return Counter(COLUMNS[name][row] for row in rows)


def test_a_split_is_stratified_and_uses_each_row_once(drawn):
    (sides,) = drawn()
    assert sorted(row for rows in sides for row in rows) == list(range(ROWS))
    assert [(len(rows), values("y", rows)["rare"]) for rows in sides] == [
        (140, 28),
        (30, 6),
        (30, 6),
    ]


def test_the_seed_alone_decides_the_draw(drawn):
    assert drawn()[0][2][:6] == [2, 7, 14, 15, 27, 39]
    assert drawn(seed=1)[0][2] != drawn()[0][2]


def test_there_may_be_no_test_rows(drawn):
    assert list(map(len, drawn(split={"validation": 0.25, "test": 0})[0])) == [150, 50, 0]


def test_even_the_rarest_class_is_trained_on(drawn):
    columns = COLUMNS | {"y": [f"c{row}" for row in range(50)] + ["usual"] * 150}
    assert set(range(50)) <= set(drawn(columns)[0][0])


@pytest.mark.parametrize("folds", [1, 4])
def test_groups_stay_together_and_are_stratified(drawn, folds):
    for sides in drawn(split={"group": "litter", "validation": 0.2, "test": 0.2}, folds=folds):
        assert sum(len(values("litter", rows)) for rows in sides) == 40
        assert list(map(len, sides)) == [120, 40, 40]
        assert all(values("y", rows)["rare"] for rows in sides)


def test_three_groups_fill_three_sides_and_two_do_not(drawn):
    sides = drawn(COLUMNS | {"site": [0, 1, 2, 2] * 50}, split={"group": "site"})[0]
    assert sorted(map(len, sides)) == [50, 50, 100]
    with pytest.raises(DataError, match="'site' has too few groups"):
        drawn(COLUMNS | {"site": [0, 1] * 100}, split={"group": "site"})


def test_listed_values_of_a_column_are_held_out(drawn):
    (sides,) = drawn(split={"column": "chrom", "validation": ["chr2"], "test": ["chr3"]})
    assert [set(values("chrom", rows)) for rows in sides] == [{"chr1", "chr4"}, {"chr2"}, {"chr3"}]


def test_validation_rows_are_drawn_if_only_test_values_are_listed(drawn):
    assert list(map(len, drawn(split={"column": "chrom", "test": "chr3"})[0])) == [120, 30, 50]


@pytest.mark.parametrize("names", [("Train", "validation", "test"), (0, 1, 2)])
def test_a_column_may_name_the_sides(drawn, names):
    (sides,) = drawn(COLUMNS | {"side": [names[0], *names] * 50}, split={"column": "side"})
    assert [{row % 4 for row in rows} for rows in sides] == [{0, 1}, {2}, {3}]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"column": "chrom", "test": ["chr33"]}, "lists 'chr33'.*Did you mean 'chr3'"),
        ({"column": "chrom"}, "line 2, column 'chrom': 'chr1' is not train"),
        ({"column": "chrom", "test": ["chr3"], "group": "litter"}, "'p0' is a group .* two sides"),
        ({"column": "y", "validation": ["rare"]}, "All training rows have one class"),
        ({"column": "y", "validation": ["rare"], "test": ["usual"]}, "no row for train"),
        ({"group": "litters"}, "data.split.group names. Did you mean 'litter'"),
    ],
)
def test_a_split_that_cannot_work_is_refused(drawn, split, message):
    with pytest.raises(DataError, match=message):
        drawn(split=split)


def test_folds_validate_once_on_each_row_and_never_on_a_test_row(drawn):
    folds, test = drawn(folds=5), drawn()[0][2]
    rest = sorted(set(range(ROWS)) - set(test))
    assert sorted(row for _, validation, _ in folds for row in validation) == rest
    for train, validation, held in folds:
        assert (sorted(train + validation), held, len(validation)) == (rest, test, 34)
        assert values("y", validation)["rare"] in (6, 7)


def test_each_fold_fits_its_encoders_on_its_own_training_rows(prepare):
    prepared = prepare(COLUMNS, inputs="x", meta="row", folds=3)
    for fold, encoders in zip(prepared.folds, prepared.encoders, strict=True):
        raw = np.array(fold.train["row"], float) * 0.5
        assert fold.train["x"] == pytest.approx((raw - raw.mean()) / raw.std(), abs=1e-6)
        assert encoders.transform({"x": [raw.mean()]})["x"] == pytest.approx(0, abs=1e-6)


def test_more_folds_than_a_class_has_rows_are_refused(drawn):
    columns = COLUMNS | {"y": ["rare"] * 3 + ["usual"] * 197}
    with pytest.raises(
        DataError, match=r"search\.folds is 4, but the class 'rare' of 'y' has only 3"
    ):
        drawn(columns, folds=4)


def test_groups_do_not_depend_on_how_numbers_and_missing_are_spelled(drawn):
    clean = ["" if row % 7 == 0 else str(row % 20) for row in range(ROWS)]
    spelled = [cell + ".0" * (row > 90) if cell else "NA" for row, cell in enumerate(clean)]
    first, second = (drawn(COLUMNS | {"g": g}, split={"group": "g"}) for g in (clean, spelled))
    assert first == second


def test_a_split_column_may_have_decimals(drawn):
    (fold,) = drawn(COLUMNS | {"s": ["0,0", "0.00", "1,0", "2.00"] * 50}, split={"column": "s"})
    assert list(map(len, fold)) == [100, 50, 50]


def test_held_out_rows_of_one_class_get_a_warning(prepare):
    columns = {"x": np.arange(20) / 3, "y": ["a"] * 18 + ["b"] * 2}
    assert "rows have one class of 'y', 'a'" in " ".join(prepare(columns).warnings)
