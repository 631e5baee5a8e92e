"""From an exception to one message and an exit status."""

import functools
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from feedline.common.formatting import printable
from feedline.common.streams import SafeStream
from feedline.errors import FeedlineError, WorkFailed, is_out_of_room
from feedline.sweeps.search.signals import Interrupted

WORK_FAILED = 1
BAD_INPUT = 2
SIGNALLED = 128


def explained(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, ending without a traceback unless it was given `--debug`."""

    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> None:
        for stream in (sys.stdout, sys.stderr):  # A terminal may lack some of the data's letters.
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        try:
            with _cleaning_up_on_signals(), _printing():
                command(*args, **options)
        except FeedlineError as error:
            if options.get("debug"):
                _tell("".join(traceback.format_exception(error)))
            _tell(f"Error: {error}")
            raise typer.Exit(WORK_FAILED if isinstance(error, WorkFailed) else BAD_INPUT) from None
        except Interrupted as interruption:
            _tell(str(interruption))
            raise typer.Exit(SIGNALLED + interruption.number) from None
        except KeyboardInterrupt as interruption:
            number = interruption.number if isinstance(interruption, _Signalled) else signal.SIGINT
            _tell(f"Stopped by {number.name}.")
            raise typer.Exit(SIGNALLED + number) from None

    return run


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = signal.Signals(number)


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the command as Ctrl-C does, which removes unfinished files."""
    # A signal that the caller ignores, as nohup does, stays ignored.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]

    def handle(number: int, frame: object) -> None:
        raise _Signalled(number)

    for number in numbers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _printing() -> Iterator[None]:
    """End as other commands do when the reader of the results has gone, or their disk is full."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise typer.Exit(SIGNALLED + signal.SIGPIPE) from None
    except OSError as error:
        if not is_out_of_room(error):
            raise
        what = error.filename or "the output"
        raise WorkFailed(f"Cannot write {what}: {error.strerror or error}. Make room.") from error
    finally:
        SafeStream(sys.stdout).flush()


def _tell(text: str) -> None:
    print(printable(text, lines=True), file=SafeStream(sys.stderr), flush=True)
