from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum

import numpy as np
import pandas as pd
import pytest

from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding.reading.frames import as_frame

Colour = Enum("Colour", {"RED": "red"})
NOON = datetime(2024, 1, 31, 12)
TOKYO = timezone(timedelta(hours=9))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1] * 200 + [1.5], [1.0] * 200 + [1.5]),
        ([np.float32(0.5), 0.1, np.int64(3)], [0.5, 0.1, 3.0]),
        (["a", float("nan"), None, pd.NA, pd.NaT], ["a", None, None, None, None]),
        ([7.0, "x", True, date(2024, 1, 31)], ["7", "x", "true", "2024-01-31"]),
        ([2**200], [str(2**200)]),
        ([Decimal("1.50"), Colour.RED], ["1.50", "red"]),
        ([np.datetime64(NOON, "ns"), np.datetime64("NaT", "ns")], [NOON, None]),
        ([pd.Timestamp(NOON)], [NOON]),
        (
            [NOON.replace(tzinfo=UTC), NOON.replace(tzinfo=TOKYO)],
            [NOON.replace(tzinfo=UTC), NOON.replace(hour=3, tzinfo=UTC)],
        ),
        ([[1, 2], np.array([[0.5], [np.nan]]), None], [[1.0, 2.0], [0.5, None], None]),
        ([["a", "b"]], [["a", "b"]]),
    ],
)
def test_no_value_is_changed_by_its_neighbours(values, expected):
    assert as_frame([{"x": value} for value in values])["x"].to_list() == expected


def test_a_key_that_a_record_lacks_is_missing():
    frame = as_frame([{"a": 1}] * 200 + [{2: "b"}])
    assert frame.tail(2).to_dicts() == [{"a": 1, "2": None}, {"a": None, "2": "b"}]


def test_records_encode_as_the_same_frame_does(prepare, labelled):
    frame = as_frame(labelled(x=[0.5, None, 2.0, 7.0] * 5, c=["a", "b", None, "a"] * 5))
    assert prepare(frame.to_dicts()).fingerprint == prepare(frame).fingerprint


@pytest.mark.parametrize(
    ("records", "error", "message"),
    [
        ([], DataError, "The list of records is empty"),
        ([{"a": 1}, [1]], ArgumentError, "row 2 is of type list. Give a dict for each row"),
        ([{"a": "\ud800"}], DataError, "not valid Unicode"),
    ],
)
def test_what_is_no_list_of_records_is_refused(records, error, message):
    with pytest.raises(error, match=message):
        as_frame(records)
