"""One copy of an object per machine, for all of its trials and workers."""

from feedline.data.sharing.deferred import lazy
from feedline.data.sharing.handle import share
from feedline.data.sharing.parameters import with_parameters

__all__ = ["lazy", "share", "with_parameters"]
