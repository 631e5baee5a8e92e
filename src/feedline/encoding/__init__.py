"""From the user's file to `Table`s: reading, splits, encoders and the cache.

Workers import `schema` and `encoded` only, so those two and this file import no polars.
"""
