"""How many trials run at once, and with what resources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from feedline.common.formatting import counted
from feedline.common.machine import usable_cpus, usable_gpus
from feedline.errors import RunError

if TYPE_CHECKING:
    from feedline.sweeps.settings.sections import SweepSettings

Node = Mapping[str, float]
"""A machine's resources, by Ray's names for them."""


@dataclass(frozen=True)
class WorkerPlan:
    """`jobs` trials run at once, each on `workers` workers with these cores and GPUs."""

    jobs: int = 1
    workers: int = 1
    cpus: int = 1
    gpus: float = 0

    def room_on(self, nodes: Sequence[Node]) -> int:
        """How many of these workers the nodes hold."""

        def on(node: Node) -> int:
            by_cpus = int(node.get("CPU", 0) // self.cpus)
            if not self.gpus:
                return by_cpus
            return min(by_cpus, int(node.get("GPU", 0)) * math.floor(1 / self.gpus + 1e-9))

        return sum(map(on, nodes))

    def shortage(self, nodes: Sequence[Node], owner: str) -> str | None:
        """A sentence that says why not even one trial fits on the nodes, if that is so."""
        if (room := self.room_on(nodes)) >= self.workers:
            return None
        needs = self._amount(self.workers * self.cpus, self.workers * self.gpus)
        has = self._amount(*(sum(node.get(key, 0) for node in nodes) for key in ("CPU", "GPU")))
        return (
            f"A trial needs {needs}, for {counted(self.workers, 'worker')}, but {owner} has {has} "
            f"on {counted(len(nodes), 'node')}, with room for {counted(room, 'such worker')}."
        )

    def _amount(self, cpus: float, gpus: float) -> str:
        amounts = {"CPU": cpus} | ({"GPU": gpus} if self.gpus else {})
        return " and ".join(f"{n:g} {name}{'' if n == 1 else 's'}" for name, n in amounts.items())


def plan_for(settings: "SweepSettings", jobs: int | None, nodes: Sequence[Node]) -> WorkerPlan:
    """The plan for `jobs` trials at once, by default as many as fit on the nodes."""
    resources = settings.resources
    has_gpus = any(node.get("GPU") for node in nodes)
    gpus = int(has_gpus) if resources.gpus == "auto" else resources.gpus
    if gpus > 1:
        raise RunError(
            f"resources.gpus is {gpus}, but a worker uses one GPU. "
            f"Set it to 1, and resources.workers to {gpus * resources.workers}."
        )
    plan = WorkerPlan(1, resources.workers, resources.cpus, gpus)
    return replace(plan, jobs=jobs_for(settings, jobs, plan, nodes))


def jobs_for(
    settings: "SweepSettings", jobs: int | None, plan: WorkerPlan, nodes: Sequence[Node]
) -> int:
    """`jobs`, or else as many as fit on the nodes, but no more than the sweep can keep busy."""
    jobs = jobs or max(plan.room_on(nodes) // plan.workers, 1)
    return min(jobs, settings.trial_count, settings.search.lag or jobs)


def this_machine(settings: "SweepSettings") -> dict[str, int]:
    return {"CPU": usable_cpus(), "GPU": 0 if settings.resources.gpus == 0 else usable_gpus()}
