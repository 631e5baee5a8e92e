import os
import pickle
import resource
import struct
import weakref
from pathlib import Path

import numpy as np
import pytest

from feedline.data.table import Table, TableWriter, content
from feedline.data.table.columns import Ragged
from feedline.errors import ArgumentError, DataError

SAMPLE = Path(__file__).parent / "samples" / "version-1.table"


@pytest.fixture
def path(table, tmp_path):
    table.save(tmp_path / "table")
    return tmp_path / "table"


def test_the_version_1_sample_opens_with_its_fingerprint(plain):
    table = Table.open(SAMPLE, verify=True)
    assert plain(table) == {
        "x": [[0, 1], [2, 3], [4, 5]],
        "flag": [True, False, True],
        "id": ["a", "", "çé🙂"],
        "tokens": [[1], [], [2, 3, 4]],
    }
    assert table.fingerprint == Table(table[:]).fingerprint == "772bb9113f8181cf3d3faa871239e877"


def test_the_sample_of_a_sparse_column_opens():
    table = Table.open(SAMPLE.with_name("version-4-sparse.table"), verify=True)
    assert repr(table) == "Table(3 rows; x: sparse float32[2, 2])"
    assert table["x"].tolist() == [[[0, 7], [2, 3]], [[0, 1], [2, 3]], [[9, 1], [2, 8]]]


@pytest.mark.parametrize("rows", [slice(None), slice(3, 8), [9, 2, 2, 5], []])
def test_equal_content_has_one_fingerprint(table, path, plain, tmp_path, monkeypatch, rows):
    chosen = table.select(rows)
    expected = chosen.fingerprint
    monkeypatch.setattr(content, "CHUNK_BYTES", 30)
    chosen.save(tmp_path / "new" / "saved")
    same = [Table.open(tmp_path / "new" / "saved", verify=True), Table.open(path).select(rows)]
    if len(chosen):
        same.append(Table(dict(reversed(chosen[:].items()))))
        with TableWriter(tmp_path / "streamed") as writer:
            for part in (slice(0, 2), slice(2, 2), slice(2, 3), slice(3, None)):
                writer.append(chosen[part])
            same.append(writer.finish())
        assert (tmp_path / "streamed").read_bytes() == (tmp_path / "new" / "saved").read_bytes()
    for other in same:
        assert (plain(other), other.fingerprint) == (plain(chosen), expected)


def test_other_content_has_another_fingerprint():
    zeros = np.zeros((2, 2), np.int32)
    columns = [
        *({"a": values} for values in (zeros, zeros.view(np.float32), zeros[:, None], zeros + 1)),
        *(
            {"a": values}
            for values in (["ab", "c"], ["a", "bc"], ["c", "ab"], [[1], []], [[], [1]])
        ),
        {"a": [np.uint8([97, 98]), np.uint8([99])]},
        {"a": np.zeros((2, 0))},
        {"a": np.zeros((3, 0))},
        {"b": zeros},
    ]
    assert len({Table(each).fingerprint for each in columns}) == len(columns)


def test_an_opened_table_pickles_as_a_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Table({"y": np.arange(100_000)}).save("table")
    opened = Table.open("table")
    monkeypatch.chdir("/")
    for table in (opened, opened.select(np.arange(5, 90_000)), opened.select([7, 3]).select([1])):
        assert len(pickled := pickle.dumps(table)) < 600
        assert np.array_equal(pickle.loads(pickled)["y"], table["y"])


def test_a_reference_notices_a_replaced_table_and_an_open_one_keeps_its_rows(table, path, plain):
    opened = Table.open(path)
    pickled = pickle.dumps(opened.select([1, 0]))
    opened.save(path)
    assert len(pickle.loads(pickled)) == 2
    opened.select(slice(None, None, -1)).save(path)
    with pytest.raises(DataError, match="has been replaced"):
        pickle.loads(pickled)
    assert plain(opened) == plain(table)


def test_a_file_cut_at_any_byte_is_refused(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(DataError, match="is damaged"):
            Table.open(path)


def test_no_changed_byte_gets_past_verify(tmp_path, plain):
    saved, path, expected = SAMPLE.read_bytes(), tmp_path / "table", plain(Table.open(SAMPLE))
    for place in range(len(saved)):
        path.write_bytes(saved[:place] + bytes([saved[place] ^ 0x81]) + saved[place + 1 :])
        try:
            opened = Table.open(path, verify=True)
        except DataError:
            continue
        assert (saved[place], plain(opened)) == (0, expected), "only padding may go unnoticed"


def test_a_missing_foreign_or_newer_file_is_refused(path, tmp_path):
    with pytest.raises(DataError, match="No such file"):
        Table.open(tmp_path / "missing")
    with pytest.raises(DataError, match="Is a directory"):
        Table.open(tmp_path)
    with pytest.raises(DataError, match="not a saved table"):
        Table.open(__file__)
    saved = path.read_bytes()
    path.write_bytes(saved[:8] + struct.pack("<Q", 5) + saved[16:])
    with pytest.raises(DataError, match=r"version 5.*Upgrade"):
        Table.open(path)


def test_saving_replaces_nothing_but_a_table(table, tmp_path):
    (tmp_path / "data.csv").write_text("a,b\n")
    os.mkfifo(tmp_path / "pipe")
    for save in (table.save, TableWriter):
        with pytest.raises(ArgumentError, match="is a pipe"):
            save(tmp_path / "pipe")
        with pytest.raises(ArgumentError, match="not a saved table"):
            save(tmp_path / "data.csv")
        with pytest.raises(ArgumentError, match="is a folder"):
            save(tmp_path)
    assert (tmp_path / "data.csv").read_text() == "a,b\n"


def test_saving_writes_through_a_link_and_keeps_the_permissions(tmp_path):
    link, target = tmp_path / "link", tmp_path / "elsewhere" / "table"
    link.symlink_to(target)
    Table({"x": [1]}).save(link)
    target.chmod(0o600)
    Table({"x": [2]}).save(link)
    assert Table.open(target)["x"].tolist() == [2]
    with TableWriter(link) as writer:
        writer.append({"x": [3]})
        writer.finish()
    assert Table.open(target)["x"].tolist() == [3]
    assert (link.readlink(), target.stat().st_mode & 0o777) == (target, 0o600)


def test_a_save_that_fails_leaves_the_old_table(table, path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            Table({"x": np.zeros(1 << 20)}).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert Table.open(path, verify=True).fingerprint == table.fingerprint


def test_an_unfinished_writer_leaves_the_old_table(table, path):
    with TableWriter(path) as writer:
        writer.append({"other": [1]})
    assert list(path.parent.iterdir()) == [path]
    assert Table.open(path).fingerprint == table.fingerprint
    with pytest.raises(ArgumentError, match="finished or discarded"):
        writer.finish()


def test_a_refused_chunk_adds_nothing(tmp_path, plain):
    with TableWriter(tmp_path / "table") as writer:
        with pytest.raises(DataError, match="Nothing was appended"):
            writer.finish()
        writer.append({"a": [1], "b": Ragged(np.int8([1, 2]), np.array([0, 2]))})
        with pytest.raises(DataError, match=r"lacks the columns \['b'\] and adds \['c'\]"):
            writer.append({"a": [2], "c": [2]})
        with pytest.raises(DataError, match=r"int8\[\*\] in the first chunk, but str .* row 1"):
            writer.append({"a": [2], "b": ["x"]})
        writer.append({"b": [[]], "a": [3]})
        assert plain(writer.finish()) == {"a": [1, 3], "b": [[1, 2], []]}


def test_a_writer_makes_a_table_without_rows(tmp_path):
    with TableWriter(tmp_path / "table") as writer:
        writer.append({"x": np.empty((0, 3), np.float32), "id": [], "name": np.empty(0, str)})
        assert repr(writer.finish()) == "Table(0 rows; x: float32[3], id: str, name: str)"


def test_a_writer_keeps_no_chunk(tmp_path):
    with TableWriter(tmp_path / "table") as writer:
        chunk = np.arange(3)
        writer.append({"x": chunk})
        chunk[:] = -1
        watched = weakref.ref(chunk)
        del chunk
        assert watched() is None
        assert writer.finish()["x"].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_20000_columns_need_one_descriptor(tmp_path):
    chunk = {f"gene{number}": np.full(2, number) for number in range(20_000)}
    before = len(list(Path("/dev/fd").iterdir()))
    with TableWriter(tmp_path / "table") as writer:
        writer.append(chunk)
        writer.append(chunk)
        assert len(list(Path("/dev/fd").iterdir())) <= before + 1
        table = writer.finish()
    assert len(list(Path("/dev/fd").iterdir())) <= before + 1
    assert table.columns == tuple(chunk)
    assert table["gene19999"].tolist() == [19_999] * 4
