"""JSON objects that reveal damage, and that any JSON reader opens.

The last key is `crc32`. Its eight hexadecimal digits are the CRC-32 of all bytes before them.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

_BLANK = b"00000000"
_ENDING = re.compile(rb'"crc32": "(.{8})"\s*}\s*\Z')
_LONGEST_ENDING = 32


def dumps(values: Mapping[str, Any], earlier: int = 0, **options: Any) -> bytes:
    """Return the object and a line break. `earlier` is the CRC-32 of the file so far."""
    content = json.dumps({**values, "crc32": _BLANK.decode()}, **options).encode()
    before, _, after = content.rpartition(_BLANK)
    return b"%s%08x%s\n" % (before, zlib.crc32(before, earlier), after)


def verify(content: bytes, earlier: int = 0) -> bool:
    """Return whether the object has a checksum. Raise a ValueError if that does not match."""
    found = _ENDING.search(content, max(len(content) - _LONGEST_ENDING, 0))
    if found and found[1] != b"%08x" % zlib.crc32(content[: found.start(1)], earlier):
        raise ValueError("its checksum does not match")
    return found is not None
