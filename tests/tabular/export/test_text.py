import numpy as np
import polars as pl
import pytest
from onnxruntime import InferenceSession

from feedline.tabular.encoding.cells.categories import Vocabulary
from feedline.tabular.encoding.cells.dates import parse_dates
from feedline.tabular.encoding.cells.spelling import BadCell, missing_spellings
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.staging import column
from feedline.tabular.export.dates import seconds_of
from feedline.tabular.export.graph import Graph, Port, Value
from feedline.tabular.export.text import class_indices, cleaned

CELLS = cleaned(Value(Port("cells", "", "str", (), "")), missing_spellings(ReadSpec()))
SPELLINGS = [
    *("red", "Red", " red\t", "\u00a0red\r\n", "dark red", "a\nb", "caf\u00e9", "cafe\u0301", "猫"),
    *("", " ", "NA", " ? ", "None", "nan", "inf", "1_0", "1,2,3", "1e999", "."),
    *("0", "-0", "1", "1.0", "+1", "7", "007", "7.0", "7,00", "0.7e1", "7.000000000000000000e+00"),
    *("2.5", "2,50", "0.1", "1e-1", "123456789012345678", "123456789012345679"),
    *("yes", "YES", "no", "tRuE", "F", "off", "N", "T"),
]
DATES = [
    *("2024-03-31", "2024/2/29", "1900.03.01", "2000-02-29", "1969-12-31 23:59:59", "2024-Jan-5"),
    *("2024-03-31T14:30", "2024-03-31T14:30:05.250Z", "2024-03-31 14:30:05,5 +0530", ""),
    *("2024-03-31T01:00:00-08:00", "2024-03-31 01:00 UTC+02", "2024-03-31 24:00", "0001-01-01"),
    *("01/02/2024", "1.2.68", "1-2-69 12:05 am", "01. 02. 2024, 12:05PM", "3/4/2024 1:02:03 pm"),
    *("5 March 2021", "05MAR21", "Tue, 1st Sept. 1999 08:00:00 GMT", "December 22nd, 2020"),
    *("Monday May 6 2024 7:15 PM", " 2024-03-31 ", "NA", "9999-12-31"),
]


def evaluate(value, dtype, cells):
    model = Graph({Port("result", "", dtype, (), ""): value}).model()
    session = InferenceSession(model.SerializeToString())
    return session.run(None, {"cells": np.array(cells, object)})[0].tolist()


def as_read(cells):
    return column.cleaned(pl.Series(cells), ReadSpec())


@pytest.mark.parametrize(
    "classes",
    [
        ("Red", "a\nb", "caf\u00e9", "dark red", "red", "猫"),
        ("0", "1", "7"),
        ("007", "7"),
        ("0.1", "2,5", "inf", "123456789012345678"),
        ("no", "Yes"),
        ("N", "T"),
        (),
    ],
)
def test_each_spelling_gets_the_class_that_a_file_would_give_it(classes):
    vocabulary = Vocabulary(classes)
    found = evaluate(class_indices(CELLS, vocabulary), "int64", SPELLINGS)
    expected = vocabulary.indices(as_read(SPELLINGS)).tolist()
    assert dict(zip(SPELLINGS, found, strict=True)) == dict(zip(SPELLINGS, expected, strict=True))


@pytest.mark.parametrize("day_first", [True, False])
def test_each_spelling_of_a_date_gives_the_time_that_it_has_in_a_file(day_first):
    found = evaluate(seconds_of(CELLS, day_first, None, "no date"), "float64", DATES)
    np.testing.assert_array_equal(found, parse_dates(as_read(DATES), day_first))


def test_the_calendar_is_right_for_four_centuries():
    days = np.arange("1800-01-01", "2200-01-01", 13, "datetime64[D]")
    found = evaluate(seconds_of(CELLS, None, None, "no date"), "float64", days.astype(str))
    assert found == days.astype("datetime64[s]").astype(float).tolist()


@pytest.mark.parametrize(
    "cell",
    ["soon", "2023-02-29", "2024-13-01", "2024-01-00", "03/31/2024", "2024-01-01 25:00", "7"],
)
def test_what_is_no_date_ends_the_run(cell):
    with pytest.raises(BadCell):
        parse_dates(as_read([cell]), True)
    with pytest.raises(Exception, match="no date"):
        evaluate(seconds_of(CELLS, True, None, "no date"), "float64", ["2024-01-01", cell])


@pytest.mark.parametrize(("day_first", "spelling"), [(None, None), (True, "%d %j")])
def test_the_order_of_day_and_month_is_never_guessed(day_first, spelling):
    with pytest.raises(Exception, match="no date"):
        evaluate(seconds_of(CELLS, day_first, spelling, "no date"), "float64", ["01/02/2024"])
