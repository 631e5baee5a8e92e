"""A sweep's setting in a form that needs none of the driver's files."""

import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from feedline.encoding.schema import Fold
from feedline.search.engines.pickling import pickled_objects
from feedline.search.jobs import Setting
from feedline.search.snapshot import Snapshot
from feedline.usercode import Code

_VARIABLES = ("FEEDLINE_CHECKPOINT_SECONDS",)


@dataclass(frozen=True)
class Parcel:
    """Shared, it reaches each node once, and so do the files of its tables."""

    folds: Sequence[Fold]
    snapshot: Snapshot
    objects: bytes
    threads: int
    directory: Path
    variables: Mapping[str, str]

    @classmethod
    def of(cls, setting: Setting, snapshot: Snapshot) -> "Parcel":
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        objects = pickled_objects(setting.code)
        return cls(setting.folds, snapshot, objects, setting.threads, Path.cwd(), variables)

    def open(self, scratch: Path) -> Setting:
        """Write the code to a new folder in `scratch`, and make this process like the driver's."""
        scratch.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix="code-", dir=scratch))
        for name, source in self.snapshot.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(source)
        os.environ.update(self.variables)
        # Where a node has this folder, a model's relative paths mean what they do without Ray.
        with suppress(OSError):
            os.chdir(self.directory)
        code = Code(root, self.snapshot.places, pickle.loads(self.objects))
        return Setting(self.folds, code, self.threads)
