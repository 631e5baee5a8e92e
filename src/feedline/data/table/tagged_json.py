"""Python values as JSON text, so that a column can store them without a pickle.

A value that JSON lacks is written as an object whose one key is `_TAG`.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

_TAG = "\0type"
_PLAIN = frozenset((str, int, float, bool, type(None)))


def encode(value: Any) -> str:
    """Return the text of a value. An unknown type raises `TypeError`.

    >>> decode(encode({"day": date(2024, 2, 29), "pairs": [("a", b"1")]}))
    {'day': datetime.date(2024, 2, 29), 'pairs': [('a', b'1')]}
    """
    return _ENCODER.encode(_tagged(value))


def decode(text: str) -> Any:
    return _DECODER.decode(text)


def _tagged(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list):
        return value if _PLAIN.issuperset(map(type, value)) else list(map(_tagged, value))
    if isinstance(value, dict) and all(type(key) is str and key != _TAG for key in value):
        return {key: _tagged(item) for key, item in value.items()}
    return {_TAG: _parts(value)}


def _parts(value: Any) -> list[Any]:
    """Return the name of the value's entry in `_MAKERS`, and the arguments for that."""
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        # Python's own times end at microseconds, so pyarrow gives those of pandas.
        value = getattr(value, "asm8", value)
    match value:
        case bytes():
            return ["bytes", b64encode(value).decode()]
        case tuple():
            return ["tuple", *map(_tagged, value)]
        case dict():
            return ["dict", *([_tagged(key), _tagged(item)] for key, item in value.items())]
        case datetime():
            zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
            return ["datetime", value.isoformat(), zone]
        case date() | time():
            return ["date" if isinstance(value, date) else "time", value.isoformat()]
        case timedelta():
            return ["timedelta", value.days, value.seconds, value.microseconds]
        case Decimal() | UUID():
            return [type(value).__name__, str(value)]
        case np.datetime64() | np.timedelta64():
            return [type(value).__name__, int(value.astype(int)), np.datetime_data(value.dtype)[0]]
        case np.floating():
            return ["float", float(value)]
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _datetime(text: str, zone: str | None) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


_MAKERS: dict[str, Callable[..., Any]] = {
    "bytes": b64decode,
    "tuple": lambda *items: items,
    "dict": lambda *pairs: dict(pairs),
    "datetime": _datetime,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": timedelta,
    "Decimal": Decimal,
    "UUID": UUID,
    "datetime64": np.datetime64,
    "timedelta64": np.timedelta64,
    "float": float,
}


def _untagged(fields: dict[str, Any]) -> Any:
    if _TAG not in fields:
        return fields
    name, *arguments = fields[_TAG]
    return _MAKERS[name](*arguments)


_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
_DECODER = json.JSONDecoder(object_hook=_untagged)
