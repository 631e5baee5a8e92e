"""How the ranks of a job come to use one seed for a loader, without a collective call.

The first value under a key of the store holds for everybody, so ranks that ask for the same key
always agree. The others give rank 0 time to be the first, which makes the seed reproducible. The
store is that of the whole job, so that ranks in different data-parallel groups agree too.

Loaders have no names, so a key is a loader's description and a count of those that share it:

- The seed of a loader's passes is under the count of the loaders that have begun a pass. Neither
  a loader that only one rank builds nor another order of building changes that count.
- Rank 0 also posts its draw under the count of the loaders that were built. That serves a rank
  that peeks, saves a state or begins a pass while rank 0 is busy.
"""

from collections import Counter
from typing import Self
from weakref import WeakKeyDictionary

from feedline.data.loader.monitor import wait_seconds
from feedline.data.loader.options import Options
from feedline.data.loader.store import GroupStore, group_store
from feedline.data.order import derive_seed
from feedline.errors import ArgumentError

_SECONDS_FOR_RANK_0 = 2
"""The wait for a post that may never come, since rank 0 may have no such loader or pass."""
_SECONDS_FOR_FIRST_RANK = 60
"""The wait for the first of the loader's own ranks."""

_counts: WeakKeyDictionary[GroupStore, Counter[tuple[str, int]]] = WeakKeyDictionary()


class SeedAgreement:
    """One rank's part in agreeing on the seed of one loader."""

    def __init__(self, store: GroupStore, options: Options, description: str, draw: int) -> None:
        self._store, self.ranks = store, options.ranks()
        # Ranks with rows of their own may build unequally many loaders.
        self._has_leader = self.ranks[0] > 0 and not options.sharded
        self._group_store = None if options.group is None else group_store(options.group)
        self._name = f"seed/{derive_seed(description, self.ranks[1]):x}"
        self._built = self._next_key(store, "built")
        self._seen: int | None = None
        self._propose(draw)

    @classmethod
    def open(cls, options: Options, description: str, draw: int) -> Self | None:
        """Return None if the loader is this process's alone, or if there is no store."""
        if (store := group_store()) is None:
            return None
        world_size = options.ranks()[1]
        is_alone = world_size == 1 and options.group is None and options.rank is None
        if is_alone or store.world_size < world_size:
            return None
        return cls(store, options, description, draw)

    def redraw(self, draw: int) -> None:
        """Replace the draw. The other ranks run the same script, and so they do that too."""
        self._built += "/redrawn"
        self._propose(draw)

    def look(self) -> int:
        """Return the seed that the first pass will have, unless the ranks built other loaders."""
        if self._seen is None:
            longest = min(_SECONDS_FOR_FIRST_RANK, wait_seconds() or _SECONDS_FOR_FIRST_RANK)
            self._store.wait([self._built], longest if self._has_leader else _SECONDS_FOR_RANK_0)
            self._seen = _first(self._store, self._built, self._draw)
        return self._seen

    def settle(self) -> int:
        """Return the seed of the loader's passes. Call this once, as the first one begins."""
        key = self._next_key(self._store, "begun")
        if (store := self._group_store) is None:
            return self._settle_in_job(key)
        # Ranks that are in several groups count differently in the job, but alike in each group.
        own_key = self._next_key(store, "begun in group")
        if store.rank and (found := store.wait([own_key], 2 * _SECONDS_FOR_RANK_0)):
            return int(found[own_key])
        return _first(store, own_key, self._settle_in_job(key))

    def _settle_in_job(self, key: str) -> int:
        if self._store.rank == 0:
            return _first(self._store, key, self._draw)
        if found := self._store.wait([key], _SECONDS_FOR_RANK_0):
            return int(found[key])
        if not self._has_leader and self._seen is None:  # It has waited for rank 0 already.
            self._seen = _first(self._store, self._built, self._draw)
        return _first(self._store, key, self.look())

    def _propose(self, draw: int) -> None:
        self._draw = draw
        self._seen = None
        if self._store.rank == 0:
            self._store.post_first(self._built, draw)
            self._seen = draw

    def _next_key(self, store: GroupStore, event: str) -> str:
        counts, name = _counts.setdefault(store, Counter()), f"{self._name}/{event}"
        counts[name, self.ranks[0]] += 1
        return f"{name}/{counts[name, self.ranks[0]]}"


def _first(store: GroupStore, key: str, proposal: int) -> int:
    if (seed := store.post_first(key, proposal)) is None:
        raise ArgumentError(
            "The ranks cannot agree on the loader's seed, since the process group's store has "
            "closed. End with torch.distributed.barrier(), so that rank 0 stays until the others "
            "have begun, or pass them all the same number as seed=."
        )
    return int(seed)
