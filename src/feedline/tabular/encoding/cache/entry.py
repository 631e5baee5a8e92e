"""An entry is a folder with the tables and encoders of each fold, and `entry.json`.

That file is written last and holds the hashes of all the others, so an entry is whole or unused.

Whoever checks, builds or removes an entry holds its lock. All who use its tables, which other
processes open by their paths, share its lease. A lease is taken only under the lock.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from feedline.common import atomic, locks
from feedline.common.permissions import PRIVATE
from feedline.common.usercode import Code
from feedline.data.table import Table
from feedline.errors import DataError
from feedline.tabular.encoding.building import BuiltData, FinalData, table_path
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.encoders.fitted import save_folds
from feedline.tabular.encoding.encoders.saved import FILE_NAME
from feedline.tabular.encoding.schema import FINAL, Fold
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.splits import SPLITS
from feedline.tabular.encoding.splits.stratify import Codes

FORMAT_VERSION = 1
"""This is the format of the entry. `ENCODING_VERSION` covers what a source is encoded as."""
INDEX = "entry.json"
_LOCK, LEASE = ".gate", ".lease"


@dataclass(frozen=True)
class Prepared(BuiltData):
    source_digest: str
    fingerprint: str
    """The fingerprint covers the encoded tables."""
    cached: bool


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    with locks.locked(path := folder.with_suffix(_LOCK), wait=wait):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def is_leased(folder: Path) -> bool:
    return locks.is_refused(folder.with_suffix(LEASE))


def fingerprint_of(built: BuiltData) -> str:
    folds = [*built.folds, built.final.fold] if built.final else built.folds
    tables = [getattr(fold, split).fingerprint for fold in folds for split in SPLITS]
    return xxh3_128_hexdigest(" ".join(tables).encode())


def commit(folder: Path, built: BuiltData, source: str) -> None:
    save_folds(built.encoders, folder, PRIVATE, built.final.encoders if built.final else None)
    spec = DataSpec.model_construct(**dict(built.spec))  # With the options, and not the choices.
    content = {
        "source": source,
        "spec": spec.model_dump(mode="json", exclude_defaults=True, exclude={"path"}),
        "notices": built.notices,
        "omissions": built.omissions,
        "warnings": built.warnings,
        "summary": built.summary,
        "test_clusters": _packed(built.folds[0].test_clusters),
        "test_rows": _packed(built.folds[0].test_rows),
        "fingerprint": fingerprint_of(built),
        "encoders": [_encoders_hash(folder, fold) for fold in range(len(built.folds))],
        "final": built.final and _encoders_hash(folder, FINAL),
    }
    index = {"format": FORMAT_VERSION, "hash": _hash(content), "content": content}
    atomic.write(folder / INDEX, json.dumps(index).encode())


def read_index(folder: Path) -> dict[str, Any] | None:
    """Return None for an entry that is unfinished, damaged or of another format."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        whole = index["format"] == FORMAT_VERSION and index["hash"] == _hash(index["content"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return dict(index["content"]) if whole else None


def restore(folder: Path, path: str | None, code: Code) -> BuiltData | None:
    """Return the entry once every byte of it is checked, or None if it has to be built."""
    if (content := read_index(folder)) is None:
        return None
    hashes: dict[int | str, str] = dict(enumerate(content["encoders"]))
    if content.get("final"):
        hashes[FINAL] = content["final"]
    folds, fitted = [], []
    try:
        for fold, expected in hashes.items():
            if _encoders_hash(folder, fold) != expected:
                return None
            fitted.append(Encoders.load(folder / str(fold), code))
            tables = [Table.open(table_path(folder, fold, split), verify=True) for split in SPLITS]
            folds.append(Fold(fitted[-1].schema, *tables))
    except (OSError, DataError):
        return None
    final = FinalData(folds.pop(), fitted.pop()) if FINAL in hashes else None
    folds[0] = replace(folds[0], test_clusters=_unpacked(content.get("test_clusters")))
    folds[0] = replace(folds[0], test_rows=_unpacked(content.get("test_rows")))
    spec = DataSpec.model_validate({**content["spec"], "path": path})
    texts = content["notices"], content.get("omissions", []), content["warnings"]
    built = BuiltData(folds, fitted, spec, *texts, content["summary"], final)
    return built if fingerprint_of(built) == content["fingerprint"] else None


def _packed(codes: Codes | None) -> str | None:
    return None if codes is None else b64encode(codes.astype("<i4").tobytes()).decode()


def _unpacked(text: str | None) -> Codes | None:
    return None if text is None else np.frombuffer(b64decode(text), "<i4")


def _encoders_hash(folder: Path, fold: int | str) -> str:
    return xxh3_128_hexdigest((folder / str(fold) / FILE_NAME).read_bytes())


def _hash(content: object) -> str:
    return xxh3_128_hexdigest(json.dumps(content).encode())
