import random
from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pytest

from feedline.common.usercode import Code
from feedline.errors import DataError
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.survey import infer

ROWS = 200
RANDOM = random.Random(0)


def drawn(*values):
    return RANDOM.choices(values, k=ROWS)


def letters(alphabet, length):
    return ["".join(RANDOM.choices(alphabet, k=length)) for _ in range(ROWS)]


@pytest.fixture
def inferred(write):
    def inferred(source, **settings):
        source = write(source) if isinstance(source, dict | str) else source
        spec, notices = infer(DataSpec(labels="y", **settings), source=source, code=Code())
        return spec.model_dump(exclude_defaults=True), " ".join(notices)

    return inferred


INPUTS = {
    "measurements": ([RANDOM.random() for _ in range(ROWS)], "number"),
    "distinct whole numbers": (RANDOM.sample(range(10**6), ROWS), "number"),
    "a constant": ([0] * ROWS, "number"),
    "truths": (drawn("Yes", "no", ""), "number"),
    "normal and tumour": (drawn("N", "T"), "category"),
    "words": (drawn("PRIVATE", "STATE", "FEDERAL"), "category"),
    "genotypes": (drawn("AA", "AG", "GG"), "category"),
    "counts with a last class": (drawn("0", "1", "2", "3+"), "category"),
    "versions": (drawn("1.2.10", "1.3.11"), "category"),
    "dates": (drawn("2024-01-05", "2023-12-31 10:00"), "date"),
    "lists": (drawn("[0.5, 1]", "[2, -1e3]"), "vector"),
    "dna": ([*letters("ACGTacgt", 30)[1:], "ACGNR"], {"type": "sequence", "alphabet": "ACGT"}),
    "rna": (letters("ACGU", 20), {"type": "sequence", "alphabet": "ACGU"}),
    "peptides": (
        letters("ACDEFGHIKLMNPQRSTVWY", 9),
        {"type": "sequence", "alphabet": "ACDEFGHIKLMNPQRSTVWY"},
    ),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_gets_its_type(inferred, labelled, name):
    cells, expected = INPUTS[name]
    assert inferred(labelled(x=cells))[0]["inputs"] == {"x": expected}


LEFT_OUT = {
    "row": (range(1, ROWS + 1), "numbers the rows"),
    "PatientId": (RANDOM.sample(range(10**6), ROWS), "an id"),
    "ticket": ([f"PC {n}" if n % 4 == 0 else 1000 + n for n in range(ROWS)], "free text"),
    "cabin": ([f"C{n % 45}" if n < 50 else "" for n in range(ROWS)], "free text"),
    "weight": ([f"{n / 4} kg" for n in range(ROWS)], "a unit, such as '0.0 kg'"),
    "customer": ([f"{n:04}-{word}" for n, word in enumerate(letters("VHEGX", 5))], "an id"),
    "split": (drawn(0, 1, 2), "the rows' splits"),
    "part": (drawn("Train", "val", "test"), "the rows' splits"),
    "comment": ([""] * ROWS, "no values"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_ids_and_free_text_are_left_out_with_a_notice(inferred, labelled, name):
    cells, reason = LEFT_OUT[name]
    spec, notices = inferred(labelled(x=drawn(1, 2), **{name: cells}))
    assert list(spec["inputs"]) == ["x"]
    assert f"Left out {name!r}" in notices
    assert reason in notices


def test_short_or_few_sequences_are_not_taken_for_ids(inferred, labelled):
    columns = {
        "short": letters("acgt", 5),
        "ambiguous": letters("ACGT" * 5 + "RYK", 30),
        "protein": letters("acdefghiklmnpqrstvwy", 30),
    }
    spec, _ = inferred(labelled(**{name: cells[:20] for name, cells in columns.items()}))
    assert [len(column["alphabet"]) for column in spec["inputs"].values()] == [4, 4, 20]


def test_row_numbers_are_told_from_times_even_if_a_row_has_no_label(inferred, labelled):
    columns = labelled(X=range(1, ROWS + 1), day=range(1, ROWS + 1), serial=range(2, ROWS + 2))
    columns["y"][7] = ""
    assert list(inferred(columns)[0]["inputs"]) == ["day", "serial"]


def test_an_id_is_one_whatever_the_chunks_and_the_spelling(inferred, labelled, streaming):
    streaming(512)
    columns = labelled(shop_id=[7, 8] * 20 + ["NA"] * 160, town_id=drawn("1 200", "35"))
    assert set(inferred(columns)[0]["inputs"].values()) == {"category"}


def test_a_listed_input_is_never_left_out(inferred, labelled):
    columns = labelled(row=range(ROWS), name=letters("xyz ", 12), other=drawn(1, 2))
    spec, _ = inferred(columns, inputs=["name", "row"])
    assert list(spec["inputs"].items()) == [("name", "category"), ("row", "number")]


def test_an_id_that_repeats_is_a_category(inferred, labelled):
    spec, notices = inferred(labelled(store_id=drawn(17, 4, 250), paid=drawn(17, 4)))
    assert spec["inputs"] == {"store_id": "category", "paid": "number"}
    assert "'store_id' is taken as a category" in notices


def test_split_group_and_meta_columns_are_no_inputs(inferred, labelled):
    columns = labelled(**{name: drawn(0, 1) for name in "abcx"})
    spec, _ = inferred(columns, meta="a", split={"column": "b", "group": "c"})
    assert list(spec["inputs"]) == ["x"]


def test_the_types_of_a_frame_are_respected(inferred, labelled):
    frame = pl.DataFrame(labelled(code=drawn("1", "2"), tokens=drawn([1], [1, 2]), v=drawn([1, 2])))
    spec, notices = inferred(frame.cast({"code": pl.Categorical}))
    assert spec["inputs"] == {"code": "category", "v": "vector"}
    assert "'tokens': lists of different lengths" in notices


def test_the_rarer_types_of_pandas_are_read_or_named(prepare, labelled, tmp_path):
    steps = np.arange(ROWS)
    frame = pd.DataFrame(
        labelled(
            band=pd.cut(steps, [-1, 50, 200]),
            span=pd.IntervalIndex.from_arrays(steps % 2, steps % 2 + 0.5, closed="left"),
            wait=pd.to_timedelta(steps * 1.5, "s"),
            clock=[time(step % 2) for step in range(ROWS)],
            month=pd.period_range("2020-01", periods=ROWS, freq="M"),
            record=[{"a": step % 2} for step in range(ROWS)],
        )
    )
    frame.to_feather(tmp_path / "data.arrow")
    for source in (frame, tmp_path / "data.arrow"):
        prepared = prepare(source)
        assert {
            c["name"]: c.get("classes", c.get("range")) for c in prepared.summary["columns"]
        } == {
            "band": ["(-1, 50]", "(50, 200]"],
            "span": ["[0, 0.5)", "[1, 1.5)"],
            "wait": [0, 298.5],
            "clock": [0, 3600],
            "month": ["2020-01-01", "2036-08-01"],
            "record": None,
            "y": ["no", "yes"],
        }
        assert "'record': values of the type Struct" in prepared.omissions[0]
    fold = prepare(frame, labels="wait", inputs="clock", meta=["band", "month"]).folds[0]
    assert (fold.schema["wait"].form, fold.train["band"][0]) == ("number", "(-1, 50]")


def spread(counts):
    return [value for value, count in counts.items() for _ in range(count)]


LABELS = {
    "words": (["cat", "dog"] * 5, "category"),
    "zero and one": ([0, 1] * 5, "category"),
    "truths": (["true", "false"] * 5, "category"),
    "three codes": ([0, 1, 2] * 10, "category"),
    "digits": (spread({digit: 30 + digit % 3 for digit in range(10)}), "category"),
    "uneven codes": (spread({1: 70, 2: 76, 3: 17, 5: 13, 6: 9, 7: 60}), "category"),
    "a score": (spread({3: 2, 4: 16, 5: 145, 6: 220, 7: 88, 8: 17, 9: 1}), "number"),
    "a count": (spread({0: 90, 1: 60, 2: 30, 3: 9, 4: 3, 5: 4}), "number"),
    "ages": (list(range(18, 80)) * 4, "number"),
    "codes with fixed decimals": (["0.000", "1.000"] * 5, "category"),
    "codes as NumPy saves them": ([f"{code:.18e}" for code in (0, 1, 2)] * 5, "category"),
    "fractions": ([0.5, 1.5, 2.5] * 5, "number"),
}


@pytest.mark.parametrize("name", LABELS)
def test_a_label_gets_its_type(inferred, name):
    cells, expected = LABELS[name]
    assert inferred({"x": [0.5] * len(cells), "y": cells})[0]["labels"] == {"y": expected}


def test_a_guess_about_whole_numbers_is_told(inferred):
    _, notices = inferred({"x": [0.5] * 30, "y": [0, 1, 2] * 10})
    assert "taken as a category. If it is a number" in notices


def test_200000_integers_and_an_exponent_are_numbers(prepare, streaming):
    streaming(1 << 18)
    prepared = prepare("x,y\n" + "7,a\n8,b\n" * 100_000 + "1E+05,a\n")
    assert prepared.summary["columns"][0]["range"] == [7, 100_000]


def test_a_late_decimal_comma_makes_the_points_before_it_thousands(prepare, streaming):
    streaming()
    prepared = prepare("x;y\n" + "7;a\n8;b\n" * 100 + "1.234;a\n9;b\n" * 100 + "0,5;a\n")
    assert prepared.summary["columns"][0]["range"] == [0.5, 1234]


def test_numbers_that_turn_out_to_be_categories_keep_their_spelling(prepare, streaming):
    streaming()
    prepared = prepare("x,y\n" + "01,a\n1.0,b\n" * 100 + "X,a\nY,b\n" * 150)
    assert prepared.folds[0].schema["x"].classes == ("01", "1.0", "X", "Y")


def test_late_text_among_numbers_is_refused(prepare, streaming):
    streaming(4096)
    with pytest.raises(DataError, match="line 4002, column 'x': '12 kg' is not a number"):
        prepare("x,y\n" + "7.5,a\n8,b\n" * 2000 + "12 kg,a\n")


def test_the_inferred_section_encodes_as_the_one_that_it_completes(prepare, inferred, labelled):
    columns = labelled(row=range(ROWS), **{name: cells for name, (cells, _) in INPUTS.items()})
    assert prepare(columns, **inferred(columns)[0]).fingerprint == prepare(columns).fingerprint


def test_a_pandas_category_of_numbers_is_a_category(inferred, labelled):
    frame = pd.DataFrame(labelled(x=pd.Categorical(drawn(1, 2))))
    assert inferred(frame)[0]["inputs"] == {"x": "category"}


def test_none_among_class_codes_is_missing_and_among_words_a_class(prepare):
    codes, words = (prepare({"x": [0.5] * 30, "y": [*y, "None"] * 10}) for y in ("01", "ab"))
    assert (codes.folds[0].schema["y"].classes, codes.summary["unlabelled"]) == (("0", "1"), 10)
    assert words.folds[0].schema["y"].classes == ("None", "a", "b")


@pytest.mark.parametrize(
    ("distinct", "repeats", "reason"),
    [(1900, 1, "most values occur once"), (1900, 3, "over 1,000 categories")],
)
def test_the_reason_to_leave_out_text_is_true_of_the_whole_column(
    prepare, labelled, distinct, repeats, reason
):
    products = [f"P-{number}" for number in range(distinct)] * repeats
    prepared = prepare(labelled(product=products, x=[0.5] * len(products)), split="random")
    assert reason in prepared.notices[0]


def test_a_spreadsheets_numbers_for_dates_are_dates(prepare, labelled):
    days = [row * 7 % 31 for row in range(31)]
    spelled = prepare(labelled(order_date=[f"2024-01-{day + 1:02} 06:00" for day in days]))
    serials = [45292.25 + day for day in days]
    counted = prepare(labelled(order_date=serials))
    assert counted.fingerprint == spelled.fingerprint
    assert "'order_date' is taken as dates" in counted.notices[0]
    assert prepare(labelled(price=serials)).spec.inputs["price"].type == "number"
    assert prepare(labelled(dteday=sorted(serials))).spec.inputs["dteday"].type == "date"
    assert prepare(labelled(per_day=serials)).spec.inputs["per_day"].type == "number"


def test_two_digit_years_are_refused_where_they_would_be_a_century_apart(prepare, labelled):
    def born(first):
        return labelled(born=[f"01/15/{(first + row % 20) % 100:02}" for row in range(ROWS)])

    assert prepare(born(90)).spec.inputs["born"].type == "date"
    with pytest.raises(DataError, match="68 would be 2068 and 69 would be 1969"):
        prepare(born(60))
