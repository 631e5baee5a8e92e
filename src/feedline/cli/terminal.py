"""Results on standard output. Whatever the user's data holds is shown as text, never acted on."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from feedline.common import atomic
from feedline.common.formatting import printable


def say(text: str = "", style: str = "") -> None:
    text = printable(text, lines=True)
    if style and sys.stdout.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(soft_wrap=True).print(Text(text, style))
    else:
        print(text)


def say_written(path: Path, text: str) -> None:
    """Confirm an output file, but never inside it."""
    with redirect_stdout(sys.stderr if atomic.is_open_as(path, 1) else sys.stdout):
        say(text)


def print_file(text: str) -> None:
    """The content of a file, which is UTF-8 whatever the locale, unless a terminal shows it."""
    if sys.stdout.isatty():
        text = printable(text, lines=True)
    elif hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text, end="")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped, so that a line can be copied or searched."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, cells in enumerate(lines):
        say("  " + "  ".join(map(set_cell_size, cells, widths)).rstrip(), "" if index else "bold")
