"""`feedline cache`."""

import typer


def default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_entries()


def list_entries() -> None:
    """List the encoded tables. FEEDLINE_CACHE names their folder."""


def clear() -> None:
    """Delete the encoded tables. Sweeps that are running go on undisturbed."""
