"""The data layer for tuning and distributed training in PyTorch.

The names below and `feedline.samplers` are the public interface. Each is imported on first use,
so `import feedline` loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.errors import FeedlineError, StateMismatch

if TYPE_CHECKING:
    from feedline import samplers
    from feedline.api.run import Run
    from feedline.api.sweep import sweep
    from feedline.api.tune import tune
    from feedline.datasets.cache import cached
    from feedline.datasets.mix import Mix
    from feedline.datasets.pack import Pack
    from feedline.datasets.shards.dataset import Shards
    from feedline.encoding.api import encode
    from feedline.functions.trial import Trial
    from feedline.integrations.ray_tune.trainable import trainable
    from feedline.loading import Loader, all_gather, topology
    from feedline.order import Blocks, Bucketed, Grouped, Weighted
    from feedline.sharing import lazy, share, with_parameters
    from feedline.table import Table
    from feedline.training.diagnosis import explain

__version__ = "0.1.0"

__all__ = [
    "Blocks",
    "Bucketed",
    "FeedlineError",
    "Grouped",
    "Loader",
    "Mix",
    "Pack",
    "Run",
    "Shards",
    "StateMismatch",
    "Table",
    "Trial",
    "Weighted",
    "all_gather",
    "cached",
    "encode",
    "explain",
    "lazy",
    "samplers",
    "share",
    "sweep",
    "topology",
    "trainable",
    "tune",
    "with_parameters",
]

_HOMES = {
    "Blocks": "order",
    "Bucketed": "order",
    "Grouped": "order",
    "Loader": "loading",
    "Mix": "datasets.mix",
    "Pack": "datasets.pack",
    "Run": "api.run",
    "Shards": "datasets.shards.dataset",
    "Table": "table",
    "Trial": "functions.trial",
    "Weighted": "order",
    "all_gather": "loading",
    "cached": "datasets.cache",
    "encode": "encoding.api",
    "explain": "training.diagnosis",
    "lazy": "sharing",
    "share": "sharing",
    "sweep": "api.sweep",
    "topology": "loading",
    "trainable": "integrations.ray_tune.trainable",
    "tune": "api.tune",
    "with_parameters": "sharing",
}


def __getattr__(name: str) -> Any:
    if name == "samplers":
        return import_module("feedline.samplers")
    if name not in _HOMES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"feedline.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
