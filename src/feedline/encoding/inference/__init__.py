"""Inference completes a `data` section from the file: which columns are inputs, of what type."""

from feedline.encoding.inference.survey import Survey, infer, survey

__all__ = ["Survey", "infer", "survey"]
