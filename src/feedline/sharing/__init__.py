"""One copy of an object per machine, for all of its trials and workers."""

from feedline.sharing.deferred import lazy
from feedline.sharing.handle import share
from feedline.sharing.parameters import with_parameters

__all__ = ["lazy", "share", "with_parameters"]
