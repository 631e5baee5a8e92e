import pickle
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from feedline import Loader
from feedline.data.table import Table, TableWriter

BLOBS = [b"\xff\xd8\x00", b"", b"abc", b"\x00\x00"]
SAMPLE = Path(__file__).parent / "samples" / "version-2.table"


@pytest.mark.parametrize(
    "make",
    [
        Table,
        lambda columns: Table.from_frame(pl.DataFrame(columns)),
        lambda columns: Table.from_frame(pd.DataFrame(columns)),
        lambda columns: Table.from_frame(pa.table(columns)),
        lambda columns: Table.from_dataset([{"blob": blob} for blob in columns["blob"]]),
        lambda columns: pickle.loads(pickle.dumps(Table(columns))),
        lambda columns: Table.open(SAMPLE, verify=True),
    ],
)
def test_bytes_come_back_as_they_went_in(make):
    table = make({"blob": BLOBS})
    assert repr(table) == "Table(4 rows; blob: bytes)"
    assert (table["blob"], table[0], table.select([3, 1])["blob"]) == (
        BLOBS,
        {"blob": BLOBS[0]},
        [BLOBS[3], b""],
    )
    assert [batch["blob"] for batch in Loader(table, 3)] == [BLOBS[:3], BLOBS[3:]]


def test_bytes_are_written_as_the_sample_is(tmp_path):
    with TableWriter(tmp_path / "table") as writer:
        writer.append({"blob": BLOBS[:1]})
        writer.append({"blob": BLOBS[1:]})
        writer.finish()
    assert (tmp_path / "table").read_bytes() == SAMPLE.read_bytes()


def test_bytes_and_text_differ_in_fingerprint_and_only_bytes_need_version_2(tmp_path):
    text = Table({"a": ["x"]})
    assert text.fingerprint != Table({"a": [b"x"]}).fingerprint
    text.save(tmp_path / "text")
    assert ((tmp_path / "text").read_bytes()[8], SAMPLE.read_bytes()[8]) == (1, 2)
