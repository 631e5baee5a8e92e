"""Map-style datasets that wrap others or read shards, and how a loader reads rows through them."""
