"""The public path of `Table` and `TableWriter`."""

from feedline.data.table import Table, TableWriter

__all__ = ["Table", "TableWriter"]
