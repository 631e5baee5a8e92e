"""The loaders in `data/loader/samples/loaders-*.pickle`, each file written by one release.

To add a release, run this in an empty folder, with that release and this folder on the path:

    python -c "import pickled_loaders; pickled_loaders.write('loaders-NAME.pickle')"
"""

import io
import os
import pickle
import warnings
import zipfile
from itertools import islice
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import IterableDataset, RandomSampler, Subset, TensorDataset

import feedline as fl

ARCHIVE = "memory://pickled-loaders.zip"
"""Files in a zip have no age, so the shards count as unchanged wherever the archive is put."""


class Resumable(IterableDataset):
    """Its rows depend on how many it has given, which only its state can tell."""

    given = 0

    def __iter__(self):
        while True:
            self.given += 1
            yield self.given

    def state_dict(self):
        return self.given

    def load_state_dict(self, given):
        self.given = given


def loaders():
    ids, tokens = np.arange(10), [[n] * (n % 3 + 1) for n in range(10)]
    table = fl.Table({"id": ids, "tokens": tokens, "name": list("abcdefghij")})
    numbers, shuffled = fl.Table({"id": ids}), {"shuffle": True, "seed": 5}
    numbers.save("rows.table")
    saved = fl.Table.open("rows.table")
    object.__setattr__(saved._source, "path", Path("rows.table"))

    yield "table", fl.Loader(table.select(range(1, 10)), 4, repeat=True, **shuffled)
    yield "saved table", fl.Loader(saved, 4, **shuffled)
    yield "dict on a rank", fl.Loader({"id": ids}, 3, rank=1, world_size=2, repeat=True, **shuffled)
    yield "tensors", fl.Loader(Subset(TensorDataset(torch.arange(9)), range(7)), 4, **shuffled)
    yield "sampler", fl.Loader(range(10), 4, sampler=RandomSampler(range(10)), seed=5)
    yield "iterable", fl.Loader(iter(range(30)), 4, seed=5)
    orders = fl.Weighted(ids), fl.Grouped(ids % 2), fl.Bucketed("id"), fl.Blocks(2, window=2)
    for order in orders:
        yield type(order).__name__, fl.Loader(numbers, 4, order=order, seed=5)
    if not hasattr(fl, "Shards"):
        return

    yield "bytes", fl.Loader({"blob": [b"\xff", b"", b"ab"]}, 2, **shuffled)
    yield "micro-batches", fl.Loader(range(10), 2, global_batch_size=4, repeat=True, **shuffled)
    yield "stateful stream", fl.Loader(Resumable(), 4, repeat=True, seed=5)
    (restored := fl.Loader(Resumable(), 4, seed=5)).load_state_dict(
        after(1, fl.Loader(Resumable(), 4, seed=5)).state_dict()
    )
    yield "restored stream", restored
    lasting = fl.cached(list(range(10)), folder="store")
    object.__setattr__(lasting._cache._home, "path", Path("store"))
    yield "cached in a folder", fl.Loader(lasting, 4, **shuffled)
    with mock.patch("socket.gethostname", return_value="host"):
        temporary = fl.cached(list(range(10)))
    yield "cached", fl.Loader(temporary, 4, **shuffled)
    yield "lazy", fl.Loader([fl.lazy(int, "7")] * 5, 4, collate_fn=built, seed=5)

    with zipfile.ZipFile("shards.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        pq.write_table(pa.table({"id": ids, "tokens": tokens}), file := io.BytesIO(), 4)
        archive.writestr("0.parquet", file.getvalue())
    publish(Path("shards.zip").read_bytes())
    shards = fl.Shards(f"zip://*.parquet::{ARCHIVE}", window=2)
    yield "Shards", fl.Loader(shards, 4, **shuffled)
    yield "Pack of Shards", fl.Loader(fl.Pack(shards, "tokens", 2, separator=0), 4, **shuffled)
    yield "Pack of a Table", fl.Loader(fl.Pack(table, "tokens", 2), 4, **shuffled)

    def mixed(one, other, weight=2):
        mix = fl.Mix({"a": one, "b": other}, {"a": weight, "b": 1})
        return fl.Loader(mix, 4, repeat=True, **shuffled)

    yield "Mix of datasets", mixed(range(5), range(10, 13))
    yield "Mix with a cache", mixed(lasting, range(10, 13))
    columns = shards, fl.Table({"id": ids + 10, "tokens": tokens})
    (changed := mixed(*columns, 1)).load_state_dict(after(2, mixed(*columns)).state_dict())
    yield "Mix with changed weights", changed


def built(stand_ins):
    return [stand_in.get() for stand_in in stand_ins]


def publish(archive):
    with fsspec.open(ARCHIVE, "wb") as file:
        file.write(archive)


def after(steps, loader):
    list(islice(loader, steps))
    return loader


def plain(value):
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else np.asarray(value).tolist()


def continued(pickled):
    """Return the state of a pickled loader, the batches of its next two passes, and the state."""
    loader = pickle.loads(pickled)
    first = loader.state_dict()
    return first, [plain(list(islice(loader, 3))) for _ in range(2)], loader.state_dict()


def write(path):
    os.environ["FEEDLINE_CACHE"] = str(Path("cache").absolute())
    warnings.simplefilter("ignore")
    cases = {}
    for name, loader in loaders():
        for moment, steps in [("before a pass", 0), ("in a pass", 2)]:
            pickled = pickle.dumps(after(steps, loader))
            cases[f"{name}, {moment}"] = pickled, continued(pickled)
    files = {p.name: p.read_bytes() for p in Path().iterdir() if p.suffix in (".table", ".zip")}
    Path(path).write_bytes(pickle.dumps((files, cases)))
