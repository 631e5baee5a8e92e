"""A store in a folder that outlasts its processes, and the description of whose rows it holds."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from feedline.common import atomic
from feedline.data.cache.store import FILES
from feedline.errors import DataError

VERSION = 2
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
    released_digest: str | None = None
    """The digest by which a store of version 1 knows the dataset."""
    key_digest: str | None = None
    """The digest in the dataset's keys, which also covers the times of its mapped files."""

    def paths(self) -> list[Path]:
        """Return the store's files on this machine, which are made if they are missing."""
        file, own = self.path / _DESCRIPTION, {"version": VERSION, **asdict(self.description)}
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        # Listed first: if another process is making the store, its description comes before these.
        others = sorted({path.name for path in self.path.iterdir()}.intersection(FILES))
        if not file.exists():
            if others:
                raise self._refusal(f"has a file {others[0]!r}, but no {_DESCRIPTION}")
            _write(file, own)
        self._check(file, own)
        paths = [self.path / name for name in FILES]
        for path in paths:
            path.touch(0o600)
        return paths

    def key_prefix(self, digest: str) -> str:
        """Return what the keys of a dataset's rows begin with. An upgraded store keeps its keys."""
        with suppress(OSError, ValueError, KeyError):
            return str(json.loads((self.path / _DESCRIPTION).read_bytes())["prefixes"][digest])
        return digest

    def _check(self, file: Path, own: dict[str, Any]) -> None:
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] > VERSION:
                raise self._refusal(
                    f"has version {stored['version']}, and this feedline reads up to {VERSION}"
                )
            stored = self._upgraded(file, stored, own)
            differing = [key for key in _DIFFERENCES if stored[key] != own[key]]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._refusal(
                f"has a {_DESCRIPTION} that is damaged, or not feedline's"
            ) from None
        if differing:
            key = differing[0]
            how = _DIFFERENCES[key].format(stored=stored[key], own=own[key])
            raise self._refusal(f"holds the rows of another dataset: {how}")

    def _upgraded(self, file: Path, stored: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Give a store of version 1 today's digest, if the dataset is the one that made it."""
        if stored == own | {"version": 1, "digest": self.released_digest}:
            stored = own | {"prefixes": {self.key_digest: self.released_digest}}
            with suppress(OSError):  # Without the prefix, the rows are computed again.
                _write(file, stored)
        # A loader that was pickled with such a store holds only the digest of version 1.
        if own["digest"] in stored.get("prefixes", {}).values():
            return stored | {"digest": own["digest"]}
        return stored

    def _refusal(self, problem: str) -> DataError:
        return DataError(
            f"The cache folder {self.path} {problem}. Name another folder, or delete this one."
        )


def _write(file: Path, description: dict[str, Any]) -> None:
    atomic.write(file, json.dumps(description, indent=1).encode() + b"\n")
