"""What is ambiguous or broken is refused with its place, and the setting that decides it works."""

import gzip
import sys

import polars as pl
import pytest
import xlsxwriter

from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding.reading.header import MAX_COLUMNS
from feedline.tabular.encoding.staging.column import MAX_CELL_LENGTH


def table(*cells, rest="{}.5"):
    """The cells from line 2 on, and then ordinary rows."""
    cells = [*cells, *(rest.format(row + 1) for row in range(12 - len(cells)))]
    return "y;x\n" + "".join(f"{'ab'[row % 2]};{cell}\n" for row, cell in enumerate(cells))


# The file, what the message must hold, the setting that mends it, and x's range after that.
FAULTS = {
    "too many cells": (table("1", "2;9"), ["line 3", "3 cell", "'9'", "data.read.separator"]),
    "too few cells": (
        table("1", "2").replace("b;2\n", "b\n"),
        ["line 3", "'x'", "data.read.short_rows"],
        {"short_rows": "pad"},
        [1, 10.5],
    ),
    "a short row that makes up for a long one": (
        table("1", "2", "3;4").replace("b;2\n", "b\n"),
        ["line 3", "1 cell"],
    ),
    "a duplicate name": ("y,x,x\na,1,2\n", ["line 1", "duplicate", "'x'", "data.read.names"]),
    "a missing name": ("y,,x\na,1,2\n", ["line 1", "column 2", "data.read.names"]),
    "no header": (
        table()[4:],
        ["no column 'y'", "data.read.names"],
        {"names": ["y", "x"]},
        [1.5, 12.5],
    ),
    "an open quote": (table("1", '"2'), ["line 3", "'x'", "data.read.quote"]),
    "day or month first": (
        table(rest="{:02}/03/2024"),
        ["line 2", "'x'", "'01/03/2024'", "data.read.day_first"],
        {"day_first": False},
        ["2024-01-03", "2024-12-03"],
    ),
    "both day and month first": (
        table("13/01/2024", "01/13/2024", rest="{:02}/03/2024"),
        ["line 3", "'01/13/2024'", "another order"],
    ),
    "a day that does not exist": (
        table("2024-02-28", "2024-02-30", rest="2024-01-{:02}"),
        ["line 3", "'x'", "'2024-02-30'", "not a date"],
    ),
    "thousands or decimals": (
        table(rest="{},234"),
        ["line 2", "'x'", "'1,234'", "data.read.decimal"],
        {"decimal": "."},
        [1234, 12234],
    ),
    "two decimal marks": (table("1.5", "2,5"), ["line 3", "'x'", "'2,5'", "one way"]),
    "two currencies": (table("$1", "€2"), ["line 3", "'x'", "'€2'", "not in $"]),
    "text among numbers": (
        table("1", "2", "lost"),
        ["line 4", "'x'", "'lost'", "data.read.missing"],
        {"missing": ["lost"]},
        [1, 9.5],
    ),
    "infinity": (
        table("1", "-inf"),
        ["line 3", "'x'", "'-inf'", "data.read.infinity"],
        {"infinity": "missing"},
        [1, 10.5],
    ),
    "a number beyond float32": (table("1", "1e300"), ["line 3", "'x'", "too large"]),
    "a vector of another length": (
        table("[1, 2]", "[1, 2, 3]", rest="[{}, 0]"),
        ["line 3", "'x'", "3 numbers"],
    ),
    "lines after a title, a blank line and a cell of two lines": (
        'Title\n\nnote,x,y\n"a\nb",1.5,a\n\n' + "c,2.5,b\n" * 3 + "c,oops,a\n",
        ["line 10", "'oops'"],
    ),
    "another script's legacy encoding": (
        table(rest="Москва {}").encode("cp1251"),
        ["line 2", "data.read.encoding"],
    ),
    "binary content": (b"y,x\na,1\nb,\0\n", ["line 3", "NUL"]),
    "a cut gzip file": (gzip.compress(table().encode())[:-12], ["decompressed"]),
    "a cut parquet file": (b"PAR1\x15\x00\x00", ["Cannot read data.csv"]),
    "a broken json line": ('{"x": 1, "y": "a"}\n{"x": 2\n', ["line 2", "JSON object"]),
    "a comment above json lines": ('// rows\n{"x": 1, "y": "a"}\n', ["line 1", "JSON object"]),
    "json in a code fence": ('```json\n[{"x": 1, "y": "a"}]\n```\n', ["not valid JSON", "line 1"]),
    "no content": ("", ["is empty"]),
    "no rows": ("x,y\n\n", ["is empty", "no rows"]),
    "no labelled row": ("x,y\n1,\n2,NA\n", ["No row", "'y'"]),
    "only a label": ("y\na\nb\n", ["no column to learn from"]),
    "one class": ("x,y\n1,a\n2,a\n3,a\n", ["'y'", "only one class", "'a'"]),
    "one value": ("x,y\n1,2.5\n2,2.5\n3,2.5\n", ["'y'", "only one value"]),
    "an id as the label": ("x,y\n1,a\n2,b\n3,c\n", ["'y'", "another class in every row"]),
    "an unknown column": ("x,Y\n1,a\n", ["no column 'y'", "data.labels", "Did you mean 'Y'?"]),
}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_with_its_place(prepare, streaming, name, chunked):
    content, parts, *_ = FAULTS[name]
    if chunked:
        streaming(16)
    with pytest.raises(DataError) as caught:
        prepare(content)
    assert [part for part in parts if part not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if len(fault) > 2])
def test_the_setting_that_the_message_names_decides(prepare, name):
    content, _, read, ends = FAULTS[name]
    assert prepare(content, read=read).summary["columns"][0]["range"] == ends


def test_a_missing_file_is_named_with_the_nearest_one(prepare, write):
    with pytest.raises(DataError, match=r"date\.csv does not exist\. Did you mean 'data\.csv'"):
        prepare(write("x,y\n").with_name("date.csv"))


def test_parts_must_have_the_same_columns(prepare, write):
    write("x,y\n1,a\n", "parts/1.csv")
    with pytest.raises(DataError, match=r"1\.csv and 2\.csv has the column 'z'"):
        prepare(write("x,y,z\n1,a,2\n", "parts/2.csv").parent)


def test_a_fault_in_a_frame_names_the_row(prepare, labelled):
    with pytest.raises(DataError, match="the data frame, row 3, column 'x': 'inf'"):
        prepare(pl.DataFrame(labelled(x=[1.0, 2.0, float("inf"), 3.0])))


def test_what_is_no_table_is_refused(prepare):
    with pytest.raises(ArgumentError, match="The data is a list"):
        prepare([1, 2])


def test_a_workbook_names_the_extra_that_it_needs(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastexcel", None)
    with pytest.raises(DataError, match=r"feedline\[xlsx\]"):
        prepare(b"PK\x03\x04")


def test_too_many_columns_are_refused(prepare):
    with pytest.raises(DataError, match="the limit is 100,000"):
        prepare(",".join(["y", *(f"c{index}" for index in range(MAX_COLUMNS))]) + "\n")


def test_too_long_a_cell_is_refused_and_not_printed(prepare):
    with pytest.raises(DataError, match=r"line 3, column 'x'.* is the limit") as caught:
        prepare(table("a", "b" * (MAX_CELL_LENGTH + 1), rest="c"))
    assert len(str(caught.value)) < 300


def test_rows_without_any_label_are_left_out_and_counted(prepare):
    rows = [f"{row}.5,{'ab'[row % 2]},{row % 5}.5" for row in range(20)]
    prepared = prepare(
        "\n".join(["x,y,z", *rows, "1,a,", "2,,7", "3,,", "Total,NA,"]), labels=["y", "z"]
    )
    assert sum(prepared.summary["rows"].values()) == 22
    assert prepared.summary["unlabelled"] == 2
    assert prepared.notices[0].startswith("Left out 2 row(s) without a label.")
    assert not prepared.folds[0].schema["y"].complete


def test_a_class_that_is_spelled_like_missing_is_named_with_the_setting_that_keeps_it(prepare):
    advice = "'NA' counts as missing, in 10 row(s): if it is a class, list it under data.read.not_"
    columns = {"x": [0.5] * 30, "y": ["NA", "low", "high"] * 10}
    assert advice in prepare(columns).notices[0]
    with pytest.raises(DataError, match="only one class") as caught:
        prepare(columns | {"y": ["NA", "EU", "EU"] * 10})
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    "classes", [("NA", "EU", "AS"), ("NA", "EMEA", "APAC"), ("na", "en", "fr")]
)
@pytest.mark.parametrize("labels", [["y"], ["y", "z"]])
def test_na_among_codes_needs_the_setting_that_decides_it(prepare, classes, labels):
    columns, word = {"x": [0.5] * 30, "y": classes * 10, "z": ["a", "b"] * 15}, classes[0]
    with pytest.raises(DataError, match=rf"'{word}' in 10 row.*not_missing to \[{word}\]"):
        prepare(columns, labels=labels)
    for setting, expected in (("not_missing", classes), ("missing", classes[1:])):
        label = prepare(columns, labels=labels, read={setting: word}).folds[0].schema["y"]
        assert label.classes == tuple(sorted(expected))


@pytest.mark.parametrize("classes", [("NO", "YES"), ("M", "F"), ("LOW", "HIGH")])
def test_na_among_other_classes_is_missing(prepare, classes):
    assert prepare({"x": [0.5] * 30, "y": ["NA", *classes] * 10}).summary["unlabelled"] == 10


def workbook(path, cells):
    """Its table starts at B2. Text that starts with # is a formula's error."""
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row("B2", ["y", "x"])
        for row, cell in enumerate(cells, 2):
            sheet.write_row(row, 1, ["ab"[row % 2], cell])
            if str(cell).startswith("#"):
                sheet.write_formula(row, 2, "=1/0", None, cell)
    return path


def test_an_error_cell_of_a_workbook_is_refused_as_it_is_in_a_csv(prepare, tmp_path):
    path = workbook(tmp_path / "data.xlsx", [0.5, "#N/A", "#DIV/0!", *range(17)])
    with pytest.raises(DataError, match=r"row 5, column 'x': '#DIV/0!' is not a number"):
        prepare(path)
    assert prepare(path, read={"missing": "#DIV/0!"}).summary["columns"][0]["missing"] == 2


@pytest.mark.parametrize(("word", "kind"), [("?", "number"), ("None", "category")])
def test_a_word_among_the_numbers_of_a_workbook_changes_no_cell(prepare, tmp_path, word, kind):
    cells = [1.25e-12, 3.5e-12, word, 2.0] * 5
    clean = prepare({"y": ["a", "b"] * 10, "x": cells}, inputs={"x": kind})
    saved = prepare(workbook(tmp_path / "data.xlsx", cells), inputs={"x": kind})
    assert saved.fingerprint == clean.fingerprint


def test_a_code_for_missing_counts_in_any_spelling(in_order):
    cells = ["1", "-999", "3", "-999.0", "1", "3"]
    assert in_order(cells, "number", read={"missing": [-999]})[1] == [-1, 0, 1, 0, -1, 1]


def test_na_can_be_a_value(in_order):
    prepared, _ = in_order(["NA", "DE"] * 3, read={"not_missing": ["NA"]})
    assert prepared.folds[0].schema["x"].classes == ("DE", "NA")
