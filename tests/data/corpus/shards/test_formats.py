"""A new shard format needs its three functions and an entry in `FORMATS`, and nothing else."""

from itertools import chain

import numpy as np
import pytest
from corpus_fixtures import global_batches, write_shards

import feedline as fl
from feedline.data.corpus.shards.formats import FORMATS
from feedline.data.corpus.shards.formats.base import Block, Listing, ShardFormat
from feedline.data.corpus.shards.schemas import choose
from feedline.data.table.columns import Dense
from feedline.data.table.content import StoredType

pytestmark = pytest.mark.usefixtures("new_machine")

BLOCK = 4


def list_blocks(file, wanted):
    """The toy format is a bare array of int64, in blocks of four."""
    counts = np.diff([*range(0, file.shard.size // 8, BLOCK), file.shard.size // 8]).tolist()
    types = dict.fromkeys(choose(["id"], wanted), StoredType("dense", "int64", ()))
    return Listing(
        file.tail, types, [Block(n, rows, 8 * rows, {}) for n, rows in enumerate(counts)]
    )


def read_block(file, footer, number, wanted):
    start = 8 * BLOCK * number
    [content] = file.read([(start, min(start + 8 * BLOCK, file.shard.size))])
    return {"id": Dense(np.frombuffer(content, "<i8"))}


@pytest.fixture(autouse=True)
def toy_format():
    def accepts(file):
        return file.shard.path.endswith(".ids")

    FORMATS.append(ShardFormat("file of ids", (".ids",), accepts, list_blocks, read_block))
    yield
    FORMATS.pop()


def test_a_new_format_is_found_shuffled_and_resumed_beside_the_others(tmp_path):
    write_shards(tmp_path, [20])
    np.arange(20, 49, dtype="<i8").tofile(tmp_path / "1.ids")
    np.arange(49, 50, dtype="<i8").tofile(tmp_path / "2.ids")
    data = fl.Shards(tmp_path / "*", columns=["id"], window=2)
    assert data[:]["id"].tolist() == list(range(50))
    expected, _ = global_batches(data, 1)
    assert sorted(chain(*expected)) == list(range(50)) != list(chain(*expected))
    first, state = global_batches(data, 2, 1)
    assert first + global_batches(data, 3, state=state)[0] == expected


def test_a_file_of_no_format_is_told_which_there_are(tmp_path):
    (tmp_path / "notes").write_text("hello")
    with pytest.raises(fl.FeedlineError, match=r"none of the formats .* file of ids \(\.ids\)"):
        fl.Shards(tmp_path / "notes")
