"""The actor that Tune runs. One of its trials is one order, and a result is a few messages."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from ray.tune import Trainable

from feedline.search.engines import WorkerDied
from feedline.search.engines.ray.cluster import Plan
from feedline.search.engines.ray.deaths import reason_for
from feedline.search.engines.ray.messages import Command, Idle, Message, Order, Told
from feedline.search.engines.ray.serving import Line, serve

MESSAGES = "messages"


class Worker(Trainable):
    """Works in a thread. So it need not wait for Tune, and hears a `Stop` in mid-epoch."""

    def setup(self, config: dict[str, Any]) -> None:
        plan = Plan(**config)
        # Tune's driver handles a few hundred results a second, and empty ones count too.
        self._patience = max(0.1, plan.jobs / 100)
        self._outbox: SimpleQueue[Message] = SimpleQueue()
        self._has_order = self._awaits_command = False
        self._error: BaseException | None = None
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # From now on, the parcel says where we work.
        scratch = Path(self.logdir)
        if plan.workers == 1:
            line = Line(self._outbox.put)
            self._deliver: Callable[[Command], None] = line.deliver
            self._start(lambda: serve(line, scratch))
        else:
            from feedline.search.engines.ray.ranks import Ranks

            ranks = Ranks(plan)
            self._deliver = ranks.deliver
            self._start(lambda: ranks.run(scratch))
            self._start(lambda: ranks.listen(self._outbox.put))

    def _start(self, forever: Callable[[], None]) -> None:
        def run() -> None:
            try:
                forever()
            except BaseException as error:
                self._error = error

        threading.Thread(target=run, daemon=True).start()

    def hear(self, command: Command) -> None:
        self._has_order |= isinstance(command, Order)
        self._deliver(command)

    def step(self) -> dict[str, Any]:
        if self._error is not None and self._outbox.empty():
            raise WorkerDied(reason_for(self._error)) from self._error
        messages = []
        with suppress(Empty):
            # Tune has asked for this step before the driver could reply, and `hear` waits for it.
            messages.append(self._outbox.get(timeout=0 if self._awaits_command else self._patience))
            while True:
                messages.append(self._outbox.get_nowait())
        self._awaits_command = any(map(_awaits_command, messages))
        return {MESSAGES: messages, "done": self._has_order and Idle() in messages}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._has_order = self._awaits_command = False
        self._outbox.put(Idle())
        return True


def _awaits_command(message: Message) -> bool:
    return isinstance(message, Idle) or (isinstance(message, Told) and message.awaits_verdict)
