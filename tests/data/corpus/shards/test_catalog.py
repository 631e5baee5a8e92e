"""What the list of units costs, in requests and in memory."""

import gzip
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_fixtures import write_shards

import feedline as fl
from feedline.data.corpus.shards.catalog import Catalog


def test_a_listed_corpus_takes_no_memory_for_each_row_group(tmp_path, new_machine):
    pq.write_table(pa.table({"t": [[1]] * 5000}), path := tmp_path / "a.parquet", row_group_size=1)
    files = fl.Shards([path, path])._source.files
    tracemalloc.start()
    listed = Catalog(files.systems, files.shards, None, files.index)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * len(listed.rows)
    assert listed.starts.tolist() == list(range(10_001))


def test_a_row_is_named_by_its_place_in_its_file(tmp_path, catalog):
    listed = catalog(write_shards(tmp_path, [15, 0, 30]))
    assert listed.where(4, 0, 3) == f"row 23 of {tmp_path / '002.parquet'}"


def test_a_saved_tables_columns_are_read_together(tmp_path, catalog, spans):
    columns = {f"x{n}": np.arange(9) for n in range(40)} | {
        "t": ["a"] * 9,
        "z": np.ones(9, complex),
    }
    fl.Table(columns).save(tmp_path / "a.table")
    listed = catalog(tmp_path)
    spans.clear()
    assert str(fl.Table(listed.fetch(0, True))[:]) == str(fl.Table(columns)[:])
    assert len(spans) == 2
    assert sum(map(len, spans)) <= 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.tar"])
def test_opening_reads_only_the_two_ends(tmp_path, catalog, spans, name):
    content = b'{"a": 1}\n' * 1_000_000
    (tmp_path / name).write_bytes(gzip.compress(content, 0) if name.endswith("gz") else content)
    catalog(tmp_path)
    assert sum(stop - start for call in spans for start, stop in call) < 70_000


@pytest.mark.slow
def test_a_stream_survives_the_faults_of_a_server(bucket, read):
    rows = [{"id": n, "text": "a" * 3000} for n in range(2000)]
    content = "".join(f'{{"id": {row["id"]}, "text": "{row["text"]}"}}\n' for row in rows).encode()
    bucket.put("web/a.jsonl", content)
    bucket.put("web/b.jsonl.gz", gzip.compress(content, 0))
    bucket.proxy.faults = iter([None, None, None, "drop", None, None, None, "cut"] * 5)
    assert read(f"{bucket.url}/web", **bucket.options) == rows + rows
    assert sum(fetch.size for fetch in bucket.proxy.fetches) < 4 * len(content)
