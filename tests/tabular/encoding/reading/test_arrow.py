from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline.data.table import Table
from feedline.errors import DataError
from feedline.tabular.encoding.reading.source import open_reader
from feedline.tabular.encoding.spec import ReadSpec

LONG = "1234567890" * 4 + "12"
MOMENT = datetime(2024, 1, 31, 18, 30, tzinfo=UTC)
MONTH = timedelta(days=365.2425 / 12)
DECIMAL = pa.decimal256(76, 30)
RARE = {
    "interval": (
        pa.array([(0, 2, 5000), (1, 0, 0), None], pa.month_day_nano_interval()),
        [timedelta(days=2, microseconds=5), MONTH, None],
    ),
    "runs": (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]), ["a", "a", None]),
    "decimal": (pa.array([Decimal("-1.25"), Decimal(LONG), None], DECIMAL), ["-1.25", LONG, None]),
    "hundreds": (pa.array([Decimal(100), 0, None], pa.decimal128(5, -2)), ["100", "0", None]),
    "decimals": (pa.array([[1, None], [], None], pa.list_(DECIMAL)), ["[1, NaN]", "[]", None]),
    "view": (pa.array([[0, 2], [3], None], pa.list_view(pa.int8())), ["[0, 2]", "[3]", None]),
    "india": (pa.array([MOMENT] * 3, pa.timestamp("ms", "+05:30")), [MOMENT] * 3),
    "union": (
        pa.UnionArray.from_dense(
            pa.array([0, 1, 0], pa.int8()),
            pa.array([0, 0, 1], pa.int32()),
            [pa.array([7, None]), pa.array(["b"])],
        ),
        ["7", "b", None],
    ),
}
IN_PARQUET = ["decimal", "decimals", "india"]


def saved(table, form, path):
    if form == "table":
        return table
    if form == "batches":
        return table.to_reader()
    if form == "pandas":
        return table.to_pandas(types_mapper=pd.ArrowDtype)
    opening = {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream, "parquet": pq.ParquetWriter}
    with opening[form](path, table.schema) as writer:
        writer.write_table(table)
    return path


@pytest.mark.parametrize("form", ["table", "batches", "pandas", "file", "stream", "parquet"])
def test_types_that_polars_lacks_are_converted_without_a_panic(tmp_path, capfd, form):
    names = IN_PARQUET if form == "parquet" else list(RARE)
    table = pa.table({name: RARE[name][0] for name in names} | {"plain": [1, 2, 3]})
    reader = open_reader(saved(table, form, tmp_path / "data"), ReadSpec(), ())
    (chunk,) = reader.chunks(reader.columns, lambda separator: {})
    expected = {name: RARE[name][1] for name in names} | {"plain": [1, 2, 3]}
    assert (chunk.frame.to_dict(as_series=False), capfd.readouterr().err) == (expected, "")


def test_the_converted_columns_get_sensible_types(prepare, tmp_path):
    rows = range(20)
    columns = {
        "wait": pa.array([(0, row % 3, 0) for row in rows], pa.month_day_nano_interval()),
        "kind": pa.RunEndEncodedArray.from_arrays([10, 20], ["a", "b"]),
        "price": pa.array([Decimal("1.125") + row for row in rows], DECIMAL),
        "y": [0, 1] * 10,
    }
    encoders = prepare(saved(pa.table(columns), "file", tmp_path / "data.arrow")).encoders[0]
    types = {name: column.type for name, column in encoders.schema.inputs.items()}
    assert types == {"wait": "number", "kind": "category", "price": "number"}
    assert 1.125 < encoders.saved.encoders["price"].mean < 20.125


def test_a_column_that_cannot_be_converted_is_named():
    ages = pa.array([(2**31 - 1, 0, 0)], pa.month_day_nano_interval())
    with pytest.raises(DataError, match="'ages' has the Arrow type month_day_nano_interval"):
        open_reader(pa.table({"ages": ages}), ReadSpec(), ())


@pytest.mark.parametrize("name", RARE)
def test_a_table_names_the_column(name):
    with pytest.raises(DataError, match=f"'{name}' holds .* Cast the column"):
        Table.from_frame(pa.table({name: RARE[name][0]}))


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_a_type_that_only_polars_has_is_read(tmp_path, write):
    write(pl.DataFrame({"n": pl.Series([5], dtype=pl.Int128)}), tmp_path / "data")
    (chunk,) = open_reader(tmp_path / "data", ReadSpec(), ()).chunks(["n"], lambda separator: {})
    assert chunk.frame.item() == 5


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_a_pandas_category_of_numbers_is_one_in_a_file_too(prepare, tmp_path, save):
    codes = pd.Categorical([10115, 80331, None, 20095] * 5)
    frame = pd.DataFrame({"zip": codes, "x": [0.5, 2.5] * 10, "y": [1.5, 2, 3, 4, 5] * 4})
    save(frame, tmp_path / "data")
    inputs = prepare(tmp_path / "data").folds[0].schema.inputs
    assert (inputs["zip"].classes, inputs["x"].type) == (("10115", "20095", "80331"), "number")


@pytest.mark.parametrize("write", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_pandas_category_may_have_missing_values(tmp_path, write):
    table = pa.table(pd.DataFrame({"x": pd.Categorical(["b", None, "a"])}))
    with write(tmp_path / "data", table.schema) as writer:
        writer.write_table(table)
    (chunk,) = open_reader(tmp_path / "data", ReadSpec(), ()).chunks(["x"], lambda _: {})
    assert chunk.frame["x"].to_list() == ["b", None, "a"]


def test_bins_that_leave_values_out_are_a_category(prepare, tmp_path, request):
    values = [0.5, 1.5, 2.5, 7.5] * 5
    pd.DataFrame({"x": pd.cut(values, [0, 1, 3]), "y": values}).to_feather(tmp_path / "data")
    # pandas has now registered this type, which the command's process would not know.
    interval = pa.array(pd.interval_range(0, 1).array).type
    pa.unregister_extension_type(interval.extension_name)
    request.addfinalizer(lambda: pa.register_extension_type(interval))
    assert prepare(tmp_path / "data").folds[0].schema.inputs["x"].classes == ("(0, 1]", "(1, 3]")
