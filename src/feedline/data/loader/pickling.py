"""Pickles between a loader and its worker processes, also of code that has no importable name."""

import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

_CLOUDPICKLES = dict(cloudpickle.Pickler.dispatch_table)


class ProcessPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Shares tensors and locks as multiprocessing does, and sends by value what it would refuse.

    That is a lambda, a local class, or the code of a notebook or of a script that runs a sweep.
    """

    receiver_has_main = False
    """Whether the receiver has this process's `__main__` even if that has no file to run."""

    def __init__(self, file: io.BytesIO) -> None:
        self.dispatch_table = {**_CLOUDPICKLES, **ForkingPickler(file).dispatch_table}
        super().__init__(file, pickle.DEFAULT_PROTOCOL)

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType) or self._is_found_by_name(value):
            return NotImplemented
        return super().reducer_override(value)

    def _is_found_by_name(self, code: type | FunctionType) -> bool:
        """Unlike cloudpickle, this counts on `__main__`, which a spawned process runs again."""
        found: Any = sys.modules.get(code.__module__)
        if not (self.receiver_has_main or hasattr(found, "__file__")):
            return False
        for name in code.__qualname__.split("."):
            # A sweep's worker has the script's names only through `__getattr__`.
            is_main = getattr(found, "__name__", None) == "__main__"
            found = vars(found).get(name) if is_main else getattr(found, name, None)
        return found is code
