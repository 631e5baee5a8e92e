"""A private Ray instance whose life is that of one sweep: no shorter, and no longer."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

from feedline.sharing.private_ray import kill_at_shutdown, private_ray

_NICENESS = "RAY_worker_niceness"


@contextmanager
def sweeps_instance(**options: Any) -> Iterator[None]:
    """Like `private_ray`, but deaf to SIGTERM.

    Slurm sends that to every process of a job, and the checkpoints still have to cross Ray.
    """
    with ExitStack() as stack:
        if _NICENESS not in os.environ:  # Ray's workers would yield to every other process.
            os.environ[_NICENESS] = "0"
            stack.callback(os.environ.pop, _NICENESS, None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Children inherit it.
        try:
            others = set(psutil.Process().children())
            stack.enter_context(private_ray(**options))
            kill_at_shutdown()
            rays = set(psutil.Process().children()) - others
            agents = [agent for process in rays for agent in process.children(recursive=True)]
            stack.enter_context(_ended_with_driver(agents))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield


@contextmanager
def _ended_with_driver(agents: list[psutil.Process]) -> Iterator[None]:
    """Ray's agents would outlive a killed driver by a minute, trying to tell it so."""
    command = ["sh", "-c", 'read -r _; kill -9 "$@"', "sh", *(str(agent.pid) for agent in agents)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()
