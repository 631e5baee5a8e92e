"""The names in a loader that a release pickled, and the modules that hold them now."""

import sys
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

MOVED = {
    "datasets.cache.Cached": "data.cache.dataset.Cached",
    "datasets.folder.Description": "data.cache.folder.Description",
    "datasets.folder.Folder": "data.cache.folder.Folder",
    "datasets.mix.Mix": "data.corpus.mix.Mix",
    "datasets.mix._JoinedColumns": "data.corpus.mix._JoinedColumns",
    "datasets.mix._JoinedRows": "data.corpus.mix._JoinedRows",
    "datasets.mix._JoinedSeededRows": "data.corpus.mix._JoinedSeededRows",
    "datasets.pack.Pack": "data.corpus.pack.Pack",
    "datasets.shards.dataset.Shards": "data.corpus.shards.dataset.Shards",
    "datasets.shards.files.FileSystems": "data.corpus.shards.files.FileSystems",
    "datasets.shards.files.Shard": "data.corpus.shards.files.Shard",
    "loading.bookmarks.Bookmark": "data.loader.streams.StreamPosition",
    "loading.bookmarks.Cursor": "data.loader.streams.Cursor",
    "loading.bookmarks.StreamStep": "data.loader.position.ReleasedStep",
    "loading.loader.Loader": "data.loader.loader.Loader",
    "loading.options.Options": "data.loader.options.Options",
    "loading.progress.Progress": "data.loader.position.PositionTracker",
    "loading.workers.Workers": "data.loader.workers.Workers",
    "order.batched.Bucketed": "data.order.batched.Bucketed",
    "order.batched.Grouped": "data.order.batched.Grouped",
    "order.blocks.Blocks": "data.order.blocks.Blocks",
    "order.mixture.WeightChange": "data.order.mixture.WeightRecord",
    "order.steps.Position": "data.order.steps.Position",
    "order.steps.Span": "data.order.steps.Span",
    "order.steps.Step": "data.order.steps.Step",
    "order.weighted.Weighted": "data.order.weighted.Weighted",
    "sharing.deferred.Lazy": "data.sharing.deferred.Lazy",
    "sharing.handle.Shared": "data.sharing.handle.Shared",
    "sharing.scratch.Scratch": "data.sharing.scratch.Scratch",
    "sharing.ticket.Machine": "data.sharing.location.Machine",
    "sharing.ticket.Ticket": "data.sharing.location.Location",
    "table.columns.Bytes": "data.table.columns.Bytes",
    "table.columns.Dense": "data.table.columns.Dense",
    "table.columns.Ragged": "data.table.columns.Ragged",
    "table.columns.Text": "data.table.columns.Text",
    "table.content.StoredType": "data.table.content.StoredType",
    "table.format.reopen": "data.table.format.reopen",
    "table.table.Table": "data.table.table.Table",
}
"""Each old path and its new one, both under `feedline`."""


class MovedModules:
    """An import hook that lets pickle import the modules of `MOVED`, which hold nothing else."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if any(f"feedline.{old}".startswith(f"{name}.") for old in MOVED):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if (new := MOVED.get(f"{module.__name__}.{name}".removeprefix("feedline."))) is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return resolve_name(f"feedline.{new}")

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(MovedModules())
