"""The user's code as a run folder stores it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

from feedline.common.usercode import Code, file_of, is_installed
from feedline.errors import ModelError

NO_FILE = "<python>.py"
"""The file in the reference to an object that has no file of its own, as in a notebook."""
EDIT = "the code in "
"""The change of a file is named by this and the file's name."""


@dataclass(frozen=True)
class Snapshot:
    places: dict[str, str]
    """For each file that the experiment names, its path among `files`."""
    files: dict[str, bytes]
    originals: list[Path]
    """The files that were read."""


def take_snapshot(code: Code, references: Iterable[str]) -> Snapshot:
    """Read the files of the references, and all of the user's files that they import."""
    prefixes = {code.root.resolve(): ""}
    places: dict[str, str] = {}
    files: dict[str, bytes] = {}
    originals: list[Path] = []
    for reference in references:
        if reference not in code.objects:
            path, home = code.path(reference), code.home(reference)
            prefix = prefixes.setdefault(home, f"_{len(prefixes)}/")
            places[file_of(reference)] = prefix + path.relative_to(home).as_posix()
            for name, source in code.sources(reference).items():
                files[prefix + name] = source
                originals.append(home / name)
    return Snapshot(places, files, originals)


def edits(before: Snapshot, now: Snapshot) -> list[str]:
    """Name each file that differs."""

    def by_name(snapshot: Snapshot) -> set[tuple[str, bytes]]:
        # The folders of copies are numbered, and the same file may get another number.
        return {(path.rpartition("/")[2], source) for path, source in snapshot.files.items()}

    return [EDIT + name for name in sorted(dict(by_name(before) ^ by_name(now)))]


def reference_to(model: Any) -> str:
    """`file.py:Name` for a class at the top of a plain module, which a run folder can then hold."""
    if not isinstance(model, type | FunctionType):
        raise ModelError(
            f"model is an instance of {type(model).__name__}. Give its class instead, since each "
            "trial builds a model of its own, and its arguments under model.params."
        )
    module = sys.modules.get(model.__module__)
    file = getattr(module, "__file__", None) or ""
    has_file = (
        file.endswith(".py")
        and model.__module__ not in ("__main__", "__mp_main__")
        and getattr(module, model.__name__, None) is model
        and not Path(file).with_name("__init__.py").exists()
        and not is_installed(file)
    )
    return f"{Path(file).absolute() if has_file else NO_FILE}:{model.__name__}"
