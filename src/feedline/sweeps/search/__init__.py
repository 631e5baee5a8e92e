"""The search, on the driver: which trial comes next, and what becomes of its events."""
