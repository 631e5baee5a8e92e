"""This package turns the user's file into `Table`s: it reads, splits, encodes and caches.

Workers import `schema`, and the driver imports `spec` before it starts them. So those two and this
file import neither polars nor torch.
"""
