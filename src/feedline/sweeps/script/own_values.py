"""The values that rightly differ between the driver and a worker, and so are never sent to it.

A module may derive a value from its process's device or rank, as in `DEVICE = "cuda" if
torch.cuda.is_available() else "cpu"`. On a cluster whose driver has no GPU, a worker must keep its
own, unless the script has changed the value. Running the statement again shows whether it has.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from feedline.common.identity import PLAIN

Place = tuple[str, ...]
"""A module's name, and the attributes that lead from that module to a value."""

_SOURCES = {
    *("is_available", "device_count", "current_accelerator", "is_bf16_supported", "topology"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "get_rank", "get_world_size"),
    "__file__",  # A node may run the copy in the run folder.
}


def own_places(modules: Iterable[str], differing: Mapping[Place, Any]) -> set[Place]:
    """Return those of `differing` that follow a device or a rank. `modules` are in import order."""
    torch = sys.modules.get("torch")
    simple = (*PLAIN, torch.device, torch.dtype) if torch else PLAIN
    candidates = {place for place, value in differing.items() if isinstance(value, simple)}
    changed, own = {place[-1] for place in differing}, set[Place]()

    def search(body: list[ast.stmt], owner: Any, place: Place) -> None:
        for statement in body:
            if isinstance(statement, ast.ClassDef):
                search(statement.body, vars(owner)[statement.name], (*place, statement.name))
                continue
            follow = _SOURCES | {each[-1] for each in own}
            derived = _derived(statement, follow, changed - follow)
            if names := {name for name in derived if (*place, name) in candidates}:
                again = {**vars(sys.modules[place[0]]), **vars(owner)}
                exec(compile(ast.Module([statement], []), place[0], "exec"), again)
                own.update((*place, name) for name in names if again[name] == vars(owner)[name])

    for name in modules:
        if any(place[0] == name for place in candidates):
            with suppress(Exception):  # Then the module's remaining values are sent.
                module = sys.modules[name]
                search(ast.parse(inspect.getsource(module)).body, module, (name,))
    devices = {id(differing[place]) for place in own if not isinstance(differing[place], int)}
    return own | {  # As in `def evaluate(model, device=DEVICE)`.
        place
        for place, defaults in differing.items()
        if place[-1] == "__defaults__" and not devices.isdisjoint(map(id, defaults or ()))
    }


def _derived(statement: ast.stmt, sources: set[str], others: set[str]) -> set[str]:
    """Return the names that a statement derives from `sources`, and from none of `others`."""
    if isinstance(statement, ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names if alias.name in sources}
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.If):
        return set()
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    words = set(re.findall(r"\w+", ast.unparse(statement)))
    return bound if words & sources and not (words - bound) & others else set()
