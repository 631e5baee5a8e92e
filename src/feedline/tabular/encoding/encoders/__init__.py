"""Encoders are fitted on training rows, applied to any rows, and saved as data."""

from feedline.tabular.encoding.encoders.fitted import Encoders

__all__ = ["Encoders"]
