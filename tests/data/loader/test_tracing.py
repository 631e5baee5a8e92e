"""`Loader.trace`, checked by reading the very rows that it names."""

import gzip
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
from corpus_fixtures import as_table, document, write_shards
from torch.utils.data import ConcatDataset, DistributedSampler, IterableDataset, Subset

import feedline as fl
from feedline.data.corpus.shards.catalog import Catalog

pytestmark = pytest.mark.usefixtures("new_machine")

END, DOCUMENTS = 0, 240


def stored(place):
    """Read a row without feedline."""
    path, row = Path(place["file"]), place["row"]
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()[row]
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return json.loads(content.split(b"\n")[row])


def ids(row):
    return [stored(place)["id"] for place in row["rows"]]


def traced(loader, steps):
    """Yield each row of so many batches, with what `trace` says of it."""
    for batch in islice(loader, steps):
        rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        yield from zip(rows, loader.trace(loader.current.step), strict=True)


def endless(data, size=4, **options):
    return fl.Loader(data, global_batch_size=size, shuffle=True, seed=2, repeat=True, **options)


@pytest.fixture
def texts(tmp_path, small_blocks):
    """Plain and compressed JSON Lines with blank lines. Document `n` has only the token `n`."""
    for name, first in ("web/0.jsonl", 1), ("web/1.jsonl", 81), ("code/0.jsonl.gz", 161):
        rows = ({"id": n, "text": f"w{n} " * (1 + n * 7 % 20)} for n in range(first, first + 80))
        lines = "".join(json.dumps(row) + "\n" * (1 + (row["id"] % 9 == 0)) for row in rows)
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(lines.encode()) if name.endswith("gz") else lines.encode())
    words = {"<|endoftext|>": END} | {f"w{n}": n for n in range(1, DOCUMENTS + 1)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<|endoftext|>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": END}))
    return tmp_path


def text_mix(folder, **packing):
    def packed(name):
        kept = fl.Shards(folder / name, lanes=2, window=2).filter(lambda row: row["id"] % 3 > 0)
        return fl.Pack(kept.tokenize(folder), "input_ids", 24, **packing)

    return fl.Mix({"web": packed("web"), "code": packed("code")}, {"web": 2, "code": 1})


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_packed_row_of_a_mixed_filtered_and_tokenised_corpus_leads_to_its_lines(texts, whole):
    seen = set()
    for row, found in traced(endless(text_mix(texts, whole=whole), 6), 28):
        tokens, named = row["input_ids"], ids(found)
        # A row that begins with a document's end token has nothing else of that document.
        begins_with_end = int(tokens[0] == END)
        assert named[begins_with_end:] == list(dict.fromkeys(tokens[tokens != END].tolist()))
        assert {Path(place["file"]).parent.name for place in found["rows"]} == {found["source"]}
        seen.update(named)
    assert seen == {n for n in range(1, DOCUMENTS + 1) if n % 3}


@pytest.mark.slow
def test_one_new_process_traces_a_job_from_its_state(texts, new_machine):
    job = endless(text_mix(texts), 6, rank=1, world_size=3)
    expected = [job.trace(job.current.step) for _ in islice(job, 30)]
    state = json.loads(json.dumps(job.state_dict()))
    new_machine()
    other = fl.Loader(text_mix(texts), 1, shuffle=True, seed=2, repeat=True)
    assert [other.trace(step, state) for step in (29, 0, 17)] == [expected[n] for n in (29, 0, 17)]
    assert other.state_dict()["step"] == 0


def twice(batch):
    return {"id": [n for n in batch["id"] if n % 4 for _ in range(2)]}


def picky(row):
    return {"id": row["id"] // (row["id"] % 3 > 0)}


STEPS = {
    "none": lambda data: data,
    "map": lambda data: data.map(dict),
    "uncached": lambda data: data.map(dict, cache=False),
    "split": lambda data: data.split([1, 1])[1],
    "split by": lambda data: data.split([1, 1], by="id")[0],
    "skipping": lambda data: data.map(picky, on_error="skip"),
    "batched": lambda data: data.map(twice, batched=True).filter(lambda row: row["id"] % 5 > 0),
    "sorting": lambda data: data.map(lambda batch: {"id": batch["id"][::-1]}, batched=True),
    "subset": lambda data: Subset(data, range(3, 20, 2)),
    "joined": lambda data: ConcatDataset([data.split([1, 2])[1], Subset(data, [5, 1])]),
    "cached": lambda data: fl.cached(data.map(dict, cache=False)),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_row_is_followed_back_through_each_kind_of_step(tmp_path, step):
    data = STEPS[step](fl.Shards(write_shards(tmp_path, [14, 9], group=5), columns=["id"]))
    for row, found in traced(endless(data, 7), 4):
        assert (found["source"], ids(found)) == (None, [row["id"]])


def test_rows_that_a_batched_function_joins_name_all_the_rows_that_it_was_given(tmp_path):
    data = fl.Shards(write_shards(tmp_path, [10], group=5), columns=["id"])
    loader = fl.Loader(data.map(lambda batch: {"id": [sum(batch["id"])]}, batched=True), 2)
    assert [ids(row) for row in loader.trace(0)] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


@pytest.mark.parametrize("kind", ["table", "saved table", "shards"])
@pytest.mark.parametrize("packing", [{}, {"separator": 0}, {"whole": True}], ids=str)
def test_stored_tokens_lead_to_their_documents(tmp_path, kind, packing):
    data, file = as_table(30), None
    if kind == "saved table":
        data.save(file := str(tmp_path / "tokens.table"))
        data = fl.Table.open(file)
    elif kind == "shards":
        data, file = fl.Shards(write_shards(tmp_path, [30], group=7)), str(tmp_path / "000.parquet")
    for row, found in traced(endless(fl.Pack(data, "tokens", 11, **packing)), 4):
        assert {place["file"] for place in found["rows"]} == {file}
        documents = [set(document(place["row"]).tolist()) for place in found["rows"]]
        tokens = set(row["tokens"].tolist()) - {0}
        assert tokens <= set().union(*documents)
        if "separator" in packing:
            assert len(documents) == row["tokens_positions"].tolist().count(0)
        else:
            assert all(tokens & own for own in documents)


def test_a_late_step_of_known_lengths_reads_only_its_own_blocks(tmp_path, monkeypatch):
    files = write_shards(tmp_path, [200, 200], group=4)
    sources = {name: fl.Pack(fl.Shards(files), "tokens", 8) for name in "ab"}
    loader, read, block = endless(fl.Mix(sources, {"a": 1, "b": 1}), 2), [], Catalog._block
    monkeypatch.setattr(Catalog, "_block", lambda *a, **k: read.append(a[1]) or block(*a, **k))
    rows = loader.trace(10**9)
    assert 0 < len(read) <= 4
    loader.seek(10**9)
    for tokens, row in zip(next(iter(loader))["tokens"].tolist(), rows, strict=True):
        assert set(tokens) <= {token for n in ids(row) for token in document(n).tolist()}


@pytest.mark.slow
def test_files_in_a_bucket_are_named_by_their_urls(bucket, tmp_path):
    url = bucket.upload(write_shards(tmp_path / "web", [2, 2]))
    places = [row["rows"] for row in fl.Loader(bucket.shards(url), 4).trace(0)]
    assert places == [[{"file": f"{url}/00{n // 2}.parquet", "row": n % 2}] for n in range(4)]


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(20))

    def __len__(self):
        return 20


class ByKey:
    def __getitem__(self, key):
        return key


class ToldTheEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 7

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(7).tolist())


class WithGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 7

    def __iter__(self):
        return iter(self.generator.permutation(7).tolist())


class Unsized:
    def __iter__(self):
        return iter(range(8))


ORDERS = {
    "shuffled": (range(20), {"batch_size": 3, "shuffle": True}),
    "micro-batches": (range(20), {"global_batch_size": 3, "batch_size": 3, "seed": None}),
    "weighted": (range(20), {"batch_size": 3, "order": fl.Weighted(np.arange(20))}),
    "sampler": (range(20), {"batch_size": 3, "sampler": [7, 7, 1, 19, 4, 2, 0]}),
    "set_epoch": (range(7), {"batch_size": 3, "sampler": ToldTheEpoch()}),
    "own generator": (range(7), {"batch_size": 3, "sampler": WithGenerator()}),
    "distributed": (range(7), {"batch_size": 3, "sampler": DistributedSampler(range(7), 1, 0)}),
    "batch_sampler": (range(20), {"batch_sampler": [[4, 2], [9], [1, 0, 3]]}),
    "keys": (ByKey(), {"batch_size": 1, "sampler": ["b", "a"]}),
    "stream": (Counting(), {"batch_size": 3}),
}


@pytest.mark.parametrize("case", ORDERS)
def test_data_without_files_gives_its_indices_and_the_loop_is_not_disturbed(case):
    data, options = ORDERS[case]
    loader, batches = fl.Loader(data, collate_fn=list, **options), []
    for _ in range(3):
        for batch in loader:
            assert loader.current.step == len(batches)
            batches.append([{"source": None, "rows": [{"file": None, "row": n}]} for n in batch])
            assert loader.trace(0) == batches[0]
    assert [loader.trace(step) for step in range(len(batches))] == batches


@pytest.mark.parametrize(
    ("options", "step", "message"),
    [
        ({}, -1, "step must be"),
        ({"sharded": True, "rank": 0, "world_size": 2}, 0, "rows of its own"),
        ({"sampler": iter(range(8))}, 0, "read only once"),
        ({"sampler": Unsized()}, 2, "sampler has no length"),
        ({"dataset": iter(range(8))}, 0, "dataset has no length"),
        ({"dataset": Counting(), "num_workers": 2}, 0, "stream of its own"),
    ],
)
def test_what_cannot_be_traced_is_refused(options, step, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Loader(**{"dataset": range(8), "batch_size": 2} | options).trace(step)


def test_the_state_of_other_data_is_refused():
    with pytest.raises(fl.StateMismatch):
        fl.Loader(range(8), 2).trace(0, fl.Loader(range(9), 2).state_dict())
