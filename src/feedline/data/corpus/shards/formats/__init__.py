"""The file formats that `Shards` reads. A new one is a module here and an entry in `FORMATS`."""

import re

from feedline.data.corpus.shards.formats import arrow, json_lines, parquet, tables, tars, tokens
from feedline.data.corpus.shards.formats.base import ShardFile, ShardFormat, damaged
from feedline.errors import DataError

FORMATS: list[ShardFormat] = [
    parquet.FORMAT,
    tables.FORMAT,
    arrow.FORMAT,
    json_lines.FORMAT,
    tars.FORMAT,
    tokens.FORMAT,
]
"""A file has the first format that accepts it."""

# Hugging Face keeps the results of a dataset's map() beside the dataset's own files.
_CACHED_RESULT = re.compile(r"/cache-[0-9a-f]{16}[^/]*\.arrow$")


def format_of(file: ShardFile) -> ShardFormat:
    if not file.shard.size and not file.name.endswith((".jsonl", ".ndjson", ".json")):
        raise damaged(file.shard, "it has only 0 bytes")
    for candidate in FORMATS:
        if candidate.accepts(file):
            return candidate
    known = ", ".join(f"{each.name} ({each.suffixes[0]})" for each in FORMATS)
    raise DataError(
        f"The shard {file.shard} has none of the formats that fl.Shards reads: {known}. "
        "Choose the shards with a pattern such as 'folder/*.parquet'."
    )


def data_files(folder: str, names: list[str]) -> list[str]:
    """Tell which of a folder's files are its data, and not the metadata that is published with it.

    >>> data_files("wiki", ["wiki/data-0.arrow", "wiki/state.json"])
    ['wiki/data-0.arrow']
    """
    if own := [n for n in names if n.endswith(parquet.FORMAT.suffixes + tables.FORMAT.suffixes)]:
        return own
    if splits := [name for name in names if name.endswith("/dataset_dict.json")]:
        raise DataError(
            f"The folder {splits[0].rpartition('/')[0]} holds a DatasetDict, whose training and "
            "test rows would be mixed. Pass the folder of one split, such as 'folder/train'."
        )
    names = [name for name in names if not _CACHED_RESULT.search(name)]
    names = [name for name in names if not name.lower().endswith(".json")] or names
    examples = [next((n for n in names if n.lower().endswith(f.suffixes)), None) for f in FORMATS]
    if len(found := [name.rpartition("/")[2] for name in examples if name]) > 1:
        raise DataError(
            f"The folder {folder} has files of several formats, such as {found[0]} and {found[1]}. "
            f"Choose the shards with a pattern such as 'folder/*.{found[0].rpartition('.')[2]}'."
        )
    return names
