"""Arrow's streams and files, and the folders that Hugging Face saves."""

import os

import polars as pl
import pyarrow as pa
import pytest

import feedline as fl

pytestmark = pytest.mark.usefixtures("small_blocks")

ROWS = [{"id": n, "text": "a" * (n % 50), "kind": "xy"[n % 2]} for n in range(500)]


def write(path, new, batch, **options):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(2, "kind", table["kind"].dictionary_encode())
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, batch)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize(("batch", "compression"), [(7, None), (500, None), (100, "zstd")])
def test_batches_of_any_size_give_the_rows(tmp_path, read, catalog, new, batch, compression):
    path = write(tmp_path / "a.arrow", new, batch, compression=compression)
    assert read(path) == ROWS
    listed = catalog(path, ["id"])
    unit, number = (0, 1) if listed.is_sequential[0] else (len(listed.rows) - 1, 0)
    row = listed.arrow(unit, number, True).to_pylist()[2]
    assert (list(row), listed.where(unit, number, 2)) == (["id"], f"row {row['id']} of {path}")


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_file_has_a_length_from_its_headers(tmp_path, spans, compression):
    rows = [
        {
            "meta": {"kind": "xy"[n % 2], "tags": [[n]], "year": n} if n != 7 else None,
            "ids": list(range(n % 90)),
            "gaps": [n] if n % 150 else None,
            "late": n if n < 499 else None,
            "id": n,
        }
        for n in range(500)
    ]
    table, options = pa.Table.from_pylist(rows), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(path := tmp_path / "a.arrow", table.schema, options=options) as writer:
        for start, stop in [(0, 100), (100, 100), (100, 130), (130, 500)]:
            writer.write_batch(table.to_batches()[0][start:stop])
    data = fl.Shards(path)
    assert (len(data), len(fl.Pack(data, "ids", 1))) == (500, sum(n % 90 for n in range(500)))
    assert sum(stop - start for call in spans for start, stop in call) < path.stat().st_size / 3
    assert len(fl.Pack(data, "gaps", 1)) == 496
    batch = data[[7, 499]]
    assert (batch["id"].tolist(), batch["late"]) == ([7, 499], [7, None])
    assert (batch["meta.year"], batch["meta.tags"]) == ([None, 499], [None, [[499]]])
    assert fl.Shards(path, columns=["id"])[130] == {"id": 130}


def test_the_files_of_polars(tmp_path, read):
    pl.DataFrame(ROWS).write_ipc(tmp_path / "0.feather")
    pl.DataFrame(ROWS).write_ipc_stream(tmp_path / "1.arrows")
    assert read(tmp_path) == ROWS + ROWS
    assert fl.Shards(tmp_path / "0.feather")[499] == ROWS[499]


@pytest.mark.parametrize(
    ("new", "message"), [(pa.ipc.new_stream, "row 400 cannot"), (pa.ipc.new_file, "its schema")]
)
def test_a_cut_file_is_named(tmp_path, read, new, message):
    os.truncate(path := write(tmp_path / "a.arrow", new, 100), path.stat().st_size - 1000)
    with pytest.raises(fl.DataError, match=f"a.arrow is truncated or damaged: {message}"):
        read(path)


@pytest.mark.slow
def test_a_folder_of_hugging_face_gives_its_rows_once(tmp_path, read):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": -1})
    assert len(list(tmp_path.glob("*.arrow"))) == 4
    assert read(tmp_path) == ROWS
    with pytest.raises(fl.DataError, match="no column 'txet'"):
        read(tmp_path, ["id", "txet"])
