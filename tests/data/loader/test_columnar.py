import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import feedline as fl

TABLE = fl.Table(
    {
        "x": np.arange(24, dtype=np.float64).reshape(4, 6),
        "y": np.array([0, 1, 1, 0], np.int8),
        "id": ["a", "b", "ç", ""],
        "tokens": [np.array(row, np.uint8) for row in ([1], [2, 3, 4], [], [5, 6])],
    }
)


def test_a_table_gives_tensors_text_and_padded_rows():
    first, second = fl.Loader(TABLE, 2)
    assert list(first) == ["x", "y", "id", "tokens", "tokens_lengths"]
    assert (first["x"].dtype, first["y"].dtype) == (torch.float64, torch.int8)
    assert second["id"] == ["ç", ""]
    assert first["tokens"].tolist() == [[1, 0, 0], [2, 3, 4]]
    assert second["tokens"].tolist() == [[0, 0], [5, 6]]
    assert second["tokens_lengths"].tolist() == [0, 2]
    assert all(value.is_contiguous() for name, value in first.items() if name != "id")


def test_dtypes_cast_numeric_columns_but_never_lengths():
    batch = fl.Loader(TABLE, 2, dtypes=torch.bfloat16).peek()
    assert {batch[name].dtype for name in ("x", "y", "tokens")} == {torch.bfloat16}
    assert batch["tokens_lengths"].dtype == torch.int64
    batch = fl.Loader(TABLE, 2, dtypes={"x": "float32", "tokens": np.int32}).peek()
    assert [batch[n].dtype for n in ("x", "y", "tokens")] == [
        torch.float32,
        torch.int8,
        torch.int32,
    ]


def test_a_pad_value_must_fit_the_dtype_of_the_batch():
    options = {"pad_values": {"tokens": -100}, "lengths": False}
    batch = fl.Loader(TABLE, 2, dtypes={"tokens": torch.int64}, **options).peek()
    assert batch["tokens"].tolist() == [[1, -100, -100], [2, 3, 4]]
    assert "tokens_lengths" not in batch
    with pytest.raises(fl.FeedlineError, match=r"-100.*'tokens'.*uint8"):
        fl.Loader(TABLE, 2, **options)


def test_lengths_never_hide_a_column():
    with pytest.raises(fl.FeedlineError, match="'a_lengths'"):
        fl.Loader({"a": [[1], [1, 2]], "a_lengths": [7, 7]})


def test_a_collate_fn_gets_a_list_of_rows():
    rows = fl.Loader(TABLE, 2, collate_fn=lambda rows: rows).peek()
    assert [(row["id"], row["tokens"].tolist()) for row in rows] == [("a", [1]), ("b", [2, 3, 4])]


def test_a_batch_belongs_to_the_caller():
    data = {"narrow": np.arange(64), "wide": np.arange(64).repeat(9).reshape(64, 9)}
    loader, kept = fl.Loader(data, 4, shuffle=True), []
    for batch in loader:
        assert batch["narrow"].tolist() == batch["wide"][:, 0].tolist()
        assert batch["narrow"].tolist() == loader.current.rows.tolist()
        loader.current.rows[:] = 0
        kept.append({name: values.add_(100) for name, values in batch.items()})
    assert loader.gather(kept)["narrow"].tolist() == list(range(100, 164))
    assert data["narrow"].tolist() == data["wide"][:, 0].tolist() == list(range(64))


def test_writing_into_one_column_does_not_break_backward_for_another():
    first, second = fl.Loader({"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}, 2)
    loss = (first["a"] * (weight := torch.ones(1, requires_grad=True))).sum()
    first["b"].zero_(), second["a"].zero_()
    loss.backward()
    assert weight.grad.item() == 2


def test_many_narrow_columns_of_a_large_selection_keep_their_rows_together():
    rows = np.arange(600_000, dtype=np.int32)
    table = fl.Table({str(i): rows + i for i in range(8)}, copy=False).select(rows[::-2])
    loader = fl.Loader(table, 5000, shuffle=True)
    for batch in loader:
        expected = 599_999 - 2 * loader.current.rows
        assert all(np.array_equal(batch[str(i)], expected + i) for i in range(8))


def test_a_saved_table_gives_the_same_batches_and_state(tmp_path):
    TABLE.save(tmp_path / "table")
    one, other = (fl.Loader(t, 3, True, seed=0) for t in (TABLE, fl.Table.open(tmp_path / "table")))
    assert str(list(one)) == str(list(other))
    assert one.state_dict() == other.state_dict()


TENSORS = TensorDataset(
    torch.arange(30.0).reshape(3, 10).T, torch.arange(10), torch.arange(10).bfloat16()
)


@pytest.mark.parametrize(
    "dataset",
    [TENSORS, Subset(TENSORS, [7, 2, 5, -1, 2]), Subset(Subset(TENSORS, range(3, 9)), [4, 0])],
)
def test_tensor_datasets_are_gathered_whole_into_what_torch_gives(dataset, monkeypatch):
    expected = list(DataLoader(dataset, 4))
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("read a single row"))
    found = list(fl.Loader(dataset, 4))
    torch.testing.assert_close(found, expected)
    assert type(found[0]) is list


def test_a_subclass_keeps_its_own_getitem():
    class Doubled(TensorDataset):
        def __getitem__(self, row):
            return 2 * self.tensors[0][row]

    dataset = Doubled(torch.arange(3))
    assert fl.Loader(dataset, 3).peek().tolist() == [0, 2, 4]
    assert fl.Loader(Subset(dataset, [2, 1]), 3).peek().tolist() == [4, 2]
