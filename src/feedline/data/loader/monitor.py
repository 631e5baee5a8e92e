"""Finding out, through the group's store, whether all ranks run the same passes.

Each rank adds one to a counter that is named after the facts of the pass it has begun. A pass is
settled once all ranks have. Until then a rank reads the status of a few others, which shows one of
three things:

- A rank has begun the same pass of the same loader with other facts. That is an error at once.
- A rank is absent: it has ended, or it waits in a collective call that this rank has not reached.
- A rank is late, or runs its loaders in another order. The check continues in the background.
"""

import atexit
import ctypes
import json
import math
import os
import sys
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from feedline.common.identity import digest_of
from feedline.data.loader import mismatches
from feedline.data.loader.activity import ThreadWatch, collective_counts, is_ahead
from feedline.data.loader.meter import Meter
from feedline.data.loader.mismatches import WAIT_VARIABLE
from feedline.data.loader.slow_ranks import SlowRanks
from feedline.data.loader.store import GroupStore
from feedline.errors import ArgumentError

Status = dict[str, Any]

_DEFAULT_SECONDS = 300.0  # Half of NCCL's timeout, so that this error comes before that one.
_BLOCKED_SECONDS = 1.0
_SECONDS_AT_EXIT = 5.0
_NEIGHBOURS = 4


def wait_seconds() -> float:
    """Return how long a rank waits for the others. At 0, the ranks do not check each other."""
    text = os.environ.get(WAIT_VARIABLE, "").strip()
    try:
        seconds = float(text or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ArgumentError(f"{WAIT_VARIABLE} is {text!r}. It must be a number of seconds.")
    return seconds


@dataclass(eq=False)
class BegunPass:
    """A pass as the other ranks see it.

    `name` is the same for the same pass of the same loader. The `facts` must agree, and the `hints`
    may explain why they do not. Ranks may leave out a pass that is not `required`.
    """

    name: str
    facts: dict[str, Any]
    hints: dict[str, Any]
    required: bool
    waits: bool
    digest: str = ""
    number: int = 0
    deadline: float = 0.0
    collectives: dict[str, int] = field(default_factory=dict)
    beats: dict[int, int | None] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"passes/{self.digest}/{self.number}"

    def posted(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("name", "facts", "hints", "digest", "number")}


class RankMonitor:
    """This rank's side of the check in one group. Its thread leaves what it finds in `error`."""

    def __init__(self, store: GroupStore) -> None:
        self.error: ArgumentError | None = None
        self.watch = ThreadWatch()
        self._store, self._process = store, os.getpid()
        self._slow_ranks: WeakSet[SlowRanks] = WeakSet()
        following = ((store.rank + step + 1) % store.world_size for step in range(_NEIGHBOURS))
        self._peers = sorted({0, *following} - {store.rank})
        self._tick = max(0.1, store.world_size / 200)  # All ranks share one server.
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._begun: Counter[str] = Counter()
        self._unsettled: list[BegunPass] = []
        self._refused: deque[BegunPass] = deque(maxlen=4)
        self._awaited: list[BegunPass] = []
        self._blocked_in: dict[str, int] | None = None
        self._posted_state: object = None
        self._ended = False
        self._seconds = wait_seconds()
        self._beat, self._posted_at = 0, -math.inf
        self._printed: ArgumentError | None = None
        self._thread = threading.Thread(target=self._run, name="feedline ranks", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def compare_waiting(self, name: str, meter: Meter) -> SlowRanks:
        """Tell the other ranks how long this one waits for a loader, while the result is kept."""
        with self._lock:
            self._slow_ranks.add(slow_ranks := SlowRanks(self._store, name, meter))
        return slow_ranks

    def begin(self, this: BegunPass) -> None:
        """Post a pass. This waits for no other rank."""
        with self._lock:
            self._seconds = wait_seconds()
            this.digest = digest_of([json.dumps([this.required, this.facts], sort_keys=True)])
            this.number, this.collectives = self._begun[this.digest], collective_counts()
            this.deadline = time.monotonic() + self._seconds
            self._begun[this.digest] += 1
            self._unsettled.append(this)
            # The status goes first, so a rank that is counted is never taken for absent.
            self._post()
            if self._store.add(this.key, 1) == self._store.world_size:
                self._settle(this)

    def wait(self) -> None:
        """At the end of a pass, wait a bounded time for the ranks that have yet to begin one."""
        began, pause = time.monotonic(), 0.001
        with self._lock:
            self._awaited = [this for this in self._unsettled if this.waits]
            for this in self._awaited:
                this.deadline = began + self._seconds
        try:
            while True:
                with self._lock:
                    self._review(read_statuses=not self._awaited or pause == self._tick)
                    if self.error is not None or not self._awaited:
                        break
                time.sleep(pause)
                pause = min(2 * pause, self._tick)
        finally:
            self._awaited = []
        self.raise_error()

    def raise_error(self) -> None:
        with self._lock:
            error, self.error = self.error, None
        if error is not None:
            raise error

    def _review(self, *, read_statuses: bool = True) -> None:
        """Settle the passes that all ranks have begun, and judge the others."""
        if not self._unsettled:
            return
        # The statuses are read first, since a rank drops a pass from its own once it is settled.
        statuses = self._statuses() if read_statuses else None
        for this in list(self._unsettled):
            if self._store.add(this.key, 0) in (None, self._store.world_size):
                self._settle(this)
            elif statuses is not None and self.error is None:
                self._judge(this, statuses)

    def _statuses(self) -> dict[int, Status | None]:
        found = self._store.wait((f"status/{rank}" for rank in self._peers), 0)
        return {rank: found.get(f"status/{rank}") for rank in self._peers}

    def _judge(self, this: BegunPass, statuses: dict[int, Status | None]) -> None:
        missing = {rank: status for rank, status in statuses.items() if not _lists(status, this)}
        own, is_due = self._store.rank, time.monotonic() >= this.deadline
        for rank, status in missing.items():
            if (other := self._counterpart(this, status)) is not None:
                return self._refuse(this, mismatches.differing(own, this.posted(), rank, other))
        for rank, status in missing.items():
            if (sign := self._sign_of_absence(this, rank, status, is_due=is_due)) is not None:
                if not this.required:
                    return self._withdraw(this)
                return self._refuse(this, mismatches.absent(own, this.posted(), rank, sign))
        if is_due and not this.required:
            return self._withdraw(this)
        if is_due:
            this.deadline, this.beats = time.monotonic() + self._seconds, {}
        if is_due or any(map(self._waits_for_this_rank, missing.values())):
            self._stop_waiting(this)
        return None

    def _counterpart(self, this: BegunPass, status: Status | None) -> dict[str, Any] | None:
        """Return the pass that another rank has begun in place of this one."""
        for other in [*status["unsettled"], *status["refused"]] if status else ():
            is_another = other["digest"] != this.digest and not self._has_begun(other)
            if other["name"] == this.name and is_another:
                return dict(other)
        return None

    def _sign_of_absence(
        self, this: BegunPass, rank: int, status: Status | None, *, is_due: bool
    ) -> str | None:
        beat = None if status is None else status["beat"]
        is_alive = beat != this.beats.setdefault(rank, beat)
        if status is not None and status["ended"]:
            return "has ended without it"
        blocked_in = status and this in self._awaited and status["blocked_in"]
        if blocked_in and is_ahead(blocked_in, collective_counts()):
            return "waits in a collective call without it"
        if not is_due:
            return None
        if (
            status is not None
            and is_alive
            and not is_ahead(status["collectives"], this.collectives)
        ):
            return None
        return f"has not begun it within {self._seconds:g} s"

    def _waits_for_this_rank(self, status: Status | None) -> bool:
        passes = status["unsettled"] if status and status["waiting"] else ()
        return not all(map(self._has_begun, passes))

    def _has_begun(self, posted: dict[str, Any]) -> bool:
        return bool(self._begun[posted["digest"]] > posted["number"])

    def _stop_waiting(self, this: BegunPass) -> None:
        self._awaited = [other for other in self._awaited if other is not this]

    def _settle(self, this: BegunPass) -> None:
        self._stop_waiting(this)
        self._unsettled.remove(this)
        self._store.release(this.key)

    def _withdraw(self, this: BegunPass) -> None:
        self._stop_waiting(this)
        self._unsettled.remove(this)
        if self._store.add(this.key, -1) == 0:
            self._store.remove(this.key)

    def _refuse(self, this: BegunPass, message: str) -> None:
        """Take the pass back, so that a program that handles the error can continue."""
        self._withdraw(this)
        if self._begun[this.digest] == this.number + 1:
            self._begun[this.digest] -= 1
        self._refused.append(this)
        self._post()
        self.error = ArgumentError(message)

    def _post(self) -> None:
        self._beat, self._posted_at = self._beat + 1, time.monotonic()
        state = self._posted_state = self._state()
        status = {
            "unsettled": [this.posted() for this in self._unsettled],
            "refused": [this.posted() for this in self._refused],
            "collectives": collective_counts(),
            "beat": self._beat,
        }
        self._store.post(f"status/{self._store.rank}", status | state)

    def _state(self) -> dict[str, Any]:
        """Return the part of the status whose changes are posted at once."""
        return {
            "waiting": bool(self._awaited),
            "blocked_in": self._blocked_in,
            "ended": self._ended,
        }

    def _run(self) -> None:
        while not (self._stopping.wait(self._tick) or self._store.closed):
            counts = collective_counts()
            is_blocked = self.watch.seconds_in_collective(counts) >= _BLOCKED_SECONDS
            with self._lock:
                self._blocked_in = counts if is_blocked else None
                is_old = time.monotonic() - self._posted_at > min(self._seconds / 4 or 30, 30)
                if is_old or self._state() != self._posted_state:
                    self._post()
                if not self._awaited:
                    self._review()
                if is_blocked:
                    self._print_error()
                compared = list(self._slow_ranks)
            while compared:
                compared.pop().tick()
        with self._lock:
            self._ended = True
            self._post()

    def _print_error(self) -> None:
        """Show the error that the training loop may never come back to raise."""
        if self.error not in (None, self._printed):
            self._printed = self.error
            print(f"feedline: {self.error}", file=sys.stderr, flush=True)

    def _end(self) -> None:
        """Stop the thread, which must not be inside torch when the interpreter ends."""
        if os.getpid() != self._process:
            return
        self._stopping.set()
        self._thread.join(_SECONDS_AT_EXIT)
        if hasattr(sys, "last_value"):  # The program ends with an error of its own.
            return
        deadline = time.monotonic() + _SECONDS_AT_EXIT
        while self.error is None and any(this.required for this in self._unsettled):
            self._review()
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
        if self.error is not None:
            self._print_error()
            _end_with_failure()


def _end_with_failure() -> None:
    """Make the exit status 1, once Python has run its other exit handlers and closed its files.

    Python ignores a `SystemExit` from such a handler, so this leaves one to the C library.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _lists(status: Status | None, this: BegunPass) -> bool:
    passes = status["unsettled"] if status else ()
    return any((other["digest"], other["number"]) == (this.digest, this.number) for other in passes)


_monitors: dict[GroupStore, RankMonitor] = {}


def monitor_of(store: GroupStore) -> RankMonitor:
    """Return the store's monitor, and start it if this is its first use."""
    with store.lock:
        if store not in _monitors:
            _monitors[store] = RankMonitor(store)
        return _monitors[store]
