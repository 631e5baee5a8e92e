"""This module hashes what an encoding reads besides the table: files, models and classes."""

import hashlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from feedline.common.identity import identify
from feedline.common.machine import usable_cpus
from feedline.common.usercode import Code
from feedline.tabular.encoding.column_types import column_type
from feedline.tabular.encoding.reading.derived import in_source, open_with_derived
from feedline.tabular.encoding.reading.source import content_digest
from feedline.tabular.encoding.reading.windows import windows_of
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.staging.column import Keep
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import ProgressCallback, Stage, require_columns, silent
from feedline.tabular.encoding.survey import named_columns

_CHUNK_ROWS = 1024


def file_columns(spec: DataSpec, code: Code) -> list[str]:
    inputs = (spec.inputs or {}).items()
    return [name for name, c in inputs if c.type and column_type(c.type).reads_files(c, code)]


def source_digest(spec: DataSpec, source: Any, code: Code, progress: ProgressCallback) -> str:
    """Hash the source's content, with that of the files which its inputs name."""
    content = content_digest(source, spec.read)
    windows = windows_of(spec, code)
    for genome in {each.genome.path: each.genome.digest for each in windows.values()}.values():
        content = xxhash.xxh3_128_hexdigest((content + genome).encode())
    if not (names := file_columns(spec, code)):
        return content
    digest = xxhash.xxh3_128(content.encode())
    named = named_columns(spec)
    reader = open_with_derived(source, spec.read, named, windows, options=spec.options)
    # Which rows have a multilabel is not known before its cells are parsed, so all rows count.
    labels = () if spec.read.rules.infers_multilabel else spec.labels
    needed = {name: by for name, by in named.items() if name in labels or name in names}
    require_columns(reader, in_source(needed, spec.options, windows))
    with Spool() as spool, ThreadPoolExecutor(usable_cpus()) as threads:
        keeps = dict.fromkeys(names, Keep.TEXT)
        stage = Stage(reader, keeps, spec.read, spool, silent, labels, _CHUNK_ROWS)
        for name in names:
            for start, piece in stage[name].placed():
                progress(f"Checking the files of {name!r}", start, len(stage))
                paths = (reader.folder / cell for cell in piece.drop_nulls())
                digest.update(b"".join(threads.map(_file_digest, paths)))
    return digest.hexdigest()


def code_digests(spec: DataSpec, code: Code, progress: ProgressCallback) -> list[Any]:
    """Return JSON that changes with the user's encoders and with the pretrained models."""
    digests: list[Any] = [
        _encoder_digest(code.objects[reference])
        if reference in code.objects
        else {name: xxhash.xxh3_128_hexdigest(t) for name, t in code.sources(reference).items()}
        for reference in spec.references()
    ]
    for column in (spec.inputs or {}).values():
        if name := column.embed or column.tokenizer:
            progress(f"Fetching {name}", 0, None)
        if column.type and (pretrained := column_type(column.type).locate(column, code)):
            digests.append(pretrained.digest)
    # The encoders hold the place of each genome.
    return digests + [each.genome.path for each in windows_of(spec, code).values()]


def _file_digest(path: Path) -> bytes:
    """A file that cannot be read has a digest too, since the encoding reports it with its row."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).digest()
    except OSError:
        pass
    return bytes(16)


def _encoder_digest(encoder: Any) -> str:
    """If the encoder uses what cannot be hashed, such as a connection, no entry may match."""
    identity = identify(encoder=encoder)
    return identity.digest if identity.is_complete else secrets.token_hex()
