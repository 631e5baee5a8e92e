"""Sending a function or a class to a process pool, which refuses lambdas and local names."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle


def portable(code: Callable[..., Any]) -> Callable[..., Any] | bytes:
    """`code` in a form that plain pickle takes."""
    try:
        pickle.dumps(code)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(code))
    return code


def restored(code: Callable[..., Any] | bytes) -> Any:
    return pickle.loads(code) if isinstance(code, bytes) else code
