"""The public path of `Table`, `TableWriter` and `Ragged`."""

from feedline.data.table import Table, TableWriter
from feedline.data.table.columns import Ragged

__all__ = ["Ragged", "Table", "TableWriter"]
