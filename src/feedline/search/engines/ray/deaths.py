"""Why a worker is gone, in a few words. Ray's own account runs to a page."""

from ray.exceptions import RayActorError, RayTaskError

from feedline.errors import FeedlineError


def reason_for(error: BaseException | None) -> str:
    if error is None:
        return "Ray gives no reason"
    if isinstance(error, RayTaskError):
        return reason_for(error.cause)
    if isinstance(error, FeedlineError):
        return str(error)
    # Ray Train gathers its workers' errors, and wraps them once more.
    for failure in getattr(error, "worker_failures", {}).values():
        return reason_for(getattr(failure, "health_check_failure", failure))
    text = str(error)
    if "low on memory" in text:
        return "Ray killed it, since its node ran out of memory"
    last = text.strip().rpartition("\n")[2]
    if not isinstance(error, RayActorError):
        return f"{type(error).__name__}: {last}"
    if error.actor_init_failed:
        return last
    if any(sign in text for sign in ("node has died", "node was terminated", "ObjectLostError")):
        return "its node left the cluster"
    return "its process ended, as when it crashes or memory runs out"
