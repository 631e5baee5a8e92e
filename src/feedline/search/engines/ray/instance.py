"""A private Ray instance whose life is that of one sweep: no shorter, and no longer."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray

from feedline.sharing.private_ray import private_ray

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
            stack.enter_context(private_ray(**options))
            node = ray._private.worker._global_node
            _end_by_force(node)
            stack.enter_context(_ended_with_driver(_descendants(node)))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield


def _descendants(node: Any) -> list[psutil.Process]:
    """The processes that Ray's own have started: its agents, and later its workers."""
    found = []
    for _, process in node.live_processes():
        with suppress(psutil.NoSuchProcess):
            found += psutil.Process(process.pid).children(recursive=True)
    return found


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


def _end_by_force(node: Any) -> None:
    """Ray would send each of its processes SIGTERM, and wait a second for it in vain."""
    kill_all = node.kill_all_processes

    def kill_now(**options: Any) -> None:
        descendants = _descendants(node)
        kill_all(**options | {"allow_graceful": False})
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()

    node.kill_all_processes = kill_now
