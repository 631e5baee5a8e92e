"""Replacing attributes for a while, where the Hugging Face `Trainer` has no argument or hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(owner: object, **attributes: Any) -> Iterator[None]:
    """Give `owner` these values for the block. Raises if its version lacks one of the names."""
    own = vars(owner)
    before = {name: getattr(owner, name) for name in attributes}
    inherited = attributes.keys() - own.keys()
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)
        for name in inherited:
            del own[name]
