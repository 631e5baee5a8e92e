"""Pickling a sweep's setting, whose model class a worker may be unable to import."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import cloudpickle

from feedline.errors import ModelError
from feedline.search.snapshot import is_installed
from feedline.usercode import Code


def pickled_objects(code: Code) -> bytes:
    """`code.objects`, by value unless they are installed."""
    try:
        with _by_value(code):
            return bytes(cloudpickle.dumps(dict(code.objects)))
    except Exception as error:
        raise ModelError(
            f"The model class cannot be sent to the workers: {error}. It must not refer to an "
            "open file, a lock or the like. Create such things inside its constructor."
        ) from error


@contextmanager
def _by_value(code: Code) -> Iterator[None]:
    names = {value.__module__ for value in code.objects.values()}
    names -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    own = [module for module in modules if not is_installed(getattr(module, "__file__", "") or "")]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
