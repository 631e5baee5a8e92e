"""What the driver loop and the worker loop do, on every backend."""

import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import pytest

from feedline.common.usercode import Code
from feedline.errors import ModelError, WorkFailed
from feedline.sweeps.engines.inline import open_inline
from feedline.sweeps.engines.job import Job
from feedline.sweeps.engines.local import LocalBackend
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.pool import WorkerDied, WorkerPool
from feedline.sweeps.engines.worker import WorkerSpec
from feedline.sweeps.events import Checkpointed, Completed, Failed, Reported, UsedFiles
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.settings.sections import ResourcesSpec

RUNNER = "toy_runner:ToyRunner"
ON_RAY = [pytest.mark.slow, pytest.mark.ray("ray_instance")]
ALONE = [pytest.param(("local", 1), id="local"), pytest.param(("ray", 1), id="ray", marks=ON_RAY)]
RANKS = [
    pytest.param(("local", 2), id="local ranks", marks=pytest.mark.slow),
    pytest.param(("ray", 2), id="ray ranks", marks=ON_RAY),
]


@contextmanager
def opened(name, workers):
    plan = WorkerPlan(workers=workers)
    if name == "inline":
        pool = open_inline(RUNNER, ResourcesSpec(gpus=0))
    elif name == "local":
        pool = WorkerPool(LocalBackend(WorkerSpec(RUNNER, plan), gpus=0), plan)
    else:
        from feedline.sweeps.engines.ray.backend import RayBackend

        pool = WorkerPool(RayBackend(WorkerSpec(RUNNER, plan), Observer()), plan)
    with pool as running:
        yield running


@pytest.fixture(scope="module", params=[pytest.param(("inline", 1), id="inline"), *ALONE, *RANKS])
def pool(request, tmp_path_factory):
    name, workers = request.param
    stack = ExitStack()
    if name == "ray":
        request.getfixturevalue("ray_instance")
        request.getfixturevalue("ray_connection").stack.push(stack)  # It must not outlive Ray.
    if name == "local":
        stack.enter_context(request.getfixturevalue("python").as_executable())
    root = tmp_path_factory.mktemp("code")
    (root / "code.py").write_text("value = 7")
    with stack:
        pool = stack.enter_context(opened(name, workers))
        pool.name = name
        pool.provide({"rows": [1, 2]}, Code(root, objects={"<python>.py:f": lambda: 8}))
        yield pool


class Script:
    """A scheduler that runs a job for each deed, and keeps what comes of them."""

    def __init__(self, *deeds, prune=None, stop_at=None, checkpoints=None):
        self.jobs = [Job(pair, checkpoints or {}, prune is not None) for pair in enumerate(deeds)]
        self.prune, self.stop_at, self.stopping = prune, stop_at, False
        self.seen, self.metrics = defaultdict(list), []

    def wind_down(self):
        return time.monotonic() + 60

    def overdue(self):
        return []

    def next_job(self):
        return self.jobs.pop(0) if self.jobs else None

    def report(self, job, events):
        if not (events := [event for event in events if not isinstance(event, UsedFiles)]):
            return set()
        [event] = events
        match event:
            case Reported():
                self.seen[event.trial].append(event.step)
                self.metrics.append(event.metrics)
                self.stopping |= event.step == self.stop_at
                return {event.trial} if (event.trial, event.step) == self.prune else set()
            case Completed():
                self.seen[event.trial].append(len(event.weights[0]))
            case Checkpointed():
                self.seen[event.trial].append(event.content)
            case Failed():
                self.seen[event.trial].append(event.reason)
        return set()

    def ended(self, job):
        self.seen[job.payload[0]].append("ended")

    def printed(self, job, text):
        self.seen[job.payload[0]].append(text)

    def lost(self, job, reason):
        self.seen[job.payload[0]].append("lost")

    def on(self, pool):
        pool.run(self)
        return self

    def processes(self):
        return len({metrics["process"] for metrics in self.metrics})


WHOLE = [1, 2, 3, 1 << 20, "ended"]


def test_a_call_finds_the_data_and_the_code(pool):
    assert pool.call("describe") == ({"rows": [1, 2]}, 7, 8)
    assert pool.call("threads_and_ranks") == (1, pool.plan.workers)


def test_a_call_that_raises_leaves_the_worker_usable(pool):
    with pytest.raises(ModelError, match="no"):
        pool.call("refuse")
    with pytest.raises(WorkFailed, match="A worker raised KeyError"):
        pool.call("crash")
    assert Script("count").on(pool).seen == {0: WHOLE}


def test_jobs_run_on_all_ranks_of_a_reused_worker_and_tell_each_event_once(pool):
    script = Script("count", "count", "count").on(pool)
    assert script.seen == {0: WHOLE, 1: WHOLE, 2: WHOLE}
    assert {metrics["ranks"] for metrics in script.metrics} == {pool.plan.workers}
    assert script.processes() == 1


def test_a_pruned_trial_ends_and_the_next_does_not(pool):
    assert Script("count", "count", prune=(0, 2)).on(pool).seen == {0: [1, 2, "ended"], 1: WHOLE}


def test_a_stop_takes_a_checkpoint_from_which_the_trial_goes_on(pool):
    assert Script("wait", "count", stop_at=1).on(pool).seen == {0: [1, b"1", "ended"]}
    assert Script("count", checkpoints={0: b"1"}).on(pool).seen == {0: WHOLE[1:]}


def test_an_error_in_the_runner_fails_or_loses_the_job_or_rises_inline(pool):
    if pool.name == "inline":
        with opened("inline", 1) as own:
            own.provide(None, Code())
            with pytest.raises(ValueError, match="all raise"):
                Script("all raise").on(own)
        return
    script = Script("all raise", "count").on(pool)
    # Ranks that fail together are still in step, and need no replacing.
    ending, processes = (["all raise", "ended"], 1) if pool.plan.workers > 1 else (["lost"], 2)
    assert (script.seen, script.processes()) == ({0: [1, *ending], 1: WHOLE}, processes)


def test_a_rank_that_fails_alone_fails_the_trial_and_leaves_none_waiting(pool):
    if pool.plan.workers == 1:
        pytest.skip("needs several ranks")
    seen = Script("one raises", "count", prune=(9, 9)).on(pool).seen
    assert seen == {0: [1, "one raises", "lost"], 1: WHOLE}


def test_a_dead_worker_is_replaced(pool):
    if pool.name == "inline":
        pytest.skip("the worker is this process")
    assert Script("die", "count", prune=(9, 9)).on(pool).seen == {0: [1, "lost"], 1: WHOLE}
    with pytest.raises(WorkerDied):
        pool.call("die")


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_a_lone_worker_ignores_the_rank_that_it_inherits(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with opened("local", 1) as pool:
        pool.provide(None, Code())
        assert pool.call("threads_and_ranks") == (1, 1)
