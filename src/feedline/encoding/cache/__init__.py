"""Encoded data sets on disk, each under a key of all that it depends on."""

from feedline.encoding.cache.entry import Prepared
from feedline.encoding.cache.lookup import prepare
from feedline.encoding.cache.upkeep import Cleared, Entry, clear, entries, location
from feedline.encoding.inference import infer

__all__ = ["Cleared", "Entry", "Prepared", "clear", "entries", "infer", "location", "prepare"]
