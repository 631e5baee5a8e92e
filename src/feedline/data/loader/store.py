"""The process group's key-value store, through which ranks talk without a collective call.

No call here blocks inside the store, and a TCP store gets a connection of its own. So any thread
may use it, and neither stalls torch nor is stalled by it.
"""

import json
import os
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

_MISSING = "?"  # This is no JSON value.


class GroupStore:
    """JSON values under keys, shared by the ranks of one group in one attempt of the job.

    The store is `closed` once its group is destroyed or its host has ended. It then waits for
    nothing, may drop what is posted, and never raises.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._failed = weakref.ref(group), False
        self._connection: Any = None
        self.lock = threading.RLock()
        self._token = uuid.uuid4().hex
        self._root = f"feedline/{self.world_size}/{_restarts()}"
        self._attempt: int | None = None
        self._posted: dict[str, str] = {}
        self._added: Counter[str] = Counter()

    @property
    def closed(self) -> bool:
        return self._failed or not _exists(self._group())

    def post(self, key: str, value: Any) -> None:
        """Set the value of `key`. It stays until it is removed, or released by all ranks."""
        with self.lock:
            text = self._posted[key] = json.dumps(value)
            self._call(lambda store: store.set(self._path(key), text))

    def post_first(self, key: str, value: Any) -> Any:
        """Set the value of `key` unless it has one. Return its value, or None once closed."""
        with self.lock:
            text = json.dumps(value)
            if not (found := self._call(lambda s: s.compare_set(self._path(key), "", text))):
                return None
            self._posted[key] = found.decode()
            return json.loads(found)

    def add(self, key: str, amount: int) -> int | None:
        """Add to the counter `key`, and return its total. Return None if the store is gone."""
        with self.lock:
            total: int | None = self._call(lambda store: store.add(self._path(key), amount))
            self._added[key] += amount
            if not self._added[key]:
                del self._added[key]
            return total

    def wait(self, keys: Iterable[str], timeout: float) -> dict[str, Any]:
        """Return the values of the `keys` that are there, once all are or `timeout` has passed."""
        missing, found = list(keys), {}
        deadline, pause = time.monotonic() + timeout, 0.001
        while True:
            if not self.closed:
                self._call(self._join)
            for key in missing:
                if (text := self._get(key)) is not None:
                    found[key] = json.loads(text)
            missing = [key for key in missing if key not in found]
            left = deadline - time.monotonic()
            if not missing or left <= 0 or self.closed:
                return found
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.25)

    def remove(self, key: str) -> None:
        """Delete `key` now."""
        with self.lock:
            self._posted.pop(key, None)
            self._added.pop(key, None)
            self._call(lambda store: store.delete_key(self._path(key)))

    def release(self, key: str) -> None:
        """Say, once, that this rank needs `key` no more. The last rank to say so deletes it."""
        counter = f"{key}/released"
        with self.lock:
            self._posted.pop(key, None)
            self._added.pop(key, None)
            if self._call(lambda store: store.add(self._path(counter), 1)) == self.world_size:
                self.remove(key)
                self.remove(counter)

    def _get(self, key: str) -> str | None:
        # Unlike `get`, this does not wait for a key that is missing.
        text = self._call(lambda store: store.compare_set(self._path(key), _MISSING, _MISSING))
        return None if text in (None, _MISSING.encode()) else text.decode()

    def _path(self, key: str) -> str:
        return f"{self._root}/{self._attempt}/{key}"

    def _call(self, operation: Callable[[Any], Any]) -> Any:
        with self.lock:
            # A connection outlives the group, so a rank can still say that it has ended.
            group: Any = self._group()
            if self._failed or not (self._connection or _exists(group)):
                return None
            try:
                # A reference to the group's own store would keep its server or its file alive.
                store = self._connection or group.get_group_store()
                if self._attempt is None:
                    if _is_tcp(store):
                        store = self._connection = store.clone()
                    self._join(store)
                return operation(store)
            except RuntimeError:  # torch's errors of the network and of the store.
                self._failed = True
                return None

    def _join(self, store: Any) -> None:
        """Take this rank's seat in the newest attempt, or begin another if the seat is taken.

        torchrun keeps its store across restarts, and its machines count those differently.
        """
        newest = f"{self._root}/attempt"
        while (attempt := int(store.compare_set(newest, "", "0"))) != self._attempt:
            seat = f"{self._root}/seat/{attempt}/{self.rank}"
            if store.compare_set(seat, "", self._token).decode() == self._token:
                self._attempt = attempt
                for key, text in self._posted.items():
                    store.set(self._path(key), text)
                for key, amount in self._added.items():
                    store.add(self._path(key), amount)
            else:
                store.compare_set(newest, str(attempt), str(attempt + 1))


_stores: weakref.WeakKeyDictionary[Any, GroupStore | None] = weakref.WeakKeyDictionary()
_opening = threading.Lock()


def group_store(group: Any = None, ranks: tuple[int, int] | None = None) -> GroupStore | None:
    """Return the store of `group`, or of the default group. Return None if there is none to use.

    `ranks` is a loader's rank and world size. If they are not the group's, the loader's other ranks
    are unknown, and so it has no store. Nor has a single rank, or a process that a rank has forked.
    """
    if not (dist.is_available() and dist.is_initialized()) or get_worker_info() is not None:
        return None
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or _is_inherited():
        return None
    with _opening:
        if group not in _stores:
            _stores[group] = GroupStore(group) if _has_store(group) else None
        store = _stores[group]
    return store if store and ranks in (None, (store.rank, store.world_size)) else None


def _has_store(group: Any) -> bool:
    # Under MPI, torch makes a group without a store. A fake group has no other ranks.
    if dist.get_world_size(group) < 2 or dist.get_backend(group) in ("mpi", "fake"):
        return False
    with suppress(RuntimeError):
        return group.get_group_store() is not None
    return False


def _exists(group: Any) -> bool:
    """Tell whether the group has not been destroyed. A DDP model may hold it beyond that."""
    with suppress(ValueError, TypeError):
        return group is not None and dist.get_backend(group) is not None
    return False


def _is_tcp(store: Any) -> bool:
    while isinstance(store, dist.PrefixStore):  # type: ignore[attr-defined]
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)  # type: ignore[attr-defined]


def _restarts() -> str:
    """Return torchrun's count of restarts, if the job has one machine and so one count."""
    is_common = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_common else "0"


_inherited: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_inherited() -> bool:
    return dist.group.WORLD in _inherited


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    for store in filter(None, _stores.values()):
        store.lock, store._failed = threading.RLock(), True
    if dist.is_available() and dist.is_initialized():
        _inherited.add(dist.group.WORLD)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
