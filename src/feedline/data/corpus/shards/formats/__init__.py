"""The file formats that `Shards` reads. A new one is a module here and an entry in `FORMATS`."""

from feedline.data.corpus.shards.formats import parquet, tables
from feedline.data.corpus.shards.formats.base import ShardFile, ShardFormat, damaged
from feedline.errors import DataError

FORMATS: list[ShardFormat] = [
    parquet.FORMAT,
    tables.FORMAT,
]
"""A file has the first format that accepts it."""


def format_of(file: ShardFile) -> ShardFormat:
    if not file.shard.size:
        raise damaged(file.shard, "it has only 0 bytes")
    for candidate in FORMATS:
        if candidate.accepts(file):
            return candidate
    raise DataError(
        f"The shard {file.shard} is neither {' nor '.join(f'a {each.name}' for each in FORMATS)}. "
        "Choose the shards with a pattern such as 'folder/*.parquet'."
    )
