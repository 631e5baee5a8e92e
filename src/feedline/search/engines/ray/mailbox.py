"""The actor through which a trial's ranks talk. It imports little, so that it starts at once."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

DRIVER = -1
"""The address of the driver. A rank's is its number."""


class Mailbox:
    def __init__(self, ranks: int) -> None:
        self._queues: defaultdict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._ended = False
        self._meetings: defaultdict[str, asyncio.Barrier] = defaultdict(
            lambda: asyncio.Barrier(ranks)
        )

    async def put(self, addresses: Iterable[int], message: Any) -> None:
        for address in addresses:
            self._queues[address].put_nowait(message)

    async def put_last(self, message: Any) -> None:
        """Give the driver the group's last words, of which several ranks may have their own."""
        if not self._ended:
            self._ended = True
            self._queues[DRIVER].put_nowait(message)

    async def get(self, address: int) -> Any:
        return await self._queues[address].get()

    async def meet(self, place: str, seconds: float) -> bool:
        """Whether all ranks come to the same `place` in time."""
        try:
            await asyncio.wait_for(self._meetings[place].wait(), seconds)
        except TimeoutError:
            return False
        return True
