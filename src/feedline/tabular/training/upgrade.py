"""What the checkpoints that earlier releases stored need in order to resume."""

from typing import Any


def upgraded(group: dict[str, Any]) -> dict[str, Any]:
    """Add to a group's stored state what it lacks, and return it.

    Checkpoints from before `train.ema` and `train.validate_every` have no averaged weights, and
    were last validated when their epoch began.
    """
    for learner in group.get("learners", ()):
        learner.setdefault("average", [])
        learner.setdefault("unvalidated", learner["step"])
    for stack in group.get("stacks", ()):
        stack.setdefault("average", [])
        if len(position := stack["position"]) == 2:
            position.append(position[1])
    return group
