import numpy as np
import pytest

from feedline import Table


@pytest.fixture
def table():
    """Ten rows, with a column of each kind."""
    return Table(
        {
            "x": np.arange(30, dtype=np.float32).reshape(10, 3),
            "y": np.arange(10),
            "id": ["é" * row for row in range(10)],
            "tokens": [list(range(row % 4)) for row in range(10)],
        }
    )


@pytest.fixture(scope="session")
def plain():
    """A function that turns a table, a batch or a row into plain lists, for comparing."""

    def convert(value):
        if isinstance(value, Table):
            return convert(value[:])
        if isinstance(value, dict):
            return {name: convert(item) for name, item in value.items()}
        if isinstance(value, list):
            return [convert(item) for item in value]
        return value.tolist() if hasattr(value, "tolist") else value

    return convert
