"""Finding the rank that waits longest for its data, through the group's store.

The ranks share one entry for each loader. A rank writes it if it is its own already, or if it waits
for longer than the rank in it. So the store sees nothing of ranks that hardly wait, and one read
answers for any number of ranks. An entry that a race has overwritten is back after the next round.
"""

import time

from feedline.data.loader.advice import advise, advise_of_rank
from feedline.data.loader.meter import Meter
from feedline.data.loader.store import GroupStore

_LONGEST_INTERVAL = 30.0


class SlowRanks:
    """One rank's side, for the loader that all ranks know by this `name`."""

    def __init__(self, store: GroupStore, name: str, meter: Meter) -> None:
        self._store, self._key, self._meter = store, f"waiting/{name}", meter
        self._due, self._is_posted = 0.0, False

    def tick(self) -> None:
        """Post this rank's waiting if that is due. Only the monitor's thread calls this."""
        meter, store = self._meter, self._store
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + min(meter.elapsed / 10, _LONGEST_INTERVAL)
        measured = meter.recent()
        if measured.matters or self._is_posted:
            rank, share, _ = self._entry()
            self._is_posted = rank == store.rank or (measured.matters and measured.share > share)
            if self._is_posted:
                advice = advise(measured, meter.setup, f"Rank {store.rank}")
                store.post(self._key, [store.rank, measured.share if advice else 0.0, advice])

    def advice(self) -> str | None:
        """Return the advice for a rank that holds this one up, or else this rank's own."""
        own, (rank, share, advice) = self._meter.recent(), self._entry()
        if rank != self._store.rank and (found := advise_of_rank(own.share, share, advice)):
            return found
        return advise(own, self._meter.setup, f"Rank {self._store.rank}")

    def _entry(self) -> tuple[int, float, str]:
        rank, share, advice = self._store.wait([self._key], 0).get(self._key, (-1, 0.0, ""))
        return rank, share, advice
