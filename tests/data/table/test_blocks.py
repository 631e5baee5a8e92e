import pickle
from pathlib import Path

import numpy as np
import pytest

from feedline.data.table import Table, TableWriter, writer
from feedline.data.table.blocks import Block, BlockedColumns
from feedline.data.table.columns import Text
from feedline.errors import DataError

SAMPLE = Path(__file__).parent / "samples" / "version-3.table"
ROWS = {
    "b": [1.5, 2.5, 3.5],
    "b_missing": [False, False, True],
    "id": ["x", "", "çé"],
    'é"': [-1.0, 0.0, 7.0],
    "a": [4.0, 5.0, 6.0],
}
COLUMNS = BlockedColumns(
    list(ROWS),
    [
        Block(names, np.array([ROWS[name] for name in names], dtype))
        for names, dtype in [(["b", 'é"', "a"], np.float32), (["b_missing"], bool)]
    ],
    {"id": Text.from_strings(ROWS["id"])},
)


def written(path, *chunks):
    with TableWriter(path) as table:
        for rows in chunks:
            table.append(COLUMNS.take(np.array(rows, np.int64)))
        return table.finish()


def test_the_version_3_sample_opens_with_its_fingerprint(plain):
    table = Table.open(SAMPLE, verify=True)
    assert (plain(table), table.columns) == (ROWS, tuple(ROWS))
    assert table.fingerprint == Table(table[:]).fingerprint == "86439bcae2c6acbf7fbfa2e5c141558e"


@pytest.mark.parametrize("slab_bytes", [1, 24, 1000])
@pytest.mark.parametrize("chunks", [[[0, 1, 2]], [[], [2], [], [0, 1]], [[]]])
def test_blocks_change_neither_content_nor_fingerprint(
    tmp_path, monkeypatch, plain, chunks, slab_bytes
):
    monkeypatch.setattr(writer, "CHUNK_BYTES", slab_bytes)
    table = written(tmp_path / "table", *chunks)
    expected = Table(dict(COLUMNS)).select([row for rows in chunks for row in rows])
    table.save(tmp_path / "saved")
    opened = [Table.open(tmp_path / name, verify=True) for name in ("table", "saved")]
    for same in (*opened, pickle.loads(pickle.dumps(table))):
        assert (plain(same), same.fingerprint) == (plain(expected), expected.fingerprint)
    assert "a" in table
    assert "c" not in table
    assert not table["a"].flags.writeable


def test_damage_in_a_block_is_told_with_its_column(tmp_path):
    path = tmp_path / "table"
    path.write_bytes(SAMPLE.read_bytes().replace(np.float32(5).tobytes(), bytes(4)))
    with pytest.raises(DataError, match="values of column 'a' have changed"):
        Table.open(path, verify=True)
