"""A data set as trials get it: encoded, split, and small to pickle."""

from dataclasses import dataclass

from feedline.encoding.schema import Schema
from feedline.table import Table


@dataclass(frozen=True)
class Fold:
    """One split of the rows, encoded by encoders that saw only its `train` rows.

    `test` holds the same rows, in the same order, in every fold. It may be empty.
    """

    schema: Schema
    train: Table
    validation: Table
    test: Table
