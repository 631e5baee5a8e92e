"""However a table is saved, it is encoded as the clean file is."""

import bz2
import gzip
import json
from datetime import date

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

ROWS = [
    [
        f"{row:03}",
        ["Zoë", "Ann Lee", "José"][row % 3],
        "" if row % 5 == 4 else str(20 + row % 7),
        f"{1000 + row * 437.25:.2f}",
        ["true", "false"][row % 4 < 2],
        f"2024-{1 + row % 12:02}-{5 + row:02}",
        ["no", "yes"][row % 2],
    ]
    for row in range(20)
]
HEADER = ["id", "name", "age", "price", "member", "day", "y"]
AGE, PRICE, MEMBER, DAY = 2, 3, 4, 5


def text(separator=",", cell="{}", column=None, change=None):
    rows = [[change(c) if i == column else c for i, c in enumerate(row)] for row in ROWS]
    return "".join(separator.join(map(cell.format, row)) + "\n" for row in [HEADER, *rows])


def prices(thousands, decimal):
    marks = str.maketrans({",": thousands, ".": decimal})
    return text(";", column=PRICE, change=lambda cell: f"{float(cell):,.2f}".translate(marks))


def days(spelling):
    return text(";", column=DAY, change=lambda cell: date.fromisoformat(cell).strftime(spelling))


CLEAN = text()
FILES = {
    "semicolons": text(";"),
    "tabs": text("\t"),
    "pipes": text("|"),
    "decimal commas": prices("", ","),
    "thousands with points": prices(".", ","),
    "thousands with commas": prices(",", "."),
    "thousands with spaces": prices("\u202f", ","),
    "thousands with apostrophes": prices("'", "."),
    "dollars": text(";", column=PRICE, change=lambda cell: f"${float(cell):,.2f}"),
    "euros": text(";", column=PRICE, change=lambda cell: f"{cell.replace('.', ',')} €"),
    "percent": text(column=PRICE, change=lambda cell: f"{float(cell) * 100:.0f}%"),
    "exponents": text(column=PRICE, change=lambda cell: f"{float(cell):.8E}"),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ë", "e\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line ending": CLEAN.rstrip(),
    "title": "Customers, by age\n\n" + CLEAN,
    "padded title": "Customers,,,,,,\n,,,,,,\n" + CLEAN,
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "empty rows": CLEAN.replace("\n005", "\n,,,,,,\n005") + " , ,,,,,\n",
    "separator after each row": CLEAN.replace("\n", ",\n"),
    "spaces": text(cell=" {}  "),
    "double quotes": text(cell='"{}"'),
    "single quotes": text(cell="'{}'"),
    "spaces around quotes": text(cell=' "{}" '),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    **{
        f"missing as {word}": text(column=AGE, change=lambda cell, word=word: cell or word)
        for word in ("NA", "N/A", "null", "NaN", "?", "None")
    },
    **{
        f"truth as {yes}": text(column=MEMBER, change={"true": yes, "false": no}.get)
        for yes, no in (("TRUE", "FALSE"), ("Yes", "No"), ("1", "0"), ("T", "F"), ("y", "n"))
    },
    **{
        f"dates as {spelling}": days(spelling)
        for spelling in ("%d.%m.%Y", "%m/%d/%Y", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT02:00+02:00")
    },
}
FRAME = pl.read_csv(CLEAN.encode(), schema_overrides={"id": pl.String}, try_parse_dates=True)


@pytest.fixture
def is_clean(prepare):
    expected = prepare(CLEAN, meta="id")
    assert {name: column.type for name, column in expected.spec.inputs.items()} == {
        "name": "category",
        "age": "number",
        "price": "number",
        "member": "number",
        "day": "date",
    }
    return lambda source: prepare(source, meta="id").fingerprint == expected.fingerprint


@pytest.mark.parametrize("name", FILES)
def test_a_text_file_gives_the_clean_result(is_clean, name):
    assert is_clean(FILES[name])


@pytest.mark.parametrize("name", ["thousands with points", "utf-16", "crlf", "single quotes"])
def test_the_result_does_not_depend_on_where_chunks_end(is_clean, streaming, name):
    streaming(199)
    assert is_clean(FILES[name])


@pytest.mark.parametrize("name", ["data [1].csv", "données.csv", "data*.csv", "data", "a.parquet"])
def test_the_file_name_does_not_matter(is_clean, write, name):
    assert is_clean(write(text(";"), name))


@pytest.mark.parametrize("form", ["parquet", "ipc", "ipc_stream", "ndjson", "json", "excel"])
@pytest.mark.parametrize("chunked", [False, True])
def test_other_formats_give_the_clean_result(is_clean, streaming, tmp_path, form, chunked):
    if chunked:
        streaming(500)
    path = tmp_path / "table [1].xlsx"
    getattr(FRAME, f"write_{form}")(path)
    assert is_clean(path)


def test_json_lines_may_omit_keys_and_hold_nan(is_clean):
    rows = json.loads(FRAME.write_json())
    del rows[4]["age"]
    rows[9]["age"] = float("nan")
    assert is_clean("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.LazyFrame, pl.DataFrame.to_pandas, pa.table])
def test_a_data_frame_gives_the_clean_result(is_clean, convert):
    assert is_clean(convert(FRAME))


def test_a_named_pandas_index_is_a_column(is_clean):
    assert is_clean(FRAME.to_pandas().set_index("id"))


def test_pandas_objects_of_mixed_types_are_read_as_a_file_has_them(is_clean):
    ages = pd.Series(
        [cell if row % 2 else cell and int(cell) for row, cell in enumerate(r[AGE] for r in ROWS)]
    )
    assert is_clean(FRAME.to_pandas().assign(age=ages))


@pytest.mark.parametrize("pattern", ["", "part-*"])
def test_parts_are_read_in_natural_order_whatever_their_formats(is_clean, write, pattern):
    folder = write("", "parts [a]/_SUCCESS").parent
    FRAME[:8].write_csv(folder / "part-2.csv", separator=";")
    FRAME[8:].select(reversed(HEADER)).write_parquet(folder / "part-10.parquet")
    assert is_clean(folder / pattern)


def test_the_folders_of_a_partitioned_table_are_a_column(prepare, tmp_path):
    FRAME.write_parquet(tmp_path / "table", partition_by="name")
    assert prepare(tmp_path / "table", meta="id").folds[0].schema["name"].classes == (
        "Ann Lee",
        "José",
        "Zoë",
    )


def test_meta_columns_keep_their_spelling(prepare, labelled):
    ids = ["007", "NA", "1.50", "", "1e3", "TRUE"]
    fold = prepare(labelled(id=ids, x=[1.5, 2, 3, 4, 5, 6]), meta="id").folds[0]
    assert sorted(fold.train["id"] + fold.validation["id"] + fold.test["id"]) == sorted(ids)


@pytest.mark.parametrize("order", [(",", ";"), (";", ",")])
@pytest.mark.parametrize("values", [[1.125, 2.375], [1.5, 2.25]])
def test_parts_with_different_separators_each_have_their_decimal_mark(
    prepare, write, streaming, order, values
):
    parts = {
        ",": pl.DataFrame({"x": values * 10, "y": ["a", "b"] * 10}),
        ";": pl.DataFrame({"x": [0.5, 7.25] * 10, "y": ["a", "b"] * 10}),
    }
    clean = prepare(pl.concat(parts[separator] for separator in order))
    streaming(64)
    for index, mark in enumerate(order):
        content = parts[mark].write_csv(separator=mark, decimal_comma=mark == ";")
        path = write(content, f"parts/{index}.csv")
    assert prepare(path.parent).fingerprint == clean.fingerprint
