"""An experiment's `data` section says which columns to use, and how to read and split them."""

from feedline.encoding.spec.columns import InputSpec, LabelSpec
from feedline.encoding.spec.data import DataSpec
from feedline.encoding.spec.read import ReadSpec
from feedline.encoding.spec.split import SplitSpec

__all__ = ["DataSpec", "InputSpec", "LabelSpec", "ReadSpec", "SplitSpec"]
