import math

import numpy as np
import polars as pl
import pytest

from feedline.common.usercode import Code
from feedline.errors import DataError
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.column_types.number import moments
from feedline.tabular.encoding.schema import MISSING_CODE, UNSEEN_CODE
from feedline.tabular.encoding.spec import DataSpec


def test_a_number_is_standardised_by_the_training_rows_alone(in_order):
    prepared, values = in_order([10, 30, 10, 30, 1020, 0])
    assert values == [-1, 1, -1, 1, 3, -2]  # The bound is two deviations beyond the range.
    assert prepared.folds[0].train["x"].dtype == np.float32


def test_a_missing_number_is_filled_with_the_mean_and_flagged(in_order):
    prepared, values = in_order([10, "", 30, "NA", 5, 6], {"type": "number", "standardize": False})
    fold = prepared.folds[0]
    assert values == [10, 20, 30, 20, 5, 6]
    assert fold.train["x_missing"].tolist() == [False, True, False, True]
    assert fold.schema.in_features == 2


def test_there_is_no_flag_that_training_never_sees(in_order):
    prepared, _ = in_order([1, 2, 3, 4, "", 6])
    assert prepared.folds[0].schema.in_features == 1
    assert prepared.folds[0].validation["x_missing"].tolist() == [True, False]


def test_a_constant_stays_finite_and_is_bounded_to_itself(in_order):
    prepared, values = in_order([0.1] * 7 + [1.1])
    assert values == [0] * 8
    assert in_order(["", "", "", "", 7, ""], "number")[1][-2:] == [0, 0]
    assert prepared.encoders[0].saved.encoders["x"].scale == 1


@pytest.mark.parametrize(
    ("cells", "spec", "expected"),
    [
        ([10, 30, 10, 30, -1e9, 50], {"type": "number", "standardize": False}, [-10, 50]),
        (["[0, 5]", "[2, 5]"] * 2 + ["[1, 6]", "[90, 5]"], "vector", [[0, 0], [3, 0]]),
    ],
)
def test_a_value_far_outside_the_training_range_is_bounded_and_counted(
    in_order, cells, spec, expected
):
    prepared, values = in_order(cells, spec)
    assert values[-2:] == expected
    assert "1 value(s) lie far outside" in prepared.warnings[0]
    assert "1 in 'x'" in prepared.warnings[0]


def test_a_lone_training_value_a_late_date_and_a_label_are_not_bounded(in_order, prepare):
    assert in_order([0] * 100 + [101, 0, 0])[1][100] == pytest.approx(10)
    assert in_order(["2024-01-01", "2024-01-03"] * 2 + ["2024-04-11"] * 2)[1][-1][0] == 100
    columns = {"x": [1] * 5, "y": [0.5, 2.5, 0.5, 2.5, 101.5], "side": [0, 0, 0, 0, 1]}
    assert prepare(columns, split={"column": "side"}).folds[0].validation["y"][0] == 100


def test_a_second_spelling_is_found_outside_the_training_rows(in_order):
    cells = ["male", "female"] * 3 + ["MALE", "male"]
    prepared, codes = in_order(cells)
    assert "'x' has both 'MALE' and 'male', which count as one class" in " ".join(prepared.notices)
    assert codes[-2] == codes[-1] == codes[0]
    assert in_order(cells, {"type": "category", "merge_spellings": False})[1][-2] != codes[0]


@pytest.mark.parametrize("cells", [["Aa", "aa"], ["mW", "MW"], ["AaBbCc", "aabbcc"]])
def test_codes_whose_case_may_count_stay_apart(in_order, cells):
    prepared, codes = in_order(cells * 4)
    assert len(set(codes)) == 2
    assert "which count as two classes" in " ".join(prepared.notices)
    assert len(set(in_order(cells * 4, {"type": "category", "merge_spellings": True})[1])) == 1


def test_one_very_long_sequence_is_named_with_the_setting_that_cuts_it(in_order):
    cells = ["ACGT" * 5] * 3 + ["ACGT" * 500] + ["ACGT" * 5] * 30
    notice = in_order(cells)[0].notices[-1]
    assert "line 5, column 'x' has 2,000 letters" in notice
    assert "{type: sequence, length: 20, truncate: true}" in notice
    cut = in_order(cells, {"type": "sequence", "length": 20, "truncate": True})[0]
    assert "letters" not in "".join(cut.notices)


def test_a_large_offset_costs_no_precision(in_order, streaming):
    streaming(64)
    assert in_order([1e12 - 1, 1e12 + 1] * 12)[1] == [-1, 1] * 12


def test_the_missing_mark_gives_way_to_a_column_of_its_name(prepare, labelled):
    schema = prepare(labelled(x=[1.5, "", 3, 4], x_missing=[5, 6, 7, 9])).folds[0].schema
    assert [column.missing for column in schema.inputs.values()] == [
        "x_missing_",
        "x_missing_missing",
    ]


def test_a_rank_is_the_place_among_the_training_rows(in_order):
    _, values = in_order([1, 10, 10, 1000, 10**6, "", 505, 10**7], "rank")
    assert values == [0, 0.375, 0.375, 0.75, 1, 0.5, 0.5625, 1]


@pytest.mark.parametrize("repeats", [1, 400])
def test_missing_and_unseen_categories_have_codes_of_their_own(in_order, repeats):
    prepared, values = in_order(["b", " a", "NA", "a"] * repeats + ["c", "b"])
    assert values == [3, 2, MISSING_CODE, 2] * repeats + [UNSEEN_CODE, 3]
    assert prepared.folds[0].schema["x"].classes == ("a", "b")


def test_many_categories_are_not_made_one_hot_unasked(prepare, labelled, in_order):
    cells = [f"c{row % 1501}" for row in range(4500)] + ["c7"] * 10
    prepared = prepare(labelled(x=cells, z=[0.5] * len(cells)))
    assert list(prepared.spec.inputs) == ["z"]
    with pytest.raises(DataError, match=r"'x' has over 1,000 categories.*max_categories"):
        in_order(cells, "category")
    prepared, values = in_order(cells, {"type": "category", "max_categories": 1})
    assert prepared.folds[0].schema["x"].classes == ("c7",)
    assert values[6:9] == [UNSEEN_CODE, 2, UNSEEN_CODE]


DNA = {"type": "sequence", "alphabet": "ACGT"}


def test_sequences_of_one_length_are_a_matrix_of_bytes(in_order):
    prepared, values = in_order(["ACGT", "acgt", "NéT-", "TTTT"], DNA)
    assert values == [[1, 2, 3, 4], [1, 2, 3, 4], [0, 0, 4, 0], [4, 4, 4, 4]]
    assert prepared.folds[0].train["x"].dtype == np.uint8
    assert "'x' has 3 letter(s) outside the alphabet ACGT" in prepared.notices[-1]


def test_sequences_of_unequal_lengths_are_ragged_up_to_the_longest_in_the_file(in_order, streaming):
    streaming(16)
    prepared, values = in_order(["AC"] * 10 + ["", "G", "ACGTA"], DNA)
    assert values == [[1, 2]] * 10 + [[], [3], [1, 2, 3, 4, 1]]
    assert prepared.folds[0].schema["x"].shape == (5, 4)


def test_a_longer_sequence_is_refused_unless_it_may_be_cut(in_order):
    cells = ["AC", "GTA", "CC", "AA"]
    with pytest.raises(DataError, match=r"line 3, column 'x': 'GTA' has 3 letters.*truncate"):
        in_order(cells, DNA | {"length": 2})
    assert in_order(cells, DNA | {"length": 2, "truncate": True})[1][1] == [3, 4]


def test_case_counts_in_an_alphabet_that_has_both(in_order):
    prepared, values = in_order(["Cc", "c(", "CC", "cc"], "sequence")
    assert prepared.folds[0].schema["x"].alphabet == "(Cc"
    assert values[:2] == [[2, 3], [3, 1]]


def test_a_date_is_its_time_and_its_place_in_year_week_and_day(in_order):
    _, values = in_order(["2024-01-01", "2024-01-15", "2024-01-08 6:00 am", ""], "date")
    first, second, morning, missing = np.array(values)
    assert (first[0], second[0]) == (-1, 1)
    assert first[[2, 5]] == pytest.approx(second[[2, 5]])
    assert math.atan2(first[1], first[4]) == pytest.approx(0, abs=0.02)
    assert morning[[3, 6]] == pytest.approx([1, 0])
    assert not missing.any()


def test_a_date_may_have_a_format_of_its_own(in_order):
    prepared, _ = in_order([20240131, 20240201] * 2, {"type": "date", "format": "%Y%m%d"})
    assert prepared.summary["columns"][0]["range"] == ["2024-01-31", "2024-02-01"]


@pytest.mark.parametrize("dtype", [pl.List(pl.Float32), pl.Array(pl.Int64, 2)])
def test_lists_of_one_length_are_vectors(prepare, labelled, dtype):
    columns = labelled(x=[[0, 10], [2, 30], None, [3, None]], side=[0, 0, 0, 1])
    frame = pl.DataFrame(columns, schema_overrides={"x": dtype})
    fold = prepare(frame, split={"column": "side"}).folds[0]
    assert fold.train["x"].tolist() == [[-1, -1], [1, 1], [0, 0]]
    assert fold.train["x_missing"].tolist() == [False, False, True]
    assert fold.validation["x"].tolist() == [[2, 0]]


def test_a_number_label_is_scaled_by_the_training_rows(prepare):
    columns = {"x": [1, 5, 2, 7], "y": [100, 300, 400, "None"], "side": [0, 0, 1, 1]}
    fold = prepare(columns, labels={"y": "number"}, split={"column": "side"}).folds[0]
    assert (fold.schema["y"].mean, fold.schema["y"].scale) == (200, 100)
    assert fold.validation["y"].tolist() == [2]


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        (0, 1),
        ("0.0", "1.0"),
        (-1, 1),
        ("False", "True"),
        ("no", "yes"),
        ("Negative", "Positive"),
        ("False.", "True."),
        ("tested_negative", "tested_positive"),
        ("NotChurned", "Churned"),
        ("no_default", "default"),
        ("nonspam", "spam"),
        ("Absent", "Present"),
        ("HER2-", "HER2+"),
        ("ctrl", "covid"),
        ("Healthy controls", "IPF"),
        ("normal", "tumour"),
        ("WT", "KO"),
        ("wild-type", "mutant"),
    ],
)
def test_the_positive_class_is_one_true_or_yes_even_if_it_is_frequent(write, negative, positive):
    path = write({"x": [0.5] * 12, "y": [negative, positive, positive] * 4})
    for version, expected in ((4, positive), (3, negative)):
        spec = DataSpec(labels="y").under(version)
        label = cache.prepare(spec, source=path, code=Code()).folds[0].schema["y"]
        assert label.classes[label.positive] == str(expected)


def test_another_positive_class_is_the_rarer_one_unless_it_is_named(prepare):
    columns = {"x": [0.5] * 12, "y": ["ill", "well", "well"] * 4}
    assert prepare(columns).folds[0].schema["y"].positive == 0
    named = {"y": {"type": "category", "positive": "well"}}
    assert prepare(columns, labels=named).folds[0].schema["y"].positive == 1
    named["y"]["positive"] = "wel"
    with pytest.raises(DataError, match=r"positive is 'wel'.*Did you mean 'well'"):
        prepare(columns, labels=named)


def test_spellings_of_one_number_are_one_class_and_classes_sort_as_numbers(prepare):
    columns = {"x": [0.5] * 12, "y": ["10", "9", "9.0", "9"] * 3}
    assert prepare(columns).folds[0].schema["y"].classes == ("9", "10")


@pytest.mark.parametrize("odd", ["BAD", "bad.", "\uff42\uff41\uff44"])
def test_a_labels_classes_that_look_alike_need_a_setting(prepare, odd):
    columns = {"x": np.arange(21) / 3, "y": ["good", "bad"] * 10 + [odd]}
    with pytest.raises(DataError, match=f"{odd!r}.*merge_spellings"):
        prepare(columns)
    for merges, classes in ((True, {"bad", "good"}), (False, {"bad", "good", odd})):
        prepared = prepare(columns, labels={"y": {"type": "category", "merge_spellings": merges}})
        (fold,) = prepared.folds
        names = fold.schema["y"].classes
        assert (set(names), prepared.warnings) == (classes, [])
        found = [names[i] for rows in (fold.train, fold.validation, fold.test) for i in rows["y"]]
        assert found.count("bad") == 10 + merges
        new = prepared.encoders[0].transform({"x": [1.0], "y": [odd]})
        assert names[new["y"][0]] == ("bad" if merges else odd)


def test_moments_do_not_depend_on_where_the_chunks_end():
    # Means of such values often lie on the very edge between two roundings.
    values = np.random.default_rng(0).normal(0, 2, (700, 1000)).round(8)
    assert moments([values]) == moments(np.split(values, [123, 123, 500]))


def test_rounding_noise_is_no_scale(in_order):
    prepared, values = in_order([0.3, 0.1 + 0.2, 0.3, 0.1 + 0.2, 1.3, 0.3])
    assert values == pytest.approx([0] * 6)
    assert prepared.encoders[0].saved.encoders["x"].scale == 1


@pytest.mark.parametrize(
    ("cells", "read", "classes"),
    [
        (["True", "False", "None"], {}, ("False", "True")),
        (["True", "False", "None"], {"not_missing": "None"}, ("False", "None", "True")),
        (["yes", "no", "none"], {}, ("no", "none", "yes")),
        (["true", "false", "1", "0"], {}, ("false", "true")),
    ],
)
def test_a_label_of_truths_has_no_stray_class(prepare, cells, read, classes):
    prepared = prepare({"x": [0.5] * 8 * len(cells), "y": cells * 8}, read=read)
    assert prepared.folds[0].schema["y"].classes == classes
