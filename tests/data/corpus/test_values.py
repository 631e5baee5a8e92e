"""Every Arrow type arrives: numbers as tensors, and all else as pyarrow's Python values."""

import subprocess
import sys
import tarfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_fixtures import plain
from places import TESTS

import feedline as fl
from feedline.data.corpus.base import types_of
from feedline.data.corpus.values import to_columns
from feedline.table import Ragged

pytestmark = pytest.mark.usefixtures("new_machine")

SECOND_HALF_PAST_TWO = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
COLUMNS = {
    "text": pa.array(["a", None, ""]),
    "kind": pa.array(["a", None, "a"]).dictionary_encode(),
    "blob": pa.array([b"\xff", None, b""]),
    "count": pa.array([2**62 + 1, None, 0]),
    "flag": pa.array([True, None, False]),
    "holes": pa.array([[1, None], None, []]),
    "tags": pa.array([["a", None], None, []]),
    "windows": pa.array([[[0.5, 1], []], None, [[float("inf")]]]),
    "messages": pa.array([[{"role": "user", "image": b"\0"}], None, [None]]),
    "pairs": pa.array([[(1, ["a"])], None, []], pa.map_(pa.int8(), pa.list_(pa.string()))),
    "day": pa.array([date(2024, 2, 29), None, date.min]),
    "moment": pa.array([SECOND_HALF_PAST_TWO, None, None]),
    "naive": pa.array([datetime(2024, 1, 1, 0, 0, 0, 7), None, datetime.max]),
    "clock": pa.array([time(1, 2, 3, 4), None, time()]),
    "span": pa.array([timedelta(-1, 2, 3), None, timedelta()]),
    "price": pa.array([Decimal("1.10"), None, Decimal("-1234567890123456789012.00")]),
    "uuid": pa.array([UUID(int=7).bytes, None, bytes(16)], pa.binary(16)).cast(pa.uuid()),
    "nothing": pa.nulls(3),
}


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return path


def rows(data):
    return plain(fl.Loader(data, 100).peek())


def converted(*arrays):
    """Convert the last array to the type of the first."""
    first, last = (pa.table({"x": array}) for array in (arrays[0], arrays[-1]))
    types = types_of(to_columns(first, None, str))
    return fl.Table(to_columns(last, types, "row {}".format))["x"]


def test_each_type_gives_pyarrows_values(tmp_path):
    path = write(tmp_path / "a.parquet", **COLUMNS)
    found, expected = rows(fl.Shards(path)), pq.read_table(path).to_pydict()
    assert found == expected
    assert found["moment"][0].isoformat() == "2024-10-27T02:30:00+01:00"
    assert repr(found["price"]) == repr(expected["price"])


def test_the_version_4_sample_holds_each_kind_of_value():
    table = fl.Table.open(TESTS / "data/table/samples/version-4.table", verify=True)
    assert table[:] == pa.table(COLUMNS).to_pydict()


@pytest.mark.parametrize(
    "array",
    [
        pa.array(["a", None], pa.string_view()),
        pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
        pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
        pa.UnionArray.from_sparse(
            pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]
        ),
        pa.array([[["a"]], None], pa.list_view(pa.list_(pa.string(), 1))),
        pa.chunked_array([["a", None], [], ["b"]])[1:],
        pa.array([1, None], pa.timestamp("ns")),
        pa.array([1, None], pa.duration("ns")),
    ],
    ids=lambda array: str(array.type),
)
def test_the_rarer_types_too(array):
    assert converted(array) == array.to_pylist()


def test_a_tensor_has_its_permutation(tmp_path):
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    stored = np.arange(48).reshape(2, 24)
    path = write(
        tmp_path / "a.parquet", x=kind.wrap_array(pa.array(stored.tolist(), kind.storage_type))
    )
    assert rows(fl.Shards(path)) == {"x": stored.reshape(2, 2, 3, 4).transpose(0, 3, 1, 2).tolist()}


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ([0.5], [1, None], "[ 1. nan]"),
        ([1], [2.0], "[2]"),
        (
            pa.array([[1]], pa.list_(pa.int8())),
            [[], None],
            "[array([], dtype=int8), array([], dtype=int8)]",
        ),
        (
            pa.array([[0.5, 1]], pa.list_(pa.float32(), 2)),
            [None, [2, 3]],
            "[[nan nan]\n [ 2.  3.]]",
        ),
        ([b"a"], ["é", None], r"[b'\xc3\xa9', None]"),
        ([None], [{"a": 1}], "[{'a': 1}]"),
    ],
)
def test_a_later_block_is_cast_without_loss(first, later, expected):
    assert str(converted(first, later)) == expected


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (pa.array([1], pa.uint8()), [1, 256]),
        (pa.array([1], pa.uint64()), [1, -1]),
        (pa.array([1], pa.float32()), [0.5, 0.1]),
        ([0.5], [1, 2**53 + 1]),
        ([0.5], [None, True]),
        ([[1]], [[], [None]]),
        (["a"], [None, b"\xff"]),
        (pa.array([[1]], pa.list_(pa.int8(), 1)), [[1], [1, 2]]),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_row(first, later):
    with pytest.raises(fl.DataError, match=r"The column 'x' holds .* in row 1\. Give it one type"):
        converted(first, later)


def test_types_that_differ_between_shards_are_unified(tmp_path):
    small = pa.array([[1]], pa.list_(pa.uint8()))
    write(tmp_path / "0.parquet", x=[1], ids=small, note=[None], meta=[None], turns=[[{"a": 1}]])
    others = {"note": ["n"], "meta": [{"url": "u"}], "turns": [[{"b": 2}]], "label": [7]}
    write(tmp_path / "1.parquet", x=[0.5], ids=[[300]], **others)
    fl.Table({"x": np.array([2], np.int8), "ids": Ragged(np.array([4]), np.array([0, 1]))}).save(
        tmp_path / "2.table"
    )
    assert rows(fl.Shards(tmp_path)) == {
        "x": [1, 0.5, 2],
        "ids": [[1], [300], [4]],
        "ids_lengths": [1, 1, 1],
        "note": [None, "n", None],
        "meta.url": [None, "u", None],
        "turns": [[{"a": 1, "b": None}], [{"a": None, "b": 2}], None],
        "label": [None, 7, None],
    }
    assert rows(fl.Shards(tmp_path, columns=["label"])) == {"label": [None, 7, None]}


def test_a_column_that_nothing_uses_need_not_be_readable(tmp_path):
    write(tmp_path / "0.parquet", ids=[[1, 2]], key=[1], day=pa.array([10**8], pa.date32()))
    write(tmp_path / "1.parquet", ids=[[3, 4]], key=["a"], day=[date.min])
    assert rows(fl.Pack(fl.Shards(tmp_path), "ids", 4))["ids"] == [[1, 2, 3, 4]]
    with pytest.raises(fl.DataError, match=r"'key' as int64, but .*1\.parquet has .* as string"):
        rows(fl.Shards(tmp_path))
    with pytest.raises(fl.DataError, match=r"'day' has a date32.* in row 0 of .*0\.parquet"):
        rows(fl.Shards(tmp_path, columns=["day"]))


def test_a_name_with_a_dot_is_a_column_of_its_own(tmp_path):
    path = write(tmp_path / "a.parquet", price=[1], other=["a" * 1000], **{"price.1": [2]})
    assert rows(fl.Shards(path, columns=["price"])) == {"price": [1]}


def test_a_footers_total_of_rows_is_not_trusted(tmp_path):
    pq.write_table(pa.table({"x": range(50)}), path := tmp_path / "a.parquet")
    # In Thrift's compact form, the total of 50 comes just before the list of row groups.
    path.write_bytes(path.read_bytes().replace(b"\x16\x64\x19\x1c", b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert rows(fl.Shards(path)) == {"x": list(range(50))}


def test_the_keys_of_a_path_are_columns_that_no_state_depends_on(tmp_path):
    top = tmp_path / "seed=1"
    folders = ["lang=a%2Fb/year=2024", "lang=__HIVE_DEFAULT_PARTITION__/year=2025/x=9"]
    for number, folder in enumerate(folders[::-1]):
        write(top / folder / "0.parquet", x=[number])
        write(tmp_path / "flat" / f"{number}.parquet", x=[number])
    expected = {"x": [0, 1], "lang": [None, "a/b"], "year": [2025, 2024]}
    assert rows(fl.Shards(top)) == rows(fl.Shards(top / "lang=*/**/*.parquet")) == expected
    assert rows(fl.Shards(top, columns=["year", "seed"])) == {"year": [2025, 2024], "seed": [1, 1]}
    assert fl.Shards(top / "lang=a%2Fb").columns == ("x", "year")
    state = fl.Loader(fl.Shards(tmp_path / "flat"), 1).state_dict()
    fl.Loader(fl.Shards(top), 1).load_state_dict(state)


@pytest.mark.slow
def test_no_format_imports_anything_in_a_thread(tmp_path):
    """A worker that is forked during an import in a thread could wait for that for ever."""
    tensors = {"x": [0.5, None], "ids": [[1], None], "text": ["a", None], "flag": [True, False]}
    paths = [write(tmp_path / "0.parquet", **tensors), tmp_path / "a.table", tmp_path / "a.npy"]
    fl.Table({"flag": [True], "ids": [[1, 2]]}).save(paths[1])
    np.save(paths[2], np.arange(3))
    paths.append(write(tmp_path / "1.parquet", **COLUMNS))
    (text := tmp_path / "a.jsonl").write_text('\ufeff{"a": 1, "b": "2020-01-01"}\n{"a": "b"}\n')
    (array := tmp_path / "a.json").write_text('[{"a": [1.5]}]')
    (lines := tmp_path / "b.jsonl").write_text('{"a": 0.5, "b": "2020-01-01"}')
    with tarfile.open(tar := tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(text, "a.txt")
    with pa.ipc.new_file(arrow := tmp_path / "a.arrow", pa.table(tensors).schema) as writer:
        writer.write(pa.table(tensors))
    script = """if True:
        import sys, threading, feedline as fl
        from feedline.data.corpus.values import to_columns
        def note(event, arguments):
            if event == "import" and threading.current_thread().name == "reader":
                print(path, arguments[0])
        sys.addaudithook(note)
        for path in sys.argv[1:]:
            listed = fl.Shards(path)._source.files.catalog
            def read():
                to_columns(listed.arrow(0, 0, True), listed.types, str)
            (thread := threading.Thread(target=read, name="reader")).start()
            thread.join()
    """
    command = [sys.executable, "-c", script, *paths, text, array, lines, tar, arrow]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
