"""Files without a header, with a saved index, aligned with spaces, or in ARFF."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from feedline.errors import DataError
from feedline.tabular.encoding.reading import delimited, text

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "a": RANDOM.normal(size=30).round(2),
        "b": RANDOM.choice(["red", "dark blue"], 30),
        "y": ["p", "q"] * 15,
    }
)
WORDS = FRAME.replace("dark blue", "blue")
NAMED = FRAME.set_axis([f"sample{row}" for row in range(30)])
SHUFFLED = FRAME.set_axis(RANDOM.permutation(30))
ARFF = (
    "% A comment\n\n@RELATION 'a table'\n@attribute a REAL\n"
    "@attribute 'b' { red, 'dark blue'}\n@ATTRIBUTE y{p,q}\n\n@data\n% Another\n"
)
FILES = {
    "row names": (FRAME, NAMED.to_csv()),
    "an index that repeats": (FRAME, FRAME.set_axis([*range(15)] * 2).to_csv()),
    "two levels": (
        FRAME,
        FRAME.set_axis(pd.MultiIndex.from_product([["u", "v"], range(15)])).to_csv(),
    ),
    "R's write.table": (FRAME, NAMED.to_csv(sep=" ", index_label=False, quoting=2)),
    "R's write.table with tabs": (FRAME, SHUFFLED.to_csv(sep="\t", index_label=False)),
    "an index in Parquet": (FRAME, SHUFFLED.to_parquet()),
    "single spaces": (FRAME, FRAME.to_csv(sep=" ", index=False)),
    "aligned": (WORDS, WORDS.to_string(index=False)),
    "aligned, with an index": (WORDS, WORDS.to_string()),
    "spaces, tabs and quotes": (
        FRAME,
        "a b y\n" + "".join(f' {a:6}\t"{b}"  {y} \n' for a, b, y in FRAME.to_numpy()),
    ),
    "ARFF": (FRAME, ARFF + "".join(f"{a}, '{b}',{y}\n" for a, b, y in FRAME.to_numpy())),
    "sparse ARFF": (
        FRAME,
        ARFF
        + "".join(f"{{0 {a}, 1 '{b}', 2 {y}}}\n" for a, b, y in FRAME.to_numpy())
        .replace(" 1 'red',", "")
        .replace(", 2 p", ""),
    ),
}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_layout_gives_the_clean_result(prepare, streaming, name, chunked):
    frame, content = FILES[name]
    clean = prepare(frame)
    if chunked:
        streaming(100)
    assert prepare(content).fingerprint == clean.fingerprint


@pytest.mark.parametrize("name", ["row names", "R's write.table", "an index in Parquet"])
def test_a_saved_index_is_left_out_with_a_notice(prepare, name):
    assert len(prepare(FILES[name][1]).omissions) == 1


def test_one_space_separates_an_empty_cell(prepare):
    frame = FRAME.assign(a=FRAME["a"].mask(FRAME["a"] > 1))[["b", "a", "y"]]
    assert prepare(frame.to_csv(sep=" ", index=False)).fingerprint == prepare(frame).fingerprint


def test_a_nominal_attribute_of_numbers_is_a_category_and_escapes_are_read(prepare):
    header = "@relation r\n@attribute n {1,2}\n@attribute s string\n@attribute y real\n@data\n"
    schema = prepare(header + "1,'it\\'s, ok',0.5\n2,?,1.5\n" * 10).folds[0].schema
    assert (schema["n"].classes, schema["s"].classes) == (("1", "2"), ("it's, ok",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARFF + "1,red,p\n2,red\n", "line 11 has 2 cell"),
        (ARFF + "{3 red}\n", "line 10: '3 red' is not an index below 3"),
        (ARFF.replace("REAL", "relational"), "line 4: .* declares no column"),
        (ARFF.replace("@data", ""), "no line '@data'"),
    ],
)
def test_a_broken_arff_file_is_refused_with_its_line(prepare, content, message):
    with pytest.raises(DataError, match=message):
        prepare(content)


ROWS = [["MF"[row % 2], row * 7 % 30 / 8, (row * 3 + 7) % 11] for row in range(30)]


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("separator", [",", "\t", "  ", "\x01"])
@pytest.mark.parametrize("start", [0, 6], ids=["3 in a later row", "3 in the first row"])
def test_a_file_without_a_header_has_its_columns_numbered(prepare, separator, start):
    rows = ROWS[start:] + ROWS[:start]
    prepared = prepare(lines(rows, separator), labels="3")
    assert prepared.fingerprint == prepare(lines([[1, 2, 3], *rows]), labels="3").fingerprint
    assert sum(prepared.summary["rows"].values()) == 30
    assert "no header, so its columns are numbered from 1 to 3" in prepared.notices[0]


def test_a_workbook_may_lack_a_header(prepare, tmp_path):
    pl.DataFrame(ROWS, orient="row").write_excel(tmp_path / "a.xlsx", include_header=False)
    saved, clean = (prepare(source, labels="3") for source in (tmp_path / "a.xlsx", lines(ROWS)))
    assert saved.fingerprint == clean.fingerprint


@pytest.mark.parametrize("label", ["M", "7", "10"])
def test_a_cell_is_no_name(prepare, label):
    with pytest.raises(DataError, match=f"no column '{label}'.*numbered from 1"):
        prepare(lines(ROWS), labels=label)


@pytest.mark.parametrize("label", ["M", "7", "10"])
@pytest.mark.parametrize("workbook", [False, True])
def test_a_cell_below_a_header_is_no_name(prepare, tmp_path, label, workbook):
    source = lines([header := ["sex", "length", "rings"], *ROWS])
    if workbook:
        pl.DataFrame(ROWS, header, orient="row").write_excel(source := tmp_path / "a.xlsx")
    with pytest.raises(DataError, match=f"no column '{label}'.*Choose from 'sex', 'length'"):
        prepare(source, labels=label)


@pytest.mark.parametrize("header", [[0, 1, 2], ["sex", 2019, 2020], ["sex", "length", "rings"]])
def test_the_label_tells_which_of_two_rows_of_names_is_the_header(prepare, header):
    prepared = prepare(lines([["kind", "size", "age"], header, *ROWS]), labels=str(header[-1]))
    assert list(prepared.spec.inputs) == list(map(str, header[:-1]))


@pytest.mark.parametrize("header", [[0, 1, 2], ["sex", 2019, 2020], ["sex", 400.5, 7]])
def test_a_header_may_hold_numbers(prepare, header):
    prepared = prepare(lines([header, *ROWS]), labels=header[-1])
    assert list(prepared.spec.inputs) == list(map(str, header[:-1]))


def test_a_label_that_is_a_word_found_nowhere_else_marks_the_header(prepare):
    prepared = prepare(lines([["sex", 2.5, 4], *ROWS]), labels="sex")
    assert list(prepared.spec.inputs) == ["2.5", "4"]


def test_a_time_after_a_space_is_no_reason_to_see_row_names(prepare):
    frame = WORDS.assign(a=range(30), b=pd.date_range("2024", periods=30, freq="h"))
    with pytest.raises(DataError, match=r"line 2 has 4 cell.*Put quotes around"):
        prepare(frame.to_string(index=False))


def test_a_mistyped_label_is_told_the_names_of_an_aligned_table(prepare):
    with pytest.raises(DataError, match="Choose from 'a', 'b', 'y'"):
        prepare(FILES["spaces, tabs and quotes"][1], labels="z")


def test_new_rows_without_a_header_must_have_the_training_columns(prepare, write):
    (last,), (middle,) = (prepare(lines(ROWS), labels=label).encoders for label in "32")
    assert len(last.transform(write("M,0.5\n"))) == len(middle.transform(write("M,,4\n"))) == 1
    with pytest.raises(DataError, match="has 4 columns and no header, but the training file has 3"):
        last.transform(write("M,1.5,0.5,4\n"))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_line_break_in_a_meta_cell_keeps_its_spelling(prepare, streaming, ending, chunked):
    notes = ["a\r\nb", "c\nd\re", "f", "g\r\n\r\nh"] * 3
    rows = [f'"u{ending}v","{note}",{"pq"[row % 2]}' for row, note in enumerate(notes)]
    if chunked:
        streaming(16)
    fold = prepare(ending.join(["x,note,y", *rows]), meta="note").folds[0]
    assert sorted(fold.train["note"] + fold.validation["note"] + fold.test["note"]) == sorted(notes)
    assert fold.schema["x"].classes == ("u\nv",)


@pytest.mark.parametrize("cell", ["a" * 1100, "é" * 600, '"' + ("a" * 99 + "\n") * 11 + '"'])
def test_the_limit_of_a_row_counts_all_its_bytes(prepare, streaming, monkeypatch, cell):
    streaming(256)
    for module in (text, delimited):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1024)
    monkeypatch.setattr(text.TextFile, "head", lambda file: b"x,y\nb,p\n")
    with pytest.raises(DataError, match=r"line 3 starts a row of over .* the limit"):
        prepare(f"x,y\nb,p\n{cell},q\n")
