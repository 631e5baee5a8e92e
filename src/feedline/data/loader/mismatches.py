"""The messages for ranks that do not run the same pass."""

from typing import Any

WAIT_VARIABLE = "FEEDLINE_RANK_WAIT_SECONDS"

_OWN_ROWS = "If each rank has rows of its own, pass sharded=True."
_SAME_PLACE = (
    "To look at a batch, call loader.peek() in place of next(iter(loader)). Call set_epoch, seek "
    "and load_state_dict on all ranks alike."
)

# Each fact's name and remedy. An earlier one explains a later one.
_FACTS = {
    "sharded": ("whether the data splits itself", "Pass sharded=True or sharded=False."),
    "size": ("the number of rows", f"Give all ranks the same data. {_OWN_ROWS}"),
    "content": (
        "the content of the data",
        f"Give all ranks the same data, with a seed for any random split of it. {_OWN_ROWS}",
    ),
    "batch": ("the global batch size", "Give all ranks the same batch size."),
    "workers": ("the number of workers on the stream", "Give all ranks the same num_workers."),
    "order": ("the order", f"Give all ranks the same shuffle, order or sampler. {_OWN_ROWS}"),
    "shuffle": (
        "the seed of the stream's shuffle",
        "Call shuffle(seed=...) with the same number on all ranks.",
    ),
    "looks": ("the number of passes that were left after one batch", _SAME_PLACE),
    "epoch": ("the epoch", _SAME_PLACE),
    "offset": ("the place in the epoch", _SAME_PLACE),
    "seed": (
        "the loader's seed",
        "Pass the same seed= on all ranks. Each still gets other rows and other random draws.",
    ),
    "rows": (
        "the first rows",
        "If the dataset or sampler splits itself by rank, pass sharded=True. If it shuffles or "
        "augments, give it the same seed on all ranks.",
    ),
}
_DIGESTS = ("content", "shuffle", "rows")


def differing(rank: int, own: dict[str, Any], other_rank: int, other: dict[str, Any]) -> str:
    """Name the first fact or hint in which two posted passes differ, with its remedy."""
    if other_rank < rank:
        return differing(other_rank, other, rank, own)
    ours, theirs = own["hints"] | own["facts"], other["hints"] | other["facts"]
    names = [name for name in _FACTS if ours.get(name) != theirs.get(name)] or ["sharded"]
    what, remedy = _FACTS[name := names[0]]
    if name not in _DIGESTS:
        what += f", which is {ours.get(name)!r} on one and {theirs.get(name)!r} on the other"
    if name == "seed" and "rows" in names:
        remedy += f" {_OWN_ROWS}"
    return (
        f"Ranks {rank} and {other_rank} share the loader that was built at {ours['built']}, but "
        f"differ in {what}. So rows would be lost or repeated. {remedy}"
    )


def absent(rank: int, own: dict[str, Any], other_rank: int, sign: str) -> str:
    """Say that another rank has not begun a posted pass. `sign` tells how that shows."""
    return (
        f"Rank {rank} ran a pass over the loader that was built at {own['hints']['built']}, and "
        f"got only its share of the rows. But rank {other_rank} {sign}. For a loop on one rank, "
        "such as validation on rank 0, pass world_size=1. For a loop on some ranks, pass their "
        "group=. Otherwise all ranks need the same data, seed, batch size and epoch. If the rank "
        f"was only late, raise {WAIT_VARIABLE}."
    )
