"""What every part needs: safe files, locks, generators, users' code, identity and formatting."""
