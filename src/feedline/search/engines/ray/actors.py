"""Tune's keeper of actors, mended where it would end a sweep or hold on to resources."""

import math
from collections.abc import Collection
from typing import Any

import ray
from ray.air.execution import FixedResourceManager
from ray.air.execution._internal import RayActorManager
from ray.core.generated import gcs_pb2
from ray.exceptions import RayActorError, RayTaskError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from feedline.search.engines.ray.cluster import Plan


class Actors(RayActorManager):
    def __init__(self, plan: Plan) -> None:
        # Plain actors start sooner than placement groups, and Ray queues them just as well.
        super().__init__(FixedResourceManager(dict.fromkeys(plan.bundle, math.inf)))
        self._own_ranks = plan.workers > 1

    def kill_all(self) -> None:
        """Tune's own clean-up would give each actor that is not placed seconds to go."""
        actors = [actor for actor, _ in self._live_actors_to_ray_actors_resources.values()]
        for actor in actors:
            ray.kill(actor)
        if self._own_ranks:
            _free_ranks_of(actors)

    def _cleanup_actor(self, tracked_actor: Any) -> None:
        actor, _ = self._live_actors_to_ray_actors_resources[tracked_actor]
        super()._cleanup_actor(tracked_actor)
        if self._own_ranks:
            _free_ranks_of([actor])

    def _actor_task_failed(self, tracked_actor_task: Any, exception: Exception) -> None:
        # Tune does not expect a result that is lost with its node, or a kill for lack of memory.
        if not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=f"{type(exception).__name__}: {exception}")
        super()._actor_task_failed(tracked_actor_task, exception)


def _free_ranks_of(actors: Collection[Any]) -> None:
    """Remove the placement groups that Ray Train's controllers made for these actors.

    They outlive a controller that is killed, until the driver disconnects. Ray Train's own cleaner
    needs the dashboard, and knows of no group that is still waiting for its nodes.
    """
    records: Any = gcs_pb2
    tables = ray._private.state.state._connect_and_get_accessor()

    def described(actor: Any) -> Any:
        return records.ActorTableData.FromString(tables.get_actor_info(actor) or b"")

    owners = {described(actor._actor_id).address.worker_id for actor in actors} - {b""}
    for group in map(
        records.PlacementGroupTableData.FromString, tables.get_placement_group_table()
    ):
        if group.state == group.REMOVED:
            continue
        if described(ray.ActorID(group.creator_actor_id)).owner_address.worker_id in owners:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
