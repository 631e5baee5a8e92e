"""This module finds a data set in the cache, or encodes it once for all who ask."""

import gc
import json
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from feedline.common import locks
from feedline.common.machine import release_free_memory
from feedline.common.permissions import make_private_folder
from feedline.common.usercode import Code
from feedline.errors import ArgumentError, DataError, WorkFailed, is_out_of_room
from feedline.tabular.encoding.building import build
from feedline.tabular.encoding.cache import entry
from feedline.tabular.encoding.cache.dependencies import code_digests, file_columns, source_digest
from feedline.tabular.encoding.cache.entry import Prepared
from feedline.tabular.encoding.cache.upkeep import location
from feedline.tabular.encoding.reading.annotated import as_source
from feedline.tabular.encoding.reading.frames import with_time_index
from feedline.tabular.encoding.reading.image_folder import with_folder_defaults
from feedline.tabular.encoding.reading.windows import windows_of
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.splits import SPLITS, Folds
from feedline.tabular.encoding.staging.stage import ProgressCallback, silent

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def prepare(
    spec: DataSpec,
    *,
    source: Any,
    code: Code,
    seed: int = 0,
    folds: Folds = 1,
    progress: ProgressCallback | None = None,
    meta: bool = False,
    final: bool = False,
) -> Prepared:
    """Return the encoded folds of a path or a frame. With `meta`, they hold those columns too.

    With `final`, all rows are also encoded as one table, for the final fit.
    The entry cannot be cleared while one of its tables is alive in this process.
    """
    report = progress or silent
    is_path = isinstance(source, str | os.PathLike)
    source = (
        Path(source)
        if is_path
        else as_source(with_time_index(source, spec.read.rules), spec.may_stack)
    )
    spec, notices = with_folder_defaults(spec, source)
    digest, meta = source_digest(spec, source, code, report), meta and bool(spec.meta)
    sources = code_digests(spec, code, report)
    folder = location() / _key(digest, spec, sources, seed, folds, meta, final)
    with _writing(folder), _lock(folder, report), _collecting_seldom():
        built = entry.restore(folder, spec.path, code)
        cached = built is not None
        if built is None:
            with _fresh(folder):
                built = build(
                    folder,
                    spec,
                    source=source,
                    code=code,
                    seed=seed,
                    folds=folds,
                    meta=meta,
                    final=final,
                    progress=report,
                )
                origin = str(source) if isinstance(source, Path) else "a frame"
                on_disk = (
                    isinstance(source, Path) or file_columns(spec, code) or windows_of(spec, code)
                )
                if on_disk and source_digest(spec, source, code, report) != digest:
                    raise DataError(f"The data of {origin} changed while it was read. Try again.")
                entry.commit(folder, built, origin)
            release_free_memory()  # The driver lives on beside its workers.
        folder.touch()
        lease = _Lease(folder)
    for table in (getattr(fold, split) for fold in built.folds for split in SPLITS):
        weakref.finalize(table, id, lease)  # Holds on to the lease until the table is gone.
    fingerprint = entry.fingerprint_of(built)
    built = replace(built, notices=[*notices, *built.notices])
    return Prepared(**vars(built), source_digest=digest, fingerprint=fingerprint, cached=cached)


class _Lease:
    """A lease is held until it is garbage-collected."""

    def __init__(self, folder: Path) -> None:
        file = locks.acquire(folder.with_suffix(entry.LEASE), shared=True, wait=True)
        weakref.finalize(self, file.close)


def _lock(folder: Path, report: ProgressCallback) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(entry.locked(folder))
    except BlockingIOError:
        report("Waiting for another process", 0, None)
        stack.enter_context(entry.locked(folder, wait=True))
    return stack


def _key(
    digest: str,
    spec: DataSpec,
    sources: list[Any],
    seed: int,
    folds: Folds,
    meta: bool,
    final: bool,
) -> str:
    settings = spec.model_dump(mode="json", exclude={"path"})
    rules = astuple(spec.read.rules)
    parts = [entry.FORMAT_VERSION, rules, digest, settings, sources, seed, folds, meta, final]
    return xxh3_128_hexdigest(json.dumps(parts).encode())


@contextmanager
def _fresh(folder: Path) -> Iterator[None]:
    """Provide an empty folder, which stays only if the block succeeds."""
    shutil.rmtree(folder, ignore_errors=True)
    make_private_folder(folder)
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Each column makes objects that last. Looking among them for cycles is a fifth of the work."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and _OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if thresholds[0] != _OBJECTS_BETWEEN_COLLECTIONS:  # Or else another thread restores them.
            gc.set_threshold(*thresholds)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        make_private_folder(folder.parent)
        yield
    except OSError as error:
        found = f"Cannot write to the cache {folder.parent}: {error.strerror or error}."
        fix = "FEEDLINE_CACHE to another folder."
        if is_out_of_room(error):
            message = f"{found} Make room with 'feedline cache clear', or set {fix}"
            raise WorkFailed(message) from error
        raise ArgumentError(f"{found} Set {fix}") from error
