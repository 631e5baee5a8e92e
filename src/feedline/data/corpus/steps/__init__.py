"""The steps that process a corpus. Each is a pure function from a block's rows to new rows."""
