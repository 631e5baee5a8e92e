"""A sweep's evidence as one HTML file. It reads the run folder, and runs none of its code."""

from feedline.report.page import render

__all__ = ["render"]
