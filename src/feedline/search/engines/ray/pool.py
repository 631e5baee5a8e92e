"""Ray Tune, keeping a number of workers alive and fetching what they have to say.

Each of Tune's trials is one order. It starts blank and is given its work when its actor is idle,
so no trial of the sweep waits for a node that is slow to come, or gone.

`Tuner.fit` would own the loop from first trial to last, and take over the signals. Stepping Tune's
controller ourselves lets the same actors start during encoding, check the model, and test the best.
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ray import cloudpickle, tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher, SearchGenerator

from feedline.search.engines.ray.actors import Actors
from feedline.search.engines.ray.cluster import Plan
from feedline.search.engines.ray.deaths import reason_for
from feedline.search.engines.ray.messages import Command, Died, Message
from feedline.search.engines.ray.worker import MESSAGES, Worker


class Pool:
    def __init__(self, plan: Plan, storage: str) -> None:
        self.plan = plan
        self._inbox = _Inbox()
        # The actor that owns a group of ranks takes nothing for itself.
        bundles = [plan.bundle] if plan.workers == 1 else [{}, *[plan.bundle] * plan.workers]
        experiment = tune.Experiment(
            "feedline",
            Worker,
            config=asdict(plan),
            resources_per_trial=tune.PlacementGroupFactory(bundles),
            num_samples=sys.maxsize,
            storage_path=storage,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        search = SearchGenerator(ConcurrencyLimiter(_Blanks(), plan.jobs))
        search.add_configurations([experiment])
        self._controller = TuneController(
            search_alg=search,
            scheduler=_NewestFirst(),
            callbacks=[self._inbox],
            storage=experiment.storage,
            reuse_actors=True,
            checkpoint_period=sys.maxsize,  # The run folder holds all that a resume needs.
        )
        self._actors = self._controller._actor_manager = Actors(plan)
        self._controller.step()

    def send(self, worker: Trial, command: Command) -> None:
        if (actor := worker.temporary_state.ray_actor) is not None:
            actor.hear.remote(command)

    def receive(self) -> list[tuple[Trial, Message]]:
        """What has happened since the last call. It waits a tenth of a second at most."""
        if not self._inbox.messages:
            self._controller.step()
        messages, self._inbox.messages = self._inbox.messages, []
        return messages

    def close(self) -> None:
        self._actors.kill_all()


class _Blanks(Searcher):
    def suggest(self, trial_id: str) -> dict[str, Any]:
        return {}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The sweep learns from the events, and this searcher has nothing to learn."""

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """Nor has it anything to save."""


class _NewestFirst(FIFOScheduler):
    """A freed actor goes to the trial that took its last one's place.

    Given to an older one, it would cancel the start of the actor that this one is waiting for.
    """

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        trials = tune_controller.get_trials()
        return trials[-1] if trials and trials[-1].status == Trial.PENDING else None


class _Inbox(tune.Callback):
    def __init__(self) -> None:
        self.messages: list[tuple[Trial, Message]] = []

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        # Taken out, since Tune keeps each trial's last result, and this one may hold weights.
        self.messages += ((trial, message) for message in result.pop(MESSAGES))

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        # Tune has just written the error to a file, and passes it on in no other way.
        file = trial.pickled_error_file
        error = cloudpickle.loads(Path(file).read_bytes()) if file else None
        self.messages.append((trial, Died(reason_for(error))))


@contextmanager
def open_pool(plan: Plan) -> Iterator[Pool]:
    with (
        _silenced("ray.tune"),
        tempfile.TemporaryDirectory(prefix="feedline-tune-", ignore_cleanup_errors=True) as storage,
    ):
        pool = Pool(plan, storage)
        try:
            yield pool
        finally:
            pool.close()


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(before)
