"""Immutable columns of equal length, in memory or mapped from disk."""

from feedline.table.table import Table
from feedline.table.writer import TableWriter

__all__ = ["Table", "TableWriter"]
