"""Files and data frames are read as a stream of chunks, whose rows know where they came from."""
