"""Sending a batch from a worker.

torch hands over each tensor as shared memory, at the price of a connection between the two
processes. For a small tensor it is several times cheaper to send its bytes.
"""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

_INLINE_BYTES = 1 << 18


class Parcel:
    """Unpickles as `batch`. A batch that cannot be pickled raises here, where torch reports it."""

    def __init__(self, batch: Any) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(batch)
        self._bytes = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not vars(value)
        if not is_plain or value.is_nested or value.nbytes > _INLINE_BYTES:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)
        except (TypeError, RuntimeError):  # NumPy lacks the dtype, or it has a gradient.
            return NotImplemented
