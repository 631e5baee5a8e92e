"""Stands for a process that the server forks. It imports little, to start in milliseconds."""

import marshal
import os
import signal
import socket
import sys
from contextlib import suppress

# An interpreter reads these at its start, so a fork cannot follow them.
READ_AT_START = {"PYTHONIOENCODING", "PYTHONUTF8", "PYTHONWARNINGS"}
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def needs_fresh_interpreter(program):
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return (
        not program
        or (program[0].startswith("-") and program[0] not in ("-c", "-m"))
        or os.environ.get("PYTHONHASHSEED", "0") != "0"  # The server has this one.
        or not READ_AT_START.isdisjoint(os.environ)
        or any(os.path.exists(f"{folder}/sitecustomize.py") for folder in folders)  # noqa: PTH110
    )


def main(folder, *arguments):
    options, program = [], list(arguments)
    while program and program[0] in ("-u", "-P"):
        options.append(program.pop(0))
    files = [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208
    files = [number for number in files if os.path.exists(f"/dev/fd/{number}")]  # noqa: PTH110
    server = socket.socket(socket.AF_UNIX)
    if needs_fresh_interpreter(program) or server.connect_ex(f"{folder}/socket"):
        os.execv(sys.executable, [sys.executable, *arguments])

    request = {
        "options": options,
        "program": program,
        "variables": dict(os.environ),
        "directory": os.getcwd(),  # noqa: PTH109
        "files": files,
        "group": os.getpgrp(),
        "blocked": [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)],
    }
    gate, gatekeeper = os.pipe()  # The program starts when this closes.
    socket.send_fds(server, [b"."], [*files, gate])
    server.sendall(marshal.dumps(request))
    for number in files:  # Or a pipe would stay open after the program has closed it.
        os.close(number)

    def pass_on(number, frame):
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    with server.makefile() as answers:
        pid, group = map(int, answers.readline().split())
        if group != os.getpgrp():  # The program gets the group's signals itself, and only once.
            os.setpgid(0, group)
        for number in CATCHABLE:
            signal.signal(number, pass_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CATCHABLE)
        os.close(gatekeeper)
        status = int(answers.readline())
    if status < 0:
        if -status in CATCHABLE:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
