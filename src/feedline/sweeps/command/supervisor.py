"""The program between a worker and a command. It leaves none of the command's processes behind.

It ends them when the command has ended, or when its own standard input closes, as it also does if
the worker is killed. On Linux it adopts their orphans, so not even a daemon escapes it.

Its arguments are the command's `PYTHONPATH` and the command. It exits with the command's status, as
a shell would give it.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_END, _MOST_KILLS = 5, 10
_ending = threading.Lock()


def main() -> int:
    python_path, *arguments = sys.argv[1:]
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, the command does not inherit this.
    # Either process may be killed, as Ray kills a worker's own children. The other then cleans up.
    inner = os.fork()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if inner:
        return _wait_for(inner)
    for name in ("PYTHONPATH", "OPENBLAS_NUM_THREADS"):  # These are set for a worker alone.
        os.environ.pop(name, None)
    os.environ.update({"PYTHONPATH": python_path} if python_path else {}, PYTHONUNBUFFERED="1")
    try:
        command = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"Cannot run {arguments[0]}: {error.strerror}.", file=sys.stderr)
        return 127
    threading.Thread(target=_end_with_worker, daemon=True).start()
    return _wait_for(command.pid)


def _wait_for(child: int) -> int:
    """Return the child's status, once no other descendant is left either."""
    ended, status = 0, 1
    with suppress(ChildProcessError):  # The other thread has reaped it.
        while ended != child:
            ended, status = os.wait()
    _end_all()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _end_with_worker() -> None:
    os.read(0, 1)
    _end_all()


def _end_all() -> None:
    """Send SIGTERM to every descendant, and SIGKILL to those that are left after a while."""
    alive: list[psutil.Process] = []
    with _ending:
        for number in (signal.SIGTERM, *[signal.SIGKILL] * _MOST_KILLS):
            if not (alive := [*{*alive, *psutil.Process().children(recursive=True)}]):
                return
            for process in alive:
                with suppress(psutil.Error):
                    process.send_signal(number)
            _, alive = psutil.wait_procs(alive, _SECONDS_TO_END if number == signal.SIGTERM else 1)


if __name__ == "__main__":
    sys.exit(main())
