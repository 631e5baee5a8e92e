import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_fixtures import as_table, global_batches, plain
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import feedline as fl


def by_hand(documents, length, separator):
    ending = [] if separator is None else [separator]
    pairs = [pair for tokens in documents for pair in enumerate(tokens + ending)]
    rows = [pairs[start : start + length] for start in range(0, len(pairs) - length + 1, length)]
    return {
        "tokens": [[token for _, token in row] for row in rows],
        "tokens_positions": [[min(n, at) for n, (at, _) in enumerate(row)] for row in rows],
    }


def test_empty_documents_that_an_earlier_polars_left_out_of_its_statistics():
    shards = fl.Shards(Path(__file__).with_name("samples") / "polars-2.0.parquet")
    packed = fl.Pack(shards, "tokens", 3, separator=0)
    assert plain(packed[:]) == by_hand([[1], [], [2, 3], [], [4]], 3, 0)


@pytest.mark.slow
@settings(deadline=None, max_examples=60, derandomize=True)
@given(
    lengths=st.lists(st.sampled_from([0, 0, 1, 2, 3, 7, 130]), min_size=1, max_size=25),
    length=st.sampled_from([1, 2, 5, 16, 100]),
    separator=st.sampled_from([None, 0]),
    group=st.integers(1, 6),
    statistics=st.booleans(),
)
def test_rows_are_the_documents_joined_and_cut(lengths, length, separator, group, statistics):
    tokens = np.split(np.arange(sum(lengths)) + 1, np.cumsum(lengths)[:-1])
    expected = by_hand([each.tolist() for each in tokens], length, separator)
    assume(expected["tokens"])
    column = pa.table({"tokens": pa.array(tokens, pa.list_(pa.int64()))})
    backwards = fl.Table({"tokens": tokens[::-1]}).select(np.arange(len(tokens))[::-1])
    with tempfile.NamedTemporaryFile() as file:
        pq.write_table(column, file.name, row_group_size=group, write_statistics=statistics)
        for data in (fl.Table({"tokens": tokens}), backwards, fl.Shards(file.name, window=2)):
            pack = fl.Pack(data, "tokens", length, separator=separator)
            assert plain(pack[:]) == expected
            rows = []
            for batch in (loader := fl.Loader(pack, 7, shuffle=True, seed=0)):
                rows += (own := loader.current.rows.tolist())
                assert plain(batch) == {k: [v[row] for row in own] for k, v in expected.items()}
            assert sorted(rows) == list(range(len(pack)))


def test_a_column_of_one_length_and_a_slice_of_a_table():
    table = fl.Table({"tokens": np.arange(12).reshape(4, 3)})
    assert plain(fl.Pack(table, "tokens", 5)[:]) == by_hand(table["tokens"].tolist(), 5, None)
    documents = [tokens.tolist() for tokens in as_table(20)["tokens"][5:]]
    pack = fl.Pack(as_table(20).select(range(5, 20)), "tokens", 4)
    assert plain(pack[:]) == by_hand(documents, 4, None)


def test_a_state_of_another_packing_is_refused():
    _, state = global_batches(
        fl.Pack(as_table(50), "tokens", 8, separator=0), 1, 1, column="tokens"
    )
    with pytest.raises(fl.StateMismatch, match=r"separator=0.*separator=1"):
        global_batches(fl.Pack(as_table(50), "tokens", 8, separator=1), 1, 1, state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [[1, 2]]}, "takes a Table or Shards, not a list"),
        ({"column": "token"}, "no column 'token'. Did you mean 'tokens'"),
        ({"column": "id"}, "'id' holds int64, and fl.Pack needs a list of numbers"),
        ({"column": []}, "column must be a name or a list of names"),
        ({"column": ["tokens", "tokens"]}, "two of one name"),
        ({"truncate": True}, "truncate=True needs whole=True"),
        ({"length": 0}, "length must be"),
        ({"length": 1000}, "45 tokens in all, too few for one row of 1,000"),
        ({"separator": 2**31}, "holds int32, which cannot hold separator=2147483648"),
        ({"separator": "</s>"}, "separator must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Pack(**{"data": as_table(10), "column": "tokens", "length": 4} | arguments)


def labelled(documents, dtype=np.uint16):
    tokens = [np.array(each, dtype) for each in documents]
    return {"ids": tokens, "labels": [each + 10 for each in tokens], "weights": tokens}


def test_several_columns_are_cut_at_the_same_places(tmp_path):
    columns = labelled([[1, 2, 3], [4, 5, 6, 7], [8, 9]])
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    for data in (fl.Table(columns), fl.Shards(tmp_path / "a.parquet")):
        batch = fl.Pack(data, list(columns), 6, separator=99)[:]
        assert plain(batch) == {
            "ids": [[1, 2, 3, 99, 4, 5], [6, 7, 99, 8, 9, 99]],
            "labels": [[-100, 12, 13, -100, -100, 15], [-100, 17, -100, -100, 19, -100]],
            "weights": [[1, 2, 3, 0, 4, 5], [6, 7, 0, 8, 9, 0]],
            "ids_positions": [[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 1, 2]],
        }
        assert (batch["ids"].dtype, batch["labels"].dtype) == (np.uint16, np.int32)


def test_labels_that_are_packed_alone_are_tokens():
    pack = fl.Pack(fl.Table(labelled([[1, 2], [3]])), "labels", 5, separator=0)
    assert pack[0]["labels"].tolist() == [11, 12, 0, 13, 0]


def test_columns_of_unequal_lengths_are_refused_with_the_row(tmp_path):
    columns = {"ids": [[1], [2], [3], [4, 5]], "labels": [[1], [2], [3], [4]]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    with pytest.raises(fl.DataError, match=r"row 3 of the table, .*'ids' has 2 .*'labels' has 1"):
        fl.Pack(fl.Table(columns), list(columns), 2)
    with pytest.raises(fl.DataError, match=r"row 3 of .*a\.parquet"):
        fl.Pack(fl.Shards(tmp_path / "a.parquet"), list(columns), 2)[:]


@settings(deadline=None, max_examples=60, derandomize=True)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 3, 7, 60, 130]), min_size=1, max_size=25),
    length=st.sampled_from([1, 2, 8, 100]),
    separator=st.sampled_from([None, 9999]),
)
def test_whole_examples_each_come_once(lengths, length, separator):
    assume(sum(lengths))
    tokens = np.split(np.arange(sum(lengths)) + 1, np.cumsum(lengths)[:-1])
    options = {"separator": separator, "whole": True, "truncate": True}
    pack = fl.Pack(fl.Table(labelled(tokens)), ["ids", "labels"], length, **options)
    found = []
    for row in fl.Table(pack[::-1]):
        ids, labels, positions = row["ids"].astype(int), row["labels"], row["ids_positions"]
        ignored = (positions == 0) | (ids == separator)
        assert (labels == np.where(ignored, -100, ids + 10)).all()
        assert not positions[ids == 0].any()
        found += [part.tolist() for part in np.split(ids, np.flatnonzero(positions == 0))]
    ending = [separator] if separator else []
    expected = [(each.tolist() + ending)[:length] for each in tokens]
    assert sorted(filter(any, found)) == sorted(filter(any, expected))


def test_whole_examples_fill_rows_by_best_fit():
    table = fl.Table({"ids": [[1], [2] * 3, [3] * 2, [4] * 4, [5] * 3]})
    pack = fl.Pack(table, "ids", 5, whole=True)
    assert pack[:]["ids"].tolist() == [[1, 4, 4, 4, 4], [2, 2, 2, 0, 0], [3, 3, 5, 5, 5]]
    with pytest.raises(fl.DataError, match=r"row 3 of the table has 4 tokens.*truncate=True"):
        fl.Pack(table, "ids", 3, whole=True)
