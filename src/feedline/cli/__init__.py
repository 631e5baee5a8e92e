"""The `feedline` command. Each command imports what it needs when it runs, so help is quick."""

from feedline.cli.app import main

__all__ = ["main"]
