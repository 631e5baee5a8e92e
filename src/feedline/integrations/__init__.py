"""Adapters for other frameworks. Each imports its framework, and nothing imports them."""
