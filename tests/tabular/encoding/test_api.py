import pytest

import feedline as fl
from feedline.errors import ArgumentError

COLUMNS = {
    "id": [f"{row:03}" for row in range(20)],
    "x": [row * 1.5 for row in range(20)],
    "dna": ["ACGTACGTAC", "GGGTTTAAC"] * 10,
    "y": ["a", "a", "b", "b"] * 5,
}


def test_a_file_gives_the_three_tables_with_their_meta_columns(write):
    data = fl.encode(str(write(COLUMNS)), "y", meta="id", split={"test": 0.25})
    assert (len(data.train), len(data.validation), len(data.test)) == (12, 3, 5)
    assert data.train["id"] == sorted(data.train["id"])
    assert data.schema.in_features == 1 + 10 * 4


def test_the_encoders_encode_new_rows_as_the_training_rows(streaming):
    streaming(64)
    data = fl.encode(COLUMNS, "y", meta="id")
    rows = list(map(int, data.train["id"]))
    assert data.encoders.transform(COLUMNS).select(rows).fingerprint == data.train.fingerprint


def test_what_is_left_out_or_unseen_is_a_warning():
    with pytest.warns(UserWarning, match="Left out 'id'"):
        data = fl.encode(COLUMNS, "y")
    with pytest.warns(UserWarning, match="'y' has 1 row.* unseen class"):
        table = data.encoders.transform({"x": [1, 2], "dna": ["A", "C"], "y": ["c", "b"]})
    assert table["y_missing"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": {"tset": 0.1}}, r"split\.tset: .*Did you mean 'test'"),
        ({"inputs": {"x": "numbr"}}, r"inputs\.x: .*Did you mean 'number'"),
        ({"meta": "y"}, "'y' is under meta and under labels"),
        ({"seed": 0.5}, "seed is 0.5"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(settings, message):
    with pytest.raises(ArgumentError, match=message):
        fl.encode(COLUMNS, "y", **settings)


def test_a_cached_entry_warns_again():
    with pytest.warns(UserWarning, match="Left out 'id'"):
        first = fl.encode(COLUMNS, "y")
    with pytest.warns(UserWarning, match="Left out 'id'"):
        assert fl.encode(COLUMNS, "y").notices == first.notices


def test_a_matrix_of_labels_is_no_category_unasked():
    tasks = [[row % 2, row // 2 % 2] for row in range(20)]
    assert fl.encode({"x": COLUMNS["x"], "y": tasks}, "y").schema["y"].form == "multilabel"
    asked = fl.encode({"x": COLUMNS["x"], "y": tasks}, {"y": "category"})
    one_hot = fl.encode({"x": COLUMNS["x"], "y": [[a, 1 - a] for a, _ in tasks]}, "y")
    assert (asked.schema["y"].size, one_hot.schema["y"].size) == (4, 2)
