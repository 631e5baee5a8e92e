import datetime
import decimal
import io

import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from feedline.encoding import parquet


def mixed(rows):
    numbers = pl.Series(range(rows), dtype=pl.Int64)
    return pl.DataFrame(
        {
            "small": (numbers % 5 - 2).cast(pl.Int8),
            "text": pl.Series([f"é{n}" if n % 3 else None for n in numbers], dtype=pl.String),
            "class": (numbers % 3).cast(pl.String).cast(pl.Enum(["0", "1", "2"])),
            "category": (numbers // 20).cast(pl.String).cast(pl.Categorical),
            "truth": numbers > 7,
            "when": [datetime.datetime(2024, 1, 31, tzinfo=datetime.UTC)] * rows,
            "price": [decimal.Decimal("1.50")] * rows,
            "nested": [{"list": [n, -n], "bytes": b"\0"} for n in numbers],
            **{f"p{index}": numbers.cast(pl.Float32) / (index + 1) for index in range(12)},
        }
    )


@pytest.mark.parametrize(("cells", "groups"), [(1, 20), (300, 7), (10**6, 1)])
def test_joined_row_groups_read_as_the_frames_in_polars_and_arrow(monkeypatch, cells, groups):
    monkeypatch.setattr(parquet, "GROUP_CELLS", cells)
    frame, file = mixed(100), io.BytesIO()
    assert parquet.write_parquet(frame.iter_slices(5), file) == 100

    assert_frame_equal(pl.read_parquet(file.getvalue()), frame)
    late = pl.col("p0") > 90
    assert_frame_equal(pl.scan_parquet(file.getvalue()).filter(late).collect(), frame.filter(late))
    arrow = pq.ParquetFile(file)
    assert (arrow.metadata.num_rows, arrow.num_row_groups) == (100, groups)
    assert arrow.read().to_pylist() == frame.to_dicts()


def test_a_frame_without_rows_keeps_its_columns():
    frame, file = mixed(1).clear(), io.BytesIO()
    assert parquet.write_parquet([frame], file) == 0
    assert_frame_equal(pl.read_parquet(file.getvalue()), frame)
