"""The worker loop: it carries out the driver's commands, alone or as one of a trial's ranks."""

import json
import pkgutil
import socket
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from feedline.errors import FeedlineError, WorkFailed
from feedline.sweeps.engines.backend import (
    Answer,
    Channel,
    Command,
    Died,
    Events,
    Idle,
    PruneDecision,
    Question,
    Result,
    Setup,
    Started,
    Task,
)
from feedline.sweeps.engines.environment import Placement, join_ranks, stand_alone
from feedline.sweeps.engines.file_log import FileLog
from feedline.sweeps.engines.garbage import GarbageCollector, without_collecting
from feedline.sweeps.engines.job import Job, Runner, WorkerContext
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.printing import flush_output
from feedline.sweeps.events import Event, UsedFiles

if TYPE_CHECKING:
    import torch

_SECONDS_TO_AGREE = 5


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker must know when it starts, which is before the data is ready."""

    runner: str
    plan: WorkerPlan
    rank: int = 0


class _Unfit(Exception):
    """The worker must be replaced. The argument says why."""


def serve(
    channel: Channel, spec: WorkerSpec, device: Callable[[], "str | torch.device"], host: str
) -> None:
    """Be a worker for the rest of this process's life. Other ranks reach it at `host`."""
    try:
        with without_collecting():
            import torch

            from feedline.sweeps.engines.health import why_unfit

            gpu = stand_alone(torch.device(device()).index)
            worker = Worker(channel, spec, torch.device("cpu" if gpu is None else "cuda:0"), gpu)
        if gpu is not None and spec.plan.workers == 1:
            torch.cuda.set_device(0)
        worker.start(host)
        garbage = GarbageCollector(torch.device(worker.dist.device.type))
        while True:
            worker.handle(channel.receive())
            flush_output()
            if reason := why_unfit(worker.dist.device):
                raise _Unfit(reason)
            channel.send(Idle(worker.retires))
            garbage.collect_if_due()
    except SystemExit as error:
        channel.send(Died(f"exit status {error.code or 0}"))
    except _Unfit as error:
        channel.send(Died(str(error)))
    except BaseException as error:  # Unless it is told, the driver waits for this worker.
        channel.send(Died(traceback.format_exception_only(error)[0].strip()))


class Worker:
    def __init__(
        self, channel: Channel, spec: WorkerSpec, device: "torch.device", gpu: str | None = None
    ) -> None:
        from feedline.sweeps.engines.distributed import DistributedContext

        self._channel, self._plan, self._gpu = channel, spec.plan, gpu
        self._talking = threading.RLock()
        """A trial's threads take turns, so that each message stays whole and gets its reply."""
        self._runner_class: type[Runner] = pkgutil.resolve_name(spec.runner)
        self.dist = DistributedContext(device, spec.rank, spec.plan.workers, spec.plan.gpus or 1)
        self._store: Any = None
        self._jobs, self._files = 0, FileLog()
        self.retires = False

    def start(self, host: str) -> None:
        self._host = host
        if self.dist.rank == 0:
            self._channel.send(Started(self._listen(host) if self._plan.workers > 1 else None))

    def handle(self, command: Command) -> None:
        import torch

        torch.set_num_threads(self._plan.cpus)
        if isinstance(command, Setup):
            self._set_up(command)
        elif isinstance(command, Job):
            with self._files:
                self._files.send_now = self._send_used_files
                self._run(command)
        elif isinstance(command, Task) and self.dist.rank == 0:
            with self._files:  # The trials may depend on what it loads and keeps.
                self._files.send_now = None  # The driver takes events only from a job.
                result = self._call(command)
            self._channel.send(Result(result))

    def _listen(self, host: str) -> tuple[str, int]:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        # Given no socket, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server = socket.create_server((host, 0), family=family)
        port = server.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return host, port

    def _join(self, master: tuple[str, int]) -> None:
        """Meet the trial's other ranks, and form their process group."""
        import torch
        from torch import distributed

        rank, size = self.dist.rank, self.dist.world_size
        self._store = store = self._store or distributed.TCPStore(*master)  # type: ignore[attr-defined]
        store.set(f"placement/{rank}", json.dumps(Placement(self._host, self._gpu)))
        ranks = [Placement(*json.loads(store.get(f"placement/{each}"))) for each in range(size)]
        if (index := join_ranks(rank, ranks, master)) is not None:
            self.dist = replace(self.dist, device=torch.device("cuda", index))
            torch.cuda.set_device(index)
        backend = "nccl" if self._plan.gpus == 1 else "gloo"  # NCCL's ranks share no GPU.
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size)

    def _set_up(self, setup: Setup) -> None:
        if setup.rendezvous is not None:
            self._join(setup.rendezvous)
        assets, stopping = setup.open_assets(), self._channel.stopping.is_set
        self._files.code = assets.code.root.resolve()
        context = WorkerContext(
            assets.data, assets.code, self.dist, self._emit, self._ask, stopping, self._retire
        )
        self._runner = self._runner_class(context)

    def _retire(self) -> None:
        self.retires = True

    def _call(self, call: Task) -> Any:
        try:
            return getattr(self._runner, call.method)(*call.arguments)
        except FeedlineError as error:
            return error
        except Exception as error:
            failure = WorkFailed(f"A worker raised {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            return failure

    def _run(self, job: Job) -> None:
        from feedline.sweeps.engines.health import lost_a_child

        self._job = job
        self._jobs += 1
        try:
            self._runner.run(job)
        except Exception as error:
            is_lost = _lost_a_peer(error) or lost_a_child(error) or self._channel.stopping.is_set()
            if self._plan.workers == 1 or is_lost:
                raise
            together = self._all_ranks_raised(error)
            # Another rank's failure could overtake the reports that rank 0 has sent.
            if self.dist.rank == 0 or not together:
                self._channel.send(Events([*self._used_files(), self._runner.failure(error, job)]))
            if not together:  # The others may be waiting for this rank in a collective.
                raise _Unfit("one of its ranks failed") from error
        self._send_used_files()
        self._files.empty_spool()
        self._channel.stopping.clear()

    def _used_files(self) -> list[Event]:
        return [UsedFiles(uses)] if (uses := self._files.take()) else []

    def _send_used_files(self) -> None:
        if used := self._used_files():
            self._channel.send(Events(used))

    def _emit(self, events: Sequence[Event]) -> Collection[int]:
        awaits_decision = self._job.awaits_decision(events)
        with self._talking:
            if self.dist.rank == 0:  # It speaks for all, and all hear the decision.
                self._channel.send(Events([*self._used_files(), *events], awaits_decision))
            else:
                self._send_used_files()
            if not awaits_decision:
                return ()
            decision = self._channel.receive()
        assert isinstance(decision, PruneDecision)
        return decision.pruned

    def _ask(self, question: Any) -> Any:
        with self._talking:
            if self.dist.rank == 0:
                self._channel.send(Question(question))
            answer = self._channel.receive()
        assert isinstance(answer, Answer)
        return answer.value

    def _all_ranks_raised(self, error: Exception) -> bool:
        """Whether all ranks fail at the same line within seconds, and so are still in step."""
        frames = traceback.extract_tb(error.__traceback__)
        key = f"raised/{self._jobs}/{[(frame.name, frame.lineno) for frame in frames]}"
        deadline = time.monotonic() + _SECONDS_TO_AGREE
        self._store.add(key, 1)
        while self._store.add(key, 0) < self._plan.workers:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True


def _lost_a_peer(error: Exception) -> bool:
    from torch.distributed import DistError

    # gloo raises a plain RuntimeError, which only the path of its source file identifies.
    return isinstance(error, DistError) or (type(error) is RuntimeError and "gloo/" in str(error))
