"""The data and the code that all of a sweep's workers need. Each worker receives them once."""

import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from feedline.common.usercode import Code, pickled_by_value
from feedline.errors import ModelError

_VARIABLES = ("FEEDLINE_CHECKPOINT_SECONDS",)


@dataclass(frozen=True)
class WorkerAssets:
    data: Any
    code: Code

    def pickled(self) -> Callable[[], "WorkerAssets"]:
        """Return a function that rebuilds these assets, also where `code.objects` have no file."""
        objects = _pickled(self.code.objects) if self.code.objects else pickle.dumps({})
        return partial(_unpickled, self.data, replace(self.code, objects={}), objects, sys.argv)


def _unpickled(data: Any, code: Code, objects: bytes, argv: list[str]) -> WorkerAssets:
    sys.argv = argv  # The user's modules may parse the command line when they are imported.
    return WorkerAssets(data, replace(code, objects=pickle.loads(objects)))


@dataclass(frozen=True)
class PortableAssets:
    """The assets for another machine, which has none of the driver's files or variables."""

    assets: Callable[[], WorkerAssets]
    files: Mapping[str, bytes]
    """The content of the code's folder."""
    directory: Path = field(default_factory=Path.cwd)
    variables: Mapping[str, str] = field(
        default_factory=lambda: {
            name: os.environ[name] for name in _VARIABLES if name in os.environ
        }
    )

    def open(self, scratch: Path) -> WorkerAssets:
        """Write the code to a new folder in `scratch`, and make this process like the driver's."""
        scratch.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix="code-", dir=scratch))
        for name, source in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        os.environ.update(self.variables)
        # Where a node has this folder, relative paths mean what they do without Ray.
        with suppress(OSError):
            os.chdir(self.directory)
        assets = self.assets()
        return replace(assets, code=replace(assets.code, root=root))


def _pickled(objects: Mapping[str, Any]) -> bytes:
    """Pickle the objects by value, unless they belong to an installed package."""
    from feedline.data.sharing.packing import CodePickler

    try:
        with pickled_by_value({value.__module__ for value in objects.values()}):
            CodePickler(stream := io.BytesIO()).dump(dict(objects))
            return stream.getvalue()
    except Exception as error:
        raise ModelError(
            f"The model class cannot be sent to the workers: {error}. It must not refer to an "
            "open file, a lock or the like. Create such things inside its constructor."
        ) from error
