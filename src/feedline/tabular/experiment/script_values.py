"""Refusing a table's sweep if the script has changed a value that its model or encoders use.

A function's sweep sends such values to its workers. That would not do here, because the run folder
predicts from a fresh import of its own copy of the code, in any later process.
"""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from feedline.common.identity import Identity, identify
from feedline.common.usercode import Code, module_sources
from feedline.errors import ModelError
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.script.global_options import Options, parts_of_identity, read_options
from feedline.sweeps.script.module_values import (
    differing_values,
    digests_in,
    digests_of_another_import,
    is_unfilled_cache,
    loaded_modules,
    values_in,
)
from feedline.sweeps.script.own_values import Place

# feedline's own training expects the defaults of these.
_NOT_FOR_TRAINING = ("numpy errors", "default device", "get_default_dtype")


@dataclass(frozen=True)
class ScriptModules:
    """The modules behind one `file.py:name` that the script has imported too."""

    reference: str
    names: list[str]
    own: str | None = None
    """The one that is the named file, which a worker loads under another name."""

    @classmethod
    def of(cls, code: Code, reference: str) -> Self:
        if (value := code.objects.get(reference)) is not None:  # It takes its own globals along.
            identity = identify(value=value)
            used = (identity.modules | identity.imports) - {value.__module__}
            names = loaded_modules(file for name in used for file in module_sources(name))
            return cls(reference, [name for name in names if name != value.__module__])
        files = _imported({code.home(reference) / name for name in code.sources(reference)})
        own = next((name for name in files if files[name] == code.path(reference)), None)
        return cls(reference, list(files), own)

    def used_digests(self, identity: Identity, code: Code) -> dict[Place, str]:
        """In a worker, return the digests of what the object with this identity uses of them."""
        names = self._in_worker(identity, code)
        return {
            (names[place[0]], *place[1:]): digest
            for place, digest in digests_in(names).items()
            if place[:2] in identity.globals or place[0] in identity.imports
        }

    def not_set(self, identity: Identity, code: Code, places: Collection[Place]) -> set[Place]:
        """In a worker, return those that differ by themselves, such as a clock's reading."""
        names = self._in_worker(identity, code)
        values, first, second = values_in(names), digests_in(names), dict[Place, str]()
        for name in names:
            with suppress(Exception):
                second |= digests_of_another_import(name)
        varying = {first[place] for place in first if second.get(place) not in (None, first[place])}
        found = (p for p in first if first[p] in varying or is_unfilled_cache(p, values[p]))
        return {(names[place[0]], *place[1:]) for place in found}.intersection(places)

    def _in_worker(self, identity: Identity, code: Code) -> Mapping[str, str]:
        """Return the script's name for each module that a worker has."""
        names = {
            name: name
            for name in self.names
            if name != self.own and (name in sys.modules or name in identity.imports)
        }
        for name in identity.modules if self.own else ():
            if self.own and _file_of(sys.modules.get(name)) == code.path(self.reference):
                names[name] = self.own
        return names


def require_fresh_values(modules: ScriptModules, pool: WorkerPool) -> None:
    try:
        theirs: dict[Place, str] = pool.call("used_digests", modules)
    except ModelError:
        return  # The file cannot be loaded, which the check of the model explains.
    used = {place[:2] for place in theirs}
    if not (differing := differing_values(modules.names, theirs, only=used)):
        return
    if changed := differing.keys() - pool.call("not_set", modules, list(differing)):
        name = modules.reference.rpartition(":")[2]
        raise ModelError(
            f"{name} uses {'.'.join(min(changed))}, which is not as a fresh import leaves it. The "
            "workers import it afresh, and so does the run folder when it predicts. Set the value "
            "in that file, or pass it as an argument, such as under model.params. If you have "
            "edited the file since it was imported, reload it or restart."
        )


def options_for_users_code() -> Options:
    """Return the script's options for the workers, or refuse one that a table cannot follow."""
    options = read_options()
    for name, value in parts_of_identity(options).items():
        raise ModelError(
            f"The script has set {name} to {value}, but a table is encoded, trained and predicted "
            "in float32. Set it after the sweep, or give the dtype where your model needs it."
        )
    return {name: value for name, value in options.items() if name not in _NOT_FOR_TRAINING}


def _imported(files: Collection[Path]) -> dict[str, Path]:
    """Return the modules that were imported from these files, or run as the script."""
    stems = {file.parent.name if file.stem == "__init__" else file.stem for file in files}
    found = {
        name: _file_of(module)
        for name, module in list(sys.modules.items())
        if name.rpartition(".")[2] in stems or name == "__main__"
    }
    return {name: file for name, file in found.items() if file is not None and file in files}


def _file_of(module: Any) -> Path | None:
    return Path(file).resolve() if (file := getattr(module, "__file__", None)) else None
