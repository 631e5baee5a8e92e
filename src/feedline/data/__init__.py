"""Loading for any number of ranks: orders, tables, sharing, the cache, corpora and the loader."""
