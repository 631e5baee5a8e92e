"""What sweeps and integrations need from a loader, beyond its public methods."""

from collections.abc import Mapping
from typing import Any

from feedline.data.loader.loader import Loader, Watcher
from feedline.data.loader.seeds import with_final_seed


def watch(loader: Loader, watcher: Watcher | None) -> None:
    loader._watcher = watcher


def delivered_rows(loader: Loader) -> int:
    """Return the number of rows that this rank has got from the loader while it was watched."""
    return loader._delivered_rows


def restore_delivered_rows(loader: Loader, rows: int) -> None:
    loader._delivered_rows = rows


def is_endless(loader: Loader) -> bool:
    return loader._options.repeat


def is_in_pass(loader: Loader) -> bool:
    """Return whether the pass that delivered last has yet to end."""
    return loader._pass is not None and not loader._pass.ended


def place_of(loader: Loader) -> tuple[int, int]:
    """Return the epoch of the loader's next batch, and the number of rows before it there."""
    return loader._tracker.position[:2]


def seed_of(loader: Loader) -> int:
    """Return the loader's seed as this process knows it, without asking the other ranks."""
    loader._follow_seed()
    return loader._options.seed


def restore_seed(loader: Loader, saved: Mapping[str, Any]) -> None:
    """Take only the seed of a saved state, for a framework that restores the epoch itself."""
    if loader._options.seed_is_drawn and type(saved.get("seed")) is int:
        loader._adopt_seed(with_final_seed(loader._options, saved["seed"]))


def has_equal_passes(loader: Loader) -> bool:
    """Whether all passes are known to be the same. Any code of the user's may draw numbers."""
    options, order = loader._options, loader._order
    is_varied = options.shuffle or options.order or order.from_sampler or options.repeat
    is_fixed = order.pure and not is_varied
    runs_no_code = options.transform is None and options.collate_fn is None
    return is_fixed and runs_no_code and loader._source.has_stored_rows
