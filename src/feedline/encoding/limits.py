"""Bounds that lie above what real tables need, so that a wrong file is refused quickly."""

MAX_COLUMNS = 100_000
MAX_CELL_LENGTH = 10_000_000
MAX_ROW_BYTES = 64 << 20

CATEGORIES_UNASKED = 1_000
"""Beyond this, a column needs `max_categories`: each category is a column of the input matrix."""
MAX_CATEGORIES = 1_000_000
