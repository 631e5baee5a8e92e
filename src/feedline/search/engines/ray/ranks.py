"""The workers of data-parallel trials: one run of Ray Train, which takes trial after trial.

Ray places the whole group at once or not at all, and a group gets work only once it is placed. So
no trial holds some workers while it waits for the others.
"""

import os
import threading
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import TYPE_CHECKING, Any

import ray
import ray.train

from feedline.search.engines.ray.cluster import Plan
from feedline.search.engines.ray.mailbox import DRIVER, Mailbox
from feedline.search.engines.ray.messages import Command, Message, Printed, Told
from feedline.search.engines.ray.serving import Line, serve

if TYPE_CHECKING:
    from feedline.loading.distributed import DistributedContext
    from feedline.search.jobs import Job, Setting

_SECONDS_TO_AGREE = 5
_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One more process, whose notices nothing reads.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
}


class Ranks:
    """The group, as the Tune actor that owns it sees it. It ends when that actor does."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._mailbox: Any = ray.remote(Mailbox).options(num_cpus=0).remote(plan.workers)

    def deliver(self, command: Command) -> None:
        ray.get(self._mailbox.put.remote(range(self._plan.workers), command))

    def listen(self, hear: Callable[[Message], object]) -> None:
        _listen(self._mailbox, DRIVER, hear)

    def run(self, scratch: Path) -> None:
        """Start the ranks, and raise when one of them fails."""
        from ray.train.torch import TorchConfig, TorchTrainer

        class Trainer(TorchTrainer):
            def _create_default_callbacks(self) -> list[Any]:
                # The driver does this one's job. Without a dashboard, its process would never end.
                callbacks = super()._create_default_callbacks()  # type: ignore[misc]
                return [c for c in callbacks if type(c).__name__ != "PlacementGroupCleanerCallback"]

        plan = self._plan
        for name, value in _TRAIN_SETTINGS.items():
            os.environ.setdefault(name, value)
        Trainer(
            partial(_serve_as_rank, self._mailbox, scratch),
            # NCCL refuses two ranks on one GPU.
            torch_config=TorchConfig(backend="nccl" if plan.gpus == 1 else "gloo"),
            scaling_config=ray.train.ScalingConfig(
                num_workers=plan.workers, use_gpu=plan.gpus > 0, resources_per_worker=plan.bundle
            ),
            # The ranks report no checkpoint to Ray Train, so they need not see this folder.
            run_config=ray.train.RunConfig(f"feedline-{uuid.uuid4().hex}", str(scratch)),
        ).fit()


def _listen(mailbox: Any, address: int, hear: Callable[[Any], object]) -> None:
    while True:
        hear(ray.get(mailbox.get.remote(address)))


def _serve_as_rank(mailbox: Any, scratch: Path) -> None:
    rank = ray.train.get_context().get_world_rank()

    def send(message: Message) -> None:
        # All ranks come to the same events, over all rows, so one speaks for them.
        if rank == 0 or isinstance(message, Printed):
            ray.get(mailbox.put.remote([DRIVER], message))

    def recover(
        error: Exception, job: "Job", setting: "Setting", place: "DistributedContext"
    ) -> None:
        """Tell of a failed trial. The group goes on if no rank is left waiting for the others."""
        from feedline.training.runner import failure

        if _lost_a_peer(error):
            raise error
        where = str([(frame.name, frame.lineno) for frame in extract_tb(error.__traceback__)])
        together = ray.get(mailbox.meet.remote(where, _SECONDS_TO_AGREE))
        told = Told([failure(error, job.configs[0], setting.folds[0], setting.code, place)])
        if not together:
            ray.get(mailbox.put_last.remote(told))
            raise error
        send(told)

    line = Line(send)
    threading.Thread(target=_listen, args=(mailbox, rank, line.deliver), daemon=True).start()
    serve(line, scratch, recover)


def _lost_a_peer(error: Exception) -> bool:
    from torch.distributed import DistError

    return isinstance(error, DistError) or (type(error) is RuntimeError and "gloo/" in str(error))
