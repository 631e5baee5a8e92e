"""What a trial changes in its process: options, the environment, global hooks, libraries' values.

No checkpoint restores these, so they are compared like variables. What a loop has changed is put
back after the call, because the same worker may run the trial again.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.nn.modules import module as torch_modules
from torch.optim import optimizer as torch_optimizers

from feedline.common.usercode import is_users
from feedline.sweeps.function.saved_objects import SavedItems
from feedline.sweeps.function.uses import Uses
from feedline.sweeps.script.global_options import Options, read_options

_MISSING = "missing"
_GLOBAL_HOOKS = [
    hooks
    for module in (torch_modules, torch_optimizers)
    for name, hooks in vars(module).items()
    if name.startswith("_global_") and name.endswith("_hooks")
]


class ProcessState:
    """Follows one call. `options` are the script's, and `environment` is the worker's own."""

    def __init__(self, options: Options, environment: Mapping[str, str]) -> None:
        self._options = {**options, **_modes(), "grad mode": True}
        self._environment = environment
        self._hooks = [set(hooks) for hooks in _GLOBAL_HOOKS]
        self._undo, self._seen = ExitStack(), set[str]()

    def changes(self, uses: Uses) -> Iterator[tuple[str, Any]]:
        """Yield a name and a value for all that the call may have changed so far."""
        for name, value in {**read_options(), **_modes()}.items():
            if value != self._options.get(name):
                yield f"the option {name.removeprefix('get_')}", value
        if added := [hooks[key] for hooks, key in self._added_hooks()]:
            yield "torch's global hooks", added
        for key in self._variables_named_by(uses):
            if (now := os.environ.get(key)) != self._environment.get(key):
                yield f"os.environ[{key!r}]", now
        for name, (owner, key) in sorted(uses.library_values.items()):
            value = getattr(owner, key, _MISSING)
            if self._is_new(name):
                content = SavedItems(value) if type(value) in (dict, list, set) else None
                self._undo.callback(_put_back, owner, key, value, content)
            yield name, value

    def close(self) -> None:
        for hooks, key in self._added_hooks():
            del hooks[key]
        self._undo.close()

    def _is_new(self, name: str) -> bool:
        is_new = name not in self._seen
        self._seen.add(name)
        return is_new

    def _added_hooks(self) -> list[tuple[dict[int, Any], int]]:
        return [
            (hooks, key)
            for hooks, before in zip(_GLOBAL_HOOKS, self._hooks, strict=True)
            for key in hooks
            if key not in before and _is_users(hooks[key])
        ]

    def _variables_named_by(self, uses: Uses) -> list[str]:
        """Leave out those that libraries set for themselves, once in each process."""
        if not uses.has_environment:
            return []
        starts = tuple(text for text in uses.texts if len(text) > 1)  # As of f"SEEN_{fold}".
        names = {name for name in (*os.environ, *self._environment) if name.startswith(starts)}
        return sorted(names.union(filter(str.isidentifier, uses.texts)))


def _modes() -> dict[str, Any]:
    return {
        "grad mode": torch.is_grad_enabled(),
        "autocast": [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")],
        "num_threads": torch.get_num_threads(),
    }


def _is_users(hook: Any) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return is_users(
        hook if isinstance(hook, FunctionType) else type(getattr(hook, "__self__", hook))
    )


def _put_back(owner: Any, key: str, value: Any, content: SavedItems | None) -> None:
    if content is not None and content.has_changed():
        content.restore()
    if getattr(owner, key, _MISSING) is not value:
        delattr(owner, key) if value is _MISSING else setattr(owner, key, value)
