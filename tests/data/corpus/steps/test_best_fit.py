import numpy as np
import pyarrow as pa
import pytest
from corpus_fixtures import plain
from step_fixtures import origins, run, values

import feedline as fl
from feedline.data.corpus.steps.best_fit import BestFit


def test_examples_are_packed_whole_and_padded():
    ids = pa.array([[9], [1, 2], [3, 4, 5], [], [6, 7, 8, 9, 1, 2]], pa.list_(pa.uint8()))[1:]
    columns = {"ids": ids, "labels": ids, "source": list("abcd")}
    output = run(BestFit(["ids", "labels"], 6, truncate=False), columns)
    assert values(output) == {
        "ids": [[1, 2, 3, 4, 5, 0], [6, 7, 8, 9, 1, 2]],
        "labels": [[-100, 2, -100, 4, 5, -100], [-100, 7, 8, 9, 1, 2]],
        "ids_positions": [[0, 1, 0, 1, 2, 0], [0, 1, 2, 3, 4, 5]],
    }
    assert origins(output) == [100, 103]
    assert output.schema.types[:2] == [pa.list_(pa.uint8(), 6), pa.list_(pa.int16(), 6)]
    assert len(run(BestFit("ids", 4), {"ids": [[]]})) == 0


def test_a_block_is_packed_as_a_table_is_and_wastes_little():
    lengths = np.random.default_rng(0).lognormal(4, 1, 500).astype(int)
    columns = {"ids": [np.arange(1, size + 1) for size in lengths]}
    packed = values(run(BestFit("ids", 512, 7, True), columns))
    pack = fl.Pack(fl.Table(columns), "ids", 512, separator=7, whole=True, truncate=True)
    assert packed == plain(pack[:])
    assert (np.array(packed["ids"]) == 0).mean() < 0.02


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [[1], [1] * 5], "b": [[1], [1] * 5]}, r"row 101 of a\.jsonl has 5 tokens.*truncate"),
        ({"a": [[1], [1, 2]], "b": [[1], [1]]}, r"row 101 of a\.jsonl, the column 'a' has 2"),
        ({"a": [[1], [1]], "b": [[1], [None]]}, r"'b' holds .* \[None\] in row 101"),
        ({"a": ["text"], "b": [[1]]}, "'a' holds str"),
        ({"a": [[1]]}, "no column 'b'"),
    ],
)
def test_what_cannot_be_packed_is_named(columns, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(BestFit(["a", "b"], 4), columns)
