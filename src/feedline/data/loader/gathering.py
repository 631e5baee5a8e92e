"""Putting every rank's per-step results back into the dataset's order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.data.corpus.packing import IGNORED
from feedline.data.loader.nested import like, map_leaves
from feedline.data.loader.padding import is_integer, pad_value_for
from feedline.data.loader.ranks import exchange
from feedline.data.order.permutation import Rows
from feedline.errors import ArgumentError, suggest


def gather(
    outputs: Sequence[Any],
    visited: Callable[[], Sequence[Rows]],
    *,
    size: int | None,
    by_rank: bool,
    world_size: int,
    group: Any,
    pad_value: Any,
) -> Any:
    """Gather a result for each of `size` rows, from an entry for each step that was `visited`.

    With `by_rank`, each rank numbers rows of its own, and they follow one another. An error on one
    rank is raised on all, so that none is left waiting.
    """
    report: tuple[Rows, Any] | str
    try:
        rows, joined = _own(outputs, visited(), pad_value)
        if by_rank:
            _order(rows, size)
        report = rows, joined
    except ArgumentError as error:
        report = str(error)

    parts, all_rows, seen = [], [], 0
    for rank, received in enumerate(exchange(report, world_size, group)):
        if isinstance(received, str):
            raise ArgumentError(f"On rank {rank}: {received}" if world_size > 1 else received)
        rows, joined = received
        all_rows.append(rows + seen if by_rank else rows)
        seen += len(rows)
        if len(rows):
            parts.append(joined)
    order = _order(np.concatenate(all_rows), None if by_rank else size)
    return _reordered(_joined(parts, pad_value, ""), order) if parts else []


def _own(outputs: Sequence[Any], visited: Sequence[Rows], pad_value: Any) -> tuple[Rows, Any]:
    if len(outputs) != len(visited):
        raise ArgumentError(
            f"gather got {len(outputs)} entries for a pass of {len(visited)} steps. "
            "Give one entry for each step, a filler's too."
        )
    entries = [
        _checked(entry, len(rows), f"The entry for step {step}")
        for step, (entry, rows) in enumerate(zip(outputs, visited, strict=True))
        if len(rows)
    ]
    rows = np.concatenate([np.empty(0, np.int64), *visited])
    return rows, _joined(entries, pad_value, "") if entries else None


def _checked(entry: Any, count: int, where: str) -> Any:
    """Check that each part of the entry has `count` rows, and move it to the CPU."""
    if type(entry) is tuple and set(map(type, entry)) == {str}:
        entry = list(entry)  # As torch collates the text of tuple samples.
    if isinstance(entry, Mapping):
        return {key: _checked(part, count, f"{where}[{key!r}]") for key, part in entry.items()}
    if isinstance(entry, tuple):
        return like(entry, [_checked(part, count, f"{where}[{i}]") for i, part in enumerate(entry)])
    if isinstance(entry, torch.Tensor | np.ndarray):
        found, fits = f"has the shape {tuple(entry.shape)}", entry.shape[:1] == (count,)
    elif isinstance(entry, list):
        found, fits = f"is a list of {len(entry)} items", len(entry) == count
    else:
        found, fits = f"is a {type(entry).__name__}", False
    if not fits:
        raise ArgumentError(
            f"{where} {found}, but that batch had {count} rows. gather takes a tensor or a list "
            "with an item for each row, or a dict or tuple of those. For other values use "
            "feedline.all_gather."
        )
    return map_leaves(entry, lambda v: v.detach().cpu() if isinstance(v, torch.Tensor) else v)


def _joined(parts: Sequence[Any], pad_value: Any, path: str) -> Any:
    first = parts[0]
    for part in parts:
        if _form(part) != _form(first):
            raise ArgumentError(
                f"The entries{path} differ between steps: {_form(first)}, and {_form(part)}."
            )
    if isinstance(first, dict):
        return _joined_by_key(parts, list(first), pad_value, path)
    if isinstance(first, tuple):
        joined = _joined_by_key(parts, range(len(first)), pad_value, path)
        return like(first, list(joined.values()))
    if isinstance(pad_value, Mapping):
        raise ArgumentError(
            f"pad_value has the keys {list(pad_value)}, but the entries{path} are each "
            f"{_form(first)}. Pass one number for them."
        )
    if isinstance(first, list):
        return [item for part in parts for item in part]
    if len(widths := sorted({tuple(part.shape[1:]) for part in parts})) > 1:
        if pad_value is None:
            raise ArgumentError(
                f"The entries{path} have rows of the shapes {widths[0]} and {widths[-1]}. "
                "Pass pad_value= to pad them to the widest."
            )
        widest = tuple(map(max, zip(*widths, strict=True)))
        parts = [_padded(part, widest, pad_value) for part in parts]
    return torch.cat(list(parts)) if isinstance(first, torch.Tensor) else np.concatenate(parts)


def _joined_by_key(
    parts: Sequence[Any], keys: Sequence[Any], pad_value: Any, path: str
) -> dict[Any, Any]:
    for key in pad_value if isinstance(pad_value, Mapping) else ():
        if key not in keys:
            raise ArgumentError(
                f"pad_value names {key!r}, which the entries{path} lack. {suggest(key, keys)}"
            )
    joined = {}
    for key in keys:
        first = parts[0][key]
        has_integers = isinstance(first, torch.Tensor | np.ndarray) and is_integer(first.dtype)
        pad = pad_value_for(key, pad_value, is_integer=has_integers)
        joined[key] = _joined([part[key] for part in parts], pad, f"{path}[{key!r}]")
    return joined


def _form(part: Any) -> str:
    if isinstance(part, dict):
        return f"a dict with the keys {sorted(part, key=repr)}"
    if isinstance(part, tuple):
        return f"a tuple of {len(part)}"
    if isinstance(part, list):
        return "a list"
    return (
        f"{'a tensor' if isinstance(part, torch.Tensor) else 'an array'} in {part.ndim} dimensions"
    )


def _padded(part: Any, widths: tuple[int, ...], value: Any) -> Any:
    shape = (len(part), *widths)
    is_tensor = isinstance(part, torch.Tensor)
    if "uint" in str(part.dtype) and np.ndim(value) == 0 and value == IGNORED:
        part = part.long() if is_tensor else part.astype(np.int64)
    try:
        padded: Any = (
            part.new_full(shape, value) if is_tensor else np.full(shape, value, part.dtype)
        )
    except (RuntimeError, TypeError, ValueError, OverflowError):
        raise ArgumentError(f"pad_value={value!r} does not fit into {part.dtype}.") from None
    padded[tuple(map(slice, part.shape))] = part
    return padded


def _order(rows: Rows, size: int | None) -> Rows:
    """Return the order that sorts `rows`, if they are each row of the dataset once."""
    size = len(rows) if size is None else size
    if rows.dtype != np.int64:
        raise ArgumentError(f"gather needs row numbers, but the sampler gave {rows[0]!r}.")
    order = rows.argsort()
    if not np.array_equal(rows[order], np.arange(size)):
        distinct = len(np.unique(rows))
        raise ArgumentError(
            f"gather needs each of the {size} rows once, but the pass left out "
            f"{max(0, size - distinct)} and repeated {len(rows) - distinct}. Evaluate with a "
            "loader that has no drop_last, Weighted order or sampler that skips or pads."
        )
    return order


def _reordered(joined: Any, order: Rows) -> Any:
    if isinstance(joined, dict):
        return {key: _reordered(part, order) for key, part in joined.items()}
    if isinstance(joined, tuple):
        return like(joined, [_reordered(part, order) for part in joined])
    if isinstance(joined, list):
        return [joined[place] for place in order.tolist()]
    return joined[torch.from_numpy(order) if isinstance(joined, torch.Tensor) else order]
