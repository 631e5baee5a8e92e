"""The names in a loader that a release pickled, and the modules that hold them now."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "feedline.loading.loader.Loader": "feedline.data.loader.loader.Loader",
    "feedline.loading.options.Options": "feedline.data.loader.options.Options",
    "feedline.loading.progress.Progress": "feedline.data.loader.progress.Progress",
    "feedline.loading.workers.Workers": "feedline.data.loader.workers.Workers",
    "feedline.order.steps.Step": "feedline.data.order.steps.Step",
}


class MovedModules:
    """An import hook that lets pickle import the modules of `MOVED`, which hold nothing else."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith("feedline.") and any(old.startswith(f"{name}.") for old in MOVED):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if (new := MOVED.get(f"{module.__name__}.{name}")) is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, name = new.rpartition(".")
            return getattr(import_module(home), name)

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(MovedModules())
