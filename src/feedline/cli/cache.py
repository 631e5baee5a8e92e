"""`feedline cache`."""

import typer
from rich.filesize import decimal

from feedline.cli.terminal import print_table, say
from feedline.common.formatting import counted


def default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_entries()


def list_entries() -> None:
    """List the encoded tables, and what shards have cached. FEEDLINE_CACHE names their folder."""
    from feedline.data.corpus.shards import folder as shards
    from feedline.tabular.encoding import cache

    entries = cache.entries()
    size = decimal(sum(entry.size for entry in entries))
    say(f"{cache.location()} holds {counted(len(entries), 'table')}, {size}.")
    if entries:
        print_table(
            ["key", "last used", "size", "rows", "folds", "labels", "source"],
            (
                [
                    entry.key[:8],
                    "now" if entry.in_use else f"{entry.used.astimezone():%Y-%m-%d %H:%M}",
                    decimal(entry.size),
                    f"{entry.rows:,}",
                    str(entry.folds),
                    ", ".join(entry.labels),
                    entry.source or "(unfinished)",
                ]
                for entry in entries
            ),
        )
    blocks, taken = shards.usage()
    if taken:
        say(f"{shards.location()} holds {counted(blocks, 'block')}, {decimal(taken)}.")


def clear() -> None:
    """Delete the cached blocks of shards, and the encoded tables that no running sweep uses."""
    from feedline.data.corpus.shards import folder as shards
    from feedline.tabular.encoding import cache

    cleared = cache.clear()
    size = decimal(sum(entry.size for entry in cleared.removed))
    say(f"Removed {counted(len(cleared.removed), 'table')}, {size}.")
    if cleared.kept:
        say(f"Kept {counted(len(cleared.kept), 'table')} in use.")
    blocks, taken = shards.usage(clear=True)
    if taken:
        say(f"Removed {counted(blocks, 'block')} of shards, {decimal(taken)}.")
