"""The kinds of data that a loader reads. A new kind is a module here and an entry in `SOURCES`."""

from typing import Any

from feedline.data.loader.sources import (
    corpus,
    iterable,
    map_style,
    mix,
    ray_data,
    table,
    uncounted,
)
from feedline.data.loader.sources.base import Source, not_a_dataset

SOURCES: list[type[Source]] = [
    mix.MixSource,
    ray_data.RaySource,
    table.TableSource,
    uncounted.UncountedSource,
    corpus.CorpusSource,
    map_style.MapSource,
    iterable.IterableSource,
]
"""A dataset has the first kind that accepts it, so the most general kinds come last."""


def open_source(dataset: Any) -> Source:
    for kind in SOURCES:
        if kind.accepts(dataset):
            return kind(dataset)
    raise not_a_dataset(dataset)
