"""The data layer for tuning and distributed training in PyTorch.

The names below and `feedline.samplers` are the public interface. Each is imported on first use,
so `import feedline` loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline import moved
from feedline.errors import (
    DataError,
    FeedlineError,
    ModelError,
    RunError,
    SharingError,
    StateMismatch,
)

if TYPE_CHECKING:
    from feedline import samplers
    from feedline.api.run import Run
    from feedline.api.sweep import sweep
    from feedline.api.tune import tune
    from feedline.data.cache.dataset import cached
    from feedline.data.corpus.mix import Mix
    from feedline.data.corpus.pack import Pack
    from feedline.data.corpus.shards.dataset import Shards
    from feedline.data.loader import Loader, all_gather, topology
    from feedline.data.loader.distributed_checkpoint import read_loader_state
    from feedline.data.order import Blocks, Bucketed, Grouped, Weighted
    from feedline.data.sharing import lazy, share, with_parameters
    from feedline.data.table import Table
    from feedline.diagnosis import explain
    from feedline.integrations.ray_tune.trainable import trainable
    from feedline.sweeps.function.trial import Trial
    from feedline.tabular.encoding.api import encode

__version__ = "0.1.0"

__all__ = [
    "Blocks",
    "Bucketed",
    "DataError",
    "FeedlineError",
    "Grouped",
    "Loader",
    "Mix",
    "ModelError",
    "Pack",
    "Run",
    "RunError",
    "Shards",
    "SharingError",
    "StateMismatch",
    "Table",
    "Trial",
    "Weighted",
    "all_gather",
    "cached",
    "encode",
    "explain",
    "lazy",
    "read_loader_state",
    "samplers",
    "share",
    "sweep",
    "topology",
    "trainable",
    "tune",
    "with_parameters",
]

_HOMES = {
    "Blocks": "data.order",
    "Bucketed": "data.order",
    "Grouped": "data.order",
    "Loader": "data.loader",
    "Mix": "data.corpus.mix",
    "Pack": "data.corpus.pack",
    "Run": "api.run",
    "Shards": "data.corpus.shards.dataset",
    "Table": "data.table",
    "Trial": "sweeps.function.trial",
    "Weighted": "data.order",
    "all_gather": "data.loader",
    "cached": "data.cache.dataset",
    "encode": "tabular.encoding.api",
    "explain": "diagnosis",
    "lazy": "data.sharing",
    "read_loader_state": "data.loader.distributed_checkpoint",
    "share": "data.sharing",
    "sweep": "api.sweep",
    "topology": "data.loader",
    "trainable": "integrations.ray_tune.trainable",
    "tune": "api.tune",
    "with_parameters": "data.sharing",
}

moved.install()


def __getattr__(name: str) -> Any:
    if name == "samplers":
        return import_module("feedline.samplers")
    if name not in _HOMES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"feedline.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
