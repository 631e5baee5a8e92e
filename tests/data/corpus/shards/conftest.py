from functools import partial
from itertools import count

import pytest

import feedline as fl
from feedline.data.corpus.base import types_of
from feedline.data.corpus.shards.files import FileSystems
from feedline.data.corpus.values import to_columns
from feedline.data.table import Table


@pytest.fixture
def catalog(new_machine):
    """A function that lists the shards at a location."""

    def make(location, columns=None, **options):
        new_machine()
        return fl.Shards(location, columns=columns, storage_options=options)._source.files.catalog

    return make


@pytest.fixture
def read(catalog):
    """A function that gives all rows as plain values, in the types of the first block."""

    def rows(*arguments, **options):
        listed, found = catalog(*arguments, **options), []
        types = listed.types
        for unit in range(len(listed.rows)):
            for number in count():
                if (table := listed.arrow(unit, number, True)) is None:
                    break
                if len(table):
                    columns = to_columns(table, types, partial(listed.where, unit, number))
                    types = types_of(columns)
                    found += Table(columns)
        return [{n: v.tolist() if hasattr(v, "tolist") else v for n, v in r.items()} for r in found]

    return rows


@pytest.fixture
def spans(monkeypatch):
    """The ranges of each call that reads a file."""
    calls, read = [], FileSystems.read

    def noted(self, shard, spans, *arguments, **options):
        calls.append(spans)
        return read(self, shard, spans, *arguments, **options)

    monkeypatch.setattr(FileSystems, "read", noted)
    return calls
