"""The list of commands."""

from typing import Annotated

import typer

from feedline import __version__
from feedline.cli import cache, compare, export, runs, sweeps
from feedline.cli.failures import explained

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    sweeps.tune,
    sweeps.init,
    sweeps.check,
    runs.show,
    compare.compare,
    runs.predict,
    export.export,
    runs.replay,
    runs.report,
    sweeps.schema,
):
    app.command()(explained(command))

cache_app = typer.Typer(help="List or clear the encoded tables that sweeps reuse.")
cache_app.callback(invoke_without_command=True)(explained(cache.default))
cache_app.command("list")(explained(cache.list_entries))
cache_app.command("clear")(explained(cache.clear))
app.add_typer(cache_app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"feedline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Tune a PyTorch model on a table, sweep a command, and look at the results of any sweep.

    Begin with: feedline tune DATA --label COLUMN
    """


def main() -> None:
    app(prog_name="feedline")
