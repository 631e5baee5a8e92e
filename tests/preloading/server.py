"""Imports the given modules, and forks a process for each launcher that connects."""

import fcntl
import gc
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType


def serve(listener):
    """Return a launcher's request, in the process that was forked for it."""
    running = {}  # By its pidfd, each process's id and its launcher.
    watched = {}  # The process of each launcher that is still alive.
    while 0 not in (ready := select.select([0, listener, *running, *watched], [], [])[0]):
        for launcher in watched.keys() & ready:
            os.kill(watched.pop(launcher), signal.SIGKILL)
        for pidfd in running.keys() & ready:
            pid, launcher = running.pop(pidfd)
            watched.pop(launcher, None)
            os.close(pidfd)
            with launcher, suppress(ConnectionError):
                launcher.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        if listener in ready:
            launcher = listener.accept()[0]
            files = socket.recv_fds(launcher, 1, 250)[1]
            with suppress(EOFError, ConnectionError), launcher.makefile("rb") as stream:
                request = marshal.load(stream)  # A launcher may be killed before it has asked.
                if not (pid := os.fork()):
                    stream.close()
                    join_group(launcher, request["group"])
                    for each in (listener, launcher, *(other for _, other in running.values())):
                        each.close()
                    for pidfd in running:
                        os.close(pidfd)
                    with os.fdopen(files.pop(), "rb") as gate:
                        gate.read()
                    renumber(files, request["files"])
                    return request
                running[os.pidfd_open(pid)], watched[launcher] = (pid, launcher), pid
            for number in files:
                os.close(number)
    for pid, _ in running.values():
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def join_group(launcher, group):
    """Take the launcher's place in its group, and tell it which group it is to be in."""
    try:
        servers = os.getpgrp()
        os.setpgid(0, group)
        group = servers
    except PermissionError:  # It is in another session, so it stays and passes on all signals.
        os.setsid()
    with suppress(ConnectionError):
        launcher.sendall(b"%d %d\n" % (os.getpid(), group))


def renumber(files, numbers):
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*files, *numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def python_path():
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return [os.path.abspath(entry) for entry in entries]  # noqa: PTH100


def start_as(request):
    """Give this process the state in which a fresh interpreter would start."""
    import numpy as np
    import torch

    own_path = python_path()
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.path[:] = [*python_path(), *(entry for entry in sys.path if entry not in own_path)]
    invalidate_caches()
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))

    unbuffered = "-u" in request["options"] or bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    for number, name in [(1, "stdout"), (2, "stderr")]:
        stream = io.TextIOWrapper(
            open(number, "wb", 0 if unbuffered else -1, closefd=False),  # noqa: SIM115
            errors=getattr(sys, name).errors,
            line_buffering=name == "stderr" or os.isatty(number),
            write_through=unbuffered,
        )
        vars(sys).update({name: stream, f"__{name}__": stream})
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])


def run(options, first, *rest):
    sys.orig_argv = [sys.executable, *options, first, *rest]
    if "-P" not in options:
        folder = {"-c": "", "-m": str(Path.cwd())}.get(first, str(Path(first).resolve().parent))
        sys.path.insert(0, folder)
    sys.argv = [first, *(rest[1:] if first in ("-c", "-m") else rest)]
    main = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], vars(main))
    else:
        main.__file__ = str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


def main(folder, *modules):
    gc.disable()
    for name in modules:
        import_module(name)
    gc.freeze()  # Or each fork's collections would copy the pages of all these objects.
    gc.enable()
    sys.executable = f"{folder}/python"
    listener = socket.create_server(f"{folder}/socket", family=socket.AF_UNIX)
    print("ready", flush=True)
    request = serve(listener)
    start_as(request)
    run(request["options"], *request["program"])


if __name__ == "__main__":
    main(*sys.argv[1:])
