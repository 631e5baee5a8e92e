import copy
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from feedline import Table
from feedline.data.table.columns import Ragged, Text
from feedline.data.table.table import storage
from feedline.errors import ArgumentError, DataError


def test_an_integer_is_one_row(table, plain):
    assert plain(table[3]) == {"x": [9, 10, 11], "y": 3, "id": "ééé", "tokens": [0, 1, 2]}
    assert isinstance(table[3]["y"], np.int64)
    for same in (-7, np.int32(3), torch.tensor(3), np.array(3)):
        assert plain(table[same]) == plain(table[3])


@pytest.mark.parametrize(
    ("key", "rows"),
    [
        (slice(2, 5), [2, 3, 4]),
        (slice(None, None, -4), [9, 5, 1]),
        (slice(7, 2), []),
        ([4, 1, 4, -1], [4, 1, 4, 9]),
        ([], []),
        (range(1, 8, 3), [1, 4, 7]),
        (np.array([2], np.uint8), [2]),
        (torch.tensor([5]), [5]),
        (np.arange(10) > 7, [8, 9]),
    ],
)
def test_several_rows_come_as_columns(table, plain, key, rows):
    expected = {name: [plain(table[row][name]) for row in rows] for name in table.columns}
    assert plain(table[key]) == plain(table.select(key)) == expected
    assert table[key]["x"].shape == (len(rows), 3)


@pytest.mark.parametrize("key", [10, -11, [0, 10], [-11], range(5, 11), np.ones(3, bool)])
def test_a_row_out_of_range_is_an_index_error(table, key):
    with pytest.raises(IndexError, match="10 rows"):
        table[key]


@pytest.mark.parametrize(
    "key",
    [
        *(1.5, np.array(1.5), None, True, (1, 2)),
        *([0.5], [[0, 1]], ["x", "y"], [[0], 1]),
        *(slice(0.5), slice(0, 5, 0)),
    ],
)
def test_other_keys_are_refused(table, key):
    with pytest.raises(ArgumentError):
        table[key]


def test_an_unknown_column_gets_the_nearest_name(table):
    assert "tokens" in table
    assert "token" not in table
    with pytest.raises(KeyError, match="Did you mean 'tokens'"):
        table["token"]


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.data())
def test_selections_compose(plain, data):
    rows = list(range(12))
    table = Table({"y": rows, "id": list(map(str, rows)), "run": [[y] * y for y in rows]})
    for _ in range(3):
        indices = st.lists(st.integers(-len(rows), len(rows) - 1)) if rows else st.just([])
        key = data.draw(st.slices(len(rows)) | indices)
        table = table.select(key)
        rows = rows[key] if isinstance(key, slice) else [rows[index] for index in key]
        assert plain(table) == {"y": rows, "id": [*map(str, rows)], "run": [[y] * y for y in rows]}
        assert table["y"].tolist() == [row["y"] for row in table] == rows


def test_select_copies_no_column(table):
    for rows, contiguous in [([7, 1], False), (slice(2, 6), True), (np.arange(2, 6), True)]:
        stored = storage(table.select(rows))
        assert np.shares_memory(stored.columns["x"].values, table["x"])
        assert (stored.rows is None) == contiguous


def test_nbytes_counts_the_selected_rows(table):
    assert table.nbytes == 120 + 80 + (90 + 88) + (104 + 88)
    for rows in ([7, 1, 1], slice(2, 5)):
        assert table.select(rows).nbytes == Table(table[rows]).nbytes
    assert table.select([]).nbytes == 16


def test_writing_into_what_was_passed_in_changes_nothing(plain):
    array, tensor, rows = np.zeros(3), torch.zeros(3), np.array([2, 0])
    values, offsets, guarded = np.zeros(3), np.arange(4), np.zeros(3)
    view = guarded.view()
    view.flags.writeable = False
    table = Table({"a": array, "t": tensor, "r": Ragged(values, offsets), "v": view}).select(rows)
    before = plain(table)
    for passed in (array, tensor, rows, values, offsets, guarded):
        passed[:] = 1
    assert plain(table) == before


def test_writing_into_what_came_out_changes_nothing(table, plain):
    before = plain(table)
    for row in (table[1], table.__getitems__([1])[0]):
        row["x"][:] = row["tokens"][:] = -1
    for batch in (table[1:4], table[[3, 1]]):
        batch["x"][:] = batch["tokens"][0][:] = -1
    table["tokens"][1][0] = -1
    for whole in (
        table,
        table.select([2, 1]),
        pickle.loads(pickle.dumps(table)),
        copy.deepcopy(table),
    ):
        with pytest.raises(ValueError, match="read-only"):
            whole["x"][0] = -1
    assert plain(table) == before


def test_a_read_only_mapping_and_copy_false_are_used_in_place(tmp_path):
    np.save(tmp_path / "x.npy", array := np.arange(5))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert np.shares_memory(Table({"x": mapped})["x"], mapped)
    assert np.shares_memory(Table({"x": array}, copy=False)["x"], array)
    assert array.flags.writeable


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 2], "int64"),
        ([1, 2.5], "float64"),
        ([True, False], "bool"),
        (range(2), "int64"),
        ([np.uint64(2**62 + 1), np.int64(-1)], "int64"),
        ([[1, 2], [3, 4]], "int64[2]"),
        ([[], [1]], "int64[*]"),
        ([np.ones((1, 4), np.float32), []], "float32[*, 4]"),
        ([torch.ones(1), torch.ones(2)], "float32[*]"),
        ([torch.tensor(1), torch.tensor(2)], "int64"),
        (torch.ones(2, 3, requires_grad=True).T, "float32[2]"),
        (np.array([1, 2], ">i2"), "int16"),
        (np.array(["a", "bc"]), "str"),
        (np.array(["a", "bc"], object), "str"),
        (np.array(["a", "bc"], np.dtypes.StringDType()), "str"),
    ],
)
def test_a_column_keeps_its_values_and_gets_the_expected_type(plain, values, kind):
    table = Table({"c": values})
    assert repr(table).endswith(f"c: {kind})")
    assert plain(table)["c"] == plain(list(values))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "at least one column"),
        ({"a": [1, 2], "b": [1]}, "'a' has 2 rows, but 'b' has 1"),
        ({0: [1]}, "0 is not a str"),
        ({"a": 5}, "single int"),
        ({"a": "text"}, "single str"),
        ({"a": ["x", None]}, "row 1 is None"),
        ({"a": [1, None]}, "None in row 1"),
        ({"a": [1, "2"]}, "'2' in row 1"),
        ({"a": [1, [2]]}, "(1,) in row 1"),
        ({"a": [[2], 1]}, "() in row 1"),
        ({"a": [np.ones((2, 3)), np.ones((2, 4))]}, "(2, 3) in row 0, but (2, 4) in row 1"),
        ({"a": [[[1], [2, 3]]]}, "row 0"),
        ({"a": [-1, 2**63]}, "do not fit"),
        ({"a": [np.uint64(2**63 + 1), np.int64(-1)]}, "do not fit"),
        ({"a": [b"x", "y"]}, "holds bytes, but row 1 is 'y'"),
        ({"a": [1, b"x"]}, "b'x' in row 1"),
        ({"a": np.zeros(2, "M8[D]")}, "datetime64[D]"),
        ({"a": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
        ({"a": torch.ones(2, dtype=torch.bfloat16)}, "torch.bfloat16"),
        ({"a": Ragged(np.ones(2), np.array([0, 3]))}, "offsets [0 3]"),
        ({"a": Ragged(np.ones(2), np.array([0, 2, 1]))}, "offsets [0 2 1]"),
    ],
)
def test_a_column_that_cannot_be_held_is_named(columns, message):
    with pytest.raises(DataError, match=re.escape(message)):
        Table(columns)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.text(st.characters(exclude_categories=())), min_size=1))
def test_any_string_comes_back_unchanged(strings):
    column = Text.from_strings(strings)
    assert column.gather(np.arange(len(strings))[::-1]) == strings[::-1]
    assert column.row(0) == strings[0]


def test_a_ragged_batch_is_padded_to_its_own_longest_row():
    column = Ragged(np.arange(12).reshape(6, 2), np.array([0, 3, 4, 4, 6])).slice(1, 4)
    padded, lengths = column.padded(np.array([1, 2, 0]), -1)
    assert padded.tolist() == [[[-1, -1], [-1, -1]], [[8, 9], [10, 11]], [[6, 7], [-1, -1]]]
    assert lengths.tolist() == [0, 2, 1]
    assert column.padded(np.empty(0, np.int64))[0].shape == (0, 0, 2)


@pytest.mark.filterwarnings("error")
def test_torchs_dataloader_takes_a_table():
    table = Table({"x": np.arange(10.0).reshape(5, 2), "y": range(5), "id": list("abcde")})
    first, last = DataLoader(table, batch_size=3)
    assert first["y"].tolist() == [0, 1, 2]
    assert (last["x"].tolist(), last["id"]) == ([[6, 7], [8, 9]], ["d", "e"])


def test_the_table_layer_imports_no_heavy_library():
    code = "import sys, feedline.data.table, feedline.data.sharing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "polars", "pandas", "pyarrow", "ray"} & set(modules)
