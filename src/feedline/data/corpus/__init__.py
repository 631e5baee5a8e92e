"""Data that is read from many files or sources: `Shards`, `Pack` and `Mix`."""
