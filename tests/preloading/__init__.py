"""A stand-in for `python` whose processes begin with torch already imported.

A server imports the slow libraries once. `Python.path` is a launcher with the interpreter's command
line, which has the server fork a process for the program. That process gets the launcher's
arguments, variables, working directory, open files and process group. The launcher passes signals
on to it, takes it along when it is killed, and ends as it ends. The process has the launcher as its
`sys.executable`, so the workers of a sweep and the ranks of torchrun are forked too.

It differs from a fresh interpreter in three ways: the libraries are in `sys.modules`, all processes
have one hash seed, and their parent is the server. A test of these must start `FRESH_PYTHON`.
To signal a program as a terminal does, start it with `process_group=0`.
"""

import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

FRESH_PYTHON = sys.executable
_HERE = Path(__file__).parent


class Python(ExitStack):
    """Until `preload` has run, `path` starts fresh interpreters."""

    def __init__(self):
        super().__init__()
        # pytest's own folders are too long for a socket's path.
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="preloaded-"))
        self.path = f"{self._folder}/python"
        command = shlex.join([FRESH_PYTHON, "-IS", str(_HERE / "launcher.py"), self._folder])
        Path(self.path).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        Path(self.path).chmod(0o700)

    def preload(self, *modules, base=FRESH_PYTHON):
        """Start the server with the interpreter `base`. No module may start a thread at import."""
        import torch

        if sys.platform != "linux" or torch.cuda.is_available():  # CUDA does not survive a fork.
            return self
        server = subprocess.Popen(
            [base, "-P", _HERE / "server.py", self._folder, *modules],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            stdin=subprocess.PIPE,  # The server ends when this closes.
            stdout=subprocess.PIPE,
            process_group=0,
        )
        assert self.enter_context(server).stdout.readline(), "The server has not started."
        return self

    @contextmanager
    def as_executable(self):
        """Have `subprocess` and `multiprocessing` start it, wherever they would start Python."""
        before = sys.executable
        try:
            sys.executable = self.path
            multiprocessing.set_executable(self.path)
            yield self.path
        finally:
            sys.executable = before
            multiprocessing.set_executable(before)


def processes_in(folder):
    """The other processes whose working directory is `folder`."""
    found = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]
    return [each for each in found if each.pid != os.getpid()]
