"""A store in a folder that outlasts its processes, and the description of whose rows it holds."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from feedline.common import atomic
from feedline.data.cache.store import FILES
from feedline.errors import DataError

VERSION = 1
"""The version of the description, the store's files, the records and the keys."""

_DESCRIPTION = "cache.json"
_DIFFERENCES = {
    "static": "it has static={stored}",
    "length": "it has {stored} rows, and this one {own}",
    "digest": "the code, the attributes or the version of Python differ",
    "probes": "its rows have other content, so the data has changed, or is drawn from a generator "
    "that the loader does not seed",
}


@dataclass(frozen=True)
class Description:
    """What two datasets must agree on to use one folder. `probes` are checksums of a few rows."""

    static: bool
    length: int | None
    digest: str
    probes: list[str]


@dataclass(frozen=True)
class Folder:
    path: Path
    description: Description

    def paths(self) -> list[Path]:
        """Return the store's files on this machine, which are made if they are missing."""
        file, own = self.path / _DESCRIPTION, {"version": VERSION, **asdict(self.description)}
        self.path.mkdir(parents=True, exist_ok=True)
        # Listed first: if another process is making the store, its description comes before these.
        others = sorted({path.name for path in self.path.iterdir()}.intersection(FILES))
        if not file.exists():
            if others:
                raise self._refusal(f"has a file {others[0]!r}, but no {_DESCRIPTION}")
            atomic.write(file, json.dumps(own, indent=1).encode() + b"\n")
        self._check(file, own)
        paths = [self.path / name for name in FILES]
        for path in paths:
            path.touch()
        return paths

    def _check(self, file: Path, own: dict[str, object]) -> None:
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] > VERSION:
                raise self._refusal(
                    f"has version {stored['version']}, and this feedline reads up to {VERSION}"
                )
            differing = [key for key in _DIFFERENCES if stored[key] != own[key]]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._refusal(
                f"has a {_DESCRIPTION} that is damaged, or not feedline's"
            ) from None
        if differing:
            key = differing[0]
            how = _DIFFERENCES[key].format(stored=stored[key], own=own[key])
            raise self._refusal(f"holds the rows of another dataset: {how}")

    def _refusal(self, problem: str) -> DataError:
        return DataError(
            f"The cache folder {self.path} {problem}. Name another folder, or delete this one."
        )
