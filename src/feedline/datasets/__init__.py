"""Map-style datasets that wrap others, and how a loader reads rows through them."""
