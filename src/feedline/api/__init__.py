"""What a Python program calls to run a sweep and to open its run folder."""
