import numpy as np
import pytest
import xlsxwriter

from feedline.common.usercode import Code
from feedline.errors import DataError
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec

HEADER = ["x", "z", "y"]
ROWS = np.random.default_rng(0).normal(size=(60, 3)).tolist()


@pytest.fixture
def book(tmp_path):
    def book(**sheets):
        with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
            for title, rows in sheets.items():
                sheet = workbook.add_worksheet(title)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 0, row)
        return path

    return book


def rows_of(prepared):
    return sum(prepared.summary["rows"].values())


def test_two_sheets_with_the_tables_columns_need_the_setting(book, prepare):
    path = book(a=[HEADER, *ROWS[:40]], b=[row[::-1] for row in [HEADER, *ROWS[40:]]])
    with pytest.raises(DataError, match=r"columns: 'a', 'b'. Set data.read.sheet"):
        prepare(path)
    assert rows_of(prepare(path, read={"sheet": "b"})) == 20
    joined = prepare(path, read={"sheet": ["a", "b"]})
    assert joined.fingerprint == prepare(book(all=[HEADER, *ROWS])).fingerprint


def test_version_3_reads_the_first_of_them(book):
    path = book(a=[HEADER, *ROWS[:40]], b=[HEADER, *ROWS[40:]])
    assert rows_of(cache.prepare(DataSpec(labels="y").under(3), source=path, code=Code())) == 40


def test_a_sheet_of_notes_or_of_a_bare_header_is_no_second_table(book, prepare):
    path = book(notes=[["Column", "Unit"], ["x", "cm"]], data=[HEADER, *ROWS], blank=[HEADER])
    assert rows_of(prepare(path)) == 60


def test_joined_sheets_must_agree_and_a_bad_cell_is_named_with_its_sheet(book, prepare):
    with pytest.raises(DataError, match=r"sheets 'a' and 'b' of book.xlsx has the column 'w'"):
        prepare(book(a=[HEADER, *ROWS], b=[["x", "w", "y"], *ROWS]), read={"sheet": ["a", "b"]})
    with pytest.raises(DataError, match=r"book.xlsx, sheet 'b', row 2, column 'x'"):
        prepare(book(a=[HEADER, *ROWS], b=[HEADER, ["much", 1, 2]]), read={"sheet": ["a", "b"]})


def test_new_rows_are_read_from_all_such_sheets_with_their_empty_rows(book, prepare):
    (encoders,) = prepare(book(data=[HEADER, *ROWS])).encoders
    table = encoders.transform(book(a=[HEADER, ROWS[0], [], ROWS[1]], b=[HEADER, ROWS[2]]))
    assert table["x_missing"].tolist() == [False, True, False, False]
