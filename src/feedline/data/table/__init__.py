"""Immutable columns of equal length, in memory or mapped from disk."""

from feedline.data.table.table import Table
from feedline.data.table.writer import TableWriter

__all__ = ["Table", "TableWriter"]
