"""A store in a folder that outlasts its processes, and the upgrade of one of version 1.

Any dataset may use the folder, since each row's key says whose it is.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from feedline.common import atomic
from feedline.common.generators import seeded_generators
from feedline.common.identity import identify_without
from feedline.common.own_generators import find_generators
from feedline.common.reads import Reads, leave_out, stamps_of, unrecorded
from feedline.common.released_identity import dataset_digest
from feedline.data.cache import records
from feedline.data.cache.files import reading
from feedline.data.cache.store import FILES
from feedline.data.order import derive_seed
from feedline.data.rows import length_of, read_row
from feedline.errors import DataError

VERSION = 2
"""The version of the description, the store's files, the records and the keys."""

_DESCRIPTION = "cache.json"


@dataclass(frozen=True)
class Description:
    """The dataset of a store of version 1. `probes` are checksums of a few rows."""

    static: bool
    length: int | None
    digest: str
    probes: list[str]


@dataclass(frozen=True)
class Folder:
    path: Path

    def paths(self, dataset: Any, static: bool) -> list[Path]:
        """Return the store's files on this machine, which are made or upgraded if need be."""
        for name in (_DESCRIPTION, *FILES):
            leave_out(self.path / name)
        with unrecorded():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # Listed first: if another process is making the store, its description comes before.
            others = sorted({path.name for path in self.path.iterdir()}.intersection(FILES))
        if not (self.path / _DESCRIPTION).exists():
            if others:
                raise self._refusal(f"has a file {others[0]!r}, but no {_DESCRIPTION}")
            self._write({"version": VERSION})
        if (stored := self._read())["version"] == 1:
            self._write({"version": VERSION, **self._released(stored, dataset, static)})
        paths = [self.path / name for name in FILES]
        with unrecorded():
            for path in paths:
                path.touch(0o600)
        return paths

    def generation(self) -> str:
        """Return a part of all keys, which `renew` changes."""
        with suppress(OSError):
            return str(self._read().get("generation", ""))
        return "removed"

    def renew(self, generation: str) -> None:
        """Give up all rows, since the data has changed in a way that no key shows."""
        self._write({"version": VERSION, "generation": generation})

    def released_prefix(self, dataset: Any) -> str | None:
        """Return what the keys of version 1 begin with, if nothing has changed since the upgrade.

        Those rows do not list their files, so any file counts for all of them.
        """
        with suppress(OSError, KeyError):
            released = self._read()["released"]
            if _state(dataset, released["patterns"], released["outputs"])[0] == released["state"]:
                return str(released["digest"])
        return None

    def _released(self, stored: dict[str, Any], dataset: Any, static: bool) -> dict[str, Any]:
        """Describe the rows of version 1, if the dataset made them and no file is newer."""
        made = (self.path / _DESCRIPTION).stat().st_mtime_ns
        if (digest := dataset_digest(dataset)) != stored.get("digest"):
            return {}
        with Reads() as reads:
            probes = [partial(probe, dataset, index) for index in probed_rows(dataset)]
            found = [reading(dataset, each, {})[0] for each in probes]
        description = Description(static, length_of(dataset), digest, list(filter(None, found)))
        # The other rows probably read the files beside these.
        inputs = map(Path, reads.files.keys() - reads.written)
        patterns = sorted({(str(path.parent), f"*{path.suffix}") for path in inputs})
        state, newest = _state(dataset, patterns, outputs := sorted(reads.written))
        if stored != {"version": 1, **asdict(description)} or newest > made:
            return {}
        released = {"digest": digest, "state": state, "patterns": patterns, "outputs": outputs}
        return {"released": released}

    def _read(self) -> dict[str, Any]:
        try:
            with unrecorded():
                stored: dict[str, Any] = json.loads((self.path / _DESCRIPTION).read_bytes())
            if stored["version"] > VERSION:
                raise self._refusal(
                    f"has version {stored['version']}, and this feedline reads up to {VERSION}"
                )
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._refusal(
                f"has a {_DESCRIPTION} that is damaged, or not feedline's"
            ) from None
        return stored

    def _write(self, description: dict[str, Any]) -> None:
        with unrecorded():
            text = json.dumps(description, indent=1) + "\n"
            atomic.write(self.path / _DESCRIPTION, text.encode())

    def _refusal(self, problem: str) -> DataError:
        return DataError(
            f"The cache folder {self.path} {problem}. Name another folder, or delete this one."
        )


def probed_rows(dataset: Any) -> list[int]:
    length = length_of(dataset)
    return sorted({0, length // 2, length - 1}) if length else []


def probe(dataset: Any, index: int) -> str | None:
    """Return a checksum of a row, or None if the dataset's keys are no such numbers."""
    with suppress(KeyError), seeded_generators(derive_seed("probe", index)):
        return xxh3_64_hexdigest(records.encode(read_row(dataset, index), index, {}))
    return None


def _state(dataset: Any, patterns: list[Any], outputs: list[str]) -> tuple[str, int]:
    """Return a digest of the whole dataset and its files, and the time of the newest of those."""
    identity = identify_without(find_generators(dataset), dataset=dataset)
    with unrecorded():
        alike = [path for folder, name in patterns for path in Path(folder).glob(name)]
    files = {*identity.files, *map(str, filter(Path.is_file, alike))}.difference(outputs)
    times = [stamp.mtime_ns for stamp in stamps_of(list(files)) if stamp]
    return identity.digest_with(list(files)), max(times, default=0)
