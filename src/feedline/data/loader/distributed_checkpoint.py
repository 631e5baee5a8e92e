"""Reading a loader's state out of a torch.distributed.checkpoint, whatever its keys are."""

import os
import warnings
from typing import Any

import torch

from feedline.errors import StateMismatch


def read_loader_state(checkpoint: Any, key: str = "loader") -> dict[str, Any]:
    """Return the state of the loader that `torch.distributed.checkpoint` saved under `key`.

    `checkpoint` is its folder, or a `StorageReader`. The key of a nested entry has dots, as in
    "app.loader". This reads nothing else and needs no other rank. It also reads the states of
    earlier releases, which `torch.distributed.checkpoint.load` cannot restore.
    """
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    is_path = isinstance(checkpoint, str | os.PathLike)
    reader = FileSystemReader(checkpoint) if is_path else checkpoint
    metadata = reader.read_metadata()
    stored = metadata.state_dict_metadata
    if f"{key}.arrived" not in stored:
        found = [name.removesuffix(".arrived") for name in stored if name.endswith(".arrived")]
        fix = f"Pass key={' or '.join(map(repr, found))}." if found else "It has no other loader."
        raise StateMismatch(f"The checkpoint has no loader under the key {key!r}. {fix}")
    values = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        if isinstance(entry, TensorStorageMetadata)
        else None
        for name, entry in stored.items()
        if name.startswith(f"{key}.")
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        load(values, storage_reader=reader, no_dist=True)
    paths = metadata.planner_data
    depth = len(paths[f"{key}.arrived"]) - 1
    state: dict[str, Any] = _nested({paths[name][depth:]: value for name, value in values.items()})
    return state


def _nested(values: dict[tuple[str | int, ...], Any]) -> Any:
    """Undo torch's flattening, in which a number is a place in a list.

    >>> _nested({("a", 1, "b"): 5, ("a", 0): None, ("c",): 6})
    {'a': [None, {'b': 5}], 'c': 6}
    """
    if () in values:
        return values[()]
    groups: dict[Any, dict[tuple[str | int, ...], Any]] = {}
    for path, value in values.items():
        groups.setdefault(path[0], {})[path[1:]] = value
    inner = {name: _nested(group) for name, group in groups.items()}
    is_list = all(isinstance(name, int) for name in inner)
    return [inner.get(number, {}) for number in range(max(inner) + 1)] if is_list else inner
