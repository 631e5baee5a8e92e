"""Any sweep: its settings, run folder, engines and search, and the sweep of a user's function."""
