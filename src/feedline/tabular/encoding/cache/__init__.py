"""The cache keeps encoded data sets on disk, each under a key of all that it depends on."""

from feedline.tabular.encoding.cache.entry import Prepared
from feedline.tabular.encoding.cache.lookup import prepare
from feedline.tabular.encoding.cache.upkeep import CacheEntry, Cleared, clear, entries, location

__all__ = ["CacheEntry", "Cleared", "Prepared", "clear", "entries", "location", "prepare"]
