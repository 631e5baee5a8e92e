import json
from itertools import combinations, product

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import feedline as fl
from feedline.common.usercode import Code
from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding.cache import prepare
from feedline.tabular.encoding.spec import DataSpec

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
ROWS = 300
X, Y = RNG.normal(size=ROWS), (RNG.random((ROWS, 3)) < 0.4).astype(int)
SETS = [[tag for tag, has in zip("abc", row, strict=True) if has] for row in Y]
IDS = [f"r{row}" for row in range(ROWS)]


def encoded(columns, labels="y", path=None, **options):
    data = {"id": IDS, "x": X, **columns}
    if path:
        pl.DataFrame(data).write_csv(path)
    return fl.encode(path or data, labels=labels, meta="id", **options)


def stored(data, name):
    """Return a column in the source's order of rows, with NaN where it has no value."""
    values = np.full((ROWS, data.schema[name].size), np.nan)
    for table in (data.train, data.validation, data.test):
        own, missing = np.array(table[name]), table[data.schema[name].missing]
        if name in data.schema.labels:
            own[missing] = np.nan
        values[[int(row[1:]) for row in table["id"]]] = own
    return values


def drawn(*cells):
    return [cells[index] for index in RNG.integers(len(cells), size=ROWS)]


SPELLINGS = {
    "semicolons": list(map(";".join, SETS)),
    "bars": list(map(" | ".join, SETS)),
    "commas": list(map(", ".join, SETS)),
    "lists": SETS,
    "sets": list(map(set, SETS)),
    "tuples": list(map(tuple, SETS)),
    "spelled tuples": [str(tuple(tags)) for tags in SETS],
    "python": list(map(str, SETS)),
    "json": list(map(json.dumps, SETS)),
    "numpy": [str(np.array(tags)) for tags in SETS],
    "r": [f"c({json.dumps(tags)[1:-1]})" if tags else "character(0)" for tags in SETS],
    "dashes": [";".join(tags) or "-" for tags in SETS],
    "postgres": ["{" + ",".join(tags) + "}" for tags in SETS],
    "categorical": pl.Series(map(";".join, SETS), dtype=pl.Categorical),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_sets_of_tags_are_a_multilabel_or_a_multi_hot_input(spelling):
    data = encoded({"y": SPELLINGS[spelling]})
    assert (data.schema["y"].form, data.schema["y"].classes) == ("multilabel", ("a", "b", "c"))
    np.testing.assert_array_equal(stored(data, "y"), Y)
    data = encoded({"t": SPELLINGS[spelling], "y": RNG.normal(size=ROWS)})
    assert (data.schema["t"].type, data.schema["t"].classes) == ("tags", ("a", "b", "c"))
    np.testing.assert_array_equal(stored(data, "t"), Y)


@pytest.mark.parametrize(
    "cells",
    [
        Y,
        Y.astype(bool),
        2 * Y - 1,
        Y.astype(np.float32),
        Y.tolist(),
        sparse.csr_array(Y),
        list(map(str, Y.tolist())),
        list(map(str, Y)),
        [";".join(map(str, row)) for row in Y],
        [np.flatnonzero(row).tolist() for row in Y],
    ],
)
def test_a_matrix_or_lists_of_class_numbers_are_a_multilabel(cells):
    data = encoded({"y": cells})
    assert data.schema["y"].classes == ("0", "1", "2")
    np.testing.assert_array_equal(stored(data, "y"), Y)
    np.testing.assert_array_equal(data.encoders.transform({"x": X, "y": cells})["y"], Y)


NAMES = ["James", "Taylor", "Morgan", "Lee", *(f"Name{letter}" for letter in "abcdefgh")]


@pytest.mark.parametrize(
    "cells",
    [
        ["Washington, DC", "Seattle, Washington", "Portland, Oregon", "New York, New York"],
        ["Paris, France", "Lyon, France", "France", "Rome, Italy", "Italy"],
        [f"{last}, {first}" for last, first in product(NAMES[:7], [*NAMES[:3], *NAMES[7:]])],
        ["Austin, TX", "Dallas, TX", "Houston, TX", "Albany, NY", "Buffalo, NY", "TX", "NY"],
        ["Smith; John", "Smith; Mary", "Jones; John"],
        ["Yes, often", "Yes, sometimes", "Yes", "No", "No, never"],
        ["Manager, Sales", "Director, Sales", "Manager", "Director"],
        ["Toys|Cars|Red", "Toys|Cars", "Toys", "Food|Fruit", "Food"],
        ["0|0", "0|1", "1|0", "1|1"],
        ["A;G", "G;A", "A;A", "G;G"],
        ["A|B", "B|A", "A|C", "C|A", "B|C"],
        ["A,B,C", "B,C,A", "C,A,B"],
        ["Adenocarcinoma, NOS", "Adenocarcinoma", "Carcinoma, NOS", "NOS"],
        ["Seattle, Washington", "Washington, DC", "Washington", "Buffalo, New York", "New York"],
        ["good", "very good", "not good", "not very good", "bad", "very bad", "good/bad"],
        [["to", "be", "or", "to", "do"], ["be", "or", "be"], ["do"]],
        ["(0, 1]", "(1, 2]", "(2, 3]"],
        ["It was late, but it was very good", "It was very good", "Good; would come again"],
        ['{"a": 1, "b": 2}', '{"a": 2, "b": 2}', "{}"],
        ["[unknown]", "red", "green"],
    ],
)
def test_cells_that_only_contain_a_separator_stay_categories(cells):
    as_label = encoded({"y": drawn(*cells)}, split="random")
    as_input = encoded({"t": drawn(*cells), "y": RNG.normal(size=ROWS)}, split="random")
    assert as_label.schema["y"].form == as_input.schema["t"].type == "category"
    assert not as_label.notices
    assert not [text for text in as_input.notices if "unseen" not in text]


def test_tags_are_found_when_the_first_rows_have_single_ones():
    cells = ["a", "b"] * 1500 + ["a;b"] * 10
    data = fl.encode({"x": RNG.normal(size=len(cells)), "y": cells}, labels="y")
    assert data.schema["y"].classes == ("a", "b")


def test_numbered_tags_are_no_mistakes_among_numbers():
    cells = [str(row % 40) for row in range(ROWS - 4)] + ["2;10", "3;7"] * 2
    assert encoded({"y": cells}).schema["y"].classes == tuple(map(str, range(40)))
    assert encoded({"t": cells, "y": RNG.normal(size=ROWS)}).schema["t"].type == "tags"


@pytest.mark.parametrize(
    ("cells", "is_tags"),
    [
        ([*"12345", *map(",".join, combinations("12345", 2))], True),
        ([*"0279", "0,7,9", "2,7", "0,9"], True),
        ([*"012345", *(f"{whole},5" for whole in range(5))], False),
        ([*"12345", *map(",".join, product("1234", "12345"))], False),
        ([*"12345", *map(",".join, product("1234", ["5", "25", "75"]))], False),
        (["1", "2", "200", "300", "400", "1,200", "1,300", "2,400", "1,200,300"], False),
    ],
)
def test_commas_between_digits_separate_tags_only_where_no_numbers_look_so(cells, is_tags):
    as_label = encoded({"y": drawn(*cells)}, split="random")
    as_input = encoded({"t": drawn(*cells), "y": RNG.normal(size=ROWS)}, split="random")
    assert (as_label.schema["y"].form == "multilabel") == is_tags
    assert as_input.schema["t"].type == ("tags" if is_tags else "number")


def test_rows_with_the_same_tags_by_chance_are_no_copies():
    cells = [";".join(np.compress(row, list("abcdef"))) for row in RNG.integers(2, size=(ROWS, 6))]
    assert "repeat" not in fl.encode({"t": cells, "y": X}, "y").split


def test_sorted_pairs_are_tags():
    cells = drawn(*map(", ".join, combinations("abcd", 2)))
    assert encoded({"y": cells}).schema["y"].classes == ("a", "b", "c", "d")


def test_a_tag_may_contain_another_separator():
    for cells in (drawn("A, DC;B", "B", "A, DC"), drawn(["A, DC", "B"], ["B"], ["A, DC"])):
        assert encoded({"y": cells}).schema["y"].classes == ("A, DC", "B")
    spaced = encoded({"y": drawn("a b", "b", "a")}, {"y": {"type": "multilabel", "separator": " "}})
    assert spaced.schema["y"].classes == ("a", "b")


def test_a_one_hot_matrix_is_a_category_unless_it_is_given_the_type():
    hot = np.eye(3, dtype=int)[RNG.integers(3, size=ROWS)]
    data = encoded({"y": hot})
    assert (data.schema["y"].form, data.schema["y"].size) == ("category", 3)
    assert "exactly one 1 in each row" in data.notices[0]
    np.testing.assert_array_equal(stored(encoded({"y": hot}, {"y": "multilabel"}), "y"), hot)


@pytest.mark.parametrize(
    "labels", ["tf_*", {"tf_*": "multilabel"}, {"y": {"type": "multilabel", "columns": "tf_*"}}]
)
def test_columns_are_tasks_with_missing_values_and_are_no_inputs(labels, tmp_path):
    gaps, truth = ["", "NA", "NaN", "null", "None"], Y.astype(float)
    columns = {
        "tf_a": gaps + [str(value) for value in Y[5:, 0]],
        "tf_b": ["yes" if value else "No" for value in Y[:, 1]],
        "tf_c": Y[:, 2].astype(float),
    }
    truth[:5, 0] = np.nan
    data = encoded(columns, labels, tmp_path / "table.csv")
    ((name, label),) = data.schema.labels.items()
    assert (list(data.schema.inputs), label.classes) == (["x"], tuple(columns))
    np.testing.assert_array_equal(stored(data, name), truth)
    again = data.encoders.transform(tmp_path / "table.csv")
    np.testing.assert_array_equal(again[label.missing], np.isnan(truth))
    assert name not in data.encoders.transform({"x": X}).columns


@pytest.mark.parametrize(("no", "missing"), [(0, -1), (-1, 0)])
def test_either_of_minus_one_and_zero_may_mark_a_missing_value(no, missing):
    values, truth = np.where(Y, 1.0, no), Y.astype(float)
    values[::3, 1], truth[::3, 1] = missing, np.nan
    data = encoded({"y": values}, {"y": {"type": "multilabel", "missing": missing}})
    np.testing.assert_array_equal(stored(data, "y"), truth)
    again = data.encoders.transform({"x": X, "y": values})
    np.testing.assert_array_equal(again[data.schema["y"].missing], np.isnan(truth))


def test_a_column_is_one_task_of_one_label_whatever_its_name():
    columns = dict(zip(["A*02", "A*03:02", "A[1]"], Y.T, strict=True))
    labels = {"y": {"type": "multilabel", "columns": "A*02"}, "A*": "multilabel"}
    schema = encoded(columns, labels).schema
    assert (schema["y"].classes, schema["A*"].classes) == (("A*02",), ("A*03:02", "A[1]"))


@pytest.mark.parametrize(
    ("separator", "tags"),
    [
        *((mark, "abcde") for mark in (" ", "/", "+", " & ")),
        (" ", "01234"),
        (", ", [f"I like to do {tag}" for tag in "abcde"]),
    ],
)
def test_many_combinations_of_few_parts_are_tags(separator, tags):
    hot = RNG.integers(2, size=(ROWS, 5))
    cells = [separator.join(np.compress(row, list(tags))) for row in hot]
    np.testing.assert_array_equal(stored(encoded({"y": cells}), "y"), hot)


def test_tags_may_keep_their_places_if_they_combine_freely():
    cells = map(
        "".join, product(["haze", "clear"], [";wood"], ["", ";road"], ["", ";lake"], ["", ";mine"])
    )
    assert encoded({"y": drawn(*cells)}).schema["y"].size == 6


def test_bins_are_classes():
    assert encoded({"y": drawn("[0, 5]", "[5, 10]", "[10, 20]")}).schema["y"].form == "category"


@pytest.mark.parametrize(
    ("start", "rest"),
    [([], [["a"], ["a", "b"], ["b"]]), ([0], [[1], [1, 2], [0, 2], [2]]), ("0", ["1", "0;1"])],
)
def test_the_first_rows_do_not_make_tags_a_matrix(start, rest):
    cells = [start] * 1100 + rest * 20
    data = fl.encode({"x": RNG.normal(size=len(cells)), "y": cells}, labels="y")
    assert data.schema["y"].source in ("tags", "lists")


def test_only_a_row_without_any_task_is_left_out():
    values = Y.astype(float)
    values[0], values[1, 1], values[2] = np.nan, np.nan, np.nan
    with pytest.warns(UserWarning, match=r"Left out 2 row\(s\) without a label"):
        data = encoded({"y": values})
    np.testing.assert_array_equal(stored(data, "y"), values)


def test_an_empty_cell_has_no_tags_and_na_is_missing(tmp_path):
    cells, path = ["NA", *SPELLINGS["semicolons"][1:]], tmp_path / "table.csv"
    with pytest.warns(UserWarning, match="Left out 1 row"):
        data = encoded({"y": [cell or None for cell in cells]}, path=path)
    np.testing.assert_array_equal(stored(data, "y")[1:], Y[1:])
    assert any("has none of the tags" in text for text in data.notices)
    with pytest.warns(UserWarning, match=f"Left out {1 + cells.count('')} row"):
        encoded({"y": cells}, path=path, read={"missing": [""]})
    with pytest.warns(UserWarning, match="Left out 1 row"):
        encoded({"y": [None, *SETS[1:]]})


@pytest.mark.parametrize(
    ("columns", "labels", "message"),
    [
        ({"t_a": [*Y[1:, 0], 2], "t_b": Y[:, 1]}, "t_*", "column 't_a': '2' is not yes or no"),
        ({"t_a": 2 * Y[:, 0] - 1, "t_b": Y[:, 1]}, "t_*", "has both -1 and 0"),
        ({"y": drawn("a", "b", "a;b", "A;b")}, "y", "both the tags 'A' and 'a'"),
        ({"y": drawn("a", "b", "a;b", "a,b")}, "y", "both the tags 'a,b' and 'a'"),
        ({"y": Y - Y[::-1]}, "y", "has both -1 and 0"),
        ({"t_a": np.where(Y[:, 0], 1, np.nan), "t_b": Y[:, 1]}, "t_*", "'t_a' of .* only 1 and"),
        ({"t_a": np.where(Y[:, 0], 1, np.nan)}, "t_*", "If an empty cell means no"),
        ({"y": X, "t_a": Y[:, 0]}, {"y": {"type": "multilabel", "columns": "t_*"}}, "would hide"),
        (
            {"y": [RNG.integers(2, size=5 + n % 4).tolist() for n in range(ROWS)]},
            "y",
            "give each",
        ),
        ({"t_a": Y[:, 0]}, "u_*", r"No column .* matches 'u_\*'"),
        ({"t_a": Y[:, 0]}, {"y": {"type": "multilabel", "columns": "t_b"}}, "no column 't_b'"),
        ({"t_a": Y[:, 0]}, {"y": {"type": "multilabel", "columns": "id"}}, "also under meta"),
        ({"y": [*Y[1:].tolist(), [1, 0]]}, "y", "does not have 3 values"),
        ({"y": Y + RNG.random(Y.shape)}, "y", "not only 0 and 1"),
        ({"y": Y * 0.7}, {"y": "multilabel"}, "is not yes or no"),
        ({"y": Y * 2 + Y[::-1]}, {"y": "multilabel"}, "is not yes or no"),
        ({"y": [f"a{n};b{n};c{n};d{n}" for n in range(ROWS)]}, {"y": "multilabel"}, "1,200 tags"),
    ],
)
def test_what_is_no_multilabel_is_refused(columns, labels, message):
    with pytest.raises((DataError, ArgumentError), match=message):
        encoded(columns, labels)


@pytest.mark.parametrize("seed", range(3))
def test_each_split_gets_its_share_of_a_rare_task(seed):
    values = np.column_stack([Y, np.arange(ROWS) % 43 == 0, np.arange(ROWS) % 43 != 1])
    data = encoded({"y": values}, seed=seed)
    for table, share in ((data.train, 5), (data.validation, 1), (data.test, 1)):
        assert table["y"][:, 3].sum() == (1 - table["y"][:, 4]).sum() == share


def test_subjects_with_their_own_combination_of_tasks_stay_on_one_side():
    subjects = np.arange(ROWS) // 5
    values = RNG.integers(2, size=(60, 30))[subjects]
    with pytest.warns(UserWarning, match="Left out 'patient'"):
        assert "subjects in 'patient'" in encoded({"patient": subjects, "y": values}).split


def test_an_input_or_a_tag_that_gives_a_task_away_is_a_leak():
    with pytest.warns(UserWarning, match="'copy' alone gives the task '1' of 'y' away"):
        encoded({"copy": Y[:, 1], "y": Y})
    with pytest.warns(UserWarning, match="'t' alone gives the label 'y' away"):
        encoded({"t": SETS, "y": Y[:, 2]})


def test_an_unknown_tag_is_ignored_and_counted():
    encoders = encoded({"t": SPELLINGS["semicolons"], "y": RNG.normal(size=ROWS)}).encoders
    with pytest.warns(UserWarning, match=r"'t' has 1 row\(s\) with a tag that is unseen"):
        table = encoders.transform({"x": [0, 0, 0], "t": ["c; new;c", None, "['b', 'a']"]})
    assert table["t"].tolist() == [[0, 0, 1], [0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize("cells", [SPELLINGS["semicolons"], Y])
def test_a_released_run_keeps_its_combinations_as_classes(cells):
    spec = DataSpec.model_validate({"labels": "y"}).under(3)
    frame = pl.DataFrame({"x": X, "t": drawn("a", "b", "a;b"), "y": cells})
    schema = prepare(spec, source=frame, code=Code()).folds[0].schema
    assert (schema["t"].type, schema["y"].form) == ("category", "category")


def test_the_summary_counts_the_rows_that_lack_a_task():
    gapped = np.where(np.arange(ROWS) < 40, np.nan, Y[:, 0])
    spec = DataSpec.model_validate({"labels": {"t*": "multilabel"}})
    prepared = prepare(spec, source={"x": X, "t0": gapped, "t1": Y[:, 1]}, code=Code())
    assert [column["missing"] for column in prepared.summary["columns"]] == [0, 40]
