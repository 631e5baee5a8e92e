"""Counter-based randomness: the value at any place of a stream, without the ones before it."""

from collections.abc import Callable, Iterable
from functools import partial
from hashlib import blake2b
from operator import index
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_LAST_SHIFT = np.uint64(31)


def derive_seed(*parts: SupportsIndex | str) -> int:
    """Derive a 63-bit seed from the value, type and place of every part. It will never change.

    Unlike a sum, it keeps `(1, 0)` and `(0, 1)` apart.

    >>> derive_seed(0, "trial", 3) == derive_seed(0, "trial", 3) != derive_seed(3, "trial", 0)
    True
    """
    return _hashed(_encoded(parts))


def derive_seeds(*first: SupportsIndex | str) -> Callable[[int, int], int]:
    """Return `derive_seed` for two more numbers after the `first` parts, which are encoded once.

    >>> derive_seeds(0, "batch")(2, 64) == derive_seed(0, "batch", 2, 64)
    True
    """
    return partial(_with_two_more, _encoded(first))


def _with_two_more(first: bytes, one: int, other: int) -> int:
    return _hashed(b"%b%d;%d;" % (first, one, other))


def _encoded(parts: Iterable[SupportsIndex | str]) -> bytes:
    text = "".join([f"{len(p)}:{p}" if isinstance(p, str) else f"{index(p)};" for p in parts])
    return text.encode("utf-8", "surrogatepass")


def _hashed(encoded: bytes) -> int:
    return int.from_bytes(blake2b(encoded, digest_size=8).digest(), "little") >> 1


def bits_at(key: int | Bits, places: NDArray[np.integer[Any]]) -> Bits:
    """Return 64 random bits for each of the `places` in the stream `key`. The two broadcast."""
    bits: Bits = places.astype(np.uint64, copy=False) * _STRIDE + key
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> _LAST_SHIFT
    return bits


def bits_between(key: int, start: int, stop: int) -> Bits:
    """Return the random bits at the places from `start` to `stop` in the stream `key`."""
    return bits_at(key, np.arange(start, stop, dtype=np.uint64))


def fractions(bits: Bits) -> NDArray[np.float64]:
    """Turn random bits into uniform numbers in [0, 1)."""
    return (bits >> np.uint64(11)).view(np.int64).astype(np.float64) * 2.0**-53
