"""The header of a run's safetensors files, such as checkpoints and weights.

Its `feedline` entry is JSON with the format's `version`. Since format 2 it also has `crc32`, the
checksum of the whole file with zeros in place of these eight digits. Other readers ignore it.
"""

import json
import zlib
from typing import Any

from feedline.errors import RunError

FORMAT_VERSION = 2
_BLANK = b"00000000"
_BEFORE_DIGITS = rb"\"crc32\": \""  # As it stands in the header, which is JSON around JSON.


class Damaged(RunError):
    """A file is not what was written."""


def metadata(**values: Any) -> dict[str, str]:
    """Return the safetensors metadata that holds `values`, and room for the checksum."""
    # One entry, since safetensors writes several in a random order.
    return {"feedline": json.dumps({"version": FORMAT_VERSION, "crc32": _BLANK.decode(), **values})}


def sealed(content: bytes) -> bytes:
    """Fill in the checksum of a file that was saved with `metadata`."""
    before, _, after = _split(content)
    return b"".join([before, _checksum(before, after), after])


def verified(content: bytes) -> dict[str, Any]:
    """Return the values in the file's metadata, or raise an error that says what is wrong."""
    try:
        # safetensors reads metadata from files only. Its header is JSON, behind its length.
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        # Some files of format 1 have no metadata.
        stored = header.pop("__metadata__", {"feedline": '{"version": 1}'})
        values: dict[str, Any] = json.loads(stored["feedline"])
        if (version := values["version"]) > FORMAT_VERSION:
            raise RunError(
                f"it has format {version}, and this feedline reads up to {FORMAT_VERSION}"
            )
        size = start + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        if size != len(content):
            raise ValueError(f"it has {len(content):,} bytes of {size:,}")
        if version > 1 or "crc32" in values:
            before, digits, after = _split(content)
            if digits != _checksum(before, after):
                raise ValueError("its checksum does not match")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Damaged(f"it is cut short or damaged ({error})") from error
    return values


def _split(content: bytes) -> tuple[memoryview, bytes, memoryview]:
    start = content.index(_BEFORE_DIGITS) + len(_BEFORE_DIGITS)
    stop, view = start + len(_BLANK), memoryview(content)
    return view[:start], content[start:stop], view[stop:]


def _checksum(before: memoryview, after: memoryview) -> bytes:
    return b"%08x" % zlib.crc32(after, zlib.crc32(_BLANK, zlib.crc32(before)))
