"""Recognising the streams of other libraries that give each rank rows of its own.

Only those libraries' own wrappers are looked into. What a user's class does with a stream that it
holds is unknown, so there the ranks compare their first rows.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from feedline.data.loader.ranks import detect_ranks

# These split by the ranks of the whole job, or draw other rows on each.
_SPLITTING = {
    ("webdataset", "split_by_node"),
    ("webdataset", "ResampledShards"),
    ("litdata", "StreamingDataset"),
    ("litdata", "CombinedStreamingDataset"),
    ("litdata", "ParallelStreamingDataset"),
    ("streaming", "StreamingDataset"),
}

# Where each wrapper keeps the streams that it mixes, or the one that it reads.
_WRAPPERS = {
    ("torch", "ChainDataset"): ("datasets",),
    ("webdataset", "RandomMix"): ("datasets",),
    ("webdataset", "RoundRobin"): ("datasets",),
    ("torchdata", "Loader"): ("root",),
    ("torchdata", "BaseNode"): ("source", "source_nodes", "sampler", "iterable"),
}


def splits_itself(stream: Any, rank: int, world_size: int) -> bool:
    """Tell whether the stream is known to give only the rows of this rank."""
    if (own := split_of(stream)) is not None:
        return own == (rank, world_size)
    kinds = _kinds(stream)
    if kinds & _SPLITTING:
        return detect_ranks()[1] > 1
    if ("webdataset", "DataPipeline") in kinds:
        return any(splits_itself(stage, rank, world_size) for stage in stream.pipeline)
    if isinstance(stream, DataLoader):
        parts = stream.dataset, stream.sampler, getattr(stream.batch_sampler, "sampler", None)
        return any(splits_itself(part, rank, world_size) for part in parts)
    inner: list[Any] = []
    for name in (name for kind in kinds for name in _WRAPPERS.get(kind, ())):
        held = getattr(stream, name, ())
        held = list(held.values()) if isinstance(held, Mapping) else held
        inner += held if isinstance(held, list | tuple) else [held]
    return bool(inner) and all(splits_itself(part, rank, world_size) for part in inner)


def split_of(stream: Any) -> tuple[int, int] | None:
    """Return the rank and the world size that a splitter was given, if the stream is one."""
    kinds = _kinds(stream)
    if ("datasets", "IterableDataset") in kinds and stream._distributed:
        return stream._distributed.rank, stream._distributed.world_size
    if ("accelerate", "IterableDatasetShard") in kinds:
        return stream.process_index, stream.num_processes
    if isinstance(stream, DistributedSampler):
        return stream.rank, stream.num_replicas
    return None


def _kinds(value: Any) -> set[tuple[str, str]]:
    """Return the library and the name of a function, or of each class of an object."""
    value = getattr(value, "func", value) if type(value).__name__ == "partial" else value
    named = [value] if type(value).__name__ == "function" else type(value).__mro__
    return {(str(each.__module__).partition(".")[0], each.__name__) for each in named}
