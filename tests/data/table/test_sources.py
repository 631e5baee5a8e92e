import datetime
import re
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ChainDataset, TensorDataset

from feedline import Table
from feedline.errors import ArgumentError, DataError

COLUMNS = {"n": [1, 2, 3], "f": [0.5, None, 2], "b": [True, False, True], "s": ["a", "", "é"]}
COLUMNS["tokens"] = [[1], [], [2, 3]]


def chunked(columns):
    whole = pa.table(columns)
    return pa.concat_tables([whole[:1], whole[1:]])


FRAMES = {
    "polars": lambda columns: pl.DataFrame(columns, strict=False),
    "lazy polars": lambda columns: pl.LazyFrame(columns, strict=False),
    "pandas": lambda columns: pa.table(columns).to_pandas(),
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "Arrow pandas": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "Arrow": chunked,
    "Arrow batch": pa.record_batch,
}


@pytest.mark.parametrize("kind", FRAMES)
def test_all_frames_give_the_same_table(kind):
    expected = Table(COLUMNS | {"f": [0.5, np.nan, 2]})
    table = Table.from_frame(FRAMES[kind](COLUMNS))
    assert (repr(table), table.fingerprint) == (repr(expected), expected.fingerprint)


@pytest.mark.parametrize("kind", ["polars", "nullable pandas", "Arrow pandas", "Arrow"])
@pytest.mark.parametrize("values", [[1, None], ["a", None], [True, None], [[1], None]])
def test_a_missing_value_that_is_no_float_is_refused(kind, values):
    with pytest.raises(DataError, match="'c' has a missing value in row 1"):
        Table.from_frame(FRAMES[kind]({"c": values}))


def test_a_frames_types_decide_between_dense_and_ragged(plain):
    rows = {
        "fixed": [[1, 2], [3, 4]],
        "list": [[1], [2]],
        "frames": [[[1, 2]], []],
        "kind": ["u", "v"],
    }
    types = [pl.Array(pl.Int8, 2), pl.List(pl.Int8), pl.List(pl.List(pl.Int8)), pl.Categorical]
    frame = pl.DataFrame(rows, dict(zip(rows, types, strict=True)))
    for table in (Table.from_frame(frame), Table.from_frame(frame.to_arrow())):
        assert "fixed: int8[2], list: int8[*], frames: int8[*, 2], kind: str" in repr(table)
        assert plain(table) == rows
    assert "0 rows; fixed: int8[2], list: int8[*]" in repr(Table.from_frame(frame[:0]))


def test_an_arrow_tensor_column_is_dense():
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    frame = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    assert np.array_equal(Table.from_frame(frame)["image"], images)
    assert "0 rows; image: uint8[3, 4]" in repr(Table.from_frame(frame[:0]))


def test_pandas_names_become_str_and_later_edits_stay_out(plain):
    frame = pd.DataFrame({0: [1, 2], "kind": pd.Categorical(["u", "v"])}, index=[7, 3])
    table = Table.from_frame(frame)
    frame.iloc[0, 0] = 9
    assert plain(table) == {"0": [1, 2], "kind": ["u", "v"]}


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pl.DataFrame({"day": [datetime.date(2020, 1, 1)]}), "'day' holds Date"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])}), "'day' has dtype datetime64"),
        (pl.DataFrame({"c": [["a"]]}), "'c' holds String"),
        (pl.DataFrame({"c": [[1, None]]}), "missing values within"),
        (pl.DataFrame({"c": [[[1], [2, 3]]]}), "lengths 1 to 2"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "2 columns are named 'a'"),
    ],
)
def test_a_frame_that_no_table_can_hold_is_refused(frame, message):
    with pytest.raises(DataError, match=re.escape(message)):
        Table.from_frame(frame)


class Costly:
    def __init__(self):
        self.calls, self.buffer = [], torch.zeros(2)

    def __len__(self):
        return 3

    def __getitem__(self, row):
        self.calls.append(row)
        return {"x": self.buffer.fill_(row), "meta": {"id": str(row)}, "tokens": [7] * row}


@pytest.mark.parametrize("workers", [0, 2])
def test_from_dataset_reads_each_sample_once(plain, workers):
    dataset = Costly()
    table = Table.from_dataset(dataset, num_workers=workers)
    expected = {"x": [[0, 0], [1, 1], [2, 2]], "meta.id": list("012"), "tokens": [[], [7], [7, 7]]}
    assert plain(table) == expected
    assert table["x"].dtype == np.float32
    assert dataset.calls == ([] if workers else [0, 1, 2])


def test_from_dataset_names_the_fields_of_other_samples(plain):
    pairs = TensorDataset(torch.eye(2), torch.arange(2))
    assert plain(Table.from_dataset(pairs)) == {"0": [[1, 0], [0, 1]], "1": [0, 1]}
    assert Table.from_dataset(pairs, columns=["x", "y"]).columns == ("x", "y")
    assert Table.from_dataset([namedtuple("Sample", "x y")(1, 2)]).columns == ("x", "y")
    assert plain(Table.from_dataset([[1], [2, 3]])) == {"0": [[1], [2, 3]]}
    assert plain(Table.from_dataset([[np.ones(1), "a"]])) == {"0": [[1]], "1": ["a"]}


def test_the_wrong_source_is_explained():
    with pytest.raises(DataError, match=r"\['a'\], but sample 1 has \['b'\]"):
        Table.from_dataset([{"a": 1}, {"b": 1}])
    with pytest.raises(DataError, match="no samples"):
        Table.from_dataset([])
    with pytest.raises(ArgumentError, match="2 fields"):
        Table.from_dataset([(1, 2)], columns=["x"])
    with pytest.raises(ArgumentError, match="ChainDataset lacks"):
        Table.from_dataset(ChainDataset([]))
    with pytest.raises(ArgumentError, match="num_workers is '2'"):
        Table.from_dataset([1], num_workers="2")
    for make in (Table, Table.from_frame, Table.from_dataset, Table.from_ray):
        with pytest.raises(ArgumentError, match="list_iterator"):
            make(iter([]))
