"""Bringing a shared object's files to another Ray node, once, when that node first asks.

A `FileServer` on the owner's node reads the files in chunks, which cross in Ray's object store. A
`Mirror` on the asking node keeps them for all of that node's processes. So each machine holds one
copy, which may be larger than the object store, and a cluster of one node transfers nothing.

Both are named actors that outlive the trial that started them, and end soon after the owner's
handle does. A mirror's files have no name, so however it ends, it leaves nothing behind.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline.data.sharing import files
from feedline.data.sharing.location import Location
from feedline.data.table.columns import Array
from feedline.errors import SharingError

NAMESPACE = "feedline"
CHUNK_BYTES = 16 << 20
_CHUNKS_IN_FLIGHT = 3
_POLL_SECONDS = 1.0
_remote: Any = cache(ray.remote)


def locate(location: Location, fingerprint: str | None) -> Path:
    """Return this node's copy of a table's file, or of the object's if `fingerprint` is None."""
    if path := held(location, fingerprint).path():
        return path
    raise location.gone()


def held(location: Location, fingerprint: str | None) -> files.OpenFile:
    """Return that copy, or a scratch file, in a form that processes outside Ray can open too."""
    node = ray.get_runtime_context().get_node_id()
    for tries_left in (2, 1, 0):
        try:
            file: files.OpenFile | None = ray.get(
                _actor(Mirror, location, node).locate.remote(fingerprint)
            )
        except (RayTaskError, RayActorError) as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, SharingError):
                raise error.cause from None
            # The mirror may have been killed, and the next try starts another.
            if not tries_left:
                raise _failed(location, error) from error
        else:
            if file is None:
                break
            if file.path():
                return file
    raise location.gone()


class FileServer:
    """The actor that reads the owner's files for other nodes."""

    def __init__(self, location: Location) -> None:
        self._location = location
        _exit_unless(location.is_live)

    def is_live(self) -> bool:
        return self._location.is_live()

    def size(self, fingerprint: str | None) -> int:
        return self._location.locate(fingerprint).stat().st_size

    def read(self, fingerprint: str | None, start: int) -> Array:
        return np.fromfile(self._location.locate(fingerprint), np.uint8, CHUNK_BYTES, offset=start)


class Mirror:
    """The actor that holds a node's copies. Its calls run in turn, so a file is fetched once."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._files: dict[str | None, BinaryIO] = {}
        hosts = [
            node["NodeID"]
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"] and node["NodeManagerHostname"] == location.machine.host
        ]
        # Several nodes may have the owner's host name, and this one is the least likely.
        hosts.sort(key=ray.get_runtime_context().get_node_id().__eq__)
        servers = (_actor(FileServer, location, node) for node in hosts)
        self._server: Any = next(filter(_is_live, servers), None)
        _exit_unless(lambda: _is_live(self._server))

    def locate(self, fingerprint: str | None) -> files.OpenFile | None:
        """Return the copy, or None if the owner has closed the object."""
        if not _is_live(self._server):
            return None
        if fingerprint not in self._files and fingerprint in self._location.scratch:
            self._files[fingerprint] = files.reserve(self._location.scratch_size, named=False)
        elif fingerprint not in self._files:
            size = ray.get(self._server.size.remote(fingerprint))
            self._files[fingerprint] = files.store(
                size, lambda file: self._fetch(fingerprint, size, file), named=False
            )
        return files.OpenFile.of(self._files[fingerprint])

    def _fetch(self, fingerprint: str | None, size: int, file: BinaryIO) -> None:
        coming: deque[Any] = deque()
        for start in range(0, size, CHUNK_BYTES):
            coming.append(self._server.read.remote(fingerprint, start))
            if len(coming) == _CHUNKS_IN_FLIGHT:
                file.write(ray.get(coming.popleft()))
        while coming:
            file.write(ray.get(coming.popleft()))


def _actor(kind: type, location: Location, node: str) -> Any:
    options = _remote(kind).options(
        name=f"{kind.__name__}-{location.name}-{node}",
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    )
    return options.remote(location)


def _is_live(server: Any) -> bool:
    with suppress(RayError):
        return server is not None and bool(ray.get(server.is_live.remote()))
    return False


def _exit_unless(needed: Callable[[], bool]) -> None:
    """End the calling actor once it is no longer needed."""
    actor = ray.get_runtime_context().current_actor

    def watch() -> None:
        try:
            time.sleep(_POLL_SECONDS)
            while needed():
                time.sleep(_POLL_SECONDS)
        finally:
            ray.kill(actor)

    threading.Thread(target=watch, daemon=True).start()


def _failed(location: Location, error: Exception) -> SharingError:
    return SharingError(
        f"The shared object {location.name} could not be fetched from {location.machine.host}. "
        "Check that feedline is installed on every node, and that the object is still open."
        f"\n{error}"
    )
